"""A run's trajectories as JSON Lines."""

from pathlib import Path
from typing import BinaryIO

import msgspec

from treadle.core.types import trajectories
from treadle.store.reader import read_run


def export_tokens(folder: Path, split: str, output: BinaryIO) -> int:
    """Returns the number of lines written."""
    lines = 0
    with read_run(folder) as run:
        for episode in run.scored_episodes():
            if split not in ("all", episode.split):
                continue
            for path in trajectories(episode.record.turns):
                line = {
                    "session": episode.session,
                    "task": episode.task,
                    "group": episode.group,
                    "split": episode.split,
                    "reward": episode.record.reward,
                    "policy_version": path.policy_version,
                    "exact": path.logprobs is not None,
                    "temperature": path.temperatures[-1],
                    "tokens": path.tokens,
                    "loss_mask": path.loss_mask,
                    "logprobs": path.logprobs or [0.0] * len(path.tokens),
                }
                output.write(msgspec.json.encode(line) + b"\n")
                lines += 1
    output.flush()
    return lines
