"""The training loop: collect, learn, save, evaluate.

The order within a step is what makes a crash harmless: update in memory, record the step as
unsaved, write its checkpoint, mark it done. Whatever is cut short, `recover` finds either a
checkpoint for the step or none, and the ledger follows the weights.
"""

import logging
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from statistics import fmean

from treadle.core.errors import RunError, TreadleError, describe
from treadle.core.progress import Progress
from treadle.core.types import EpisodeRecord, Group, Skip, Step
from treadle.rollout.evaluation import Evaluator, mean_metrics
from treadle.store.checkpoints import Checkpoints, fingerprint
from treadle.store.ledger import Ledger
from treadle.train.packing import Example
from treadle.train.publisher import Publisher
from treadle.train.settings import TrainSettings
from treadle.train.source import Source
from treadle.train.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass
class _Batch:
    """What was collected for one step."""

    groups: list[Group] = field(default_factory=list)
    examples: list[list[Example]] = field(default_factory=list)
    skipped: Counter[Skip] = field(default_factory=Counter)
    records: list[EpisodeRecord] = field(default_factory=list)
    """Skipped groups' too, or the logged reward would be that of mixed groups alone."""

    def metrics(self) -> dict[str, float]:
        means = mean_metrics(self.records)
        scored = [record for record in self.records if record.reward is not None]
        metrics = {f"episode/{name}": value for name, value in means.items() if name != "reward"}
        if scored:
            metrics |= {"reward": means["reward"], "pass_rate": fmean(r.passed for r in scored)}
        counts = {"groups": len(self.groups), "groups_skipped": self.skipped.total()}
        return {**metrics, **counts, "episodes": len(scored)}


@dataclass
class Loop:
    ledger: Ledger
    trainer: Trainer
    publisher: Publisher
    source: Source
    evaluator: Evaluator | None
    settings: TrainSettings
    progress: Progress
    last: Step | None
    """The newest step in the weights."""

    def __post_init__(self) -> None:
        self._checkpoints = Checkpoints(self.ledger.folder)
        self._numbers = {0: 0} | {step.version: step.number for step in self.ledger.steps()}
        self._saved = self._number

    @property
    def _number(self) -> int:
        return self.last.number if self.last else 0

    async def run(self) -> None:
        """The engine must already have the weights of `last`."""
        every = self.evaluator.settings.every if self.evaluator else None
        while self._number < self.settings.steps:
            if self._number == 0 or self._due(every or 0):
                await self._evaluate()
            if not await self._step():
                break
        await self._evaluate()
        self._prune()

    async def _step(self) -> bool:
        """False if every task is solved."""
        started = time.monotonic()
        async with self._saving_on_error():
            batch = await self._collect()
        if batch is None:
            return False
        self.progress.begin(f"step {self._number + 1} of {self.settings.steps}: learning")
        async with self.source.paused():
            step = await self._learn(batch, time.monotonic() - started)
        if self._due(self.settings.checkpoint_every):
            await self._save()
        self.progress.stepped(step)
        return True

    async def _collect(self) -> _Batch | None:
        """Collects until some group has something to teach. None if every task is solved."""
        settings, batch = self.settings, _Batch()
        activity = f"step {self._number + 1} of {settings.steps}: collecting"
        while not batch.groups:
            for group in await self.source.take(activity):
                self._admit(group, batch)
            idle = Counter({skip: n for skip, n in batch.skipped.items() if skip != Skip.STALE})
            if not batch.groups and idle.total() >= settings.max_skipped_groups:
                [(commonest, _)] = idle.most_common(1)
                passed = all(r.passed for r in batch.records if r.reward is not None)
                if self.last and commonest == Skip.NO_VARIANCE and passed:
                    log.warning("stopping early: %d groups in a row all passed", idle.total())
                    return None
                advice = self.source.advice[commonest]
                raise RunError(f"{idle.total()} groups in a row had nothing to teach: {advice}")
        return batch

    def _admit(self, group: Group, batch: _Batch) -> None:
        if self._number - self._numbers[group.policy_version] > self.settings.max_staleness:
            examples: list[Example] | Skip = Skip.STALE
        else:
            examples, records = self.source.lesson(group)
            batch.records += records
            self.progress.collected(group.task, records)
        if isinstance(examples, Skip):
            self.ledger.skip_group(group.id, examples)
            batch.skipped[examples] += 1
        else:
            batch.groups.append(group)
            batch.examples.append(examples)

    async def _learn(self, batch: _Batch, rollout_seconds: float) -> Step:
        metrics = batch.metrics() | {"time/rollout": rollout_seconds}
        metrics |= await self.trainer.step(batch.examples)
        chain = fingerprint(self.last.fingerprint if self.last else "", batch.groups)
        step = self.ledger.add_step(self.last, [g.id for g in batch.groups], chain, metrics)
        self.last, self._numbers[step.version] = step, step.number
        started = time.monotonic()
        async with self._saving_on_error():
            await self.publisher.publish(step.version)
        self.source.advance(step)
        step.metrics["time/publish"] = time.monotonic() - started
        return step

    @asynccontextmanager
    async def _saving_on_error(self) -> AsyncIterator[None]:
        """The steps so far are sound, whatever becomes of the servers or the environment."""
        try:
            yield
        except TreadleError:
            await self._save()
            raise

    async def _save(self) -> None:
        if self.last is None or self._saved == self._number:
            return
        started = time.monotonic()
        try:
            await self.trainer.model.call(self._checkpoints.save, self.last, self.trainer.save)
        except Exception as error:  # Each library has its own error for a full disk.
            raise RunError(
                f"cannot write {self._checkpoints.path(self.last)}: {describe(error)}"
            ) from error
        self.last.metrics["time/checkpoint"] = time.monotonic() - started
        self.ledger.mark_saved(self.last)
        self._saved = self._number
        self._prune()

    async def _evaluate(self) -> None:
        await self._save()  # A result should never outlive the weights that earned it.
        if self.evaluator and self.evaluator.due():
            await self.evaluator.evaluate(self._number)

    def _prune(self) -> None:
        self._checkpoints.remove(self._checkpoints.all()[: -self.settings.keep_checkpoints])

    def _due(self, every: int) -> bool:
        return every > 0 and self._number % every == 0
