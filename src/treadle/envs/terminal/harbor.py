"""Reads Harbor task folders."""

import ast
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from treadle.core.errors import ConfigError, TaskError
from treadle.core.files import read_text
from treadle.envs.terminal.job import PYTEST_FILE, TEST_SCRIPT, Job

_Seconds = Annotated[float, Meta(gt=0)]
_Megabytes = Annotated[int, Meta(gt=0)]
_Size = Annotated[str, Meta(pattern=r"(?i)^\s*\d+(\.\d+)?\s*[gm]i?b?\s*$")]
_CANARY = re.compile(r"\A(?:\s*(?:<!--|#).*canary.*\n)+", re.IGNORECASE)


class _Agent(Struct):
    timeout_sec: _Seconds | None = None
    user: str | int | None = None


class _Verifier(Struct):
    timeout_sec: _Seconds = 600
    user: str | int | None = None
    env: dict[str, str] = field(default_factory=dict)
    environment_mode: str = "shared"


class _Environment(Struct):
    build_timeout_sec: _Seconds = 600
    docker_image: str | None = None
    memory_mb: _Megabytes | None = None
    storage_mb: _Megabytes | None = None
    memory: _Size | None = None
    storage: _Size | None = None
    gpus: int = 0
    env: dict[str, str] = field(default_factory=dict)
    workdir: str | None = None
    mcp_servers: list[Any] = field(default_factory=list)
    os: str = "linux"


class _Toml(Struct):
    agent: _Agent = field(default_factory=_Agent)
    verifier: _Verifier = field(default_factory=_Verifier)
    environment: _Environment = field(default_factory=_Environment)
    steps: list[Any] = field(default_factory=list)


def task_folders(root: Path) -> list[Path]:
    """The folders in `root`, or `root` alone if it is itself a task."""
    if not root.is_dir():
        raise ConfigError(f"env.tasks: {root} is not a folder")
    if _find(root, "instruction.md"):
        return [root]
    folders = sorted(p for p in root.iterdir() if p.is_dir() and not p.name.startswith((".", "__")))
    if not folders:
        raise ConfigError(f"env.tasks: {root} holds no task folders")
    return folders


def read_task(folder: Path) -> tuple[str, Job]:
    """A task's prompt and job. Raises `TaskError` if it is broken or needs what we lack."""
    instruction = _find(folder, "instruction.md")
    if instruction is None:
        raise TaskError("it has no instruction.md")
    prompt = _CANARY.sub("", read_text(instruction, TaskError)).strip()
    if not prompt:
        raise TaskError("its instruction.md is empty")

    toml = _read_toml(folder)
    environment, context = toml.environment, _find(folder, "environment")
    dockerfile = _find(context, "Dockerfile")
    unsupported = {
        "docker compose": any(_find(context, f"docker-compose.{e}") for e in ("yaml", "yml")),
        "a Dockerfile outside environment/": not dockerfile and _find(folder, "Dockerfile"),
        "container.def": not dockerfile and _find(folder, "container.def"),
        "environment.docker_image": not dockerfile and environment.docker_image,
        "environment.gpus": environment.gpus,
        "environment.mcp_servers": environment.mcp_servers,
        "environment.os": environment.os.lower() != "linux",
        "agent.user": toml.agent.user not in (None, 0, "0", "root"),
        "verifier.user": toml.verifier.user not in (None, 0, "0", "root"),
        "verifier.environment_mode": toml.verifier.environment_mode.lower() != "shared",
        "steps": toml.steps,
    }
    if needs := [name for name, used in unsupported.items() if used]:
        raise TaskError(f"treadle does not support {', '.join(needs)}")
    return prompt, Job(
        tests=_read_tests(folder),
        folder=folder,
        dockerfile=dockerfile,
        workdir=environment.workdir,
        env=environment.env,
        verifier_env=toml.verifier.env,
        memory_mb=environment.memory_mb or _megabytes(environment.memory),
        disk_mb=environment.storage_mb or _megabytes(environment.storage),
        agent_timeout=toml.agent.timeout_sec,
        verifier_timeout=toml.verifier.timeout_sec,
        build_timeout=environment.build_timeout_sec,
    )


def _read_toml(folder: Path) -> _Toml:
    path = _find(folder, "task.toml")
    try:
        data = tomllib.loads(read_text(path, TaskError)) if path else {}
        return msgspec.convert(data, _Toml, strict=False)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, RecursionError) as error:
        raise TaskError(f"task.toml: {error}") from error


def _read_tests(folder: Path) -> dict[str, Path | str]:
    tests = _find(folder, "tests")
    for name in (PYTEST_FILE, TEST_SCRIPT):
        if tests and (entry := _find(tests, name)):
            text = read_text(entry, TaskError)
            if name == PYTEST_FILE:
                try:
                    ast.parse(text)
                except (SyntaxError, ValueError, RecursionError) as error:
                    raise TaskError(f"tests/{name}: {error}") from error
            return {**{path.name: path for path in tests.iterdir() if path != entry}, name: text}
    raise TaskError(f"it has neither tests/{TEST_SCRIPT} nor tests/{PYTEST_FILE}")


def _megabytes(size: str | None) -> int | None:
    if size is None:
        return None
    number = float(size.lower().strip().rstrip("gmib"))
    return max(1, round(number * (1024 if "g" in size.lower() else 1)))


def _find(folder: Path | None, name: str) -> Path | None:
    """An entry by name in any letter case, as on the file systems that tasks are often made on."""
    if folder is None or not folder.is_dir():
        return None
    if (folder / name).exists():
        return folder / name
    return next((path for path in folder.iterdir() if path.name.lower() == name.lower()), None)
