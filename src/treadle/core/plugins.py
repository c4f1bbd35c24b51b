"""Loads the user's own code from `file.py:name`."""

import importlib.util
import sys
import traceback
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any

from treadle.core.errors import ConfigError, describe
from treadle.core.hashing import digest

_PREFIX = "_treadle_user_"
"""Starts the name of each module that is the user's."""
_NAMES = ("__name__", "__package__")


def resolve(key: str, name: str, built_in: Mapping[str, Any]) -> Any:
    """The object that the config key `key` names."""
    if name in built_in:
        return built_in[name]
    file, colon, attribute = name.rpartition(":")
    if not colon:
        choices = ", ".join(built_in)
        raise ConfigError(f"{key}: {name!r} is neither file.py:name nor one of: {choices}")
    module = _import(key, Path(file))
    if not hasattr(module, attribute):
        raise ConfigError(f"{key}: {file} has no {attribute!r}{hint(attribute, vars(module))}")
    return getattr(module, attribute)


def hint(wrong: str, choices: Iterable[str]) -> str:
    """A clause that suggests the nearest choice, if any is near."""
    folded = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(wrong.lower(), folded, n=1)
    return f"; did you mean {folded[nearest[0]]}?" if nearest else ""


def locate(error: BaseException) -> str:
    """Describes an error with the innermost line of the user's code that it passed through."""
    places = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        # A file that is run as __main__ is known by its package.
        if any(str(frame.f_globals.get(key)).startswith(_PREFIX) for key in _NAMES)
    ]
    return describe(error) + (places[-1] if places else "")


def _import(key: str, file: Path) -> ModuleType:
    # Named by path, so that a user's `random.py` replaces nothing.
    name = _PREFIX + digest(str(file))[:12]
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise ConfigError(f"{key}: {file} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))  # It may import its neighbours.
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:  # A script may parse arguments as it is imported.
        del sys.modules[name]
        raise ConfigError(f"{key}: importing {file} failed: {locate(error)}") from error
    return module
