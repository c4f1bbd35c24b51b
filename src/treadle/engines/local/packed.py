"""A second copy of a small model's matrices, laid out for a CPU to multiply a few rows by.

Otherwise each product rearranges its whole matrix first, which is a third of the time that
sampling a token takes.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear

_MAX_BYTES = 1 << 30
_MAX_ROWS = 64


class PackedWeights:
    def __init__(self, module: Any) -> None:
        self._copies: dict[Linear, tuple[int, Tensor]] = {}
        layers = [
            layer
            for name, layer in module.named_modules()
            if type(layer) is Linear and "lora_" not in name
        ]
        suits = module.device.type == "cpu" and module.dtype == torch.float32
        small = sum(layer.weight.nbytes for layer in layers) <= _MAX_BYTES
        if suits and small and torch.backends.mkldnn.is_available():
            for layer in layers:
                layer.forward = partial(self._forward, layer)  # type: ignore[method-assign]

    def forget_trained(self) -> None:
        """Call after an update. A fused optimiser does not count its changes to a tensor."""
        self._copies = {k: v for k, v in self._copies.items() if not k.weight.requires_grad}

    def _forward(self, layer: Linear, states: Tensor) -> Any:
        if not (torch.is_inference_mode_enabled() and 0 < states.shape[:-1].numel() <= _MAX_ROWS):
            return Linear.forward(layer, states)
        ops, weight = torch.ops.mkldnn, layer.weight
        if layer not in self._copies or self._copies[layer][0] != weight._version:
            self._copies[layer] = weight._version, ops._reorder_linear_weight(weight, _MAX_ROWS)
        return ops._linear_pointwise(states, self._copies[layer][1], layer.bias, "none", [], "")
