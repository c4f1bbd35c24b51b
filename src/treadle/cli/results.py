"""Results in words, for a terminal."""

import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from textwrap import indent

from treadle.cli.console import out, plain
from treadle.core.text import plural
from treadle.core.types import EpisodeRecord, Evaluation
from treadle.store.audit import Audit
from treadle.store.best import VALIDATION_LOSS
from treadle.store.browse.curves import held_out
from treadle.store.diagnosis import Finding
from treadle.store.reader import read_run
from treadle.store.status import Status, read_status

_COLUMNS = {
    "reward": "reward {:.2f}",
    "loss": "loss {:+.3f}",
    "entropy": "entropy {:.2f}",
    "grad_norm": "grad {:.2f}",
    "logprob_gap": "gap {:.0e}",
}
_LABEL = re.compile(r"((?:env|tag)/.+)/pass_rate_low")


def step_line(number: int, metrics: Mapping[str, float]) -> str:
    columns = [form.format(metrics[name]) for name, form in _COLUMNS.items() if name in metrics]
    total = sum(value for name, value in metrics.items() if name.startswith("time/"))
    rollout = metrics["time/rollout"]
    seconds = f"rollout {rollout:.1f}s  learn {total - rollout:.1f}s"
    return "  ".join([f"step {number:>3}", *columns, seconds])


def held_out_line(result: Evaluation) -> str:
    low, high = result.interval
    when = "the checkpoint" if result.step is None else f"step {result.step}"
    reward = f", mean reward {_reward(result):.3g}" if _is_dense(result) else ""
    if VALIDATION_LOSS in result.metrics:
        reward += f", validation loss {result.metrics[VALIDATION_LOSS]:.3g}"
    return (
        f"held-out at {when}: {result.pass_rate:.0%} of {plural(result.tasks, 'task')} "
        f"(95% interval {low:.0%} to {high:.0%}){reward}{_failures(result)}"
    )


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n} {state}" for state, n in counts.items() if n) or "none"


def outcome(record: EpisodeRecord) -> str:
    if record.reward is None:
        return f"failed: {record.failure}" if record.failure else "no reward"
    return f"reward {record.reward:g}, {'passed' if record.passed else 'did not pass'}"


def evaluation(result: Evaluation) -> None:
    out.print(held_out_line(result))
    out.print("  ".join(f"pass@{k} {rate:.0%}" for k, rate in result.pass_at_k.items()))
    _by_label(result)
    for name, value in result.metrics.items():
        if not name.startswith("tag/"):
            out.print(plain(f"{name}: {value:.3g}"), style="dim")


def trained(folder: Path) -> None:
    run = read_status(folder)
    weights = f" The weights are in {run.checkpoint}" if run.checkpoint else ""
    out.print(plain(f"Finished at step {run.step}.{weights}"))


def status(run: Status) -> None:
    model = run.model or "no model of its own"
    out.print(plain(f"{model}, step {run.step}{', finished' if run.finished else ''}"))
    for step in run.steps[-5:]:
        out.print(step_line(step.step, step.metrics))
    mixed = len(set(map(_method, run.evals))) > 1
    for result in run.evals:
        out.print(held_out_line(result) + (f"; {_method(result)}" if mixed else ""))
    if run.evals:
        _by_label(run.evals[-1])
    for change in run.changes:
        out.print(plain(change.describe()), style="yellow")
    out.print(f"episodes: {tally(run.episodes)}")
    for cause, times in islice(run.failures.items(), 5):
        out.print(plain(f"  {times} failed: {cause}"))
    out.print(f"groups: {tally(run.groups)}")
    for reason, times in run.skipped.items():
        out.print(f"  {times} skipped: {reason}")
    if run.checkpoint:
        out.print(plain(f"checkpoint: {run.checkpoint}"))
    if run.best_checkpoint not in (None, run.checkpoint):
        out.print(plain(f"best checkpoint: {run.best_checkpoint}"))
    for finding in run.findings:
        out.print(plain(f"\n{finding.problem}"), style="bold yellow")
        out.print(plain(explanation(finding)))


