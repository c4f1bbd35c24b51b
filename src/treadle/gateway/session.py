"""An episode's conversation with the policy, as a tree of turns.

The invariant: a turn's prompt starts with its parent's prompt and sampled ids, exactly as they
were. A request that rewrites its history forks at the last turn that it still agrees with.
"""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from treadle.core.errors import ContextOverflow, EngineError
from treadle.core.hashing import derive_seed
from treadle.core.settings import Settings
from treadle.core.types import Message, Reply, Turn, lineage
from treadle.engines.base import Engine, Request, Sample
from treadle.tokens.codec import ChatCodec


class SamplingSettings(Settings):
    temperature: float = Field(1.0, ge=0)
    """0 is greedy, which suits evaluation only."""
    max_tokens: int = Field(512, gt=0)
    """New tokens in one turn."""
    max_context: int = Field(16384, gt=0)
    """Tokens in a whole conversation. The model's own limit also applies."""


@dataclass(frozen=True)
class Policy:
    """A model as a session sees it."""

    codec: ChatCodec
    engine: Engine
    stop_ids: frozenset[int]


class Session:
    def __init__(self, policy: Policy, sampling: SamplingSettings, seed: int) -> None:
        self.turns: list[Turn] = []
        self.fault: EngineError | None = None
        """The engine's last failure. It fails the episode even if the agent catches it."""
        self.waiting = 0
        """Calls that the engine has not answered."""
        self.engine_seconds = 0.0
        self._policy = policy
        self._sampling = sampling
        self._seed = seed
        self._calls = 0

    async def chat(self, messages: Sequence[Message]) -> Reply:
        """Samples the reply to a whole conversation. Raises `ContextOverflow` if it is full."""
        codec, engine = self._policy.codec, self._policy.engine
        messages = [_normalise(message) for message in messages]
        parent, new, prompt_ids = self._extend(messages)
        context = [
            token
            for index in lineage(self.turns, parent)
            for token in self.turns[index].prompt_ids + self.turns[index].sampled_ids
        ] + prompt_ids
        limit = min(self._sampling.max_context, engine.context_length)
        if len(context) >= limit:
            raise ContextOverflow(f"{len(context)} tokens leave no room in a context of {limit}")

        self._calls += 1
        sample = await self._generate(
            Request(
                prompt_ids=context,
                max_tokens=min(self._sampling.max_tokens, limit - len(context)),
                temperature=self._sampling.temperature,
                stop_ids=self._policy.stop_ids,
                seed=derive_seed(self._seed, self._calls),
            )
        )
        said = sample.ids[:-1] if sample.finish_reason == "stop" else sample.ids
        reply = Reply(codec.decode(said), sample.finish_reason)
        self.turns.append(
            Turn(
                parent=parent,
                messages=[*new, reply.message],
                prompt_ids=prompt_ids,
                sampled_ids=sample.ids,
                logprobs=sample.logprobs,
                policy_version=sample.policy_version,
                temperature=self._sampling.temperature,
                finish_reason=sample.finish_reason,
            )
        )
        return reply

    async def _generate(self, request: Request) -> Sample:
        self.waiting += 1
        started = time.monotonic()
        try:
            sample = await self._policy.engine.generate(request)
        except EngineError as error:
            self.fault = error
            raise
        self.waiting -= 1
        self.engine_seconds += time.monotonic() - started
        return sample

    def _extend(self, messages: list[Message]) -> tuple[int | None, list[Message], list[int]]:
        """The deepest turn that `messages` goes on from, with the messages and ids to add."""
        covered: dict[int | None, int] = {None: 0}
        for index, turn in enumerate(self.turns):
            start = covered.get(turn.parent)
            if start is not None and messages[start : start + len(turn.messages)] == turn.messages:
                covered[index] = start + len(turn.messages)
        # Of equal histories the newest wins: a client that retries goes on from its last reply.
        parent = max(reversed(covered), key=covered.__getitem__)
        if parent is not None:
            history, new = messages[: covered[parent]], messages[covered[parent] :]
            ids = self._policy.codec.bridge(history, self.turns[parent].sampled_ids[-1], new)
            if ids is not None:
                return parent, new, ids
        return None, messages, self._policy.codec.start(messages)


def _normalise(message: Message) -> Message:
    """A private copy, in which equal messages look the same however a client spelled them."""
    if not isinstance(message, dict) or "role" not in message:
        raise TypeError(f"a message is a dict with a role and content, not {message!r:.80}")
    content = message.get("content") or ""
    if not isinstance(content, str):
        if any(part.get("type") != "text" for part in content):
            raise TypeError("a message's content can only be text")
        content = "".join(part["text"] for part in content)
    fields = {key: copy.deepcopy(value) for key, value in message.items() if value}
    return {**fields, "content": content}
