"""Assembles the parts that a config names, for `train`, `rollout` and `eval`.

Everything that can be checked is checked before a new run folder is made, and the cheap checks
come first.
"""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.config import Config, check_resumable
from treadle.core.errors import ConfigError, ModelError
from treadle.core.hashing import digest, file_digest
from treadle.core.progress import Progress
from treadle.core.types import Evaluation, Split, Step, Task
from treadle.envs.base import Env
from treadle.envs.loading import load_env, usable_tasks
from treadle.gateway.session import Policy
from treadle.rollout.evaluation import Evaluator
from treadle.rollout.runner import Runner
from treadle.rollout.scheduler import Scheduler
from treadle.rollout.tasks import split_tasks
from treadle.store.checkpoints import Checkpoints
from treadle.store.ledger import Ledger, write_run
from treadle.store.reader import DATABASE
from treadle.tokens.codec import ChatCodec
from treadle.train.recovery import recover, step_to_evaluate

if TYPE_CHECKING:
    from treadle.engines.local.model import LocalModel

log = logging.getLogger(__name__)


async def train(config: Config, folder: Path, progress: Progress) -> None:
    settings = config.train
    if settings.loss != "sft" and config.sampling.temperature == 0:
        raise ConfigError("sampling.temperature: at 0 a group's episodes are all the same")
    if settings.loss != "sft" and settings.group_size < 2 and ":" not in settings.advantage:
        raise ConfigError("train.group_size: episodes are compared, so it must be at least 2")
    async with _open(config, folder, progress, "train") as run:
        from treadle.train.loop import Loop
        from treadle.train.trainer import Trainer

        model = run.load_model(run.config.start_from)
        trainer = Trainer(model, run.codec.tokenizer, settings, config.seed)
        ledger = run.begin()
        if last := run.find_step(recover):
            log.info("resuming after step %d", last.number)
            trainer.restore(Checkpoints(folder).path(last))
        runner = await run.runner(model, last.version if last else 0)
        await Loop(
            ledger=ledger,
            trainer=trainer,
            engine=runner.policy.engine,
            scheduler=run.scheduler(runner),
            evaluator=run.evaluator(runner),
            settings=settings,
            progress=progress,
            last=last,
        ).run()


async def rollout(config: Config, folder: Path, groups: int, progress: Progress) -> None:
    """Collects with the run's newest weights until `groups` groups are waiting for a trainer."""
    async with _open(config, folder, progress, "train") as run:
        last = run.find_step(recover)
        model = run.load_model(run.weights(last))
        ledger = run.begin()
        scheduler = run.scheduler(await run.runner(model, last.version if last else 0))
        while (missing := groups - len(ledger.ready_groups())) > 0:
            await scheduler.collect(missing, config.train.group_size, "collecting")


async def evaluate(
    config: Config, folder: Path, checkpoint: Path | None, progress: Progress
) -> Evaluation:
    """Evaluates `checkpoint`, or else the run's newest weights."""
    async with _open(config, folder, progress, "eval") as run:
        checkpoint = (
            checkpoint.resolve() if checkpoint else run.weights(run.find_step(step_to_evaluate))
        )
        model = run.load_model(checkpoint)
        ledger = run.begin(keep_config=True)
        own = {Checkpoints(folder).path(step).resolve(): step for step in ledger.steps()}
        number: int | None
        if checkpoint is None or checkpoint == run.config.start_from:
            number, version = 0, 0
        elif step := own.get(checkpoint):
            number, version = step.number, step.version
        else:
            content = digest(
                [file_digest(file) for file in sorted(checkpoint.glob("*.safetensors"))]
            )
            number, version = None, ledger.name_weights(f"{checkpoint} {content}")
        return await run.evaluator(await run.runner(model, version)).evaluate(number)


