"""A run's episodes as JSON Lines."""

from pathlib import Path
from typing import BinaryIO

import msgspec

from treadle.exports import atif, dpo, sft, tokens
from treadle.exports.base import Format
from treadle.store.reader import StoredEpisode, read_run

_FORMATS: dict[str, Format] = {
    "tokens": tokens.lines,
    "sft": sft.lines,
    "dpo": dpo.lines,
    "atif": atif.lines,
}


def write(folder: Path, form: str, split: str, min_reward: float | None, output: BinaryIO) -> int:
    """Returns the number of lines written."""

    def wanted(episode: StoredEpisode) -> bool:
        reward = episode.record.reward
        enough = min_reward is None or (reward is not None and reward >= min_reward)
        return enough and split in ("all", episode.split)

    lines = 0
    with read_run(folder) as run:
        for line in _FORMATS[form](run, filter(wanted, run.usable_episodes())):
            output.write(msgspec.json.encode(line) + b"\n")
            lines += 1
    output.flush()
    return lines
