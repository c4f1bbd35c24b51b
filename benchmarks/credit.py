"""Sampled tokens until a held-out pass rate is reached, for GRPO, GiGPO and branching.

python benchmarks/credit.py --dir FOLDER [--arms ARM...] [--seeds SEED...]

A job is three or four instructions, one a turn, about the files of one sandbox. Its only reward is
for how they end up. All runs start from one supervised warm-up and differ only in their arm's keys.
Every token of a training episode counts, in skipped groups too. The same command goes on from
what the folder holds.
"""

import argparse
import math
import os
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import median
from typing import NamedTuple

import treadle
from treadle.agents.command import parse_command
from treadle.api.run import Run
from treadle.app.config import read_config
from treadle.app.train import train
from treadle.core import eventloop, plugins
from treadle.core.configfile import Override
from treadle.core.progress import Progress
from treadle.envs.terminal.puzzles import WORDS

TRAINED, HELD_OUT = 32, 48
CONFIG = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "env": {"name": f"{Path(__file__).resolve()}:Jobs"},
    "sampling": {"max_tokens": 8},
    "train": {
        "group_size": 8,
        "groups_per_step": 4,
        "max_replacements": 0,  # On a CPU, one large round of sampling is cheaper than two small.
        "learning_rate": 1e-3,
        "lora": {"rank": 8, "alpha": 16, "targets": ["q_proj", "v_proj", "o_proj", "down_proj"]},
        "tokens_per_pass": 512,
        "keep_checkpoints": 1,
    },
    "eval": {"every": 2},
    "rollout": {"concurrency": HELD_OUT},
    "sandbox": {"command_timeout": 2},
}
WARM_UP = {
    "train.loss": "sft",
    "train.group_size": 1,
    "train.groups_per_step": 2,
    "train.steps": 5,
    "eval.every": None,
}
ARMS = {
    "grpo": {},
    "gigpo": {"train.advantage": "gigpo"},
    "branching": {"train.branches": 4},
    "successes": {"train.branches": 4, "train.branch_from": "success"},
}

SYSTEM = {"role": "system", "content": "Reply with one bash command."}
LIST = "cd ~ && find . -mindepth 1 -type d -printf '%p/\\n'; grep -r '' .; find . -type f -empty"


class Job(NamedTuple):
    file: str
    """What it starts with. The file holds its own name."""
    folder: str
    steps: list[tuple[str, str]]
    """Instructions, each with its command."""
    listing: list[str]
    """What `LIST` prints at the end."""


def job(random: Random) -> Job:
    """Most steps work on what the last one made, so a mistake carries on."""
    first, home, *names = random.sample(WORDS, 6)
    files, folders, steps = {first: first}, [home], []
    for new in names[: random.choice([3, 4])]:
        loose = [name for name in files if "/" not in name]
        old = loose[-1] if loose else ""
        kinds = ["create", "folder", *(["copy", "rename", "move"] if old else [])]
        match random.choice(kinds + ["delete"] * (first in loose[:-1])):
            case "create":
                files[new], step = "", (f"Create the file {new}.", f"touch {new}")
            case "folder":
                folders.append(new)
                step = f"Make the folder {new}.", f"mkdir {new}"
            case "copy":
                files[new], step = files[old], (f"Copy {old} to {new}.", f"cp {old} {new}")
            case "rename":
                files[new], step = files.pop(old), (f"Rename {old} to {new}.", f"mv {old} {new}")
            case "move":
                files[f"{folders[-1]}/{old}"] = files.pop(old)
                step = f"Put {old} in {folders[-1]}.", f"mv {old} {folders[-1]}"
            case _:
                del files[first]
                step = f"Delete {first}.", f"rm {first}"
        steps.append(step)
    listing = [f"./{name}:{text}" if text else f"./{name}" for name, text in files.items()]
    return Job(first, home, steps, sorted(listing + [f"./{name}/" for name in folders]))


