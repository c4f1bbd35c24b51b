"""Tool calls as the text that each family of models writes."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from treadle.core.messages import dump, plain_json
from treadle.core.types import Tool, ToolCall

Schemas: TypeAlias = dict[str, Any]
"""Each tool's parameters, by its name."""
Reader: TypeAlias = Callable[[str, Schemas], tuple[list[ToolCall], str]]
"""Reads from just after an opener. Returns the calls and the rest, or raises `ValueError`."""


class Parsed(NamedTuple):
    content: str
    calls: list[ToolCall]
    problem: str | None = None
    """What is wrong with a call, in words for the model."""


@dataclass(frozen=True)
class ToolFormat:
    """A call is read as `opener`, what `read` takes, and `closer`.

    It is written as `head`, its arguments and `tail`; a reply's calls stand inside `section`.
    """

    name: str
    opener: str
    """A pattern for where a call starts."""
    closer: str
    read: Reader
    head: str
    tail: str
    arguments: Callable[[dict[str, Any]], str] = dump
    section: tuple[str, str] = ("", "")
    between: str = ""

    def parse(self, text: str, tools: Sequence[Tool], cut_off: bool = False) -> Parsed:
        """A reply that was `cut_off` keeps its whole calls and loses the one that it was in."""
        first = re.search(f"{re.escape(self.section[0]) or '(?!)'}|{self.opener}", text)
        if first is None:
            return Parsed(text, [])
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
        calls: list[ToolCall] = []
        try:
            for call in self._calls(text[first.start() :], schemas, cut_off):
                calls.append(call)
            if not calls:
                raise ValueError("it holds no call")
        except (ValueError, RecursionError) as error:
            if not cut_off:
                return Parsed(text, [], str(error))
        return Parsed(text[: first.start()].strip(), calls)

    def write(self, calls: Sequence[ToolCall]) -> str:
        bodies = (
            self._head(call.name, index) + self.arguments(call.arguments) + self.tail
            for index, call in enumerate(calls)
        )
        return self.section[0] + self.between.join(bodies) + self.section[1]

    def opening(self, name: str) -> str:
        """The start of a call to `name`, or to any tool if it is empty, for the model to finish."""
        head = self._head(name, 0) if name else self.head.partition("$name")[0]
        return self.section[0] + head.rstrip(" ")  # A space belongs to the token after it.

    def explain(self, tools: Sequence[Tool]) -> str:
        """What a template with tools would have said."""
        listed = "\n".join(dump(tool["function"]) for tool in tools)
        # A real name, because small models copy the example's.
        example = self.write([ToolCall(tools[0]["function"]["name"], {"parameter": "value"})])
        return f"You can call these tools:\n{listed}\n\nWrite a call like this:\n{example}"

    def correct(self, problem: str) -> str:
        return (
            f"Your tool call could not be read: {problem}. Nothing was run. "
            "Write it again, in the form that you were shown."
        )

    def _head(self, name: str, index: int) -> str:
        return self.head.replace("$index", str(index)).replace("$name", name)

    def _calls(self, rest: str, schemas: Schemas, cut_off: bool) -> Iterator[ToolCall]:
        while opener := re.search(self.opener, rest):
            calls, rest = self.read(rest[opener.end() :].lstrip(), schemas)
            rest = rest.lstrip()
            # Models often end the last call with their end token alone.
            if not rest.startswith(self.closer) and (rest or cut_off):
                raise ValueError(f"it goes on with {rest[:20]!r} where it should end")
            for call in calls:
                yield ToolCall(call.name, plain_json(call.arguments), call.id)


_DECODER = json.JSONDecoder(strict=False)  # Models put real newlines in strings.
_NAME = r"[\w.:/-]+"


def _json(text: str) -> tuple[Any, str]:
    """The value that `text` starts with. A closing tag inside one of its strings is text."""
    try:
        value, end = _DECODER.raw_decode(text)
    except ValueError:
        # A regular expression or a Windows path, with its backslashes not doubled.
        text = re.sub(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\', lambda m: m[1] or r"\\", text)
        try:
            value, end = _DECODER.raw_decode(text)
        except json.JSONDecodeError as error:
            raise ValueError(f"its JSON is not valid ({error})") from None
    return value, text[end:]


def _call(name: Any, arguments: Any, id_: Any = "") -> ToolCall:
    if not (isinstance(name, str) and re.fullmatch(_NAME, name)):
        raise ValueError("it names no tool")
    if isinstance(arguments, str):
        arguments, _ = _json(arguments.strip() or "{}")
    if not isinstance(arguments, dict | None):
        raise ValueError("its arguments are not a JSON object")
    return ToolCall(name, arguments or {}, id_ if re.fullmatch(_NAME, str(id_ or "")) else "")


def _read_objects(text: str, schemas: Schemas) -> tuple[list[ToolCall], str]:
    """`{"name": ..., "arguments": {...}}`, or a list of those."""
    value, rest = _json(text)
    objects = value if isinstance(value, list) else [value]
    if not all(isinstance(found, dict) for found in objects):
        raise ValueError("it is not a JSON object")
    return [_call(o.get("name"), o.get("arguments", o.get("parameters"))) for o in objects], rest


def _named(head: str) -> Reader:
    """A reader of `head`, a pattern with the groups `name` and perhaps `id`, and then JSON."""

    def read(text: str, schemas: Schemas) -> tuple[list[ToolCall], str]:
        found = re.match(head + r"\s*(?:```(?:json)?\s*)?", text)
        if found is None:
            raise ValueError("it names no tool")
        arguments, rest = _json(text[found.end() :])
        call = _call(found["name"], arguments, found.groupdict().get("id"))
        return [call], rest.lstrip().removeprefix("```")

    return read


def _tagged(head: str, parameter: str, end: str = "") -> Reader:
    """A reader of `head`, then of each `parameter` as a key and a value in bare text."""

    def read(text: str, schemas: Schemas) -> tuple[list[ToolCall], str]:
        found = re.match(head, text)
        if found is None:
            raise ValueError("it names no tool")
        name, rest, arguments = found[1], text[found.end() :].lstrip(), {}
        properties = schemas.get(name, {}).get("properties")
        while pair := re.match(parameter, rest, re.DOTALL):
            key = pair[1].strip()
            schema = properties.get(key) if isinstance(properties, dict) else None
            arguments[key], rest = _typed(pair[2], schema), rest[pair.end() :].lstrip()
        return [_call(name, arguments)], rest.removeprefix(end)

    return read


def _typed(text: str, schema: Any) -> Any:
    """Bare text does not say whether `007` is a number, so the tool's schema does."""
    kinds = _kinds(schema)
    word = text.strip()
    if "null" in kinds and word in ("null", "None"):
        return None
    if "string" in kinds or not kinds:
        return text
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(word, word))
    except ValueError:
        return text  # The tool can say better than we can what is wrong with it.


