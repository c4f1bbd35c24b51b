"""YAML that fails loudly where PyYAML would guess, or never finish."""

from typing import Any

import yaml

from treadle.core.errors import ConfigError

MAX_DEPTH = 32
MAX_VALUES = 100_000
"""Counted with aliases expanded."""


def parse(text: str, source: str) -> Any:
    try:
        if (root := yaml.compose(text, yaml.SafeLoader)) is not None:
            _check(root, source)
        return yaml.safe_load(text)
    except RecursionError:
        raise ConfigError(f"{source} nests deeper than {MAX_DEPTH} levels") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{source}{line}: {error.problem}{_unseen(text)}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{source}: {' '.join(str(error).split())}") from None


def _unseen(text: str) -> str:
    """Text that was copied from a web page can look right and not parse."""
    before, found, _ = text.partition("\N{NO-BREAK SPACE}")
    number = before.count("\n") + 1
    return f"; line {number} has a no-break space, which YAML takes for a letter" if found else ""


def _check(root: yaml.Node, source: str) -> None:
    pending = [(root, 1)]
    for node, depth in pending:
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        line = key.start_mark.line + 1
                        raise ConfigError(f"{source}, line {line}: {key.value} is given twice")
                    seen.add(key.value)
                pending += [(key, depth + 1), (value, depth + 1)]
        if len(pending) > MAX_VALUES:
            raise ConfigError(f"{source} holds more than {MAX_VALUES} values")
