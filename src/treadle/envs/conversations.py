"""Conversations from a JSON Lines file, to imitate in a supervised warm-up."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from treadle.agents.episode import Episode
from treadle.core.errors import ConfigError, RequestError
from treadle.core.hashing import digest
from treadle.core.messages import read_messages, read_tools
from treadle.core.types import Message, Task, Tool
from treadle.envs.base import Env
from treadle.envs.datasets.table import Row
from treadle.envs.datasets.text import read_lines
from treadle.gateway.tree import same_message

LIMIT_MB = 1024


class _Line(Struct):
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None


class Conversations(Env):
    """The reward is the share of the file's replies that the model gives word for word."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def tasks(self) -> Iterator[Task]:
        seen = set()
        if self._path.is_file() and self._path.stat().st_size > LIMIT_MB << 20:
            raise ConfigError(f"{self._path} is larger than the limit of {LIMIT_MB} MiB")
        for line, row in read_lines(self._path):
            where = f"{self._path}, line {line.number}"
            try:
                messages, tools = _read(row)
            except (msgspec.ValidationError, RequestError, RecursionError) as error:
                raise ConfigError(f"{where}: {error}") from error
            roles = [message["role"] for message in messages]
            if "assistant" not in roles or "user" not in roles[: roles.index("assistant")]:
                raise ConfigError(f"{where}: needs a user's message, then an assistant's")
            # A repeated line is one task, so that it cannot fall on both sides of the split.
            if (name := digest(messages, *tools)[:16]) not in seen:
                seen.add(name)
                yield Task(name, messages[roles.index("user")]["content"], (messages, tools))

    async def run(self, task: Task, episode: Episode) -> float:
        messages, tools = task.data
        matches = [
            same_message((await episode.chat(messages[:index], tools)).message, message)
            for index, message in enumerate(messages)
            if message["role"] == "assistant"
        ]
        return sum(matches) / len(matches)

    def demonstrate(self, task: Task) -> Sequence[Message]:
        return [message for message in task.data[0] if message["role"] == "assistant"]


def _read(row: Row) -> tuple[list[Message], list[Tool]]:
    found = msgspec.convert(row, _Line)
    for index, message in enumerate(found.messages):
        # A misspelt key would otherwise teach the model to say nothing.
        if not ("content" in message or message.get("tool_calls")):
            raise RequestError(f"messages[{index}] has no content")
    return read_messages(found.messages), read_tools(found.tools)
