"""Hashes that are the same in every process and every release."""

import hashlib
import json
import stat
from collections.abc import Collection
from pathlib import Path


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def derive_seed(*values: object) -> int:
    return int(digest(*values)[:15], 16)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def folder_digest(folder: Path, without: Collection[str] = ()) -> str:
    """Covers names, contents, links and the right to execute, but not times or place."""

    def content(path: Path) -> object:
        if path.is_symlink():
            return str(path.readlink()), path.is_file() and file_digest(path)
        return path.stat().st_mode & stat.S_IXUSR, path.is_file() and file_digest(path)

    names = (path.relative_to(folder) for path in folder.rglob("*"))
    kept = (name for name in names if not any(map(name.is_relative_to, without)))
    return digest({str(name): content(folder / name) for name in kept})
