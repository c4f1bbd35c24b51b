"""From a group's scores to its advantages. Apart from the loss, so that it needs no torch."""

import math
from collections.abc import Sequence
from statistics import fmean, pstdev


def centered(scores: Sequence[float]) -> list[float]:
    # Rounding, in float32 too, is no preference, and Adam would make a full-sized step of it.
    if math.isclose(min(scores), max(scores), rel_tol=1e-6, abs_tol=1e-12):
        return [0.0] * len(scores)
    mean = fmean(scores)
    return [score - mean for score in scores]


def standardized(scores: Sequence[float]) -> list[float]:
    spread = pstdev(scores) + 1e-4  # Keeps a tiny difference from becoming a large advantage.
    return [advantage / spread for advantage in centered(scores)]


ADVANTAGES = {"centered": centered, "standardized": standardized}
