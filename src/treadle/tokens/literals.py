"""Keeps text that spells a control token from becoming one.

Each such literal is swapped for a stand-in before the template runs, and encoded as ordinary text
afterwards. The control tokens that remain are the template's own.
"""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from treadle.core.types import Message
from treadle.tokens.reasoning import TAGS
from treadle.tokens.template import NONCE

_STAND_IN = re.compile(rf"literal{NONCE}x([0-9a-f]+)x")


class Literals:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # The whole added vocabulary: tags such as <tool_call> are often not flagged special.
        added = [t for t in tokenizer.added_tokens_decoder.values() if t.content.strip()]
        self.control = _any_of(token.content for token in added)
        special = {token.content for token in added if token.special}
        self._special_ids = set(map(tokenizer.convert_tokens_to_ids, special))
        self._special = _any_of(special - {*TAGS, *TAGS.values()})

    def escape(self, value: Any) -> Any:
        """Every string in `value`, however deep, keys included."""
        if isinstance(value, str):
            return self.control.sub(_stand_in, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(inner) for key, inner in value.items()}
        return [self.escape(inner) for inner in value] if isinstance(value, list) else value

    def escape_prose(self, text: str) -> str:
        """A system prompt or a reply may use tags such as <think>, but may not end its turn."""
        return self._special.sub(_stand_in, text)

    def escape_message(self, message: Message) -> Message:
        if message["role"] in ("user", "tool"):
            return dict(self.escape(message))
        content = self.escape_prose(message["content"])
        return dict(self.escape(message | {"content": ""}), content=content)

    def encode(self, text: str) -> list[int]:
        if not _STAND_IN.search(text):
            return self._encode(text)
        ids: list[int] = []
        pending = ""
        for piece in re.split(f"({self.control.pattern})", text):
            if _STAND_IN.search(piece):
                restored = _STAND_IN.sub(lambda match: bytes.fromhex(match[1]).decode(), piece)
                ids += self._encode(pending)
                ids += self._encode_plain(restored)
                pending = ""
            else:
                pending += piece
        return ids + self._encode(pending)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _encode_plain(self, text: str) -> list[int]:
        [whole] = self._plain.encode_batch([text], add_special_tokens=False)
        if self._special_ids.isdisjoint(whole.ids):
            return list(whole.ids)
        # A Unigram model has its control tokens among its ordinary pieces too.
        pieces = self._plain.encode_batch(list(text), add_special_tokens=False)
        return [id_ for piece in pieces for id_ in piece.ids]

    @cached_property
    def _plain(self) -> Any:
        """The same tokenizer without its added vocabulary, for text that follows a token."""
        backend = self._tokenizer.backend_tokenizer
        spec = backend.to_str().replace('"prepend_scheme":"first"', '"prepend_scheme":"never"')
        return backend.from_str(json.dumps({**json.loads(spec), "added_tokens": []}))


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _stand_in(match: re.Match[str]) -> str:
    return f"literal{NONCE}x{match[0].encode().hex()}x"
