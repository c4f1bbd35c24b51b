"""Images in the local engine and the trainer, against transformers' own forward pass."""

import asyncio
from types import SimpleNamespace

import pytest
import torch
import transformers

from helpers import TINY, TINY_ENCODER, picture, showing, user
from treadle.algorithms.example import Example
from treadle.core.errors import ModelError
from treadle.core.images import open_image
from treadle.core.types import ImageSpan, Trajectory, trajectories
from treadle.engines.base import EngineSettings, Request
from treadle.engines.local.engine import LocalEngine
from treadle.gateway.call import SamplingSettings
from treadle.gateway.policy import Policy
from treadle.gateway.session import Session
from treadle.model import weights
from treadle.model.local import LocalModel
from treadle.model.settings import LoraSettings
from treadle.model.vision_encoder import FAMILIES
from treadle.tokens.codec import ChatCodec
from treadle.tokens.settings import TemplateSettings
from treadle.trainer.settings import TrainSettings
from treadle.trainer.trainer import Trainer

FLOAT32 = EngineSettings(dtype="float32", cache_mb=128)
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE = 250


def plain(name):
    kind = transformers.AutoModelForImageTextToText
    return kind.from_pretrained(name, dtype=torch.float32).eval()


def plain_logprobs(module, source, path):
    pixels = [source.pixels(image.url) for image in path.images]
    axis = int(pixels[0]["pixel_values"].ndim == 5)  # Idefics has a list of images for each row.
    inputs = {name: torch.cat([each[name] for each in pixels], axis) for name in pixels[0]}
    ids = torch.tensor([path.tokens])
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (ids == IMAGE).long()
    logprobs = module(input_ids=ids, **inputs).logits[0, :-1].log_softmax(-1)
    counted = torch.tensor(path.loss_mask[1:]) == 1
    return logprobs.gather(-1, ids[0, 1:, None])[counted, 0]


def sampled(path):
    return torch.tensor([p for p, own in zip(path.logprobs, path.loss_mask, strict=True) if own])


def family(kind, folder):
    """A random model, its image processor, and the tokens that a 64 x 32 image takes."""
    text = {**TINY, "model_type": "llama", "pad_token_id": 0}
    square = {**TINY_ENCODER, "image_size": 32, "patch_size": 8}
    if kind in ("idefics3", "smolvlm"):
        edge, count = {"longest_edge": 32}, 4
        options = {"text_config": text, "vision_config": square, "pad_token_id": 0}
        images = transformers.Idefics3ImageProcessorPil(
            size=edge, max_image_size=edge, do_image_splitting=False
        )
    elif kind == "llava":
        options, count = {"text_config": text, "vision_config": square}, 16
        images = transformers.CLIPImageProcessorPil(size=32, crop_size=32)
    else:
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        encoder = {"depth": 2, "num_heads": 2, "patch_size": 8, "initializer_range": 0.2}
        widths = {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 32}
        encoder |= {
            "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
            "qwen2_5_vl": widths | {"fullatt_block_indexes": [1]},
            "qwen3_vl": widths | {"deepstack_visual_indexes": [0]},
        }[kind]
        options = {"text_config": TINY | {"rope_parameters": rope}, "vision_config": encoder}
        images, count = transformers.Qwen2VLImageProcessorPil(patch_size=8, min_pixels=256), 8
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, image_token_id=IMAGE, **options)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    source = SimpleNamespace(pixels=lambda url: dict(images(open_image(url), return_tensors="pt")))
    return source, count


async def two_turns(engine, count, first, second, seed):
    tokens, mask, logprobs, images = [], [], [], []
    for url in (first, second):
        images.append(ImageSpan(url, len(tokens) + 2, len(tokens) + 2 + count, IMAGE))
        prompt = [5, 6, *[IMAGE] * count, 7, 8]
        request = Request(tokens + prompt, 4, 1.0, frozenset(), seed, images=list(images))
        sample = await engine.generate(request)
        tokens += prompt + sample.ids
        mask += [0] * len(prompt) + [1] * 4
        logprobs += [0.0] * len(prompt) + sample.logprobs
    return Trajectory(tokens, mask, logprobs, [1.0] * len(mask), 0, images)


