"""What an export can be asked for, beyond a split and a least reward."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    positive: bool = False
    top: int | None = None
    margin: float | None = None
    max_tokens: int | None = None
    limit: int | None = None
    rows: str | None = None
    """`text` or `messages`: the rows of Atropos's data generators, in place of treadle's."""
    tokenizer: str | None = None
    images: Path | None = None
    """A folder for images' files."""
