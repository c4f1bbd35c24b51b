"""The geo3k environment: problems from a dataset or from the generator, one `play` each."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from treadle.agents.episode import Episode
from treadle.core.errors import TaskError
from treadle.core.types import Reward, Task
from treadle.envs.base import Env, EnvSettings
from treadle.envs.datasets import Dataset
from treadle.envs.geo3k import rows
from treadle.envs.geo3k.generator import generate
from treadle.envs.geo3k.loop import play
from treadle.envs.maths import check_reference

log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    """A task's `data`. It holds no image, so that a listing stays small."""

    where: str
    texts: Mapping[str, Any]
    load: Callable[[], Awaitable[Mapping[str, Any]]]


class Geo3k(Env):
    prepare_at_once = 8

    def __init__(self, settings: EnvSettings, seed: int) -> None:
        self._settings = settings
        self._seed = seed

    def tasks(self) -> Iterator[Task]:
        settings = self._settings
        if source := settings.tasks or settings.dataset:
            if settings.tasks and settings.dataset:
                log.info("env.dataset is ignored, because env.tasks is set")
            dataset = Dataset(source, split=settings.dataset_split, cache=settings.dataset_cache)
            wanted = (*rows.TEXT_COLUMNS, *rows.IMAGE_COLUMNS)
            dataset.columns = [name for name in dataset.columns if name in wanted]
            for index, row in enumerate(dataset.scan(*rows.TEXT_COLUMNS)):
                entry = _Entry(dataset.where(index), row, partial(dataset.load, index))
                # Not by content: many problems differ in their diagram alone.
                yield _task(rows.id_of(row) or f"row-{index + 1}", entry)
        count = (0 if source else 1024) if settings.generated is None else settings.generated
        for made in generate(count, self._seed, settings.kinds):
            texts = {"problem": made.problem, "answer": made.answer}
            yield _task(made.id, _Entry(made.id, texts, partial(asyncio.to_thread, made.row)))

    async def prepare(self, task: Task) -> None:
        with _naming(task.data.where):
            rows.problem_of(task.data.texts)
            await check_reference(rows.reference_of(task.data.texts))

    async def run(self, task: Task, episode: Episode) -> Reward:
        row = await task.data.load()
        with _naming(task.data.where):
            outcome = await play(row, episode.chat, self._settings.geo3k)
        report = f"answered {outcome.answer or 'nothing'}; the reference is {outcome.reference}"
        return Reward(float(outcome.right), outcome.metrics, report=report)

    def demonstrate(self, task: Task) -> Sequence[str]:
        return [f"\\boxed{{{rows.reference_of(task.data.texts)}}}"]


def _task(name: str, entry: _Entry) -> Task:
    with suppress(TaskError):  # `prepare` names it.
        return Task(name, rows.problem_of(entry.texts), entry)
    return Task(name, "", entry)


@contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except TaskError as error:
        raise TaskError(f"{where}: {error}") from error
