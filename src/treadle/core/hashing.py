"""Hashes that are the same in every process and every release."""

import hashlib
import json
from pathlib import Path


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def derive_seed(*values: object) -> int:
    return int(digest(*values)[:15], 16)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
