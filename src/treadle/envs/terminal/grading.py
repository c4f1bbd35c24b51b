"""Grades a sandbox's final state. The model's text is never looked at."""

import importlib.util
import math
import shlex
from functools import cache
from pathlib import Path

import msgspec

from treadle.core.errors import GraderError
from treadle.core.types import Reward
from treadle.envs.terminal.job import PYTEST_FILE, TEST_SCRIPT, Job
from treadle.sandbox.base import TOOLS, CommandResult, Sandbox, Shell, Wrecked

_RUNNER = "run_pytest.py"
_PYTEST_MODULES = [
    *("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments"),
    *("exceptiongroup", "tomli", "typing_extensions"),  # What it also needs on Python 3.10.
]
_KILLED = (128 + 9, 128 + 15, 128 + 2, 128 + 1)


def tools(job: Job) -> dict[str, Path]:
    """What the verifier needs from this machine."""
    return _pytest_tools() if PYTEST_FILE in job.tests else {}


async def grade(sandbox: Sandbox, job: Job, partial: bool) -> Reward:
    """Raises `Wrecked` if the tests hang or are killed, `GraderError` if they give no verdict."""
    if PYTEST_FILE in job.tests:  # Its test.sh would download pytest, and say 0 when it can't.
        command = ["python3", "-I", "-B", f"{TOOLS}/{_RUNNER}", TOOLS, f"/tests/{PYTEST_FILE}"]
    else:
        command = ["bash", f"/tests/{TEST_SCRIPT}"]
    if job.verifier_env:
        command = [
            "env",
            *(f"{name}={value}" for name, value in job.verifier_env.items()),
            *command,
        ]
    async with sandbox.verifier(job.tests) as shell:
        result = await shell.run(shlex.join(command), job.verifier_timeout)
        if result.stopped:
            raise Wrecked(f"the tests were stopped at the {result.stopped} limit")
        if result.shell_lost or result.exit_code in _KILLED:
            raise Wrecked("the tests were killed")
        parts = await _read_verdict(shell, result)
    if "reward" in parts or len(parts) == 1:
        share = parts.pop("reward") if "reward" in parts else parts.popitem()[1]
    else:
        share = sum(parts.values()) / len(parts)
    passed = share >= 1
    value = share if partial else float(passed)
    return Reward(
        value, {**parts, "tests_passed": share, "wrecked": 0}, passed, result.output[-4000:]
    )


async def _read_verdict(shell: Shell, tests: CommandResult) -> dict[str, float]:
    found = await shell.run(
        "cd /logs/verifier; for f in reward.json reward.txt; do "
        '[[ -f $f ]] && printf "%s\\n%s" $f "$(<$f)" && break; done'
    )
    if found.shell_lost or found.stopped:
        raise Wrecked("the tests were killed")
    name, _, text = found.output.partition("\n")
    if not name:
        last = " ".join(" ".join(tests.output.strip().splitlines()[-3:]).split())[-300:]
        raise GraderError(f"the tests gave no verdict (exit code {tests.exit_code}): {last}")
    try:
        if name == "reward.json":
            parts = msgspec.json.decode(text, type=dict[str, float])
        else:
            parts = {"reward": float(text)}
    except ValueError:
        parts = {}
    if not parts or not all(map(math.isfinite, parts.values())):
        raise GraderError(f"{name} holds no finite reward: {text!r:.80}")
    return parts


@cache
def _pytest_tools() -> dict[str, Path]:
    paths = [Path(__file__).with_name(_RUNNER)]
    for spec in map(importlib.util.find_spec, _PYTEST_MODULES):
        if spec and spec.origin:
            file = Path(spec.origin)
            paths.append(file.parent if spec.submodule_search_locations else file)
    return {path.name: path for path in paths}