class Jobs(treadle.Env):
    def tasks(self):
        for n in range(HELD_OUT + TRAINED):
            drawn = job(Random(n))
            split = "eval" if n < HELD_OUT else "train"
            yield treadle.Task(str(n), drawn.steps[0][0], drawn, split)

    async def run(self, task, episode):
        episode.messages, failed = [SYSTEM], False
        async with episode.sandbox() as box:
            await box.run(f"echo {task.data.file} >{task.data.file}; mkdir {task.data.folder}")
            for instruction, _ in task.data.steps:
                command = parse_command(await episode.chat("Error. " * failed + instruction))
                failed = not command or (await box.run(command)).exit_code != 0
            return float(sorted((await box.run(LIST)).output.splitlines()) == task.data.listing)

    def demonstrate(self, task):
        return [command for _, command in task.data.steps]


class Reached(treadle.TreadleError):
    """Stops a run at its target."""


class Until(Progress):
    def __init__(self, target: float) -> None:
        self.target = target

    def evaluated(self, result) -> None:
        if result.pass_rate >= self.target:
            raise Reached


def run(folder: Path, keys: dict, target: float) -> Run:
    """Trains to the target or the last step, unless the folder is there already."""
    if (folder / "config.yaml").exists():
        found = treadle.load_run(folder)
        ended = found.checkpoint and len(found.steps) >= keys["train.steps"]
        rates = {row["step"]: row["pass_rate"] for row in found.evals}
        if max(rates.values(), default=0) >= target or (ended and len(found.steps) in rates):
            return found
    config = read_config(CONFIG, [Override(key, value) for key, value in keys.items()])
    with plugins.scope({}), suppress(Reached):
        eventloop.run(train(config, folder, Until(target)))
    return treadle.load_run(folder)


def curve(found) -> list[tuple[int, float]]:
    """For each evaluation, the tokens that training had sampled by then, and the pass rate."""
    spent = [
        (row["sampled_at"], row["sampled_tokens"])
        for row in found.episodes()
        if row["split"] == "train" and row["reward"] is not None and row["sampled_at"] is not None
    ]
    return [
        (int(sum(tokens for step, tokens in spent if step < row["step"])), row["pass_rate"])
        for row in found.evals
    ]


def tokens_to(target: float, points: list[tuple[int, float]]) -> float:
    """By a straight line between the evaluations on either side. Infinite if it was not reached."""
    if points[0][1] >= target:
        raise SystemExit("the warm-up has reached --target already")
    for (before, low), (after, high) in pairwise(points):
        if high >= target:
            return before + (after - before) * (target - low) / (high - low)
    return math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dir", type=Path, required=True)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--target", type=float, default=0.6)
    parser.add_argument("--steps", type=int, default=32, help="the most that a run takes")
    parser.add_argument("--threads", default="1")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = options.threads  # torch is yet to be imported.
    home = options.dir.resolve()

    if not (warm := home / "warm" / "checkpoints" / f"step-{WARM_UP['train.steps']:06}").exists():
        run(home / "warm", WARM_UP, math.inf)
    needed = {arm: [] for arm in options.arms}
    for seed in options.seeds:
        for arm in options.arms:
            keys = {"start_from": str(warm), "seed": seed, "train.steps": options.steps}
            started = time.process_time()
            points = curve(run(home / f"{arm}-{seed}", keys | ARMS[arm], options.target))
            needed[arm].append(tokens_to(options.target, points))
            rates = ", ".join(f"{rate:.0%} at {tokens}" for tokens, rate in points)
            seconds = time.process_time() - started
            print(f"{arm}, seed {seed}: {rates} tokens ({seconds:.0f} core-seconds)", flush=True)

    print(
        f"\nsampled tokens to {options.target:.0%} of {HELD_OUT} held-out jobs (inf: not reached)"
    )
    for arm, each in needed.items():
        line = f"{arm:<10} median {median(each):.0f} of {', '.join(f'{n:.0f}' for n in each)}"
        if math.isfinite(base := median(needed.get("grpo", [math.inf]))):
            line += f"; {median(each) / base:.2f} of GRPO's"
        print(line)


if __name__ == "__main__":
    main()