@pytest.mark.parametrize("kind", FAMILIES)
async def test_sampler_and_trainer_see_what_the_plain_model_sees(kind, tmp_path):
    source, count = family(kind, tmp_path)
    model = LocalModel(str(tmp_path), FLOAT32, source)
    engine = LocalEngine(model, FLOAT32, str)
    a, b, c = (picture(seed, (64, 32)) for seed in range(3))
    cases = [(a, b, 1), (a, b, 2), (a, c, 1), (c, c, 1)]  # The prompts' ids are all the same.
    paths = await asyncio.gather(*(two_turns(engine, count, *case) for case in cases))
    examples = [Example(path, n - 1.2) for n, path in enumerate(paths)]
    metrics = await Trainer(model, None, TrainSettings(lora=None), 0).accumulate([examples])

    reference = plain(tmp_path)
    for path, advantage, *_ in examples:
        logprobs = plain_logprobs(reference, source, path)
        assert (logprobs - sampled(path)).abs().max() < 1e-3
        (-advantage * logprobs.sum() / 32).backward()
    assert (sampled(paths[0]) - sampled(paths[3])).abs().max() > 1e-2
    assert metrics["logprob_gap_max"] < 1e-3
    expected = dict(reference.named_parameters())
    trained = {n: p for n, p in model.module.named_parameters() if p.requires_grad}
    assert not any("vis" in name or "connector" in name or "project" in name for name in trained)
    for name, parameter in trained.items():
        torch.testing.assert_close(parameter.grad.cpu(), expected[name].grad, rtol=1e-3, atol=1e-4)


async def test_a_sampled_placeholder_is_an_ordinary_token(tmp_path):
    source, count = family("idefics3", tmp_path)
    model = LocalModel(str(tmp_path), FLOAT32, source)
    engine, url = LocalEngine(model, FLOAT32, str), picture(0)
    ids, images = [IMAGE, 5, *[IMAGE] * count, 6, IMAGE], [ImageSpan(url, 2, 2 + count, IMAGE)]
    sample = await engine.generate(Request(ids, 1, 1.0, frozenset(), 0, images=images))

    reference = plain(tmp_path)
    embeddings = reference.get_input_embeddings()(torch.tensor([ids]))
    [embeddings[0, 2 : 2 + count]] = reference.get_image_features(
        **source.pixels(url)
    ).pooler_output
    expected = reference(inputs_embeds=embeddings).logits[0, -1].log_softmax(-1)[sample.ids[0]]
    assert sample.logprobs[0] == pytest.approx(expected.item(), abs=1e-4)


async def test_an_image_is_encoded_once_for_all_episodes_and_versions(tmp_path):
    source, count = family("idefics3", tmp_path)
    asked, pixels = [], source.pixels
    source.pixels = lambda url: asked.append(url) or pixels(url)
    engine = LocalEngine(LocalModel(str(tmp_path), FLOAT32, source), FLOAT32, str)
    for version in (1, 2):
        await asyncio.gather(*(two_turns(engine, count, *[picture(0)] * 2, n) for n in range(4)))
        await engine.update(version)
    assert asked == [picture(0)]


async def test_a_model_that_cannot_see_here_says_which_can(model):
    request = Request([5, 6], 1, 1.0, frozenset(), 0, images=[ImageSpan(picture(0), 0, 1, 5)])
    with pytest.raises(ModelError, match=r"qwen2_5_vl.*not to llama"):
        await LocalEngine(model, FLOAT32, str).generate(request)


@pytest.mark.parametrize("lora", [None, LoraSettings(), LoraSettings(targets=["q_proj"])])
async def test_a_checkpoint_gives_back_the_trained_model(tiny_vision, tmp_path, lora):
    codec = ChatCodec.load(str(tiny_vision))
    model = LocalModel(str(tiny_vision), FLOAT32, codec.vision)
    trainer = Trainer(model, codec.tokenizer, TrainSettings(lora=lora, learning_rate=0.01), 0)
    assert not any("vision" in n for n, p in model.module.named_parameters() if p.requires_grad)
    before = await episode(codec, model, 0)
    await trainer.step([[Example(before, 1.0)]])
    trainer.save(tmp_path)

    vision = (codec if lora else ChatCodec.load(str(tmp_path))).vision
    loaded = weights.load_model(str(tiny_vision), tmp_path, FLOAT32, vision)
    assert before != await episode(codec, model, 0) == await episode(codec, loaded, 0)


async def episode(codec, model, seed):
    policy = Policy(codec, LocalEngine(model, FLOAT32, codec.decode), codec.stop_ids)
    session, messages = Session(policy, SamplingSettings(max_tokens=8), seed), []
    for message in (showing(picture(1), "What is it?"), user("Sure?"), showing("And ", picture(2))):
        messages.append(message)
        messages.append((await session.chat(messages)).message)
    [path] = trajectories(session.turns)
    return path


@pytest.mark.slow
async def test_smolvlm_s_trainer_agrees_with_its_sampler_with_an_image_in_a_later_turn():
    codec = ChatCodec.load(SMOLVLM, TemplateSettings(images={"do_image_splitting": False}))
    model = LocalModel(SMOLVLM, FLOAT32, codec.vision)
    path = await episode(codec, model, 0)
    assert [image.end - image.start for image in path.images] == [67, 67]
    metrics = await Trainer(model, None, TrainSettings(), 0).accumulate([[Example(path, 1.0)]])
    assert metrics["logprob_gap_max"] < 1e-3
    with torch.no_grad():
        expected = plain_logprobs(plain(SMOLVLM), codec.vision, path)
    assert (expected - sampled(path)).abs().max() < 1e-3
