"""Live progress on standard error: a bar on a terminal, and a line for each result anywhere."""

import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from rich import progress as bars

from treadle.cli.console import err, plain
from treadle.cli.results import held_out_line, step_line
from treadle.core.progress import Progress
from treadle.core.types import Evaluation, Step

if TYPE_CHECKING:
    from treadle.cli.logfile import RunLog


class _Display(Progress):
    def __init__(self, log: "RunLog | None") -> None:
        self._log = log
        self.bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeElapsedColumn(),
            console=err,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._task = self.bar.add_task("starting", total=None)

    def begin(self, activity: str, total: int | None = None) -> None:
        self.bar.remove_task(self._task)
        self._task = self.bar.add_task(activity, total=total)
        if self._log:
            self._log.catch_up()

    def advance(self) -> None:
        self.bar.advance(self._task)

    def stepped(self, step: Step) -> None:
        self._say(step_line(step.number, step.metrics))

    def evaluated(self, evaluation: Evaluation) -> None:
        self._say(held_out_line(evaluation), "bold")

    def _say(self, line: str, style: str | None = None) -> None:
        err.print(line, style=style)
        if self._log:
            self._log.note(line)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else "dim"
        err.print(plain(record.getMessage()), style=style)


@contextmanager
def live(bar: bool = True, log: "RunLog | None" = None) -> Iterator[Progress]:
    # The libraries' own bars would tear ours.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logger, display = logging.getLogger("treadle"), _Display(log)
    handlers: list[logging.Handler] = [_Notices(), *([log] if log else [])]
    logger.setLevel(logging.INFO)
    for handler in handlers:
        logger.addHandler(handler)
    try:
        with display.bar if bar and err.is_terminal else nullcontext():
            yield display
    except Exception:
        if log:
            log.note(traceback.format_exc().rstrip(), logging.ERROR)
        raise
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
            handler.close()
