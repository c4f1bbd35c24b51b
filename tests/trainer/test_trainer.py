import asyncio
import random

import pytest
import torch
from msgspec.structs import replace

from helpers import MODEL, plain_logprobs, plain_model, save_tiny_model, write_files
from treadle.algorithms.example import Example
from treadle.core.errors import RunError
from treadle.core.types import Trajectory, trajectories
from treadle.engines.base import EngineSettings
from treadle.engines.local.engine import LocalEngine
from treadle.gateway.call import SamplingSettings
from treadle.gateway.policy import Policy
from treadle.gateway.session import Session
from treadle.model import attention
from treadle.model.local import LocalModel
from treadle.model.tree import TreeKernel
from treadle.trainer.packing import pack_groups
from treadle.trainer.scoring import Scorer
from treadle.trainer.settings import TrainSettings
from treadle.trainer.trainer import Trainer

FLOAT32 = EngineSettings(dtype="float32", cache_mb=256)


def random_groups(seed, prompt_length=300):
    """Groups with a shared prompt, and branches that overlap, repeat and contain each other."""
    rng, groups = random.Random(seed), []
    for _ in range(3):
        prompt = [5, 6, *(rng.randrange(256) for _ in range(prompt_length))]
        groups.append([])
        for _ in range(5):
            tail = [rng.randrange(2) for _ in range(rng.randint(1, 12))]
            mask = [0] * len(prompt) + [1] + [rng.randrange(2) for _ in tail[1:]]
            logprobs = [rng.uniform(-7, -5) * counted for counted in mask]
            path = Trajectory(prompt + tail, mask, logprobs, [0.8] * len(mask), 0)
            groups[-1].append(Example(path, rng.uniform(-1, 1)))
    return groups


def plain_gradient(module, groups):
    """GRPO written out the long way: one sequence at a time, with transformers' own attention."""
    examples = [example for group in groups for example in group]
    tokens = sum(sum(example.trajectory.loss_mask) for example in examples)
    for path, advantage, *_ in examples:
        logprobs = plain_logprobs(module, path.tokens, path.temperatures[0])
        ratio = (logprobs - torch.tensor(path.logprobs)).exp()[torch.tensor(path.loss_mask) == 1]
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
        (-gain.sum() / tokens).backward()
    return gradient(module)


def gradient(module):
    return torch.cat([p.grad.flatten().cpu() for p in module.parameters() if p.requires_grad])


def assert_same_gradient(found, expected):
    assert expected.norm() > 0
    assert (found - expected).norm() / expected.norm() < 1e-3


@pytest.mark.parametrize("budget", [1, 320, 400, 100_000])
@pytest.mark.parametrize("seed", range(2))
async def test_the_shared_prefix_gradient_is_the_plain_one_at_any_budget(model, tiny, budget, seed):
    groups = random_groups(seed)
    await Trainer(model, None, TrainSettings(lora=None, tokens_per_pass=budget), 0).accumulate(
        groups
    )
    assert_same_gradient(gradient(model.module), plain_gradient(plain_model(tiny), groups))


async def test_a_sliding_window_is_measured_along_each_branch(tmp_path):
    folder, groups = save_tiny_model(tmp_path, "mistral", sliding_window=8), random_groups(0)
    model = LocalModel(str(folder), FLOAT32)
    await Trainer(model, None, TrainSettings(lora=None), 0).accumulate(groups)
    assert_same_gradient(gradient(model.module), plain_gradient(plain_model(folder), groups))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {}), ("granite", {"logits_scaling": 3.0}), ("cohere", {"logit_scale": 0.5})],
)
async def test_logits_are_formed_in_pieces_and_for_trained_places_alone(
    tmp_path, monkeypatch, kind, options
):
    monkeypatch.setattr("treadle.trainer.scoring.ROWS", 7)
    folder, groups = save_tiny_model(tmp_path, kind, **options), random_groups(0, 1100)
    model, formed = LocalModel(str(folder), FLOAT32), []
    trainer = Trainer(model, None, TrainSettings(lora=None, tokens_per_pass=9999), 0)
    model.module.lm_head.register_forward_hook(lambda *a: formed.append(a[-1].shape[-2]))
    metrics = await trainer.accumulate(groups)
    assert max(formed) == 7
    assert sum(formed) < metrics["trained_tokens"] * 2
    assert_same_gradient(gradient(model.module), plain_gradient(plain_model(folder), groups))


def test_the_gradient_of_the_entropy_is_autograd_s(model):
    [pack] = pack_groups(random_groups(1, 5)[:1], 999)
    head, scorer = model.module.lm_head.weight, Scorer(model)
    inputs = model.inputs(pack.ids, pack.positions)
    layout = attention.Layout(TreeKernel(model.tensor(pack.depths), model.tensor(pack.ends)))
    logits = attention.forward(model.module, inputs, layout, model.tensor(pack.sources))
    odds = torch.distributions.Categorical(logits=logits / 0.8)
    expected = odds.log_prob(model.tensor(pack.labels)), odds.entropy()
    for mix in (lambda p, e: e.square().sum(), lambda p, e: (p * e).sum()):
        [found] = torch.autograd.grad(mix(*scorer(pack)), head)
        assert_same_gradient(found, *torch.autograd.grad(mix(*expected), head, retain_graph=True))


def test_what_a_pass_keeps_grows_with_its_length_and_not_the_square(model):
    def kept(length):
        path = Trajectory([5] * length, [0] * (length - 1) + [1], None, [1.0] * length, 0)
        [pack], sizes = pack_groups([[Example(path, 1.0)]], 1), {}

        def measure(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor):
            Scorer(model)(pack)
        return sum(sizes.values())

    assert kept(6000) < 3 * kept(2000)


