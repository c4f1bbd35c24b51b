"""One optimiser step, from examples to new weights."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.func import functional_call

from treadle.core.errors import RunError, describe
from treadle.core.types import Trajectory
from treadle.engines.local.model import LocalModel
from treadle.store.checkpoints import OPTIMIZER_FILE
from treadle.train import weights
from treadle.train.objective import LossInputs, Objective, kl
from treadle.train.optimizer import Optimizer
from treadle.train.packing import Example, Pack, pack_groups, pack_plainly
from treadle.train.scoring import Scorer
from treadle.train.settings import TrainSettings

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self, model: LocalModel, tokenizer: Any, settings: TrainSettings, seed: int
    ) -> None:
        self.objective = Objective(settings)
        self.has_adapter = settings.lora is not None
        weights.make_trainable(model, settings.lora, seed)
        if model.inexact:
            log.warning("training on plain sequences, with no shared prefix: %s", model.inexact)
        self._scorer = Scorer(model)
        trainable = {name: p for name, p in self._scorer.named_parameters() if p.requires_grad}
        self.model = model
        self.tokenizer = tokenizer
        self._settings = settings
        self._optimizer = Optimizer(list(trainable.values()), settings)
        self._start = {n: p.detach().clone() for n, p in trainable.items()} if settings.kl else {}

    async def step(self, groups: Sequence[Sequence[Example]]) -> dict[str, float]:
        started = time.monotonic()
        try:
            metrics = await self.accumulate(groups)
            accumulated = time.monotonic()
            metrics["grad_norm"] = await self.model.call(self._optimizer.step)
        except torch.OutOfMemoryError as error:
            raise RunError(f"lower train.tokens_per_pass: {describe(error)}") from error
        metrics["time/gradient"] = accumulated - started
        metrics["time/optimizer"] = time.monotonic() - accumulated
        return metrics

    async def accumulate(self, groups: Sequence[Sequence[Example]]) -> dict[str, float]:
        """Adds up the gradient of the mean loss over every trained token of the step."""
        packs = [pack for pack in await self.model.call(self._packs, groups) if pack.labels]
        tokens = sum(len(pack.labels) for pack in packs)
        values: dict[str, list[Tensor]] = defaultdict(list)
        for pack in packs:
            for name, value in (await self.model.call(self._backward, pack, tokens)).items():
                values[name].append(value)
        joined = {name: torch.cat(parts) for name, parts in values.items()}
        metrics = {name: float(value.mean()) for name, value in joined.items() if len(value)}
        if "logprob_gap" in metrics:
            metrics["logprob_gap_max"] = float(joined["logprob_gap"].max())
        computed = sum(len(pack.ids) for pack in packs)
        return {**metrics, "trained_tokens": tokens, "computed_tokens": computed}

    def save(self, folder: Path) -> None:
        weights.save_weights(self.model, self.tokenizer, folder)
        self._optimizer.save(folder / OPTIMIZER_FILE)

    async def export(self, folder: Path) -> None:
        """Writes the weights alone, for a server to load."""
        await self.model.call(weights.save_weights, self.model, self.tokenizer, folder)

    async def logprob_gap(self, paths: Sequence[Trajectory], adapter: bool = True) -> float:
        """How far the sampler's logprobs are from ours, on average. It changes nothing."""
        packs = await self.model.call(self._packs, [[Example(path, 0.0) for path in paths]])
        gaps = [await self.model.call(self._gaps, pack, adapter) for pack in packs]
        return float(torch.cat(gaps).mean())

    def restore(self, folder: Path) -> None:
        weights.restore_weights(self.model, folder)
        self._optimizer.restore(folder / OPTIMIZER_FILE)

    def _packs(self, groups: Sequence[Sequence[Example]]) -> list[Pack]:
        def seen(example: Example) -> Example:
            path = example.trajectory
            tokens = self.model.look(path.tokens, path.images)
            return example._replace(trajectory=replace(path, tokens=tokens))

        groups = [list(map(seen, group)) for group in groups]
        if self.model.inexact:
            return list(pack_plainly(groups))
        return list(pack_groups(groups, self._settings.tokens_per_pass))

    def _backward(self, pack: Pack, step_tokens: int) -> dict[str, Tensor]:
        """One pass. Returns what to log, by token."""
        settings, logged = self._settings, {}
        if settings.kl:  # First, while no activations are held.
            with torch.no_grad():
                reference, _ = functional_call(self._scorer, self._start, (pack,))
        logprobs, entropy = self._scorer(pack)
        given = self.model.tensor(pack.sampler_logprobs, torch.float32)
        sampler = torch.where(given.isnan(), logprobs.detach(), given)
        advantages = self.model.tensor(pack.advantages, torch.float32)

        losses = self.objective.loss(LossInputs(logprobs, sampler, advantages, entropy))
        if settings.kl:
            logged["kl"] = kl(logprobs, reference)
            losses = losses + settings.kl * logged["kl"]
        (losses.sum() / step_tokens).backward()
        self._optimizer.accumulate()

        gap = (logprobs - sampler)[~given.isnan()]
        clipped = (gap.exp() < 1 - settings.clip_low) | (gap.exp() > 1 + settings.clip_high)
        logged |= {"loss": losses, "entropy": entropy, "logprob_gap": gap.abs(), "clipped": clipped}
        return {name: value.detach().float() for name, value in logged.items()}

    @torch.no_grad()
    def _gaps(self, pack: Pack, adapter: bool) -> Tensor:
        with nullcontext() if adapter else self.model.module.disable_adapter():
            logprobs, _ = self._scorer(pack)
        return (logprobs - self.model.tensor(pack.sampler_logprobs, torch.float32)).abs()
