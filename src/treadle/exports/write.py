"""A run's episodes and posted groups as JSON Lines."""

from itertools import islice
from pathlib import Path
from typing import BinaryIO

import msgspec

from treadle.exports import atif, atropos, dpo, sft, tokens
from treadle.exports.base import Export, Format
from treadle.exports.options import Options
from treadle.exports.selection import Selection
from treadle.store.reader import read_run

_FORMATS: dict[str, Format] = {
    "tokens": tokens.lines,
    "sft": sft.lines,
    "dpo": dpo.lines,
    "atif": atif.lines,
    "atropos": atropos.lines,
}


def write(
    folder: Path,
    form: str,
    split: str,
    min_reward: float | None,
    output: BinaryIO,
    options: Options | None = None,
) -> int:
    """Returns the number of lines written."""
    lines, options = 0, options or Options()
    with read_run(folder) as run:
        export = Export(run, Selection(run, split, min_reward, options), options)
        for line in islice(_FORMATS[form](export), options.limit):
            output.write(msgspec.json.encode(line) + b"\n")
            lines += 1
    output.flush()
    return lines
