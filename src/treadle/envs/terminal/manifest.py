"""Harbor's `task.toml`. A task without one has its defaults."""

import math
import re
import shlex
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from treadle.core.errors import TaskError
from treadle.core.files import read_text
from treadle.sandbox.base import IMAGE_NAME

_Positive = Annotated[float, Meta(gt=0, le=1e9)]
_Megabytes = Annotated[int, Meta(gt=0)]
_Size = Annotated[str, Meta(pattern=r"(?i)^\s*\d+(\.\d+)?\s*[gmk]i?b?\s*$")]
_Variables = dict[Annotated[str, Meta(pattern=r"^[^=\x00-]+$")], str | int | float]
_FROM_HOST = re.compile(r"\$\{[^}:]+(?::-(?P<default>.*))?\}")


class _Section(Struct):
    env: _Variables = field(default_factory=dict)

    def variables(self) -> dict[str, str]:
        """`${NAME:-default}` gives its default, because no host variable enters a sandbox."""
        found = {}
        for name, value in self.env.items():
            template = _FROM_HOST.fullmatch(str(value))
            if template and template["default"] is None:
                raise TaskError(f"task.toml: env.{name} needs the host's variable {value}")
            found[name] = template["default"] if template else str(value)
        return found


class _Phase(_Section):
    user: str | int | None = None
    network_mode: str | None = None

    @property
    def user_name(self) -> str | None:
        return None if self.user is None else str(self.user)


class _Agent(_Phase):
    timeout_sec: _Positive | None = None


class _Verifier(_Phase):
    timeout_sec: _Positive = 600
    environment_mode: str = "shared"
    environment: dict[str, Any] | None = None
    collect: list[Any] = field(default_factory=list)


class _Healthcheck(Struct):
    command: str
    interval_sec: _Positive = 5
    timeout_sec: _Positive = 30
    start_period_sec: Annotated[float, Meta(ge=0, le=1e9)] = 0
    retries: int = 3

    def script(self) -> str:
        """Waits until the command passes, and fails if it never does."""
        tries = max(1, self.retries) + math.ceil(self.start_period_sec / self.interval_sec)
        probe = f"timeout {self.timeout_sec} bash -c {shlex.quote(self.command)}"
        return (
            f"(tries={tries}; until {probe}; do "
            "((--tries)) || { echo 'environment.healthcheck never passed'; exit 1; }; "
            f"sleep {self.interval_sec}; done)"
        )


class _Environment(_Section):
    build_timeout_sec: _Positive = 600
    docker_image: Annotated[str, Meta(pattern=IMAGE_NAME)] | None = None
    workdir: Annotated[str, Meta(pattern=r"^/")] | None = None
    healthcheck: _Healthcheck | None = None
    network_mode: str | None = None
    allow_internet: bool = True
    cpus: _Positive | None = None
    memory_mb: _Megabytes | None = None
    storage_mb: _Megabytes | None = None
    memory: _Size | None = None
    storage: _Size | None = None
    os: str = "linux"
    gpus: int = 0
    tpu: dict[str, Any] | None = None
    mcp_servers: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.memory_mb = self.memory_mb or _megabytes(self.memory)
        self.storage_mb = self.storage_mb or _megabytes(self.storage)
        self.network_mode = self.network_mode or ("public" if self.allow_internet else "no-network")


class Manifest(Struct):
    agent: _Agent = field(default_factory=_Agent)
    verifier: _Verifier = field(default_factory=_Verifier)
    environment: _Environment = field(default_factory=_Environment)
    solution: _Section = field(default_factory=_Section)
    steps: list[Any] = field(default_factory=list)

    @property
    def network(self) -> bool:
        """The agent and the verifier share one network, so either can forbid it."""
        return self._network_modes() == {"public"}

    def unsupported(self) -> list[str]:
        environment, verifier = self.environment, self.verifier
        other_modes = self._network_modes() - {"public", "no-network"}
        needs = {
            "steps": self.steps,
            "environment.gpus": environment.gpus,
            "environment.tpu": environment.tpu,
            "environment.mcp_servers": environment.mcp_servers,
            "environment.os": environment.os.lower() != "linux",
            "verifier.environment_mode": verifier.environment_mode.lower() != "shared",
            "verifier.environment": verifier.environment is not None,
            "verifier.collect": verifier.collect,
            **{f"network_mode {mode!r}": True for mode in sorted(other_modes)},
        }
        return [name for name, needed in needs.items() if needed]

    def _network_modes(self) -> set[str]:
        modes = self.agent.network_mode, self.verifier.network_mode
        return {str(mode or self.environment.network_mode).lower() for mode in modes}


def read_manifest(path: Path | None) -> Manifest:
    try:
        data = tomllib.loads(read_text(path, TaskError)) if path else {}
        return msgspec.convert(_lower_keys(data), Manifest, strict=False)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, RecursionError) as error:
        raise TaskError(f"task.toml: {error}") from error


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Unknown keys pass, as in Harbor, so a limit under `[Agent]` would go unnoticed."""
    return {
        key.lower(): _lower_keys(value) if type(value) is dict and key.lower() != "env" else value
        for key, value in table.items()
    }


def _megabytes(size: str | None) -> int | None:
    if size is None:
        return None
    text = size.lower().strip().rstrip("ib")
    return max(1, round(float(text[:-1]) * {"g": 1024, "m": 1, "k": 1 / 1024}[text[-1]]))
