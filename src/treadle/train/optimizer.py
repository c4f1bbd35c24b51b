"""AdamW in float32, whatever dtype the model runs in."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from treadle.core.errors import RunError
from treadle.train.settings import TrainSettings


class Optimizer:
    def __init__(self, parameters: Sequence[Tensor], settings: TrainSettings) -> None:
        # Most RL updates are too small for bfloat16 to hold, so such weights get a float32 master.
        self._masters = [p if p.dtype == torch.float32 else p.detach().float() for p in parameters]
        self._pairs = [(p, m) for p, m in zip(parameters, self._masters, strict=True) if p is not m]
        self._settings = settings
        self._adam = torch.optim.AdamW(
            self._masters, lr=settings.rate, weight_decay=settings.weight_decay, fused=True
        )

    def accumulate(self) -> None:
        """Call after each backward pass."""
        for parameter, master in self._pairs:
            if (gradient := parameter.grad) is not None:
                master.grad = (
                    gradient.float() if master.grad is None else master.grad.add_(gradient)
                )
                parameter.grad = None

    @torch.no_grad()
    def step(self) -> float:
        """Applies the gradient, and returns its norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self._masters, self._settings.max_grad_norm)
        if not norm.isfinite():
            raise RunError(
                "the gradient is not finite, so the step was not taken; "
                "check train.loss, train.advantage and train.learning_rate"
            )
        self._adam.step()
        self._adam.zero_grad()
        for parameter, master in self._pairs:
            parameter.copy_(master)
        return float(norm)

    def save(self, path: Path) -> None:
        masters = [master for _, master in self._pairs]
        torch.save({"adam": self._adam.state_dict()["state"], "masters": masters}, path)

    @torch.no_grad()
    def restore(self, path: Path) -> None:
        """Call after the weights are restored. The rates stay those of the config."""
        saved = torch.load(path, map_location="cpu", weights_only=True)
        self._adam.load_state_dict({**self._adam.state_dict(), "state": saved["adam"]})
        # A run that was saved in float32 has no masters: its weights serve.
        sources = saved["masters"] or [parameter for parameter, _ in self._pairs]
        for (_, master), source in zip(self._pairs, sources, strict=False):
            master.copy_(source)
