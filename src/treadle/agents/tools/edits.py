"""Changes to a text, as models describe them: by the old text, or by the hunks of a patch.

A model's copy of the old text may differ from the file in its white space, and in nothing else.
"""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from treadle.agents.tools.workspace import MAX_BYTES, ToolError

_MAX_SIZE = 2 * MAX_BYTES
_CONTEXT = 3
_MAX_DIFF_LINES = 2000
"""difflib takes more than linear time."""

_HEADER = re.compile(r"\*\*\*\s*(Update|Add|Delete|Move)\s+File:(.*)")
_BORDER = re.compile(r"\*\*\*\s*(Begin Patch|End Patch|End of File)\s*")


@dataclass
class Hunk:
    hint: str = ""
    """Text from a line at or above the change."""
    lines: list[str] = field(default_factory=list)
    """Each starts with a space, `-` or `+`."""

    def side(self, signs: str) -> list[str]:
        return [line[1:] for line in self.lines if line[0] in signs]

    def rewrite(self, found: Sequence[str]) -> Iterator[str]:
        """What becomes of the file's own lines. Context stays as the file has it."""
        fit, originals = _fitter(self.side(" -"), found), iter(found)
        for line in self.lines:
            result = fit(line[1:]) if line[0] == "+" else next(originals)
            if line[0] != "-":
                yield result


@dataclass
class Section:
    """What a patch says of one file."""

    verb: str
    path: str
    destination: str = ""
    hunks: list[Hunk] = field(default_factory=list)


def replace(text: str, old: str, new: str, everywhere: bool) -> str:
    if not old:
        raise ToolError("old_string is empty.")
    if old == new:
        raise ToolError("old_string and new_string are the same.")
    if count := text.count(old):
        _check_matches(count, everywhere)
        _check_size(len(text) + count * (len(new) - len(old)))
        return text.replace(old, new)
    lines, wanted, replacement = text.split("\n"), _lines(old), _lines(new)
    starts = _find(lines, wanted, _squeeze)
    _check_matches(len(starts), everywhere)
    return _splice(
        lines, starts, len(wanted), lambda found: map(_fitter(wanted, found), replacement)
    )


def parse_patch(patch: str) -> list[Section]:
    sections: list[Section] = []
    for line in _lines(patch):
        if border := _BORDER.fullmatch(line):
            if border[1] == "End Patch":
                break
        elif header := _HEADER.fullmatch(line):
            sections.append(_section(header[1], header[2].strip()))
        elif line.startswith("***"):
            raise ToolError(f"patch: {line!r:.80} is not an Update, Add, Delete or Move File line.")
        elif sections and line.startswith("@@"):
            sections[-1].hunks.append(Hunk(line.strip("@ ")))
        elif sections and not line.startswith("\\"):
            hunks = sections[-1].hunks = sections[-1].hunks or [Hunk()]
            hunks[-1].lines.append(line if line.startswith((" ", "-", "+")) else f" {line}")
    if not sections:
        raise ToolError("patch: it names no file. Start with: *** Update File: path")
    for section in sections:
        for hunk in section.hunks:
            while hunk.lines[-1:] == [" "]:  # A blank line before the next header is not context.
                hunk.lines.pop()
    return sections


def new_file(hunks: Iterable[Hunk]) -> str:
    """The text of an added file. Only a blank line may go without its `+`."""
    lines = [line for hunk in hunks for line in hunk.lines]
    for line in lines:
        if line.strip() and not line.startswith("+"):
            raise ToolError(f"The line {line.strip()!r:.80} does not start with +.")
    text = "\n".join(line[1:] for line in lines)
    return text and text.removesuffix("\n") + "\n"


def apply_hunk(text: str, hunk: Hunk) -> str:
    """A hunk with no old lines goes below its hint, or at the end if it has none."""
    lines, wanted = text.split("\n"), hunk.side(" -")
    hinted = next((n for n, line in enumerate(lines) if hunk.hint and hunk.hint in line), None)
    if not wanted:
        if hunk.lines and hunk.hint and hinted is None:
            raise ToolError(f"No line holds {hunk.hint!r:.80}, so the new lines have no place.")
        start = len(lines) - (not lines[-1]) if hinted is None else hinted + 1
    else:
        starts = _find(lines, wanted, str) or _find(lines, wanted, _squeeze)
        if hinted is not None:
            starts = [n for n in starts if n + len(wanted) > hinted][:1] or starts
        if len(starts) != 1:
            raise ToolError(f"The hunk at {wanted[0]!r:.80} matches {len(starts)} places, not 1.")
        [start] = starts
    return _splice(lines, [start], len(wanted), hunk.rewrite)


