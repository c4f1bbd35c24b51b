"""A runner's session, with the routes that SAfactory's gateway has beside the model's."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from treadle.agents.access import Access
from treadle.core import http
from treadle.gateway.server import SESSION
from treadle.gateway.session import Session
from treadle.sandbox.base import Sandbox
from treadle.sandbox.held import DOCKER_HOSTNAME


class RunnerAccess(Access):
    def __init__(self, session: Session, sandbox: Sandbox) -> None:
        super().__init__(session, sandbox)
        self._closed = False
        self._under_way = 0
        self._app.middlewares.insert(0, _as_loopback)
        self._app.router.add_get("/healthz", _ready)
        self._app.router.add_get("/readyz", _ready)
        self._app.router.add_get(SESSION, self._describe)
        self._app.router.add_post(f"{SESSION}/close", self._close)

    @contextmanager
    def _open(self, name: str, calls: int) -> Iterator[Session]:
        if self._closed:
            raise http.Refusal(409, "the session is closed", "session_closed")
        self._under_way += 1
        try:
            with super()._open(name, calls) as session:
                yield session
        finally:
            self._under_way -= 1

    async def _describe(self, request: web.Request) -> web.Response:
        self._admit(request.match_info["session"])
        state = {"session_id": self.name, "status": "closed" if self._closed else "active"}
        steps = {"llm_step_count": len(self._session.turns), "truncated": False}
        return http.json_response(state | steps)

    async def _close(self, request: web.Request) -> web.Response:
        """Its body is not read: a reward comes from the result alone."""
        self._admit(request.match_info["session"])
        self._closed = True
        while self._under_way:
            await asyncio.sleep(0.05)
        return http.json_response({"session_id": self.name, "status": "closed", "drained": True})


async def _ready(request: web.Request) -> web.Response:
    return http.json_response({"status": "ready" if request.path == "/readyz" else "ok"})


@web.middleware
async def _as_loopback(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Runners rewrite a loopback URL with Docker's name for it, which the guard would refuse."""
    if request.host.partition(":")[0] == DOCKER_HOSTNAME:
        request = request.clone(host="localhost")
    return await handler(request)
