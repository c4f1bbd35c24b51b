"""Conversations from a JSON Lines file, to imitate in a supervised warm-up."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from treadle.agents.episode import Episode
from treadle.core.errors import ConfigError
from treadle.core.files import read_text
from treadle.core.hashing import digest
from treadle.core.types import Message, Task
from treadle.envs.base import Env

LIMIT_MB = 1024
_ROLES = ("system", "user", "assistant", "tool")


class _Message(Struct, forbid_unknown_fields=True):
    role: str
    content: str

    def __post_init__(self) -> None:
        self.role = self.role.strip().lower()
        if self.role not in _ROLES:
            raise ValueError(f"the role {self.role!r} is not one of {', '.join(_ROLES)}")


class _Line(Struct):
    messages: list[_Message]


class Conversations(Env):
    """The reward is the share of the file's replies that the model gives word for word."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def tasks(self) -> Iterator[Task]:
        seen = set()
        for number, line in enumerate(read_text(self._path, ConfigError, LIMIT_MB).split("\n"), 1):
            if not line.strip():
                continue
            try:
                messages = msgspec.to_builtins(msgspec.json.decode(line, type=_Line).messages)
            except (msgspec.DecodeError, RecursionError) as error:
                raise ConfigError(f"{self._path}, line {number}: {error}") from error
            roles = [message["role"] for message in messages]
            if "assistant" not in roles or "user" not in roles[: roles.index("assistant")]:
                raise ConfigError(
                    f"{self._path}, line {number}: needs a user's message, then an assistant's"
                )
            # A repeated line is one task, so that it cannot fall on both sides of the split.
            if (name := digest(messages)[:16]) not in seen:
                seen.add(name)
                yield Task(name, messages[roles.index("user")]["content"], messages)

    async def run(self, task: Task, episode: Episode) -> float:
        history: list[Message] = []
        matches = []
        for message in task.data:
            if message["role"] == "assistant":
                reply = await episode.chat(history)
                matches.append(reply.text.strip() == message["content"].strip())
            history.append(message)
        return sum(matches) / len(matches)

    def demonstrate(self, task: Task) -> Sequence[str]:
        return [message["content"] for message in task.data if message["role"] == "assistant"]
