"""Each family in the sampler, the trainer and a checkpoint, against transformers itself."""

import asyncio
import json
import random
import resource

import peft
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from families import TEXT, VISION, WINDOW, load_plainly, save_family
from helpers import byte_tokenizer, plain_logprobs, plain_model, save_tiny_model
from treadle.algorithms.example import Example
from treadle.core.errors import ModelError, RunError
from treadle.core.types import Trajectory
from treadle.engines.base import EngineSettings, Request
from treadle.engines.local.engine import LocalEngine
from treadle.model import weights
from treadle.model.local import LocalModel
from treadle.trainer.settings import TrainSettings
from treadle.trainer.trainer import Trainer

FLOAT32 = EngineSettings(dtype="float32", cache_mb=8)
PROMPT = random.Random(0).choices(range(1, 256), k=4 * WINDOW + 7)


@pytest.fixture(scope="module", params=TEXT)
def family(request, tmp_path_factory):
    return request.param, save_family(tmp_path_factory.mktemp(request.param), request.param)


async def episode(engine, seed, prompt=PROMPT):
    """Two turns."""
    tokens, mask, logprobs = [], [], []
    for added in (prompt, [seed % 2 + 1] * (WINDOW + seed)):
        sample = await engine.generate(Request(tokens + added, 3, 1.0, frozenset(), seed))
        tokens += added + sample.ids
        mask += [0] * len(added) + [1] * len(sample.ids)
        logprobs += [0.0] * len(added) + sample.logprobs
    return Trajectory(tokens, mask, logprobs, [1.0] * len(mask), 0)


def assert_sampled_from(reference, path):
    """Returns the reference's logprobs of the sampled tokens."""
    counted = torch.tensor(path.loss_mask) == 1
    expected = plain_logprobs(reference, path.tokens)[counted]
    assert (expected - torch.tensor(path.logprobs)[counted]).abs().max() < 1e-3
    return expected


async def test_sampler_and_trainer_equal_transformers_past_the_window(family):
    kind, folder = family
    model, reference = LocalModel(str(folder), FLOAT32), load_plainly(folder, kind)
    engine = LocalEngine(model, FLOAT32, str)
    paths = await asyncio.gather(*(episode(engine, seed) for seed in range(4)))
    assert engine.computed_tokens < len(PROMPT) + 4 * (WINDOW + 10)
    examples = [Example(path, n - 1.2) for n, path in enumerate(paths)]
    for path, advantage, *_ in examples:
        (-advantage * assert_sampled_from(reference, path).sum() / 24).backward()
    expected = dict(reference.named_parameters())

    for budget in (999, 1):  # One tree, and then a micro-batch for each episode.
        settings = TrainSettings(lora=None, tokens_per_pass=budget)
        settings = settings.model_copy(update={"activation_checkpointing": budget == 1})
        model.module.zero_grad()
        metrics = await Trainer(model, None, settings, 0).accumulate([examples])
        assert metrics["logprob_gap_max"] < 1e-3
        assert metrics["computed_tokens"] < len(PROMPT) + 4 * (WINDOW + 10)
        for name, weight in model.module.named_parameters():
            if (gradient := expected[name].grad) is not None:
                assert (weight.grad.cpu() - gradient).norm() <= 2e-3 * gradient.norm() + 1e-6, name


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "full"])
async def test_a_checkpoint_reloads_as_the_class_that_it_began_as(family, tmp_path, lora):
    kind, folder = family
    if kind in VISION:
        (folder / "preprocessor_config.json").write_text("{}")
    model = LocalModel(str(folder), FLOAT32)
    trainer = Trainer(model, byte_tokenizer(), TrainSettings(lora=lora, learning_rate=0.01), 0)
    path = Trajectory(PROMPT[:8], [0] + [1] * 7, None, [1.0] * 8, 0)
    [before] = await trainer.logprobs([path])
    await trainer.step([[Example(path, 1.0)]])
    [after] = await trainer.logprobs([path])
    trainer.save(tmp_path)

    if lora is None:
        began, saved = (json.loads((f / "config.json").read_text()) for f in (folder, tmp_path))
        assert saved["architectures"] == began["architectures"]
        assert (tmp_path / "preprocessor_config.json").exists() == (kind in VISION)
        loaded = load_plainly(tmp_path, kind)
        trained = model.module.state_dict()
        assert all(t.equal(trained[k].cpu()) for k, t in loaded.state_dict().items())
    else:
        loaded = peft.PeftModel.from_pretrained(load_plainly(folder, kind), tmp_path)
    assert after != pytest.approx(before, abs=1e-2)
    assert plain_logprobs(loaded, path.tokens).tolist() == pytest.approx(after, abs=1e-3)