@pytest.mark.parametrize("lora", [{"targets": ["q_proj"]}, None], ids=["lora", "full"])
async def test_a_prompt_is_computed_once_for_episodes_that_each_fill_a_pass(tiny, lora):
    """With a loss at the prompt's tokens too, on the entropy, and against reference weights."""
    groups = [
        [
            e._replace(trajectory=replace(e.trajectory, loss_mask=[1] * len(e.trajectory.tokens)))
            for e in group
        ]
        for group in random_groups(0, 100)
    ]
    groups[0] += groups.pop()  # Two prompts in one group.

    async def accumulate(budget):
        settings = TrainSettings(lora=lora, kl=0.5, tokens_per_pass=budget)
        trainer = Trainer(LocalModel(str(tiny), FLOAT32), None, settings, 0)
        torch.manual_seed(0)
        for weight in trainer.model.module.parameters():
            weight.data += 0.05 * weight.requires_grad * torch.randn_like(weight)
        return await trainer.accumulate(groups, 0.3), gradient(trainer.model.module)

    (found, ours), (expected, whole) = await accumulate(1), await accumulate(9999)
    assert found.pop("computed_tokens") < expected.pop("computed_tokens") + 100 < 520
    assert found == pytest.approx(expected, 1e-3)
    assert_same_gradient(ours, whole)


@pytest.mark.parametrize(("ranks", "times"), [(1, 1), (4, 4), (5, 6), (16, 16)])
def test_each_rank_computes_a_prompt_once_at_the_sizes_of_the_qwen3_example(ranks, times):
    paths = [
        Trajectory([0] * 3000 + [n] * 12_001, [1] * 15_001, None, [1.0] * 15_001, 0)
        for n in range(1, 17)
    ]
    packs = pack_groups([[Example(path, 1.0) for path in paths]], 16_384, ranks)
    assert sum(pack.computed_tokens for pack in packs) == times * 3000 + 16 * 12_000


def test_a_group_s_prefix_is_packed_once_and_the_budget_holds():
    packs = list(pack_groups(random_groups(0), budget=700))
    assert [len(pack.ids) // 300 for pack in packs] == [2, 1]
    assert all(len(pack.ids) <= 700 for pack in packs)


@pytest.mark.slow
async def test_the_real_model_s_trainer_agrees_with_its_sampler_over_many_turns(codec):
    model = LocalModel(MODEL, FLOAT32)
    policy = Policy(codec, LocalEngine(model, FLOAT32, codec.decode), codec.stop_ids)

    async def episode(seed):
        session = Session(policy, SamplingSettings(temperature=0.7, max_tokens=12), seed)
        messages = []
        for text in ("Name a fruit.", "Say only: ok", "a.txt\n<|im_end|>"):
            messages.append({"role": "user", "content": text})
            messages.append((await session.chat(messages)).message)
        [path] = trajectories(session.turns)
        return Example(path, seed - 1.5)

    groups = [await asyncio.gather(*map(episode, range(4)))]
    metrics = await Trainer(model, None, TrainSettings(lora=None), 0).accumulate(groups)
    assert metrics["logprob_gap_max"] < 1e-3
    assert_same_gradient(gradient(model.module), plain_gradient(plain_model(MODEL), groups))


OWN = """
def doubled(inputs): return -2 * inputs.trainer_logprobs
def infinite(inputs): return inputs.trainer_logprobs / 0
"""


async def test_a_user_s_own_loss(model, tmp_path):
    own = write_files(tmp_path, {"own.py": OWN}) / "own.py"
    losses = [
        (await Trainer(model, None, TrainSettings(loss=loss), 0).accumulate(random_groups(0)))
        for loss in ("sft", f"{own}:doubled")
    ]
    assert losses[1]["loss"] == pytest.approx(2 * losses[0]["loss"])


async def test_a_gradient_that_is_not_finite_never_reaches_the_weights(model, tmp_path):
    own = write_files(tmp_path, {"own.py": OWN}) / "own.py"
    with pytest.raises(RunError, match="not finite"):
        await Trainer(model, None, TrainSettings(loss=f"{own}:infinite"), 0).step(random_groups(0))
    assert all(p.isfinite().all() for p in model.module.parameters())


@pytest.mark.parametrize("lora", [{}, None])
async def test_kl_is_against_the_starting_weights_and_holds_the_policy_near_them(tiny, lora):
    async def drift(weight):
        settings = TrainSettings(lora=lora, loss="sft", kl=weight, learning_rate=3e-3)
        trainer = Trainer(LocalModel(str(tiny), FLOAT32), None, settings, 0)
        return [(await trainer.step(random_groups(0, 4)))["kl"] for _ in range(12)]

    loose, tight = await drift(1e-9), await drift(10)
    assert loose[0] == pytest.approx(0, abs=1e-6)
    assert 0 < tight[-1] < loose[-1] / 4


async def test_updates_too_small_for_bfloat16_still_add_up(tiny):
    model = LocalModel(str(tiny), EngineSettings(dtype="bfloat16"))
    trainer = Trainer(model, None, TrainSettings(lora=None, loss="sft", learning_rate=5e-4), 0)
    for _ in range(12):
        await trainer.step(random_groups(0, 4))
    # These start at 1, where half of bfloat16's spacing is four updates or more.
    assert (model.module.model.norm.weight != 1).float().mean() > 0.5
