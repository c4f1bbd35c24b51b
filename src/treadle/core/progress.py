"""How long work tells whoever is watching. Notices go through `logging`."""

from treadle.core.types import Evaluation, Step


class Progress:
    """Shows nothing; a display overrides it."""

    def begin(self, activity: str, total: int | None = None) -> None:
        """A new activity replaces the last."""

    def advance(self) -> None:
        """One unit of the activity is done."""

    def stepped(self, step: Step) -> None:
        """The weights have changed."""

    def evaluated(self, evaluation: Evaluation) -> None:
        """A held-out evaluation has ended."""
