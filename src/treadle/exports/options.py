"""What an export can be asked for, beyond a split and a least reward."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Options:
    positive: bool = False
    top: int | None = None
    margin: float | None = None
    max_tokens: int | None = None
    limit: int | None = None
    rows: Literal["messages", "text"] | None = None
    """One of the two shapes that Atropos's data generators write, in place of treadle's."""
    tokenizer: str | None = None
    images: Path | None = None
    """A folder for images' files."""
