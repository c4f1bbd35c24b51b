from contextlib import AsyncExitStack

import aiohttp
import openai
import pytest
from aiohttp import web

from helpers import plain_logprobs, plain_model, scripted, user
from treadle.compat.atropos import inference
from treadle.core import http
from treadle.core.errors import EngineError
from treadle.core.types import Filters
from treadle.engines.base import EngineSettings
from treadle.engines.local.engine import LocalEngine
from treadle.gateway.call import SamplingSettings
from treadle.gateway.policy import Policy

PROMPT = [256, 40, 41, 42]


class Client:
    def __init__(self, url, session, api):
        self.url, self.session, self.api = url, session, api

    async def post(self, path, **body):
        async with self.session.post(self.url + path, json=body) as response:
            return response.status, await response.json()


@pytest.fixture
def policy(letters, model):
    engine = LocalEngine(model, EngineSettings(cache_mb=16), letters.decode)
    return Policy(letters, engine, letters.stop_ids)


@pytest.fixture
async def start():
    async with AsyncExitStack() as stack:

        async def start(policy, on_policy=False):
            app = web.Application()
            sampling = SamplingSettings(temperature=0.9, max_tokens=5, max_context=64)
            inference.add_routes(app, policy, "tiny", sampling, 0, on_policy)
            listener = stack.enter_context(http.listen("127.0.0.1", 0, None))
            await stack.enter_async_context(http.serve(app, listener))
            url = http.url_of(listener)
            api = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="x", max_retries=0)
            session = await stack.enter_async_context(aiohttp.ClientSession())
            return Client(url, session, await stack.enter_async_context(api))

        yield start


async def test_chat_needs_no_session_and_gives_n_different_replies(start, policy):
    client = await start(policy)
    ask = {"model": "any", "messages": [user("hi")], "n": 3, "max_tokens": 8}
    replies = [await client.api.chat.completions.create(**ask) for _ in range(2)]
    assert len({c.message.content for reply in replies for c in reply.choices}) == 6
    assert [model.id async for model in client.api.models.list()] == ["tiny"]
    assert (await client.session.get(f"{client.url}/health")).status == 200


async def test_a_completion_takes_control_tokens_as_such_and_ends_at_a_stop(start, letters):
    policy = scripted(letters, ["ab", letters.tokenizer.encode("c.d")])
    reply = await (await start(policy)).api.completions.create(
        model="any", prompt="<|im_start|>A", n=2, stop=".", logprobs=0
    )
    assert [choice.text for choice in reply.choices] == ["ab", "c"]
    assert reply.choices[0].logprobs.tokens == ["a", "b", "<|im_end|>"]
    assert policy.engine.requests[0].prompt_ids == [256, 32]
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (2, 8)


async def test_both_forms_of_generate_give_the_models_ids_and_logprobs(start, policy, tiny):
    client, options = await start(policy), {"n": 2, "temperature": 0.5, "seed": 1}
    _, vllm = await client.post(
        "/generate", prompt={"prompt_token_ids": PROMPT}, logprobs=0, max_tokens=4, **options
    )
    _, sglang = await client.post(
        "/generate", input_ids=PROMPT, sampling_params={"max_new_tokens": 4, **options}
    )
    assert vllm["finish_reasons"] == [r["meta_info"]["finish_reason"]["type"] for r in sglang]
    assert vllm["token_ids"][0] != vllm["token_ids"][1]
    for positions, reply in zip(vllm["logprobs"], sglang, strict=True):
        ids = [int(id_) for [entry] in positions for id_ in entry]
        true = plain_logprobs(plain_model(tiny), PROMPT + ids, 0.5)[4:].tolist()
        values, others, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
        assert list(others) == ids
        assert list(values) == pytest.approx(true, abs=1e-4)
        assert [v for [entry] in positions for v in entry.values()] == pytest.approx(true, abs=1e-4)
    assert "meta_info" in (await client.post("/generate", input_ids=PROMPT))[1]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [user("hi")]}),
        ("/v1/completions", {"prompt": "hi"}),
        ("/generate", {"prompt": {"prompt_token_ids": PROMPT}}),
    ],
)
async def test_a_trainer_overrules_all_sampling_but_greedy(start, letters, path, body):
    policy = scripted(letters, ["a"] * 4)
    free, bound = await start(policy), await start(policy, on_policy=True)
    await free.post(path, **body)
    for client, temperature in ((free, 0.3), (bound, 0.3), (bound, 0)):
        await client.post(path, **body, temperature=temperature, top_p=0.5, max_tokens=999)
    asked = policy.engine.requests
    assert [r.temperature for r in asked] == [0.9, 0.3, 0.9, 0]
    assert [r.filters for r in asked[1:3]] == [Filters(top_p=0.5), Filters()]
    assert (asked[0].max_tokens, asked[1].size) == (5, 64)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({}, 400, "missing or empty"),
        ({"input_ids": [258]}, 400, "id 258 is not in the vocabulary"),
        ({"input_ids": [-1]}, 400, "input_ids"),
        ({"input_ids": [1] * 64}, 400, "maximum context length is 64"),
        ({"prompt": "a" * 100_000}, 400, "too long"),
        ({"prompt": "a", "prompt_logprobs": 5}, 400, "prompt_logprobs is not supported"),
        ({"prompt": "a", "prompt_logprobs": 0}, 400, "prompt_logprobs is not supported"),
        ({"input_ids": [1], "image_data": "x"}, 400, "image_data is not supported"),
        ({"prompt": "a"}, 503, "it is down"),
    ],
)
async def test_what_cannot_be_sampled_says_why(start, letters, body, status, words):
    client = await start(scripted(letters, [EngineError("it is down")]))
    found, reply = await client.post("/generate", **body)
    assert found == status
    assert words in reply["error"]["message"]
