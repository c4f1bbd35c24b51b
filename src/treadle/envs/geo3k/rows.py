"""A dataset's row as a problem, under any of the names that its columns go by."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from treadle.core.errors import TaskError

_ID, _PROBLEM, _ANSWER = ("task_id", "id"), ("problem", "question"), ("answer", "golden_answers")
TEXT_COLUMNS = (*_ID, *_PROBLEM, *_ANSWER)
IMAGE_COLUMNS = ("images", "image")


def id_of(row: Mapping[str, Any]) -> str | None:
    return _first_text([row.get(name) for name in _ID])


def problem_of(row: Mapping[str, Any]) -> str:
    if (text := _first_text([row.get(name) for name in _PROBLEM])) is None:
        raise TaskError(f"it has no text under {' or '.join(_PROBLEM)}")
    return text


def reference_of(row: Mapping[str, Any]) -> str:
    """Of a list of answers, the first that is not empty."""
    answers = [answer for name in _ANSWER for answer in _listed(row.get(name))]
    if (reference := _first_text(answers)) is None:
        raise TaskError(f"it has no reference under {' or '.join(_ANSWER)}")
    return reference


def images_of(row: Mapping[str, Any]) -> list[str]:
    images = next(filter(None, (_listed(row.get(name)) for name in IMAGE_COLUMNS)), [])
    urls = [i.get("src") or i.get("url") if isinstance(i, dict) else i for i in images]
    if wrong := [url for url in urls if not isinstance(url, str)]:
        raise TaskError(f"an image must be a data URL, not {wrong[0]!r:.40}")
    return [url for url in urls if url]


def _listed(value: Any) -> list[Any]:
    """A list may be JSON text, but `[1, 2]` is an interval."""
    if isinstance(value, str):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(value, type=list[str | dict[str, Any]])
    return value if isinstance(value, list) else [] if value is None else [value]


def _first_text(values: list[Any]) -> str | None:
    texts = (str(value).strip() for value in values if isinstance(value, str | int | float))
    return next(filter(None, texts), None)
