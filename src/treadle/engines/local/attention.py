"""Runs a transformers model on a flat list of tokens, each attending to the keys that we choose.

Sampling and training both go through here. That is how each computes a shared prefix once, and
why their logprobs agree.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from treadle.core.errors import ModelError

IMPLEMENTATION = "treadle"

KeyStore: TypeAlias = Callable[[object, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a layer and its new keys and values; returns all those that blocks may index."""


@dataclass
class Block:
    """`B x Q` consecutive tokens of the flat list, as `B` rows that each see `K` keys."""

    keys: Tensor
    """[B, K] indices."""
    distance: Tensor
    """[B, Q, K] how far behind the query each key is; negative where it is hidden."""
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            visible = self.distance >= 0
            if window is not None:
                visible &= self.distance < window
            self._masks[window] = visible[:, None]
        return self._masks[window]


def forward(
    model: Callable[..., Any],
    inputs: Mapping[str, Any],
    blocks: Sequence[Block],
    wanted: Tensor,
    store: KeyStore | None = None,
) -> Tensor:
    """The logits, [len(wanted), vocabulary], that follow the tokens at the indices `wanted`."""
    output = model(
        **inputs,
        logits_to_keep=wanted,
        use_cache=False,
        treadle_blocks=blocks,
        treadle_store=store,
    )
    logits: Tensor = output.logits[0]
    return logits


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    treadle_blocks: Sequence[Block],
    treadle_store: KeyStore | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for option in ("softcap", "s_aux", "position_bias"):
        if options.get(option) is not None:
            raise ModelError(f"its attention uses {option}")
    # From here on: [tokens, heads, width].
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if treadle_store is not None:
        key, value = treadle_store(module, key, value)
    sizes = [block.distance.shape[0] * block.distance.shape[1] for block in treadle_blocks]
    outputs = []
    for block, queries in zip(treadle_blocks, query.split(sizes), strict=True):
        rows, flat = len(block.keys), block.keys.flatten()
        q, k, v = (
            states.unflatten(0, (rows, -1)).transpose(1, 2)
            for states in (queries, key.index_select(0, flat), value.index_select(0, flat))
        )
        if q.is_cuda:  # Its fused kernels take a mask or grouped heads, not both.
            k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], 1) for states in (k, v))
        output = scaled_dot_product_attention(
            q, k, v, block.mask(sliding_window), scale=scaling, enable_gqa=not q.is_cuda
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
