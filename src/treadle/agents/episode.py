"""What an agent or an environment holds while it makes one attempt at a task."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from treadle.core.types import Message, Reply
from treadle.gateway.session import Session
from treadle.sandbox.base import Image, Sandbox, SandboxSettings
from treadle.sandbox.bubblewrap import open_sandbox


class Episode:
    def __init__(self, session: Session, sandbox: SandboxSettings) -> None:
        self.messages: list[Message] = []
        """The conversation so far."""
        self.metrics: dict[str, float] = {}
        """Numbers to store with the episode and average in the logs."""
        self._session = session
        self._sandbox = sandbox

    async def chat(self, message: str | Sequence[Message]) -> Reply:
        """Asks the policy. A string is the user's next message; a list is a whole conversation.

        Raises `ContextOverflow` when no reply fits. Uncaught, that scores the episode 0.
        """
        if isinstance(message, str):
            message = [*self.messages, {"role": "user", "content": message}]
        reply = await self._session.chat(message)
        self.messages = [*message, reply.message]
        return reply

    def sandbox(self) -> AbstractAsyncContextManager[Sandbox]:
        """A fresh sandbox on the `host` image, with the run's limits."""
        return open_sandbox(Image(), self._sandbox)
