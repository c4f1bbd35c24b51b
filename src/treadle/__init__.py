"""Train any LLM agent by reinforcement learning on sandboxed tasks.

The names in `__all__` are the whole public interface. They load on first use, so that the
command line starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.agents.episode import Episode
    from treadle.core.errors import ContextOverflow, TaskError
    from treadle.core.types import Reward, Task
    from treadle.envs.base import Env

__all__ = ["ContextOverflow", "Env", "Episode", "Reward", "Task", "TaskError"]

_HOMES = {
    "ContextOverflow": "core.errors",
    "Env": "envs.base",
    "Episode": "agents.episode",
    "Reward": "core.types",
    "Task": "core.types",
    "TaskError": "core.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(import_module(f"treadle.{_HOMES[name]}"), name)
