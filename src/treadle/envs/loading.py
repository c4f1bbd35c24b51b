"""From the config to an environment and its usable tasks."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable

from treadle.agents.settings import AgentSettings
from treadle.core import plugins
from treadle.core.errors import ConfigError, TaskError, TreadleError
from treadle.core.progress import Progress
from treadle.core.types import Task
from treadle.core.workers import map_at_once
from treadle.envs.base import Env, EnvSettings
from treadle.envs.conversations import Conversations
from treadle.envs.geo3k.env import Geo3k
from treadle.envs.runner.env import Runners
from treadle.envs.terminal.env import Terminal
from treadle.sandbox.base import SandboxSettings

log = logging.getLogger(__name__)

_BUILT_IN = {
    "terminal": Terminal,
    "geo3k": Geo3k,
    "runner": Runners,
    "conversations": Conversations,
}
_SOURCE_KEYS = {"tasks", "dataset", "dataset_split", "dataset_cache", "generated", "kinds"}
_KEYS = {
    "terminal": {*_SOURCE_KEYS, "reward", "checked", "default_image", "test_timeout"},
    "geo3k": {*_SOURCE_KEYS, "geo3k"},
    "runner": {"runner", "dataset_split", "dataset_cache"},
    "conversations": {"tasks"},
}
"""What each reads of `env`, besides `name` and `overfit`."""


def load_env(
    settings: EnvSettings, agent: AgentSettings, sandbox: SandboxSettings, seed: int
) -> Env:
    kind = plugins.resolve("env.name", settings.name, _BUILT_IN)
    changed = settings.model_dump(exclude_defaults=True).keys() - {"name", "overfit"}
    for key in sorted(changed - _KEYS.get(settings.name, {"tasks", "options"})):
        log.warning("env.%s has no effect on %s", key, settings.name)

    if kind is Terminal:
        return Terminal(settings, agent, sandbox, seed)
    if agent.kind != "command":
        raise ConfigError(f"agent.kind: only the terminal environment can run a {agent.kind}")
    if kind is Geo3k:
        return Geo3k(settings, seed)
    if kind is Runners:
        return Runners(settings, sandbox)
    if kind is Conversations:
        if settings.tasks is None:
            raise ConfigError("env.tasks: conversations needs a JSON Lines file")
        return Conversations(settings.tasks)
    if not (inspect.isclass(kind) and issubclass(kind, Env)):
        raise ConfigError(f"env.name: {settings.name} is not a subclass of treadle.Env")
    if not inspect.iscoroutinefunction(kind.run):
        raise ConfigError(f"env.name: {kind.__name__}.run must be `async def`")
    options = {**settings.options, **({"tasks": settings.tasks} if settings.tasks else {})}
    try:
        env: Env = kind(**options)
    except Exception as error:
        given = f" with {', '.join(options)}" if options else ""
        raise ConfigError(
            f"env.name: cannot make {kind.__name__}{given}: {plugins.locate(error)}"
        ) from error
    return env


async def usable_tasks(
    env: Env, progress: Progress, select: Callable[[list[Task]], list[Task]] = list
) -> list[Task]:
    """The environment's tasks, less the broken ones, which are named.

    `select` is given the whole listing, broken tasks included, and chooses those to prepare.
    """
    name = type(env).__name__

    async def fault(task: Task) -> str | None:
        try:
            await env.prepare(task)
        except TaskError as error:
            return f"{task.id}: {error}"
        finally:
            progress.advance()
        return None

    try:
        progress.begin("listing tasks")
        tasks = list(env.tasks())
        _check(name, tasks)
        tasks = select(tasks)
        progress.begin("preparing tasks", len(tasks))
        faults = await map_at_once(fault, tasks, env.prepare_at_once)
    except TreadleError:
        raise
    except Exception as error:
        raise ConfigError(f"{name} cannot list its tasks: {plugins.locate(error)}") from error
    usable = [task for task, problem in zip(tasks, faults, strict=True) if not problem]
    broken = list(filter(None, faults))
    if not usable:
        more = f" (and {len(broken) - 3} more)" if len(broken) > 3 else ""
        raise TaskError(f"no task is usable. {'; '.join(broken[:3])}{more}")
    for problem in broken:
        log.warning("left out %s", problem)
    return usable


def _check(name: str, tasks: list[Task]) -> None:
    if not tasks:
        raise ConfigError(f"{name} has no tasks")
    for task in tasks:
        if not (
            isinstance(task, Task) and isinstance(task.id, str) and isinstance(task.prompt, str)
        ):
            raise ConfigError(
                f"{name}.tasks must give treadle.Task objects with a string id and prompt, "
                f"not {task!r:.80}"
            )
    [(commonest, count)] = Counter(task.id for task in tasks).most_common(1)
    if count > 1:
        raise ConfigError(f"{name} has {count} tasks with the id {commonest!r}")
