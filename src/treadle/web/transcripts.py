"""Messages in the one shape that the page draws, be they treadle's own or posted."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from treadle.core.errors import RequestError
from treadle.core.files import storable
from treadle.core.messages import calls_in, pieces, read_messages
from treadle.core.types import Message, Turn, branches


class Call(Struct, frozen=True):
    name: str
    arguments: list[tuple[str, str]]


class Entry(Struct, frozen=True, omit_defaults=True):
    role: str
    pieces: list[str]
    """Text and images by turns. An image is its hash, or a data URL if it was posted."""
    name: str = ""
    reasoning: str = ""
    calls: list[Call] = []
    hidden: bool = False
    """The model saw it, and the client did not."""
    tokens: int | None = None
    """How many were sampled, if this is a reply and not an example of one."""
    cut_off: bool = False


def of_turns(turns: Sequence[Turn]) -> list[list[Entry]]:
    """One transcript for each branch of the session."""
    return [[e for n in branch for e in _entries(turns[n])] for branch in branches(turns)]


def of_posted(messages: list[dict[str, Any]]) -> list[Entry]:
    """Atropos lets an environment post any role and content, so what can't be read is shown raw."""
    entries: list[Entry] = []
    for message in messages:
        try:
            entries += map(_entry, read_messages([message]))
        except RequestError:
            role, content = _text(message.get("role", "?")), _text(message.get("content", message))
            entries.append(Entry(role, [content]))
    return entries


def _entries(turn: Turn) -> list[Entry]:
    *given, reply = turn.messages
    cut_off = turn.finish_reason == "length"
    return [*map(_entry, given), _entry(reply, tokens=len(turn.sampled_ids), cut_off=cut_off)]


def _entry(message: Message, **more: Any) -> Entry:
    calls = [
        Call(_text(call.name), [(_text(k), _text(v)) for k, v in call.arguments.items()])
        for call in calls_in(message)
    ]
    return Entry(
        role=message["role"],
        pieces=list(map(_text, pieces(message))),
        name=_text(message.get("name", "")),
        reasoning=_text(message.get("reasoning_content", "")),
        calls=calls,
        hidden=bool(message.get("hidden")),
        **more,
    )


def _text(value: Any) -> str:
    return storable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