def diff(path: str, before: str | None, after: str | None) -> str:
    """A unified diff. None stands for no file."""
    old, new = (re.findall(r"[^\n]*\n|[^\n]+", text or "") for text in (before, after))
    head = max(_shared(old, new) - _CONTEXT, 0)
    old, new = old[head:], new[head:]
    if (tail := _shared(old[::-1], new[::-1]) - _CONTEXT) > 0:
        old, new = old[:-tail], new[:-tail]
    if max(len(old), len(new)) > _MAX_DIFF_LINES:
        return f"[the changes to {path} span too many lines to show]\n"
    source = "/dev/null" if before is None else f"a/{path}"
    target = "/dev/null" if after is None else f"b/{path}"
    shown = []
    for line in difflib.unified_diff(old, new, source, target, n=_CONTEXT):
        if line.startswith("@@"):
            line = re.sub(r"(?<=[-+])\d+", lambda number: str(int(number[0]) + head), line)
        shown.append(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n")
    return "".join(shown).encode(errors="surrogateescape").decode(errors="replace")


def _section(verb: str, target: str) -> Section:
    paths = [path.strip() for path in target.split("->", 1)] if verb == "Move" else [target]
    if not all(paths) or "\0" in target or (verb == "Move" and len(paths) == 1):
        form = "from -> to" if verb == "Move" else "path"
        raise ToolError(f"patch: expected *** {verb} File: {form}")
    paths = [str(PurePosixPath(path)) for path in paths]  # Or edits to a and ./a would clash.
    return Section(verb, paths[0], "".join(paths[1:]))


def _check_matches(count: int, everywhere: bool) -> None:
    if not count:
        raise ToolError("old_string is not in the file. See what it holds with read_file.")
    if count > 1 and not everywhere:
        raise ToolError(f"old_string matches {count} places. Lengthen it, or set replace_all.")


def _check_size(size: int) -> None:
    if size > _MAX_SIZE:
        raise ToolError(f"The file would grow to over {_MAX_SIZE} characters.")


def _splice(
    lines: Sequence[str],
    starts: Iterable[int],
    length: int,
    rewrite: Callable[[Sequence[str]], Iterable[str]],
) -> str:
    """The text, with the run of `length` lines at each of `starts` rewritten."""
    edited: list[str] = []
    end, size = 0, sum(map(len, lines))
    for start in starts:
        edited += lines[end:start]
        end = start + length
        for line in rewrite(lines[start:end]):
            size += len(line) + 1
            _check_size(size)
            edited.append(line)
    return "\n".join([*edited, *lines[end:]])


def _find(lines: Sequence[str], wanted: Sequence[str], key: Callable[[str], str]) -> list[int]:
    """Where runs of `wanted` start, none overlapping another."""
    # Searching a string takes linear time. Each line is framed, so that only whole ones match.
    haystack, needle = ("".join(f"\n^{key(line)}\n" for line in run) for run in (lines, wanted))
    starts, line = [], 0
    for gap in haystack.split(needle)[:-1] if wanted else ():
        starts.append(line + gap.count("\n") // 2)
        line = starts[-1] + len(wanted)
    return starts


def _fitter(given: Sequence[str], found: Sequence[str]) -> Callable[[str], str]:
    """Gives a new line the indentation and ending that the file has where the model's differ."""
    indents = {_indent(g): _indent(f) for g, f in zip(given, found, strict=True) if g.strip()}
    ending = "\r" if found and found[0].endswith("\r") else ""

    def fit(line: str) -> str:
        known = max(filter(line.startswith, indents), key=len, default=None)
        if known is not None and line.strip():
            line = indents[known] + line.removeprefix(known)
        return line + ending

    return fit


def _shared(old: Sequence[str], new: Sequence[str]) -> int:
    """How many lines the two start with."""
    shorter = min(len(old), len(new))
    return next((n for n in range(shorter) if old[n] != new[n]), shorter)


def _lines(text: str) -> list[str]:
    return re.split(r"\r?\n", re.sub(r"\r?\n\Z", "", text)) if text else []


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _squeeze(line: str) -> str:
    return " ".join(line.split())
