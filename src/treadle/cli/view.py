"""`treadle view`: runs in a browser."""

from pathlib import Path
from typing import Annotated

import typer

from treadle.cli.serving import Port, until_stopped


def view(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR", help="Run folders.")],
    port: Port = 8090,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A folder or cached model, if not the run's own."),
    ] = None,
) -> None:
    """Serve a read-only page over live or finished runs, and print its URL."""
    import asyncio

    from treadle.core.http import listen, serve, url_of
    from treadle.web.server import viewer_app

    app = viewer_app(folders, tokenizer)

    async def show() -> None:
        with listen("127.0.0.1", port, None) as listener:
            async with serve(app, listener):
                print(url_of(listener), flush=True)
                await asyncio.Event().wait()

    until_stopped(show())
