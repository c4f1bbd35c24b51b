"""Runs the demo once for each seed, and prints what it learned and the memory that it took.

python benchmarks/demo_seeds.py [SEED...]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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


def measure(seed: str, folder: str) -> str:
    started, peak = time.monotonic(), 0
    command = [TREADLE, "demo", "--run", folder, "--set", f"seed={seed}"]
    demo = psutil.Popen(command, stdout=sys.stderr)
    while demo.poll() is None:
        peak = max(peak, resident(demo))
        time.sleep(0.5)
    minutes = (time.monotonic() - started) / 60
    if demo.returncode:
        sys.exit(f"the demo failed for seed {seed}")
    subprocess.run([TREADLE, "audit", folder], stdout=sys.stderr, check=True)
    status = json.loads(subprocess.check_output([TREADLE, "status", folder, "--json"]))
    curve = ", ".join(f"{e['pass_rate']:.0%} at {e['step']}" for e in status["evals"])
    episodes = sum(step["metrics"]["episodes"] for step in status["steps"])
    return (
        f"seed {seed}: {curve}; {episodes:.0f} episodes, {minutes:.1f} min, {peak / 2**30:.1f} GiB"
    )


if __name__ == "__main__":
    for seed in sys.argv[1:] or ["0", "1", "2"]:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(seed, folder), flush=True)
