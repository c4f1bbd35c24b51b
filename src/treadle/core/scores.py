"""When scores count as different, for the trainer and for all that reports on it."""

import math
from collections.abc import Sequence


def vary(scores: Sequence[float]) -> bool:
    """Rounding, in float32 too, is no preference, and Adam would make a full-sized step of it."""
    low, high = min(scores, default=0), max(scores, default=0)
    return not math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-12)
