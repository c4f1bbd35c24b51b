"""What the formats have in common."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any, TypeAlias

from treadle.core.errors import ModelError, RunError
from treadle.exports.options import Options
from treadle.exports.selection import Selection
from treadle.store.reader import Reader
from treadle.tokens.codec import ChatCodec

Line: TypeAlias = dict[str, Any]


@dataclass
class Export:
    run: Reader
    selection: Selection
    options: Options

    @cached_property
    def codec(self) -> ChatCodec:
        config = self.run.config() or {}
        if not (name := self.options.tokenizer or config.get("tokenizer") or config.get("model")):
            raise RunError(f"{self.run.folder} names no model, so --rows text needs --tokenizer")
        if not find_spec("transformers"):
            raise ModelError("--rows text needs transformers: install the extra `atropos`")
        return ChatCodec.load(name)


Format: TypeAlias = Callable[[Export], Iterator[Line]]
