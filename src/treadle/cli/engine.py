"""`treadle engine`: the local engine as a server."""

import json
import os
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.cli.serving import Host, Model, Port, until_stopped
from treadle.core.errors import ConfigError

if TYPE_CHECKING:
    from aiohttp.web import Application

    from treadle.config import Config

_KEYS = ("engine.model", "engine.device", "engine.dtype", "engine.cache_mb", "engine.max_batch")
_IMAGES = "template.images"


def engine(
    model: Model,
    port: Port = 8000,
    host: Host = "127.0.0.1",
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a config key.")
    ] = None,
) -> None:
    """Serve a model in vLLM's wire format, and print the URL once it is ready."""
    import asyncio

    from treadle.cli.live import live
    from treadle.config import load_config
    from treadle.core.http import TOKEN_VARIABLE, listen, serve, url_of

    for override in overrides or ():
        key = override.partition("=")[0].strip()
        if key not in _KEYS and not f"{key}.".startswith(f"{_IMAGES}."):
            raise ConfigError(f"--set {override}: this command takes {', '.join(_KEYS)}, {_IMAGES}")
    config = load_config(None, [f"model={json.dumps(model)}", *(overrides or ())])
    token = os.environ.get(TOKEN_VARIABLE)

    async def run() -> None:
        with listen(host, port, token) as listener, live(bar=False):
            async with serve(engine_app(config, token), listener):
                print(url_of(listener), flush=True)
                await asyncio.Event().wait()

    until_stopped(run())


def engine_app(config: "Config", token: str | None) -> "Application":
    from treadle.policy import load_codec, load_model

    codec, model = load_codec(config), load_model(config, None)

    from treadle.engines.local import host, routes  # Only now is torch known to be there.

    weights = host.Host(model, config.engine, codec.decode)
    name = config.engine.model or config.model
    expand = codec.vision.expand if codec.vision else None
    served = routes.Routes(weights, config.model, name, codec.stop_ids, codec.decode, expand)
    return served.app(token)
