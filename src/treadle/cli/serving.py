"""What the commands that serve have in common."""

from collections.abc import Coroutine
from contextlib import suppress
from typing import Annotated, Any

import typer

from treadle.cli.common import interruptible

Model = Annotated[str, typer.Option(metavar="ID", help="A Hugging Face name, or a folder.")]
Port = Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")]
Host = Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs TREADLE_TOKEN.")]


def until_stopped(server: Coroutine[Any, Any, None]) -> None:
    """Ctrl-C and SIGTERM are how a server is meant to end, so neither is an error."""
    import resource

    # Each connection is an open file, and the usual limit of 1,024 is soon reached.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with suppress(KeyboardInterrupt):
        interruptible(server)
