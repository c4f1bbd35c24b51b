"""What an environment is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from treadle.agents.episode import Episode
from treadle.core.settings import AnyCase, CodeName, LocalPath, ModelName, Settings
from treadle.core.types import EpisodeRecord, Message, Reward, Task
from treadle.envs.geo3k.settings import Geo3kSettings
from treadle.envs.runner.settings import RunnerSettings
from treadle.sandbox.base import IMAGE_NAME


class EnvSettings(Settings):
    name: CodeName = "terminal"
    """`terminal`, `geo3k`, `runner`, `conversations`, or your own class as `file.py:Class`."""
    tasks: LocalPath | None = None
    """Where tasks are: a folder of task folders for `terminal`, a dataset's file for `geo3k`, a
    JSON Lines file for `conversations`. Your own class gets it as the argument `tasks`."""
    dataset: ModelName | None = None
    """A Hugging Face dataset or a local one: for `terminal`, of task folders or rows that name
    them; for `geo3k`, of problems. Ignored if `tasks` is set."""
    dataset_split: str = Field("train", min_length=1)
    """The split whose rows to take."""
    dataset_cache: LocalPath | None = None
    """Where downloads are kept. Unset: in treadle's own cache."""
    checked: LocalPath | None = None
    """`terminal`: the output of `treadle tasks check --json`. Only its `ok` tasks run."""
    default_image: Annotated[str, Field(pattern=IMAGE_NAME)] | None = None
    """`terminal`: the image for a task folder that describes none. Unset: `host`."""
    test_timeout: float | None = Field(None, gt=0)
    """`terminal`: seconds that grading may take. Unset: the task's own limit."""
    overfit: int | None = None
    """Train on one task alone: this entry, counted from 0 and modulo their number, of all the
    tasks in their listed order."""
    options: dict[str, Any] = {}
    """Keyword arguments for your own class."""
    generated: int | None = Field(None, ge=0, le=100_000)
    """`terminal`, `geo3k`: how many tasks to generate. Unset: 1024, or none with `tasks` or
    `dataset`."""
    kinds: list[Annotated[str, AnyCase]] | None = Field(None, min_length=1)
    """`terminal`, `geo3k`: the kinds of task to generate. Unset: all."""
    reward: Annotated[Literal["binary", "partial"], AnyCase] = "binary"
    """`terminal`: `partial` pays the share of tests passed."""
    geo3k: Geo3kSettings = Geo3kSettings()
    runner: dict[str, RunnerSettings] = {}
    """`runner`: the programs that play the episodes, by name."""


class Env(ABC):
    """A source of tasks, and the way to attempt and grade one. Many attempts run at once."""

    prepare_at_once = 1
    """How many calls of `prepare` may be under way together."""

    @abstractmethod
    def tasks(self) -> Iterable[Task]:
        """Every task. treadle holds some out for evaluation."""

    @abstractmethod
    async def run(self, task: Task, episode: Episode) -> float | Reward:
        """Makes one attempt. An exception fails the episode, which is then retried, not scored."""

    async def prepare(self, task: Task) -> None:  # noqa: B027
        """Called for each task before any episode. Raise `TaskError` to leave the task out."""

    def rescore(self, task: Task, episodes: Sequence[EpisodeRecord]) -> Sequence[float] | None:
        """The scores to train a group's episodes on, if not their rewards."""
        return None

    def demonstrate(self, task: Task) -> Sequence[str | Message] | None:
        """Replies that solve the task, for `train.loss: sft` to play and imitate."""
        return None
