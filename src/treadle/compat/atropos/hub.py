"""One trainer, its environments and the queue between them.

All that must outlive the process is in the ledger, and is read from there on each call: another
protocol may have opened a new generation meanwhile.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import msgspec
from isal import isal_zlib
from msgspec import Struct, field

from treadle.compat.atropos.batches import at_least, cut, exact_fit
from treadle.compat.atropos.wire import EnvRegistration, Invalid, Registration, check_group
from treadle.core.http import Refusal
from treadle.core.types import Skip, Version
from treadle.store.ledger import Ledger
from treadle.store.queue import Delivery, Queue, Receipt, Waiting
from treadle.store.scored import ScoredData, pack

log = logging.getLogger(__name__)

NAME = "atropos"
"""Of this protocol's note and deliveries in the ledger."""
SILENT_SECONDS = 60.0
"""A stock environment asks for its status ten times a second, and never says that it has gone."""
MIN_WEIGHT = 0.01
MAX_WARNINGS = 20


class _Env(Struct):
    settings: EnvRegistration
    name: str
    key: str | None
    connected: bool = True


class _State(Struct):
    registration: Registration | None = None
    started: bool = False
    """Whether the trainer has asked for a batch. Environments wait until then."""
    envs: list[_Env] = field(default_factory=list)
    max_token_len: int = -1
    """Outlives a reset, as in Atropos."""


