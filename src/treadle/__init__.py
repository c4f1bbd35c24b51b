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
    from treadle.envs.datasets import Dataset
    from treadle.envs.maths import grade_math

__all__ = [
    "ContextOverflow",
    "Dataset",
    "Env",
    "Episode",
    "Reward",
    "Task",
    "TaskError",
    "grade_math",
]

_HOMES = {
    "ContextOverflow": "core.errors",
    "Dataset": "envs.datasets",
    "Env": "envs.base",
    "Episode": "agents.episode",
    "Reward": "core.types",
    "Task": "core.types",
    "TaskError": "core.errors",
    "grade_math": "envs.maths",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(import_module(f"treadle.{_HOMES[name]}"), name)
