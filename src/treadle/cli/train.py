"""`treadle train`."""

from pathlib import Path
from typing import Annotated

import typer

from treadle.cli.common import ConfigFile, Overrides, RunOption, read_config, work


def train(
    config: ConfigFile,
    run: RunOption,
    overrides: Overrides = None,
    start: Annotated[
        Path | None, typer.Option("--from", metavar="CHECKPOINT", help="Weights to start from.")
    ] = None,
) -> None:
    """Collect episodes and learn from them. The same command resumes."""
    from treadle import run as runs
    from treadle.cli import report

    loaded = read_config(config, overrides)
    if start:
        loaded = loaded.model_copy(update={"start_from": start.resolve()})
    if loaded.atropos.used:
        from treadle.compat.atropos import training

        work(lambda progress: training.train(loaded, run, progress))
    else:
        work(lambda progress: runs.train(loaded, run, progress))
    report.trained(run)
