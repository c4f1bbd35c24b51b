"""The kernels for token trees against the dense result. Only a GPU compiles FlexAttention."""

import random
from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex

from treadle.model import flex
from treadle.model.attention import Options, Window
from treadle.model.tree import TreeKernel

WINDOWS = [None, Window(150, chunked=False), Window(300, chunked=True)]


def random_tree(seed, size):
    """Depths, ends, and which tokens are each one's ancestors."""
    rng, path, depths, ends = random.Random(seed), [], [], []
    ancestors = torch.zeros(size, size, dtype=torch.bool)
    for token in range(size):
        if rng.random() < 0.005:
            path = path[: rng.choice([0, rng.randint(0, len(path)), len(path) * 3 // 4])]
        depths.append(len(path))
        path.append(token)
        ends.append(0)
        ancestors[token, path] = True
        for index in path:
            ends[index] = token + 1
    return *torch.tensor([depths, ends], dtype=torch.int32), ancestors


def visible(depths, ancestors, window):
    if window is None:
        return ancestors
    if window.chunked:
        return ancestors & (depths[:, None] // window.size == depths // window.size)
    return ancestors & (depths[:, None] - depths < window.size)


def dense(mask, query, key, value, options):
    key, value = (
        states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value)
    )
    scores = torch.einsum("qhd,khd->hqk", query, key) * options.scale
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    weights = scores.exp() * mask
    sinks = 0 if options.sinks is None else options.sinks.exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / (weights.sum(-1, keepdim=True) + sinks), value)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("seed", range(4))
def test_flex_skips_only_hidden_tiles_and_leaves_unmasked_only_visible_ones(seed, window):
    (depths, ends, ancestors), skip = random_tree(seed, 1400), seed * 70
    rows = torch.arange(skip, 1400, dtype=torch.int32)
    starts = window.start(depths[rows]) if window else torch.zeros_like(rows)
    mask, expected = flex.block_mask(depths, ends, rows, starts), visible(depths, ancestors, window)

    def tiles(counts, columns):
        listed = torch.arange(columns.shape[-1]) < counts[..., None]
        chosen = torch.zeros_like(listed).scatter(-1, columns.long(), listed)[0, 0]
        return chosen.repeat_interleave(128, 0).repeat_interleave(128, 1)

    masked = tiles(mask.kv_num_blocks, mask.kv_indices)
    full = tiles(mask.full_kv_num_blocks, mask.full_kv_indices)
    queries, keys = map(torch.arange, full.shape)
    seen = full | masked & mask.mask_mod(0, 0, queries[:, None], keys)
    assert seen[: len(rows), :1400].equal(expected[skip:])
    assert not seen[:, 1400:].any()
    assert not (full & masked).any()
    needed = seen.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).any(3).any(1)
    assert (full | masked).sum() <= 1.25 * needed.sum() * 128**2


@pytest.mark.parametrize("kernel", ["blocks", pytest.param("flex", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_kernel_gives_the_dense_result_and_gradient(monkeypatch, kernel):
    if kernel == "flex":
        monkeypatch.setattr(flex, "suits", lambda *_: True)
        monkeypatch.setattr(flex, "_compiled", lambda: torch_flex.flex_attention)
        # It refuses a gradient on a CPU for the sake of its compiled form.
        monkeypatch.setattr(torch_flex, "_validate_device", lambda *_: None)
    torch.manual_seed(0)
    (depths, ends, ancestors), skip = random_tree(1, 600), 50
    shapes = (600 - skip, 4, 16), (600, 2, 16), (600, 2, 16), (4,)
    *states, sinks = (torch.randn(shape, requires_grad=True) for shape in shapes)
    attend = TreeKernel(depths, ends, skip)
    for options in (
        Options(0.3, WINDOWS[0]),
        Options(0.3, WINDOWS[1], sinks=sinks),
        Options(0.3, WINDOWS[2], softcap=1.5),
    ):
        mask = visible(depths, ancestors, options.window)[skip:]
        found, expected = (
            (out, *torch.autograd.grad(out.sin().sum(), [*states, sinks], materialize_grads=True))
            for out in (attend(*states, options), dense(mask, *states, options))
        )
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("heads", "widths", "window", "extra"),
    [
        ((9, 3), (64, 64), None, None),  # SmolLM2
        ((14, 2), (128, 128), None, None),  # Qwen2.5
        ((4, 4), (96, 96), None, None),  # Phi-3
        ((4, 4), (192, 128), None, None),  # DeepSeek
        ((8, 1), (64, 64), WINDOWS[1], "sinks"),  # gpt-oss
        ((4, 2), (256, 256), WINDOWS[1], "softcap"),  # Gemma 2
        ((5, 1), (128, 128), WINDOWS[2], None),  # Llama 4
    ],
)
def test_compiled_flex_gives_the_dense_result_at_every_length(dtype, heads, widths, window, extra):
    torch.compiler.reset()
    torch.manual_seed(0)
    # The first length gets a kernel of its own. The last has only one tile of queries.
    for seed, (size, skip) in enumerate([(600, 0), (1400, 0), (2100, 300), (900, 850)]):
        depths, ends, ancestors = (column.cuda() for column in random_tree(seed, size))
        shapes = [(size - skip, heads[0], widths[0]), *((size, heads[1], w) for w in widths)]
        inputs = [torch.randn(shape).to("cuda", dtype) for shape in (*shapes, heads[0])]
        mask, results = visible(depths, ancestors, window)[skip:], []
        for attend, its_dtype in (
            (TreeKernel(depths, ends, skip), dtype),
            (partial(dense, mask), torch.float64),
        ):
            *states, sinks = (t.detach().to(its_dtype).requires_grad_() for t in inputs)
            extras = {"sinks": {"sinks": sinks}, "softcap": {"softcap": 1.5}}.get(extra, {})
            out = attend(*states, Options(widths[0] ** -0.5, window, **extras))
            grads = torch.autograd.grad(out.sin().sum(), [*states, sinks], materialize_grads=True)
            results.append((out, *grads))
        tolerance = 1e-4 if dtype == torch.float32 else 2e-2
        for found, expected in zip(*results, strict=True):
            assert (found - expected).norm() <= tolerance * expected.norm(), (size, skip)
