"""`treadle export`."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from treadle.cli.common import RunFolder


class Format(StrEnum):
    TOKENS = "tokens"
    SFT = "sft"
    DPO = "dpo"
    ATIF = "atif"


class Splits(StrEnum):
    TRAIN = "train"
    EVAL = "eval"
    ALL = "all"


def export(
    run: RunFolder,
    form: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.TOKENS,
    split: Annotated[Splits, typer.Option(case_sensitive=False)] = Splits.TRAIN,
    min_reward: Annotated[
        float | None, typer.Option(metavar="X", help="Leave out episodes with less, or with none.")
    ] = None,
) -> None:
    """Print scored episodes, or a gateway's sessions, as JSON Lines."""
    from treadle.exports.write import write

    if not write(run, form, split, min_reward, sys.stdout.buffer):
        enough = "" if min_reward is None else f" with a reward of {min_reward:g} or more"
        what = "episodes that beat another of their group" if form == "dpo" else "scored episodes"
        print(f"{run} has no {what}{enough} for --split {split}", file=sys.stderr)
