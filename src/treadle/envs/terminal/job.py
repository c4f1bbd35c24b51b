"""A terminal task in full, wherever it came from."""

from pathlib import Path

from msgspec import Struct, field

PYTEST_FILE = "test_final_state.py"
TEST_SCRIPT = "test.sh"


class Job(Struct, frozen=True):
    tests: dict[str, Path | str]
    """What goes in `/tests`: `PYTEST_FILE` or `TEST_SCRIPT`, and whatever that needs."""
    folder: Path | None = None
    """Where the task was read from, unless it was generated."""
    dockerfile: Path | None = None
    """None runs on the `host` image."""
    setup: str = ""
    """A script that makes the starting files."""
    demonstration: list[str] | None = None
    workdir: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    verifier_env: dict[str, str] = field(default_factory=dict)
    memory_mb: int | None = None
    disk_mb: int | None = None
    agent_timeout: float | None = None
    verifier_timeout: float = 600
    build_timeout: float = 600