class Hub:
    def __init__(self, ledger: Ledger, taken: Callable[[], bool] = lambda: False) -> None:
        """`taken` says whether slime has the queue."""
        if ledger.generation is None:
            ledger.open_generation({})
        self.ledger = ledger
        self._queue = Queue(ledger)
        self._taken = taken
        self._own_step: tuple[int, Version] | None = None
        """The step and version of `treadle train`, if that is the trainer."""
        self._arrived = asyncio.Event()
        self._heard = dict.fromkeys(range(len(self._state().envs)), time.monotonic())
        """When each environment last called."""
        self._sending: set[int] = set()
        self._warned: defaultdict[str, set[str]] = defaultdict(set)

    @property
    def registration(self) -> Registration | None:
        return self._state().registration

    @property
    def started(self) -> bool:
        return self._state().started

    @property
    def step(self) -> int:
        if self._own_step:
            return self._own_step[0]
        trainer = self.registration
        return trainer.starting_step + self._queue.deliveries(NAME) if trainer else 0

    def register(self, trainer: Registration) -> None:
        """Each rank of a trainer calls this, and the first one's settings hold."""
        self._refuse_if_training("take another trainer")
        if self._taken():
            raise Refusal(409, "slime has started here; use another server, or GET /reset_data")
        if (first := self.registration) is None:
            with self._change() as state:
                state.registration, state.max_token_len = trainer, trainer.max_token_len
        elif changed := [key for key, value in vars(trainer).items() if vars(first)[key] != value]:
            self.warn(
                "trainer",
                f"a trainer is registered already, so the new {', '.join(changed)} will be "
                "ignored; to start afresh, GET /reset_data and register again",
            )

    def train_here(self, trainer: Registration) -> None:
        """Makes this process the trainer, which takes its groups straight from the ledger."""
        self._own_step = trainer.starting_step, 0
        self._heard.clear()
        with self._change() as state:
            # Silent, not disconnected, so that one that returns gets its name and checkpoints.
            for env in state.envs:
                env.connected = True
            state.registration, state.max_token_len = trainer, trainer.max_token_len
            state.started = True

    def advance(self, step: int, version: Version) -> None:
        """Where the trainer in this process is. Groups are stamped with `version` on arrival."""
        self._own_step = step, version

    def reset(self) -> None:
        self._refuse_if_training("be reset")
        kept = _State(max_token_len=self._state().max_token_len)
        self.ledger.reset()
        self.ledger.set_note(NAME, kept)

    def info(self) -> dict[str, int]:
        state = self._state()
        size = state.registration.batch_size if state.registration else -1
        return {"batch_size": size, "max_token_len": state.max_token_len}

    def register_env(self, settings: EnvRegistration, key: str | None = None) -> dict[str, Any]:
        state = self._state()
        if not (state.started and (trainer := state.registration)):
            return {"status": "wait for trainer to start"}
        keys = [env.key for env in state.envs]
        env_id = keys.index(key) if key and key in keys else len(keys)
        if env_id == len(keys):
            with self._change() as state:
                state.envs.append(_Env(settings, self._name(settings, state), key))
        self._heard[env_id] = time.monotonic()
        if trainer.save_checkpoint_interval == 1 and not key:  # treadle's library sends a key.
            setting = "train.checkpoint_every" if self._own_step else "save_checkpoint_interval"
            self.warn(
                "checkpoints",
                f"{setting} is 1, at which an environment on atroposlib never saves a checkpoint; "
                "if it has state to keep, raise that or run it with `treadle atropos`",
            )
        return {
            "status": "success",
            "env_id": env_id,
            "wandb_name": state.envs[env_id].name,
            "checkpoint_dir": trainer.checkpoint_dir,
            "starting_step": self.step,
            "checkpoint_interval": trainer.save_checkpoint_interval,
            "num_steps": trainer.num_steps,
        }

    def disconnect_env(self, env_id: int) -> None:
        with self._change() as state:
            _find(state, env_id).connected = False

    def post(self, groups: Sequence[ScoredData], key: str | None = None) -> list[int | None]:
        """Stores all of them, or none.

        For each that had to wait for others, says how many sequences were then waiting.
        """
        state = self._state()
        for index, data in enumerate(groups):
            try:
                self._admit(data, state)
            except Invalid as error:
                raise Invalid((index, *error.place), error.problem) from None
        bodies, checksum = [pack(data) for data in groups], 0
        for body in bodies if key else ():
            checksum = isal_zlib.crc32(body, checksum)
        if key and (receipt := self._queue.receipt(key)):
            if receipt.checksum != checksum:
                raise Refusal(409, "this Idempotency-Key was used for other groups")
            return msgspec.json.decode(receipt.reply, type=list[int | None])
        with self.ledger.transaction():
            held = [self._store(*pair, state) for pair in zip(groups, bodies, strict=True)]
            if key:
                self._queue.add_receipt(key, Receipt(checksum, msgspec.json.encode(held)))
        self._arrived.set()
        self._arrived.clear()
        return held

    async def arrival(self) -> None:
        """Returns after the next post."""
        await self._arrived.wait()

    @contextmanager
    def batch(self, key: str | None) -> Iterator[list[int] | None]:
        """The groups for the registered trainer to be sent within the block, if there are enough.

        If the block fails or the process dies, they are offered again: to the same key if there
        was one, and otherwise to the next caller without.
        """
        self._refuse_if_training("hand out batches")
        if key:
            delivery = self._queue.find(NAME, key) or self._deliver(key)
            yield delivery.groups if delivery else None
            return
        unsent = (d for d in self._queue.unacknowledged(NAME) if d.id not in self._sending)
        if (delivery := next(unsent, None) or self._deliver(None)) is None:
            yield None
            return
        self._sending.add(delivery.id)
        try:
            yield delivery.groups
            self._queue.acknowledge(NAME, delivery.id)
        finally:
            self._sending.remove(delivery.id)

    def step_groups(self) -> list[int] | None:
        """For the trainer in this process, which needs no exact size. None if too few wait."""
        state = self._state()
        assert state.registration is not None
        size = state.registration.batch_size
        chosen = cut(self._waiting(state), size, self._minimums(state), at_least)
        return sorted(group.id for group in chosen) if chosen else None

    def supplies(self) -> tuple[int, list[str]]:
        """How many sequences wait, and the names of environments with a minimum that have none."""
        state = self._state()
        census = self._census(state)
        owed = {env_id for env_id, minimum in self._minimums(state).items() if minimum}
        absent = sorted(owed - {group.source for group, _ in census})
        sequences = sum(group.sequences * number for group, number in census)
        return sequences, [state.envs[env_id].name for env_id in absent]

    def wants_more(self) -> bool:
        """Whether a trainer has registered, and no choice of the waiting groups fills its batch."""
        state = self._state()
        trainer = state.registration
        return bool(trainer and not exact_fit(self._waiting(state), trainer.batch_size))

    def latest(self) -> int | None:
        return self._queue.latest()

    def status(self) -> dict[str, int]:
        groups = sum(number for _, number in self._census(self._state()))
        return {"current_step": self.step, "queue_size": groups}

    def env_status(self, env_id: int) -> dict[str, float]:
        """What an environment throttles itself by."""
        state = self._state()
        settings = _find(state, env_id).settings
        self._heard[env_id] = time.monotonic()
        live = self._live(state).values()
        sequences: Counter[int | None] = Counter()
        largest = 1
        for group, number in self._census(state):
            sequences[group.source] += group.sequences * number
            largest = max(largest, group.sequences)
        own = sequences.pop(env_id, 0)
        reserved: dict[int | None, int] = dict(self._minimums(state).items())
        others = sum(
            max(0, total + -total % largest - reserved.get(source, 0))
            for source, total in sequences.items()
        )
        demand = sum(map(_demand, live))
        return {
            "current_step": self.step,
            "queue_size": (own + others) // settings.group_size,
            "unallocated_fraction": 1 - min(1.0, sum(e.min_batch_allocation or 0 for e in live)),
            "self_queue_size": own // settings.group_size,
            "max_group_size": largest,
            "env_weight": max(MIN_WEIGHT, _demand(settings) / demand if demand > 0 else 0),
        }

    def warn(self, topic: str, message: str) -> None:
        """Once for each message, and only so many on a topic: clients repeat themselves."""
        if message not in (said := self._warned[topic]) and len(said) < MAX_WARNINGS:
            said.add(message)
            log.warning("%s", message)

    def _name(self, settings: EnvRegistration, state: _State) -> str:
        """A silent environment's name is free again: restarted, it finds its checkpoints by it."""
        live = self._live(state)
        taken = {env.name for id_, env in enumerate(state.envs) if id_ in live or not env.connected}
        names = (f"{settings.desired_name or 'env'}_{number}" for number in count())
        return next(name for name in names if name not in taken)

    def _admit(self, data: ScoredData, state: _State) -> None:
        check_group(data)
        size, trainer = len(data.tokens), state.registration
        if trainer and not self._own_step and size > trainer.batch_size:
            problem = f"{size} sequences can never be part of a batch of {trainer.batch_size}"
            raise Invalid(("tokens",), problem)

    def _store(self, data: ScoredData, body: bytes, state: _State) -> int | None:
        size, env_id = len(data.tokens), data.env_id
        version = self._own_step[1] if self._own_step else self.step
        if env_id is None or not 0 <= env_id < len(state.envs):
            self._queue.post(body, size, version, None)
            return None
        self._heard[env_id] = time.monotonic()
        whole = state.envs[env_id].settings.group_size
        short = size < whole and not self._own_step
        self._queue.post(body, size, version, env_id, held=short)
        if not short:
            return None
        held = self._queue.held(env_id)
        complete = exact_fit(held, whole) or []
        self._queue.release([group.id for group in complete])
        left = sum(group.sequences for group in held) - (whole if complete else 0)
        if left > whole and not complete:
            self.warn(
                "sizes",
                f"{state.envs[env_id].name} has groups of {size} sequences that stay buffered, "
                f"because none of its groups add up to its group_size, {whole}",
            )
        return left

    def _deliver(self, key: str | None) -> Delivery | None:
        state = self._state()
        assert state.registration is not None
        size = state.registration.batch_size
        if not state.started:
            with self._change() as state:
                state.started = True
        for odd in {group.sequences for group, _ in self._census(state) if size % group.sequences}:
            if odd < size:
                fate = f"wait until others complete a batch of {size}"
                self.warn("sizes", f"groups of {odd} sequences {fate}")
                continue
            self.warn("sizes", f"groups of {odd} sequences are skipped: a batch has only {size}")
            for group in [group for group in self._waiting(state) if group.sequences == odd]:
                self.ledger.skip_group(group.id, Skip.TOO_LARGE)
        batch = cut(self._waiting(state), size, self._minimums(state))
        return self._queue.deliver(NAME, [group.id for group in batch], key) if batch else None

    def _waiting(self, state: _State) -> Iterator[Waiting]:
        """What an environment that has gone left unfinished is held back no longer."""
        live = self._live(state)
        return (
            group for group in self._queue.waiting() if not (group.held and group.source in live)
        )

    def _census(self, state: _State) -> list[tuple[Waiting, int]]:
        live = self._live(state)
        return [
            (g, number) for g, number in self._queue.census() if not (g.held and g.source in live)
        ]

    def _live(self, state: _State) -> dict[int, EnvRegistration]:
        since = time.monotonic() - SILENT_SECONDS
        return {
            env_id: env.settings
            for env_id, env in enumerate(state.envs)
            if env.connected and self._heard.get(env_id, since) > since
        }

    def _minimums(self, state: _State) -> dict[int, int]:
        size = state.registration.batch_size if state.registration else 0
        live = self._live(state).items()
        return {env_id: int(size * (env.min_batch_allocation or 0)) for env_id, env in live}

    def _refuse_if_training(self, action: str) -> None:
        if self._own_step:
            raise Refusal(409, f"`treadle train` is the trainer here, so this cannot {action}")

    def _state(self) -> _State:
        return self.ledger.note(NAME, _State) or _State()

    @contextmanager
    def _change(self) -> Iterator[_State]:
        yield (state := self._state())
        self.ledger.set_note(NAME, state)


def _find(state: _State, env_id: int) -> _Env:
    if not 0 <= env_id < len(state.envs):
        raise Refusal(404, f"no environment has env_id {env_id}; call /register-env")
    return state.envs[env_id]


def _demand(env: EnvRegistration) -> float:
    return env.max_token_length * max(0.0, env.weight)