def _kinds(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    options = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(options, list):
        return [kind for option in options for kind in _kinds(option)]
    kind = schema.get("type", "object" if "$ref" in schema else [])
    return kind if isinstance(kind, list) else [kind]


def _pairs(form: str) -> Callable[[dict[str, Any]], str]:
    return lambda arguments: "".join(
        form.format(key, value if isinstance(value, str) else dump(value))
        for key, value in arguments.items()
    )


_read_mistral_named = _named(rf"(?P<name>{_NAME})(?:\[CALL_ID\](?P<id>\w+))?(?:\[ARGS\])?")


def _read_mistral(text: str, schemas: Schemas) -> tuple[list[ToolCall], str]:
    return (_read_objects if text.startswith("[") else _read_mistral_named)(text, schemas)


def _deepseek(words: str) -> str:
    """Its bars and low blocks only look like ASCII."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_BEGIN, _SEP, _END = map(_deepseek, ("tool call begin", "tool sep", "tool call end"))
_CALLS = _deepseek("tool calls begin"), _deepseek("tool calls end")
_read_deepseek = _named(rf"(?:function{_SEP}(?![\s{{]))?(?P<name>{_NAME})(?:{_SEP})?")

FORMATS = {
    form.name: form
    for form in (
        ToolFormat(
            "hermes",
            opener="<tool_call>",
            closer="</tool_call>",
            read=_read_objects,
            head='<tool_call>\n{"name": "$name", "arguments": ',
            tail="}\n</tool_call>",
            between="\n",
        ),
        ToolFormat(
            "qwen3_coder",
            opener="<tool_call>|(?=<function=)",
            closer="</tool_call>",
            read=_tagged(
                rf"<function=({_NAME})>",
                r"<parameter=([^>]+)>\n?(.*?)\n?(?:</parameter>|(?=<parameter=|</function>))",
                end="</function>",
            ),
            head="<tool_call>\n<function=$name>\n",
            arguments=_pairs("<parameter={}>\n{}\n</parameter>\n"),
            tail="</function>\n</tool_call>",
            between="\n",
        ),
        ToolFormat(
            "llama",
            # Without its tag, only an object with a call's own keys is one.
            opener=r'<\|python_tag\|>|(?=\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
            r'"name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)")',
            closer="",
            read=_read_objects,
            head='{"name": "$name", "parameters": ',
            tail="}",
            between="; ",
        ),
        ToolFormat(
            "mistral",
            opener=r"\[TOOL_CALLS\]",
            closer="",
            read=_read_mistral,
            head='{"name": "$name", "arguments": ',
            tail="}",
            section=("[TOOL_CALLS][", "]"),
            between=", ",
        ),
        ToolFormat(
            "mistral_v11",
            opener=r"\[TOOL_CALLS\]",
            closer="",
            read=_read_mistral,
            head="[TOOL_CALLS]$name",
            arguments=lambda arguments: "[ARGS]" + dump(arguments),
            tail="",
        ),
        ToolFormat(
            "deepseek",
            opener=_BEGIN,
            closer=_END,
            read=_read_deepseek,
            head=f"{_BEGIN}function{_SEP}$name\n```json\n",
            tail=f"\n```{_END}",
            section=_CALLS,
            between="\n",
        ),
        ToolFormat(
            "deepseek_v3_1",
            opener=_BEGIN,
            closer=_END,
            read=_read_deepseek,
            head=f"{_BEGIN}$name{_SEP}",
            tail=_END,
            section=_CALLS,
        ),
        ToolFormat(
            "glm",
            opener="<tool_call>",
            closer="</tool_call>",
            read=_tagged(
                rf"({_NAME})", r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>"
            ),
            head="<tool_call>$name",
            arguments=_pairs("<arg_key>{}</arg_key><arg_value>{}</arg_value>"),
            tail="</tool_call>",
        ),
        ToolFormat(
            "kimi",
            opener=r"<\|tool_call_begin\|>",
            closer="<|tool_call_end|>",
            read=_named(
                r"(?P<id>(?:functions\.)?(?P<name>[\w./-]+):\d+)\s*<\|tool_call_argument_begin\|>"
            ),
            head="<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",
            tail="<|tool_call_end|>",
            section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        ),
    )
}

ALIASES = {
    "qwen": "hermes",
    "llama3_json": "llama",
    "llama4_json": "llama",
    "deepseek_v3": "deepseek",
    "deepseek_v31": "deepseek_v3_1",
    "glm45": "glm",
    "glm47": "glm",
    "kimi_k2": "kimi",
}
"""The names that serving engines give the same formats."""