async def test_a_hybrid_model_stays_exact_when_its_states_outgrow_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.engines.local.batch.PREFILL_CHUNK", 20)
    folder = save_family(tmp_path, "qwen3_next", linear_key_head_dim=64, linear_value_head_dim=32)
    settings = EngineSettings(dtype="float32", cache_mb=1)
    engine = LocalEngine(LocalModel(str(folder), settings), settings, str)
    prompts = [PROMPT[:length] for length in (1, 2, 3, 21, 22, 40, 41, 1, 70, 70, 22)]
    paths = await asyncio.gather(*(episode(engine, *case) for case in enumerate(prompts)))
    reference = load_plainly(folder, "qwen3_next")
    for path in paths:
        assert_sampled_from(reference, path)


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("bamba", {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8}, "recurrent"),
        ("bloom", {}, "attention that treadle can replace"),
    ],
)
async def test_a_model_that_is_not_understood_is_named_and_trains_plainly(
    tmp_path, caplog, kind, options, cause
):
    folder = save_tiny_model(tmp_path, kind, **options)
    model = LocalModel(str(folder), FLOAT32)
    with pytest.raises(ModelError, match=f"cannot run {kind}: .*{cause}"):
        LocalEngine(model, FLOAT32, str)
    paths = [Trajectory([*PROMPT, n], [0] + [1] * len(PROMPT), None, [1.0] * 72, 0) for n in (1, 2)]
    found = await Trainer(model, None, TrainSettings(), 0).logprobs(paths)
    assert "plain sequences" in caplog.text
    for path, logprobs in zip(paths, found, strict=True):
        expected = plain_logprobs(plain_model(folder), path.tokens).tolist()
        assert logprobs == pytest.approx(expected, abs=1e-3)


def test_running_out_of_memory_in_the_probe_is_not_taken_for_an_odd_model(tiny, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("treadle.model.attention.forward", full)
    with pytest.raises(ModelError, match="CUDA out of memory"):
        LocalModel(str(tiny), FLOAT32)


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5", "gpt_oss", "granitemoehybrid"])
async def test_in_bfloat16_a_model_passes_the_probe_and_the_two_sides_agree(tmp_path, kind):
    settings = EngineSettings(dtype="bfloat16", cache_mb=8)
    model = LocalModel(str(save_family(tmp_path, kind, initializer_range=0.05)), settings)
    engine = LocalEngine(model, settings, str)
    examples = [Example(await episode(engine, seed), 1.0) for seed in range(2)]
    metrics = await Trainer(model, None, TrainSettings(tokens_per_pass=1), 0).step([examples])
    assert metrics["logprob_gap"] < 0.02
    assert metrics["grad_norm"] > 0


def test_weights_in_fp8_are_dequantised_and_saved_so(tmp_path):
    folder = save_family(tmp_path / "fp8", "qwen3")
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors[f"{key}_scale_inv"] = torch.full([side // 16 for side in tensors[key].shape], 0.5)
        tensors[key] = tensors[key].to(torch.float8_e4m3fn)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (folder / "config.json").write_text(json.dumps(config))

    model = LocalModel(str(folder), FLOAT32)
    assert model.module.get_parameter(name).cpu().equal(tensors[name].float() / 2)
    weights.save_weights(model, byte_tokenizer(), tmp_path / "saved")
    assert "quant" not in (tmp_path / "saved/config.json").read_text()
    assert load_file(tmp_path / "saved/model.safetensors")[name].equal(tensors[name].float() / 2)


def test_frequencies_that_depend_on_the_longest_sequence_bound_the_context(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    options = {"rope_parameters": rope, "original_max_position_embeddings": 64}
    folder = save_tiny_model(tmp_path, "phi3", **options)
    assert LocalModel(str(folder), FLOAT32).context_length == 64


async def train_under_a_cap(folder, tokens, megabytes):
    model = LocalModel(str(folder), EngineSettings(device="cpu", dtype="float32"))
    trainer = Trainer(model, None, TrainSettings(), 0)

    def step(length):
        ids = random.Random(0).choices(range(256), k=length)
        return trainer.step([[Example(Trajectory(ids, [1] * length, None, [1.0] * length, 0), 1)]])

    await step(8)  # Threads and libraries take their address space first.
    before = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + (megabytes << 20)
    resource.setrlimit(resource.RLIMIT_AS, (cap, before[1]))
    try:
        return await step(tokens)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tokens"), [("gpt_oss", 32_000), ("gemma2", 16_000), ("qwen3_5", 16_000)]
)
async def test_a_long_episode_trains_in_less_memory_than_one_head_s_scores(tmp_path, kind, tokens):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    metrics = await train_under_a_cap(save_family(tmp_path, kind, **heads), tokens, 950)
    assert metrics["computed_tokens"] == tokens - 1
    assert metrics["grad_norm"] > 0


async def test_running_out_of_a_cpu_s_memory_names_the_keys_to_change(tmp_path):
    folder = save_tiny_model(tmp_path, intermediate_size=1 << 17, num_hidden_layers=1)
    with pytest.raises(RunError, match=r"train\.activation_checkpointing"):
        await train_under_a_cap(folder, 4000, 950)
