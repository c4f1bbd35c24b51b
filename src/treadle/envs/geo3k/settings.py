"""How a geometry problem is put to the model, and what counts as its answer."""

from pydantic import Field

from treadle.core.settings import Settings


class Geo3kSettings(Settings):
    checks: int = Field(2, ge=0)
    """Answers that `calc_score` will check in one episode. With 0 there is no tool."""
    max_turns: int | None = Field(None, gt=0)
    """Model calls in one episode. Unset: one more than `checks`."""
    bare_numbers: bool = False
    """If the model boxes nothing, grade the last number of its final reply."""
    instructions: str | None = None
    """What follows the problem. Unset: how to call the tool and box the answer."""
    max_images: int | None = Field(None, ge=0)
    """Show only this many of a problem's images. Unset: all."""
    echo_images: bool = False
    """Show the images again with each of the tool's replies."""
    blank_images: bool = False
    """Show white images of the same size, to learn what the model can do without them."""

    @property
    def turns(self) -> int:
        return self.max_turns or self.checks + 1

    @property
    def usable_checks(self) -> int:
        """The verdict on a check in the last turn would never be read."""
        return min(self.checks, self.turns - 1)
