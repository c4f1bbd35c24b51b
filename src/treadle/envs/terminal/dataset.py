"""Finds the task folders of `env.dataset`: a Hugging Face dataset, or a local one."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from treadle.core.errors import ConfigError
from treadle.envs.datasets.sources import locate, open_table, split_files
from treadle.envs.terminal.folders import is_task, task_folders

_TABLES = (".parquet", ".jsonl")

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    """A task's folder, and what a row says where the folder is silent."""

    folder: Path
    prompt: str = ""
    timeout: float | None = None


class _Extra(Struct):
    task_dir: str | None = None
    max_time: float | None = None


class _RewardSpec(Struct):
    ground_truth: str | None = None


class _Row(Struct):
    description: str | None = None
    task_dir: str | None = None
    extra_info: _Extra | None = None
    reward_spec: _RewardSpec | None = None


def read_dataset(name: str, split: str, cache: Path | None) -> list[Entry]:
    """Sorted by folder name. Rows choose the tasks; a dataset without rows gives all it holds."""
    try:
        source, _ = locate(name, cache)
        if source.is_file():
            return _read_rows([source], source.parent)
        if files := split_files(source, split, _TABLES):
            return _read_rows(files, source)
    except ConfigError as error:
        raise ConfigError(f"env.dataset: {error}") from error
    for place in (source / split, source / "tasks", source):
        if place.is_dir() and any(map(is_task, folders := task_folders(place))):
            return list(map(Entry, folders))
    raise ConfigError(f"env.dataset: {name} has neither task folders nor rows for {split!r}")


def _read_rows(files: list[Path], root: Path) -> list[Entry]:
    entries: dict[Path, Entry] = {}
    faults: list[str] = []
    for table in map(open_table, files):
        for index, fields in enumerate(table.scan(_Row.__struct_fields__)):
            try:
                row = msgspec.convert(fields, _Row, strict=False)
            except msgspec.ValidationError as error:
                faults.append(f"{table.where(index)}: {error}")
                continue
            extra, spec = row.extra_info or _Extra(), row.reward_spec or _RewardSpec()
            if not (written := extra.task_dir or spec.ground_truth or row.task_dir):
                faults.append(f"{table.where(index)} has no extra_info.task_dir")
                continue
            folder = _folder(written, root)
            entries.setdefault(folder, Entry(folder, row.description or "", extra.max_time))
    if not entries:
        raise ConfigError(faults[0] if faults else f"{files[0]} has no rows")
    for fault in faults:
        log.warning("env.dataset: left out, since %s", fault)
    return sorted(entries.values(), key=lambda entry: entry.folder.name)


def _folder(written: str, root: Path) -> Path:
    """Rows hold paths of the machine that wrote them, so a folder is also sought by its name."""
    name = Path(written).name
    places = (root / written, Path(written), root / "tasks" / name, root / name)
    # `Path.is_dir` would raise at a path that may not be looked at, as under another user's home.
    return next(filter(os.path.isdir, places), places[-1]).resolve()
