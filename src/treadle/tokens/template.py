"""Renders any conversation with any chat template, and never lets a message vanish.

Templates differ in what they accept, and many drop what they do not understand. So each is first
asked what it can show; what it cannot is rewritten as the plain text of turns that it can.
"""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from treadle.core.errors import ModelError, describe
from treadle.core.hashing import digest
from treadle.core.messages import calls_in, read_tools, to_wire
from treadle.core.types import Message, Reply, Tool, ToolCall
from treadle.tokens.reasoning import TAGS
from treadle.tokens.tools import FORMATS, ToolFormat
from treadle.tokens.vision import Vision

# Letters and digits pass through any template filter unchanged.
NONCE = secrets.token_hex(8)
_REPLY, _THOUGHT = f"reply{NONCE}", f"thought{NONCE}"
IMAGE = f"image{NONCE}"
"""Where a message's text has an image."""
_TAG = re.compile(rf"message{NONCE}x\d+x")


class Prompt(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    options: Mapping[str, Any] = {}


def _say(role: str, content: str = "?") -> Message:
    return {"role": role, "content": content}


_PROBE = ToolCall("probe", {"text": "x"}, "functions.probe:0")
_PROBE_TOOLS = read_tools(
    [
        {
            "function": {
                "name": _PROBE.name,
                "description": NONCE,
                "parameters": {
                    "type": "object",
                    "properties": {"text": {"type": "string", "description": "?"}},
                    "required": ["text"],
                },
            }
        }
    ]
)


class Template:
    def __init__(
        self, tokenizer: Any, tool_format: str = "auto", vision: Vision | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._vision = vision
        self.source = str(tokenizer.chat_template)
        self.words = frozenset(re.findall(r"\w+", self.source))
        """Among them is every variable that the template reads."""
        # How the template wants messages spelt. Each probe is spelt as the earlier ones found.
        self._as_parts = self._arguments_as_text = False
        self._short_ids = "[TOOL_CALLS]" in self.source
        self._as_parts = NONCE not in self._try([_say("user", NONCE)])
        self._has_system = NONCE in self._try([_say("system", NONCE), _say("user")])

        candidates = list(FORMATS.values()) if tool_format == "auto" else [FORMATS[tool_format]]
        own = self._own_format(candidates)
        # DeepSeek's first templates write a call only in a case that can no longer be given.
        tokens = " ".join(token for token in tokenizer.get_added_vocab() if token in self.source)
        named = (form for form in candidates if re.search(form.opener, tokens))
        self.tool_format = own or next(named, candidates[0])
        result = _say("tool", _REPLY) | {"tool_call_id": _PROBE.id, "name": _PROBE.name}
        answered = self._try([_say("user"), _say("assistant"), result], _PROBE_TOOLS)
        listing = self._try([_say("user")], _PROBE_TOOLS)
        self._writes_calls = own is not None
        self._shows_results = own is not None and _REPLY in answered
        # A list that asks for calls in a form that we cannot read would be worse than none.
        readable = own is not None or re.search(self.tool_format.opener, listing) is not None
        self.lists_tools = readable and NONCE in listing

    def accepts(self, option: str, value: Any) -> bool:
        return bool(self._try([_say("user")], options={option: value}))

    def render(self, prompt: Prompt) -> str:
        """A whole conversation, up to the opening of the next reply."""
        return self._render(prompt, 0)

    @staticmethod
    def window(prompt: Prompt, new: int) -> tuple[Prompt, int]:
        """Just enough to render the messages from `new` on, and where they now start.

        The reply before them becomes a marker, and the cost does not grow with the history.
        """
        old = prompt.messages[:new]
        asked = next((message for message in reversed(old) if _role(message) == "user"), None)
        before = [*_leading_system(old), asked or _say("user"), _say("assistant", _REPLY)]
        return prompt._replace(messages=[*before, *prompt.messages[new:]]), len(before)

    def after_reply(self, window: Prompt, start: int) -> str | None:
        """What follows the marker, or None if the template does not put the new messages there."""
        with suppress(ModelError):
            return self._render(window, start)
        return None

    def drops_reasoning(self, window: Prompt, start: int) -> bool:
        """Whether the new messages make the template forget the reasoning before them."""
        messages = list(window.messages)
        messages[start - 1] = messages[start - 1] | {"reasoning_content": _THOUGHT}
        adapted = self._adapt(window._replace(messages=messages), plain=False)
        return _THOUGHT not in self._try(adapted, window.tools, window.options)

    def closing(self) -> str:
        """What follows a conversation's last reply."""
        exchange = [_say("user"), _say("assistant", _REPLY)]
        return self._try(exchange, open_reply=False).partition(_REPLY)[2]

    def write(self, message: Message, opened: str = "") -> str:
        """An assistant's message as the model would write it after a prompt that `opened` a tag."""
        text, calls = message["content"], calls_in(message)
        if calls:
            text = "\n".join(filter(None, [text, self.tool_format.write(calls)]))
        reasoning = message.get("reasoning_content", "")
        if not (reasoning or opened):
            return str(text)
        opener = opened or next((tag for tag in TAGS if tag in self.source), "<think>")
        start = "" if opened else opener + "\n"
        return f"{start}{reasoning}\n{TAGS[opener]}\n\n{text}"

    def _render(self, prompt: Prompt, start: int) -> str:
        """Trusts a rendering only if a tag put in place of each message comes out of it."""
        tags = {
            index: f"message{NONCE}x{index}x"
            for index, message in enumerate(prompt.messages)
            if index >= start and message["role"] != "assistant"
        }
        tagged = [
            m | {"content": tags[n]} if n in tags else m for n, m in enumerate(prompt.messages)
        ]

        def render(messages: Sequence[Message], demote: bool, plain: bool) -> str:
            messages = _demote(messages) if demote else messages
            adapted = self._adapt(prompt._replace(messages=messages), plain)
            tools = prompt.tools if self.lists_tools and not plain else ()
            text = self._apply(adapted, tools, prompt.options, True)
            if start and text.count(_REPLY) != 1:
                return ""
            return text.partition(_REPLY)[2] if start else text

        images = sum(message["content"].count(IMAGE) for message in prompt.messages[start:])
        placeholder = self._vision.token if self._vision and images else IMAGE
        problem = "it shows nothing after a reply"
        # Each try rewrites more than the last.
        for demote, plain in ((False, False), (True, False), (True, True)):
            try:
                shown = set(_TAG.findall(render(tagged, demote, plain)))
                if lost := [index for index, tag in tags.items() if tag not in shown]:
                    problem = f"it drops a {prompt.messages[lost[0]]['role']!r} message"
                elif text := render(prompt.messages, demote, plain):
                    if text.count(placeholder) == images:
                        return text
                    problem = "it drops an image"
            except Exception as error:
                problem = describe(error)
        raise ModelError(f"the chat template cannot show this conversation: {problem}")

    def _adapt(self, prompt: Prompt, plain: bool) -> list[Message]:
        """`plain` leaves a user and an assistant who take turns, which every template can show."""
        leading = _leading_system(prompt.messages)
        system = [message["content"] for message in leading]
        if prompt.tools and (plain or not self.lists_tools):
            system.append(self.tool_format.explain(prompt.tools))
        messages = list(self._rewrite(prompt.messages[len(leading) :], plain))
        if system and self._has_system:
            messages.insert(0, _say("system", "\n\n".join(system)))
        elif system:
            first = (
                [messages.pop(0)["content"]] if messages and _role(messages[0]) == "user" else []
            )
            messages.insert(0, _say("user", "\n\n".join(system + first)))
        return _alternate(messages) if plain else messages

    def _rewrite(self, messages: Sequence[Message], plain: bool) -> Iterator[Message]:
        for role, run in groupby(messages, _role):
            if role == "tool" and (plain or not self._shows_results):
                results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
                yield _say("user", "\n".join(results))
            elif role == "assistant" and (plain or not self._writes_calls):
                for message in run:
                    written = self.write(message | {"reasoning_content": ""})
                    rest = {key: value for key, value in message.items() if key != "tool_calls"}
                    yield rest | {"content": written}
            else:
                yield from run

    def _own_format(self, candidates: Sequence[ToolFormat]) -> ToolFormat | None:
        """The format that reads back a call as the template writes it.

        Also settles whether the template wants a call's arguments as JSON text.
        """
        exchange = [_say("user", _REPLY), Reply("", "stop", tool_calls=[_PROBE]).message]
        for as_text in (False, True):
            self._arguments_as_text = as_text
            text = self._try(exchange, _PROBE_TOOLS, open_reply=False).partition(_REPLY)[2]
            readers = [
                form
                for form in candidates
                if [(c.name, c.arguments) for c in form.parse(text, _PROBE_TOOLS, True).calls[:1]]
                == [(_PROBE.name, _PROBE.arguments)]
            ]
            # Several may read it. The one with the longest opening in it also writes it.
            written = "".join(text.split())
            openings = {form: "".join(form.opening(_PROBE.name).split()) for form in readers}
            fits = [form for form in readers if openings[form] in written or len(candidates) == 1]
            if fits:
                return max(fits, key=lambda form: len(openings[form]))
        self._arguments_as_text = False
        return None

    def _try(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] = {},
        open_reply: bool = True,
    ) -> str:
        """Empty if the template raises, which is how templates refuse."""
        try:
            return self._apply(messages, tools, options, open_reply)
        except Exception:
            return ""

    def _apply(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        options: Mapping[str, Any],
        open_reply: bool,
    ) -> str:
        spelt = to_wire(messages) if self._arguments_as_text else messages
        text = self._tokenizer.apply_chat_template(
            [self._spell(message) for message in spelt],
            tools=list(tools) or None,
            tokenize=False,
            add_generation_prompt=open_reply,
            **options,
        )
        return str(text)

    def _spell(self, message: Message) -> Message:
        message = dict(message)
        if IMAGE in message["content"]:
            message["content"] = [
                {"type": "image"} if piece == IMAGE else {"type": "text", "text": piece}
                for piece in filter(None, re.split(f"({IMAGE})", message["content"]))
            ]
        elif self._as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self._short_ids and message["role"] == "tool":
            message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
        if self._short_ids and "tool_calls" in message:
            message["tool_calls"] = [c | {"id": _short_id(c["id"])} for c in message["tool_calls"]]
        return message


def _leading_system(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: _role(message) == "system", messages))


def _demote(messages: Sequence[Message]) -> list[Message]:
    """Many templates take a system message at the start alone, so a later one becomes a user's."""
    leading = _leading_system(messages)
    rest = messages[len(leading) :]
    return leading + [m | {"role": "user"} if _role(m) == "system" else m for m in rest]


def _alternate(messages: Sequence[Message]) -> list[Message]:
    """The strictest templates want the user first, no role twice in a row, and no empty turn."""
    turns = [
        _say(role, "\n\n".join(message["content"] for message in run) or " ")
        for role, run in groupby(messages, _role)
    ]
    first = int(_role(turns[0]) == "system")
    if [_role(turn) for turn in turns[first : first + 1]] != ["user"]:
        turns.insert(first, _say("user", " "))
    return turns


def _role(message: Message) -> str:
    return str(message["role"])


def _short_id(id_: str) -> str:
    """Mistral's templates accept nine letters and digits, and nothing else."""
    return id_ if re.fullmatch(r"[A-Za-z0-9]{9}", id_) else digest(id_)[:9]
