"""Brings the ledger and the checkpoints back into agreement after a stop of any kind."""

import logging

from treadle.core.errors import RunError
from treadle.core.types import Step, StepState
from treadle.store.checkpoints import Checkpoints
from treadle.store.ledger import Ledger

log = logging.getLogger(__name__)


def recover(ledger: Ledger) -> Step | None:
    """Rolls back to the newest sound checkpoint, and returns its step."""
    checkpoints, steps = Checkpoints(ledger.folder), ledger.steps()
    present = checkpoints.all()
    if any(step.state == StepState.DONE for step in steps) and not present:
        # More likely moved than lost, and a roll-back cannot be undone.
        raise RunError(f"{checkpoints.folder} is empty or gone; put it back, or start a new run")
    last = None
    for step in reversed(steps):
        if checkpoints.path(step) in present:
            if not (fault := checkpoints.fault(step)):
                last = step
                break
            log.warning("%s", fault)
    kept = last.number if last else 0
    if kept < len(steps):
        log.warning("the weights after step %d are lost, so those steps are rolled back", kept)
    ledger.roll_back(last.version if last else 0)
    if last:  # The process may have died between saving it and saying so.
        ledger.mark_saved(last)
    checkpoints.remove(set(present) - {checkpoints.path(step) for step in steps[:kept]})
    return last
