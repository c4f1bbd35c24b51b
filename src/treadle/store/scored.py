"""A group as outside programs send and take it, which is Atropos's `ScoredData`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
from isal import isal_zlib
from pydantic import Field, FiniteFloat

from treadle.core.messages import to_wire
from treadle.core.types import (
    Group,
    Member,
    Message,
    Trajectory,
    Turn,
    Version,
    branches,
)

T = TypeVar("T")

MASKED = -100
"""In `masks`, a position that is not trained."""
NO_LOGPROB = 1.0
"""In `inference_logprobs`, the same."""
WINDOW_BITS = 9
"""For deflating. On lists of numbers, the smallest window is both quickest and tightest."""

Items: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
"""A list that is refused at its first bad item, however many it has."""


@dataclass
class ScoredData:
    """Lists run over sequences, then positions. An empty one means the same as None."""

    tokens: Items[Items[int]]
    masks: Items[Items[int]]
    scores: Items[FiniteFloat]
    advantages: Items[Items[FiniteFloat]] | None = None
    ref_logprobs: Items[Items[FiniteFloat]] | None = None
    messages: Items[Items[dict[str, Any]]] | None = None
    generation_params: dict[str, Any] | None = None
    inference_logprobs: Items[Items[FiniteFloat]] | None = None
    overrides: Items[dict[str, Any]] | None = None
    group_overrides: dict[str, Any] | None = None
    images: Any = None
    env_id: int | None = None
    distill_token_ids: Items[Items[Items[int]]] | None = None
    distill_logprobs: Items[Items[Items[FiniteFloat]]] | None = None


def encode(data: ScoredData) -> bytes:
    """With every key, which trainers count on. Given `data` itself, msgspec omits unset ones."""
    return msgspec.json.encode({field.name: getattr(data, field.name) for field in fields(data)})


def pack(data: ScoredData) -> bytes:
    """JSON, so that it is served without being parsed; deflated, which halves the time to sync."""
    return isal_zlib.compress(encode(data), 1, WINDOW_BITS)


def unpack(packed: bytes) -> bytes:
    return isal_zlib.decompress(packed)


def to_group(group: int, data: ScoredData, version: Version) -> Group:
    """Each sequence is a member."""
    members = [
        Member(score, score, score >= 1, [_trajectory(data, index, version)])
        for index, score in enumerate(data.scores)
    ]
    extra = {
        name: value
        for name, value in vars(data).items()
        if name not in ("tokens", "masks", "scores") and value not in (None, [], {})
    }
    return Group(group, None, members, version, exact=False, extra=extra)


def from_group(group: Group, sessions: Iterable[list[Turn]]) -> ScoredData:
    """Each trajectory is a sequence with its episode's score. `sessions` are the members'."""
    paths = [path for member in group.members for path in member.trajectories]
    logprobs = [_fill(p.logprobs, p.loss_mask, NO_LOGPROB) for p in paths if p.logprobs]
    images = [[image.url for image in path.images] for path in paths]
    return ScoredData(
        tokens=[path.tokens for path in paths],
        masks=[_fill(path.tokens, path.loss_mask, MASKED) for path in paths],
        scores=[member.score for member in group.members for _ in member.trajectories],
        messages=[chat for turns in sessions for chat in _chats(turns)] or None,
        inference_logprobs=logprobs if len(logprobs) == len(paths) else None,
        # Greedy sampling reports the logprobs of temperature 1, and a trainer divides by this.
        overrides=[{"temperature": (path.temperatures or [0])[-1] or 1.0} for path in paths],
        images=images if any(images) else None,
    )


def by_sequence(values: list[list[T]] | None, size: int) -> list[list[T]]:
    """All empty if any is left out, as Atropos's collector may: the rest cannot be placed."""
    return values if values and len(values) == size else [[]] * size


def has_any(field: Any) -> bool:
    """Whether an optional field says anything. Collectors send `[]`, or one for each sequence."""
    return any(field) if isinstance(field, list) else bool(field)


def _trajectory(data: ScoredData, index: int, version: Version) -> Trajectory:
    tokens = data.tokens[index]
    # Nothing comes before the first token, so no model has predicted it.
    mask = [int(at > 0 and label != MASKED) for at, label in enumerate(data.masks[index])]
    sent = by_sequence(data.inference_logprobs, len(data.tokens))[index]
    logprobs = _fill(sent, mask, 0.0) if len(sent) == len(tokens) else None
    if logprobs and max(logprobs) > 0:  # A placeholder, where a sampler's number should be.
        logprobs = None
    own = (data.overrides or [])[index : index + 1]
    places = *own, data.generation_params, data.group_overrides
    named = (place.get("temperature") for place in places if place)
    temperature = next((value for value in named if isinstance(value, int | float)), 1.0)
    return Trajectory(tokens, mask, logprobs, [temperature] * len(tokens), version)


def _chats(turns: list[Turn]) -> Iterator[list[Message]]:
    for branch in branches(turns):
        yield list(to_wire(message for index in branch for message in turns[index].messages))


def _fill(values: list[T], mask: list[int], filler: T) -> list[T]:
    return [value if trained else filler for value, trained in zip(values, mask, strict=True)]
