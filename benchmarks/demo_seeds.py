"""Runs the demo once for each seed, and prints what it learned and the time and memory it took.

python benchmarks/demo_seeds.py [SEED...] [--jobs N] [--dir FOLDER] [--config FILE]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import psutil

TREADLE = str(Path(sys.executable).with_name("treadle"))


def resident(process: psutil.Process) -> int:
    """With every sandbox's processes. Shared pages count again in each, so it errs high."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        try:
            # Until a new child has started its own program, it shows all of its parent's memory.
            if member is process or member.cmdline() != process.cmdline():
                total += member.memory_info().rss
        except psutil.Error:
            continue
    return total


def measure(verb: list[str], seed: str, folder: Path) -> dict:
    """Returns the last evaluation."""
    started, peak, cpu = time.monotonic(), 0, 0.0
    command = [TREADLE, *verb, "--run", folder, "--set", f"seed={seed}"]
    demo = psutil.Popen(command, stdout=sys.stderr)
    while demo.poll() is None:
        peak, cpu = max(peak, resident(demo)), sum(demo.cpu_times()[:2])
        time.sleep(2)
    minutes = (time.monotonic() - started) / 60
    if demo.returncode:
        sys.exit(f"the demo failed for seed {seed}")
    subprocess.run([TREADLE, "audit", folder], stdout=sys.stderr, check=True)
    status = json.loads(subprocess.check_output([TREADLE, "status", folder, "--json"]))
    curve = ", ".join(f"{e['pass_rate']:.0%} at {e['step']}" for e in status["evals"])
    episodes = sum(step["metrics"]["episodes"] for step in status["steps"])
    last = status["evals"][-1]
    print(
        f"seed {seed}: {curve}; {last['metrics']['cut_off']:.0%} cut off, {episodes:.0f} episodes, "
        f"{minutes:.1f} min, {cpu / 60:.1f} core-min, {peak / 2**30:.1f} GiB",
        flush=True,
    )
    return last


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("seeds", nargs="*", default=list(map(str, range(8))))
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, which share the cores")
    parser.add_argument("--dir", type=Path, help="keeps the runs")
    parser.add_argument("--config", help="to train in the demo's place")
    asked = parser.parse_args()
    verb = ["train", asked.config] if asked.config else ["demo"]
    if asked.jobs > 1:
        os.environ["OMP_NUM_THREADS"] = str(max(psutil.cpu_count(logical=False) // asked.jobs, 1))
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(asked.jobs) as pool:
        folders = [(asked.dir or Path(temporary)) / seed for seed in asked.seeds]
        ends = list(pool.map(partial(measure, verb), asked.seeds, folders))
    rates, cut_off = [end["pass_rate"] for end in ends], [end["metrics"]["cut_off"] for end in ends]
    print(
        f"lowest {min(rates):.1%}, median {median(rates):.1%}, at most {max(cut_off):.1%} cut off"
    )


if __name__ == "__main__":
    main()
