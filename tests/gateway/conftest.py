from contextlib import AsyncExitStack
from dataclasses import dataclass

import aiohttp
import anthropic
import openai
import pytest

from helpers import scripted
from templates import codec_for
from treadle.core import http
from treadle.gateway.call import SamplingSettings
from treadle.gateway.service import gateway_app
from treadle.gateway.sessions import GatewaySettings, Sessions
from treadle.store.ledger import write_run


@dataclass
class Gateway:
    """The stand-alone gateway on a real socket and ledger, over an engine that follows a script."""

    url: str
    policy: object
    sessions: Sessions
    ledger: object
    web: aiohttp.ClientSession
    stack: AsyncExitStack

    def openai(self, session="s", **options):
        return self._client(openai.AsyncOpenAI, session, options)

    def anthropic(self, session="s", **options):
        return self._client(anthropic.AsyncAnthropic, session, options)

    def _client(self, kind, session, options):
        defaults = {"base_url": f"{self.url}/v1/sessions/{session}", "api_key": "unused"}
        client = kind(max_retries=0, _strict_response_validation=True, **defaults | options)
        self.stack.push_async_callback(client.close)
        return client

    async def post(self, path, body=None, **options):
        async with self.web.post(self.url + path, json=body, **options) as response:
            return response.status, await response.json()

    async def get(self, path, **options):
        async with self.web.get(self.url + path, **options) as response:
            return response.status, await response.text()

    def turns(self, session="s"):
        return self.ledger.session_turns(session)

    def prompt(self, index=-1):
        return self.policy.codec.decode(self.policy.engine.requests[index].prompt_ids)


@pytest.fixture
async def start(tmp_path):
    async with AsyncExitStack() as stack:

        async def start(
            replies=(), template="qwen3", token=None, context=8192, codec=None, **settings
        ):
            ledger = stack.enter_context(write_run(tmp_path))
            ledger.open_generation({})
            policy = scripted(codec or codec_for(template), replies)
            sampling = SamplingSettings(max_context=context)
            sessions = Sessions(policy, ledger, sampling, GatewaySettings(**settings), seed=0)
            listener = stack.enter_context(http.listen("127.0.0.1", 0, token))
            await stack.enter_async_context(
                http.serve(gateway_app(sessions, "the-model", token), listener)
            )
            web = await stack.enter_async_context(aiohttp.ClientSession())
            return Gateway(http.url_of(listener), policy, sessions, ledger, web, stack)

        yield start