def explanation(finding: Finding) -> str:
    """What follows its problem: an episode that shows it, and what to try."""
    lines = []
    if example := finding.example:
        lines.append(f"Episode {example.episode}: {' '.join((example.prompt or '').split())}")
        lines.append(indent(example.reply or "(nothing)", "> ", lambda _: True))
    return indent("\n".join([*lines, finding.advice]), "  ")


def audit(result: Audit) -> None:
    for name in ("episodes", "groups", "steps"):
        out.print(plain(f"{name}: {tally(getattr(result, name))}"))
    for problem in result.problems:
        out.print(plain(f"problem: {problem}"), style="red")
    out.print("The audit passes." if result.ok else "The audit fails.", style="bold")


def then_and_now(folder: Path) -> None:
    """The first and last held-out rates, and one task that shows the difference."""
    with read_run(folder) as run:
        results = held_out(run)
        if len(results) < 2:
            return
        first, last = results[0], results[-1]
        then, now = (
            {e.task: e.record for e in run.evaluation_episodes(result.id) if not e.record.failure}
            for result in (first, last)
        )
        prompts = run.prompts()
    out.print(
        f"\nHeld-out pass rate on {plural(last.tasks, 'task')}: {first.pass_rate:.0%} before, "
        f"{last.pass_rate:.0%} after {plural(last.step or 0, 'step')}.",
        style="bold",
    )
    if _is_dense(first) or _is_dense(last):
        out.print(f"Mean reward: {_reward(first):.3g} before, {_reward(last):.3g} after.")
    if both := [task for task in then if task and task in now]:
        task = max(both, key=lambda task: now[task].passed - then[task].passed)
        out.print(plain(f"\nOne of them: {prompts[task]}"))
        _attempt("Before", then[task])
        _attempt("After", now[task])


def _by_label(result: Evaluation) -> None:
    """A line for each environment of a mix, and for each tag."""
    metrics = result.metrics
    for label in (m[1] for name in metrics if (m := _LABEL.fullmatch(name))):
        names = "pass_rate", "pass_rate_low", "pass_rate_high", "tasks", "reward"
        rate, low, high, tasks, reward = (metrics[f"{label}/{name}"] for name in names)
        line = (
            f"  {label.replace('/', ' ', 1)}: {rate:.0%} of {plural(int(tasks), 'task')} "
            f"({low:.0%} to {high:.0%})"
        )
        out.print(plain(f"{line}, mean reward {reward:.3g}" if _is_dense(result) else line))


def _method(result: Evaluation) -> str:
    return f"{plural(result.samples, 'episode')} a task at temperature {result.temperature:g}"


def _failures(result: Evaluation) -> str:
    if not result.failed:
        return ""
    lost = result.unscored_tasks and f" and {plural(result.unscored_tasks, 'task')} with no score"
    lowest = result.pass_rate * result.episodes / (result.episodes + result.failed)
    return (
        f"; {plural(result.failed, 'failed episode')}{lost or ''} not counted, so the rate is "
        f"biased if failures depend on the reply (as misses, {lowest:.0%})"
    )


def _reward(result: Evaluation) -> float:
    return result.metrics["reward"]


def _is_dense(result: Evaluation) -> bool:
    """Whether the mean reward says more than the pass rate."""
    return abs(_reward(result) - result.pass_rate) > 1e-9


def _attempt(title: str, record: EpisodeRecord) -> None:
    verdict, style = ("passed", "green") if record.passed else ("did not pass", "red")
    out.print(f"\n{title} ({verdict}):", style=style)
    for position, turn in enumerate(record.turns):
        for message in turn.messages if position else turn.messages[-1:]:
            mark = "  > " if message["role"] == "assistant" else "    "
            out.print(indent(plain(message["content"].strip() or "(nothing)"), mark))