@dataclass
class _Run:
    config: Config
    folder: Path
    progress: Progress
    stack: ExitStack
    env: Env
    tasks: dict[Split, dict[str, Task]]
    codec: ChatCodec
    ledger: Ledger | None
    """None until a new run begins."""
    resumed: bool

    def find_step(self, find: Callable[[Ledger], Step | None]) -> Step | None:
        return find(self.ledger) if self.ledger and self.resumed else None

    def weights(self, step: Step | None) -> Path | None:
        if step is None:
            return self.config.start_from
        return Checkpoints(self.folder).path(step).resolve()

    def load_model(self, checkpoint: Path | None) -> "LocalModel":
        from treadle.train.weights import load_model

        model = load_model(self.config.model, checkpoint, self.config.engine)
        dtype = str(model.dtype).removeprefix("torch.")
        log.info("%s on %s in %s", self.config.model, model.device, dtype)
        return model

    def begin(self, keep_config: bool = False) -> Ledger:
        """Writes the config and the split. From here on the folder is a run."""
        ledger = self.ledger = self.ledger or self.stack.enter_context(write_run(self.folder))
        if not self.resumed:
            if _has_results(ledger):
                raise ConfigError(f"another process has started a run in {self.folder}")
            ledger.open_generation(self.config.to_data())
        if not (self.resumed and keep_config):
            ledger.set_config(self.config.to_data())
            draft = self.folder / "config.partial"
            draft.write_text(self.config.to_yaml(), encoding="utf-8")
            draft.replace(self.folder / "config.yaml")
        ledger.add_tasks((t, split) for split, tasks in self.tasks.items() for t in tasks.values())
        return ledger

    async def runner(self, model: "LocalModel", version: int) -> Runner:
        from treadle.engines.local.engine import LocalEngine

        config = self.config
        engine = LocalEngine(model, config.engine)
        if engine.context_length < min(model.context_length, config.sampling.max_context):
            # Episodes would be cut short, and the model scored for it.
            raise ConfigError(
                f"the engine's cache holds {engine.context_length} tokens, less than one "
                "conversation; raise engine.cache_mb or lower sampling.max_context"
            )
        await engine.update(version)
        policy = Policy(self.codec, engine, model.stop_ids | {self.codec.close_id})
        timeout, demonstrate = config.rollout.timeout, config.train.loss == "sft"
        return Runner(self.env, policy, config.sampling, config.sandbox, timeout, demonstrate)

    def scheduler(self, runner: Runner) -> Scheduler:
        assert self.ledger is not None
        config, tasks = self.config, self.tasks["train"]
        return Scheduler(self.ledger, runner, tasks, config.rollout, config.seed, self.progress)

    def evaluator(self, runner: Runner) -> Evaluator:
        assert self.ledger is not None
        config, tasks = self.config, self.tasks["eval"]
        return Evaluator(
            self.ledger, runner, tasks, config.eval, config.rollout, config.seed, self.progress
        )


@asynccontextmanager
async def _open(
    config: Config, folder: Path, progress: Progress, needs: Split
) -> AsyncIterator[_Run]:
    if missing := [name for name in ("torch", "transformers", "peft") if not find_spec(name)]:
        raise ModelError(f"running a model needs {', '.join(missing)}: install the extra `train`")
    with ExitStack() as stack:
        ledger = stack.enter_context(write_run(folder)) if (folder / DATABASE).exists() else None
        # A folder in which nothing was ever scored takes any config: the last one may be why.
        resumed = ledger is not None and _has_results(ledger)
        if ledger and resumed:
            stored = ledger.config() or {}
            if stored.get("start_from") and not config.start_from:  # Only `train` has --from.
                config = config.model_copy(update={"start_from": Path(stored["start_from"])})
            check_resumable(stored, config, folder, ("train.",) if needs == "eval" else ())

        env = load_env(config.env, config.agent, config.sandbox, config.seed)
        found = await usable_tasks(env, progress)
        known = ledger.splits() if ledger and resumed else {}
        splits = split_tasks(found, config.seed, config.eval.tasks, config.eval.max_share, known)
        tasks: dict[Split, dict[str, Task]] = {"train": {}, "eval": {}}
        for task in found:
            tasks[splits[task.id]][task.id] = task
        if not tasks[needs]:
            raise ConfigError(
                f"{'no' if needs == 'eval' else 'every'} task of {len(found)} is held out; "
                "see eval.tasks and eval.max_share"
            )

        progress.begin("loading the model")
        codec = ChatCodec.load(config.model)
        log.info("%d tasks to train on, %d held out", len(tasks["train"]), len(tasks["eval"]))
        yield _Run(config, folder, progress, stack, env, tasks, codec, ledger, resumed)


def _has_results(ledger: Ledger) -> bool:
    return "scored" in ledger.episode_counts()
