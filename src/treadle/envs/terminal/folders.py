"""Reads task folders: Harbor's layout, Endless Terminals' own, and mixtures of the two."""

import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from treadle.core.errors import TaskError
from treadle.core.files import read_text
from treadle.envs.terminal import apptainer, stock
from treadle.envs.terminal.job import FINAL_TEST, INITIAL_TEST, TEST_SCRIPT, Job, Tests
from treadle.envs.terminal.manifest import Manifest, read_manifest
from treadle.sandbox.base import Recipe

log = logging.getLogger(__name__)

_MARKS = ("instruction.md", "task.toml", "task.json", FINAL_TEST)
_PARTS = ("environment", "tests", "solution", "solutions", "steps")
_COMPOSE = ("docker-compose.yaml", "docker-compose.yml")
_ANSWERS = ("tests", "solution", "solutions", "task.toml", "task.json", "container.sif")
_CANARY = re.compile(r"\A(?:\s*(?:<!--|#).*canary.*\n)+", re.IGNORECASE)
_READS_CONTEXT = re.compile(r"^\s*(?:COPY|ADD)\b|--mount=", re.IGNORECASE | re.MULTILINE)


class _Folder:
    """Entries by name in any letter case, as on the file systems that tasks are often made on."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.entries = sorted(path.iterdir()) if path and path.is_dir() else []
        self._named = {entry.name.lower(): entry for entry in self.entries}

    def __getitem__(self, name: str) -> Path | None:
        return self._named.get(name)


def is_task(path: Path) -> bool:
    folder = _Folder(path)
    return any(folder[name] for name in _MARKS) or bool(folder["environment"] and folder["tests"])


def task_folders(root: Path) -> list[Path]:
    """The tasks in `root`, whole or broken, by name. Or `root` alone, if it is itself one."""
    visible = (path for path in root.iterdir() if not path.name.startswith((".", "__")))
    folders = sorted(filter(Path.is_dir, visible), key=lambda path: path.name)
    if is_task(root) and not any(is_task(f) for f in folders if f.name.lower() not in _PARTS):
        return [root]
    if others := {folder for folder in folders if not _is_meant_as_task(folder)}:
        names = ", ".join(sorted(folder.name for folder in others)[:5])
        log.warning("%d folders of %s hold no part of a task: %s", len(others), root, names)
    return [folder for folder in folders if folder not in others]


def _is_meant_as_task(path: Path) -> bool:
    """Any other folder, say of logs, must not take a place in the numbering."""
    if path.name.lower().startswith("task"):
        return True
    try:
        folder = _Folder(path)
    except OSError:
        return True  # Reading it will name the cause.
    return any(folder[name] for name in (*_MARKS, *_PARTS, "dockerfile", "container.def"))


def read_task(path: Path, default_image: str | None = None, prompt: str = "") -> tuple[str, Job]:
    """A task's prompt and job. Raises `TaskError` if it is broken or needs what we lack.

    `default_image` and `prompt` stand in where the folder has none of its own.
    """
    if not path.is_dir():
        raise TaskError(f"{path} is not a folder")
    root = _Folder(path)
    environment, tests = _Folder(root["environment"]), _Folder(root["tests"])
    prompt = _read_prompt(root, environment, prompt)
    manifest = read_manifest(root["task.toml"])
    compose = [name for name in _COMPOSE if environment[name] or root[name]]
    if needs := [*(f"docker compose ({name})" for name in compose), *manifest.unsupported()]:
        raise TaskError(f"treadle does not support {', '.join(needs)}")

    agent, verifier, limits = manifest.agent, manifest.verifier, manifest.environment
    dockerfile, context, startup = _read_image(root, environment, manifest, default_image)
    # With no context there is nothing to hash, to send to the builder, or to leak.
    context = context if _READS_CONTEXT.search(dockerfile) else _Folder(None)
    secrets = _secrets(context, root, environment)
    recipe = Recipe(dockerfile, context.path, limits.build_timeout_sec, secrets)
    initial = tests[INITIAL_TEST] or environment[INITIAL_TEST] or root[INITIAL_TEST]
    return prompt, Job(
        tests=_read_tests(root, tests),
        folder=path,
        recipe=recipe if dockerfile else None,
        setup=f"{startup}\n{limits.healthcheck.script()}" if limits.healthcheck else startup,
        initial_tests=Tests({INITIAL_TEST: initial}, [INITIAL_TEST]) if initial else None,
        solution=_Folder(root["solution"])["solve.sh"],
        workdir=limits.workdir,
        user=agent.user_name,
        verifier_user=verifier.user_name,
        env=limits.variables(),
        verifier_env=verifier.variables(),
        solution_env=manifest.solution.variables(),
        network=manifest.network,
        cpus=limits.cpus,
        memory_mb=limits.memory_mb,
        disk_mb=limits.storage_mb,
        agent_timeout=agent.timeout_sec,
        verifier_timeout=verifier.timeout_sec,
    )


def _read_prompt(root: _Folder, environment: _Folder, default: str) -> str:
    if instruction := root["instruction.md"]:
        if prompt := _CANARY.sub("", read_text(instruction, TaskError)).strip():
            return prompt
        raise TaskError("its instruction.md is empty")
    if record := environment["task.json"] or root["task.json"]:
        fields = _read_record(record)
        text = fields.get("description") or fields.get("instruction")
        if isinstance(text, str) and text.strip():
            return text.strip()
        raise TaskError("its task.json has no text under description or instruction")
    if default.strip():
        return default.strip()
    raise TaskError("it has neither instruction.md nor task.json")


def _read_record(path: Path) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(read_text(path, TaskError), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise TaskError(f"task.json: {error}") from error
    return {key.lower(): value for key, value in fields.items()}


def _read_image(
    root: _Folder, environment: _Folder, manifest: Manifest, default: str | None
) -> tuple[str, _Folder, str]:
    """A Dockerfile, its context, and a script to run at the start. No Dockerfile means `host`."""
    if name := manifest.environment.docker_image:
        text = f"FROM {name}\n"
        if environment.entries and not environment["dockerfile"]:  # Harbor uploads these.
            text += f"COPY {json.dumps(['.', (manifest.environment.workdir or '.') + '/'])}\n"
        return text, environment, ""
    for folder in (environment, root):
        if file := folder["dockerfile"]:
            if text := read_text(file, TaskError).strip():
                return text + "\n", folder, ""
            raise TaskError("its Dockerfile is empty")
    for folder in (environment, root):
        if file := folder["container.def"]:
            definition = apptainer.convert(read_text(file, TaskError))
            return definition.dockerfile, folder, definition.startup
    if root["container.sif"]:  # Any other image would lack the task's files.
        raise TaskError("treadle does not support container.sif without its container.def")
    return f"FROM {default}\n" if default else "", _Folder(None), ""


def _secrets(context: _Folder, root: _Folder, environment: _Folder) -> tuple[str, ...]:
    """What in the context would give the answer away, were `COPY . .` to see it."""
    if context.path is None:
        return ()
    found = [entry for entry in root.entries if context is root and _is_secret(entry, True)]
    found += (entry for entry in environment.entries if _is_secret(entry, False))
    return tuple(str(entry.relative_to(context.path)) for entry in found)


def _is_secret(entry: Path, at_root: bool) -> bool:
    name = entry.name.lower()
    if name in (FINAL_TEST, INITIAL_TEST) or (at_root and name in _ANSWERS):
        return True
    if name == "task.json":  # Under environment/ it may instead be a file that the task is about.
        with suppress(TaskError):
            return "truth" in _read_record(entry)
    return False


def _read_tests(root: _Folder, tests: _Folder) -> Tests:
    files: dict[str, Path | str] = {
        entry.name: entry
        for entry in tests.entries
        if entry.name.lower() not in (FINAL_TEST, TEST_SCRIPT, "__pycache__")
    }
    entry = tests[TEST_SCRIPT]
    script = read_text(entry, TaskError) if entry else ""  # Bash would trip on a BOM or CRLF.
    named, workdir = stock.pytest_run(script)
    if final := tests[FINAL_TEST] or root[FINAL_TEST]:
        return Tests({**files, FINAL_TEST: final}, named or [FINAL_TEST], workdir)
    if not entry:
        raise TaskError(f"it has neither tests/{TEST_SCRIPT} nor {FINAL_TEST}")
    downloads = stock.fetches_libraries(script) if named else stock.installs_uv(script)
    return Tests({**files, TEST_SCRIPT: script}, named, workdir, downloads)
