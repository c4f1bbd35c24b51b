"""One optimiser step, from examples to new weights."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from treadle.core.errors import RunError, describe
from treadle.core.types import Trajectory
from treadle.engines.local import attention
from treadle.engines.local.model import LocalModel
from treadle.store.checkpoints import OPTIMIZER_FILE
from treadle.train import weights
from treadle.train.objective import LossInputs, Objective, kl
from treadle.train.optimizer import Optimizer
from treadle.train.packing import Example, Pack, pack_groups
from treadle.train.settings import TrainSettings

_SOFTMAX_ROWS = 256


class Trainer:
    def __init__(
        self, model: LocalModel, tokenizer: Any, settings: TrainSettings, seed: int
    ) -> None:
        self.objective = Objective(settings)
        self.has_adapter = settings.lora is not None
        weights.make_trainable(model, settings.lora, seed)
        trainable = {name: p for name, p in model.module.named_parameters() if p.requires_grad}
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
        return list(pack_groups(groups, self._settings.tokens_per_pass))

    def _backward(self, pack: Pack, step_tokens: int) -> dict[str, Tensor]:
        """One pass. Returns what to log, by token."""
        settings, logged = self._settings, {}
        if settings.kl:  # First, while no activations are held.
            with torch.no_grad():
                reference, _ = self._logprobs(pack, self._starting_model)
        logprobs, entropy = self._logprobs(pack, self.model.module)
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
            logprobs, _ = self._logprobs(pack, self.model.module)
        return (logprobs - self.model.tensor(pack.sampler_logprobs, torch.float32)).abs()

    def _logprobs(self, pack: Pack, module: Callable[..., Any]) -> tuple[Tensor, Tensor]:
        """Each trained token's logprob and entropy, at the temperature that sampled it."""
        tensor = self.model.tensor
        blocks = pack.blocks(self.model.device)
        inputs = self.model.inputs(pack.ids, pack.positions)
        logits = attention.forward(module, inputs, blocks, tensor(pack.sources))
        columns = logits, tensor(pack.labels), tensor(pack.temperatures, torch.float32)
        # Recomputed in the backward pass, a few rows at a time: each copy is vocabulary-wide.
        parts = [
            checkpoint(_softmax, *rows, use_reentrant=False)
            for rows in zip(*(column.split(_SOFTMAX_ROWS) for column in columns), strict=True)
        ]
        logprobs, entropy = (torch.cat(column) for column in zip(*parts, strict=True))
        return logprobs, entropy

    def _starting_model(self, **inputs: Any) -> Any:
        return functional_call(self.model.module, self._start, (), inputs)


def _softmax(logits: Tensor, labels: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
    logprobs = (logits.float() / temperatures[:, None]).log_softmax(-1)
    return logprobs.gather(-1, labels[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)
