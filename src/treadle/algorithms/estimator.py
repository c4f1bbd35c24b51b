"""From a group's episodes to their advantages, by a built-in estimator or the user's."""

import inspect
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from treadle.algorithms.advantages.dr_grpo import centered
from treadle.algorithms.advantages.gigpo import gigpo
from treadle.algorithms.advantages.grpo import standardized
from treadle.algorithms.advantages.maxrl import maxrl
from treadle.algorithms.advantages.returns import returns
from treadle.algorithms.advantages.tree import tree
from treadle.algorithms.branches import comparable, credit_origins
from treadle.algorithms.penalties import is_positive, shaped
from treadle.algorithms.settings import AlgorithmSettings
from treadle.core import plugins
from treadle.core.errors import ConfigError
from treadle.core.scores import check_range
from treadle.core.types import Member, Skip
from treadle.core.usercode import failing_as


class Estimator:
    def __init__(self, settings: AlgorithmSettings) -> None:
        built_in = {
            "centered": centered,
            "standardized": standardized,
            "maxrl": maxrl,
            "returns": partial(returns, discount=settings.discount),
            "gigpo": partial(gigpo, discount=settings.discount),
            "tree": tree,
            "none": lambda scores: [0.0] * len(scores),
        }
        self._settings = settings
        self._function = plugins.resolve("train.advantage", settings.advantage, built_in)
        with failing_as(ConfigError, "train.advantage is not a function", ours=True):
            self._takes_episodes = "episodes" in inspect.signature(self._function).parameters
        if not self._takes_episodes:  # If it cannot work, say so before any episode is paid for.
            self([Member(score, score, score == 1, []) for score in (0.0, 1.0)])

    def __call__(self, episodes: Sequence[Member]) -> list[list[float]] | Skip:
        """For each episode, one advantage or one for each of its turns."""
        if self._settings.compares and len(episodes) < 2:
            return Skip.TOO_FEW
        found: dict[int, list[float]] = {}
        for places in comparable(episodes):
            found.update(zip(places, self._compare([episodes[n] for n in places]), strict=True))
        bonuses = (self._settings.positive_loss * is_positive(episode) for episode in episodes)
        own = [[advantage + bonus for advantage in found[n]] for n, bonus in enumerate(bonuses)]
        return credit_origins(episodes, own)

    def _compare(self, episodes: Sequence[Member]) -> list[list[float]]:
        scores = [shaped(self._settings, episode) for episode in episodes]
        more = {"episodes": list(episodes)} if self._takes_episodes else {}
        with failing_as(ConfigError, "train.advantage failed", ours=True):
            found = [_listed(advantage) for advantage in self._function(list(scores), **more)]
        values = [value for each in found for value in each]
        if not (
            len(found) == len(episodes)
            and all(len(a) in (1, len(e.turns) or 1) for a, e in zip(found, episodes, strict=True))
            and all(map(math.isfinite, values))
        ):
            raise ConfigError(
                "train.advantage must give one finite number a score, or a list with one for "
                f"each turn; for {scores} it gave {found}"
            )
        check_range("advantages", values)
        return found


def _listed(advantage: Any) -> list[float]:
    if isinstance(advantage, list | tuple) or getattr(advantage, "ndim", 0) > 0:
        return list(map(float, advantage))
    return [float(advantage)]
