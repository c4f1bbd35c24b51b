"""Finds the final answer in a reply. All of the reply is searched, in time linear in its length."""

import re

from treadle.tokens.reasoning import TAGS

_TAG = re.compile("|".join(map(re.escape, (*TAGS, *TAGS.values()))))
_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*+\{)|\\[{}]|(?P<open>\{)|(?P<close>\})")
_INK = re.compile(r"\S")

_NUMBER = r"(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d++)(?:\.\d++)?|\.\d++"
_GROUP = r"\s?\{(?:[^{}]|\{[^{}]{0,40}\}){1,40}\}"
_SYMBOL = rf"π|\\pi\b|\bpi\b|√\d++|\\sqrt{_GROUP}|sqrt\(\d++\)|\\[dt]?frac{_GROUP}{_GROUP}"
_MARKED = re.compile(rf"(?m)(?<!#)####[ \t]*+([-\u2212]?\$?(?:{_NUMBER}))[ \t\r]*+$")
# Not the 2 of `cm^2`, and not just the 3 of `5√3`.
_BARE = re.compile(
    rf"(?<![\w^])(?<!\^\{{)[-\u2212]?(?:{_NUMBER}|{_SYMBOL})"
    rf"(?: ?\*? ?(?:{_SYMBOL})|/(?:{_NUMBER}))*+"
)


def without_reasoning(text: str) -> str:
    """Reasoning that is never closed runs to the end; one never opened began in the prompt."""
    kept: list[str] = []
    start, closer, first = 0, None, True
    for tag in _TAG.finditer(text):
        if closer is None and tag[0] in TAGS:
            kept.append(text[start : tag.start()])
            closer = TAGS[tag[0]]
        elif tag[0] == closer or first:
            start, closer = tag.end(), None
        first = False
    return "".join(kept) + ("" if closer else text[start:])


def final_answer(response: str, bare: bool = False) -> str | None:
    """Reasoning aside, the last box, else `#### 42`, else if `bare` a last number."""
    text = without_reasoning(response)
    if boxed := _last_box(text):
        return boxed
    found: list[str] = _MARKED.findall(text) or (_BARE.findall(text) if bare else [])
    return found[-1] if found else None


def _last_box(text: str) -> str:
    """Of those that are closed and not empty."""
    opened: list[re.Match[str]] = []
    last = slice(0)
    for brace in _BRACE.finditer(text):
        if brace["box"] or brace["open"]:
            opened.append(brace)
        elif brace["close"] and opened:
            opener = opened.pop()
            if opener["box"] and _INK.search(text, opener.end(), brace.start()):
                last = slice(opener.end(), brace.start())
    return text[last].strip()
