"""Grades a sandbox's final state. The model's text is never looked at.

The files under `verifier/` are the other half: they run inside, in the verifier view.
"""

import hashlib
import hmac
import importlib.metadata
import importlib.util
import math
import secrets
import shlex
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import msgspec

from treadle.core.errors import GraderError, last_words
from treadle.core.types import Reward
from treadle.envs.terminal.job import TEST_SCRIPT, Job, Tests
from treadle.sandbox.base import TOOLS, CommandResult, Sandbox, Shell, Wrecked

_VERIFIER = Path(__file__).with_name("verifier")
_INSIDE = f"{TOOLS}/{_VERIFIER.name}"
_PYTEST_MODULES = [
    *("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments"),
    *("exceptiongroup", "tomli", "typing_extensions"),  # What it also needs on Python 3.10.
]
_KEY, _TALLY = ".key", "tally"
_READ_TIMEOUT = 60


@cache
def tools() -> dict[str, Path]:
    """What the verifier needs from this machine."""
    # pluggy looks its own version up, for pytest's header.
    record = next(f for f in importlib.metadata.files("pluggy") or () if f.name == "METADATA")
    paths = [_VERIFIER, Path(record.locate()).parent]
    for spec in map(importlib.util.find_spec, _PYTEST_MODULES):
        if spec and spec.origin:
            file = Path(spec.origin)
            paths.append(file.parent if spec.submodule_search_locations else file)
    return {path.name: path for path in paths}


async def grade(sandbox: Sandbox, job: Job, user: str, partial: bool) -> Reward:
    """Raises `Wrecked` if the tests hang or are killed, `GraderError` if they give no verdict."""
    tests, key = job.tests, secrets.token_hex(16)
    files = {**tests.files, _KEY: key} if tests.pytest else tests.files
    async with sandbox.verifier(files, user) as shell:
        result = await shell.run(_command(job), job.verifier_timeout)
        if result.stopped:
            raise Wrecked(f"the tests were stopped at the {result.stopped} limit")
        if result.shell_lost:
            raise Wrecked("the tests were killed")
        name, text = await _read_verdict(shell, tests, result)
    parts = _open_tally(text, key) if name == _TALLY else _parse_reward(name, text)
    if "reward" in parts or len(parts) == 1:
        share = parts.pop("reward") if "reward" in parts else parts.popitem()[1]
    else:
        share = sum(parts.values()) / len(parts)
    passed = share >= 1
    value = share if partial else float(passed)
    return Reward(
        value, {**parts, "tests_passed": share, "wrecked": 0}, passed, result.output[-4000:]
    )


def with_variables(variables: Mapping[str, str], *command: str) -> str:
    settings = [f"{name}={value}" for name, value in variables.items()]
    return shlex.join(["env", *settings, *command] if settings else command)


def _command(job: Job) -> str:
    tests = job.tests
    if not job.folder:  # A generated test is plain bash, and needs no guard.
        return f"bash /tests/{TEST_SCRIPT}"
    if tests.pytest:
        files = [f"/tests/{name}" for name in tests.pytest]
        command = ["python3", f"{_INSIDE}/run_pytest.py", *files]
    else:
        command = ["bash", f"/tests/{TEST_SCRIPT}"]
    move = f"cd {shlex.quote(tests.workdir)}; " if tests.workdir else ""
    # `sh`, because bash would first read the file that BASH_ENV names.
    return move + with_variables(job.verifier_env, "/bin/sh", f"{_INSIDE}/guard.sh", *command)


async def _read_verdict(shell: Shell, tests: Tests, result: CommandResult) -> tuple[str, str]:
    """The name and the text of the file that holds it."""
    names = _TALLY if tests.pytest else "reward.json reward.txt"
    found = await shell.run(
        f"cd /logs/verifier; for f in {names}; do "
        '[[ -f $f ]] && printf "%s\\n%s" $f "$(<$f)" && break; done',
        _READ_TIMEOUT,
    )
    if found.shell_lost or found.stopped:
        raise Wrecked("the tests were killed")
    name, _, text = found.output.partition("\n")
    if not name:
        said = last_words(result.output, 6)
        raise GraderError(f"the tests gave no verdict (exit code {result.exit_code}): {said}")
    return name, text


def _open_tally(text: str, key: str) -> dict[str, float]:
    """A program that the tests start can write the file, but has no key to sign it with."""
    share, _, signature = text.encode().partition(b" ")
    if signature != hmac.new(key.encode(), share, hashlib.sha256).hexdigest().encode():
        raise GraderError("the tests' verdict was overwritten")
    return {"reward": float(share)}


def _parse_reward(name: str, text: str) -> dict[str, float]:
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
