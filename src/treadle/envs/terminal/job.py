"""A terminal task in full, wherever it came from."""

from pathlib import Path

from msgspec import Struct, field

from treadle.sandbox.base import Recipe

TEST_SCRIPT = "test.sh"
FINAL_TEST = "test_final_state.py"
INITIAL_TEST = "test_initial_state.py"


class Tests(Struct, frozen=True):
    files: dict[str, Path | str]
    """What goes in `/tests`: a copy of a path, or the given text."""
    pytest: list[str] = field(default_factory=list)
    """Which of them to run with pytest. With none, `TEST_SCRIPT` runs and writes the reward."""
    workdir: str | None = None
    """Where pytest runs, if not where the agent starts."""
    downloads: bool = False
    """`TEST_SCRIPT` fetches more than running pytest directly would bring."""


class Job(Struct, frozen=True):
    tests: Tests
    folder: Path | None = None
    """Where the task was read from, unless it was generated."""
    recipe: Recipe | None = None
    """None runs on the `host` image."""
    setup: str = ""
    """A script that makes the starting state, in the agent's shell."""
    initial_tests: Tests | None = None
    """They pass before the agent acts."""
    solution: Path | None = None
    """A script that solves the task, in the folder that it expects at `/solution`."""
    demonstration: list[str] | None = None
    """Commands that solve a generated task, for a supervised warm-up."""
    workdir: str | None = None
    user: str | None = None
    verifier_user: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    verifier_env: dict[str, str] = field(default_factory=dict)
    solution_env: dict[str, str] = field(default_factory=dict)
    network: bool = True
    """False forbids it. True leaves it to `sandbox.network`."""
    cpus: float | None = None
    memory_mb: int | None = None
    disk_mb: int | None = None
    agent_timeout: float | None = None
    verifier_timeout: float = 600
