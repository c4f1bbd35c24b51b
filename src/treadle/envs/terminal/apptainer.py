"""Turns an Apptainer definition, the `container.def` of a native task, into a Dockerfile."""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from treadle.core.errors import TaskError
from treadle.sandbox.base import IMAGE_NAME

_HOME = "/home/user"
_USED = ("post", "environment", "files", "startscript")
_IDLE = ("help", "labels", "runscript", "test")
_UNSUPPORTED = ("setup", "pre", "arguments", r"app(?:install|run|env|files|labels|help|test|start)")
_SECTION = re.compile(
    rf"^[ \t]*%({'|'.join(_USED + _IDLE + _UNSUPPORTED)})(?:[ \t]+(.*))?$\n?", re.I | re.M
)
_HEADER = re.compile(r"^[ \t]*(\w+)[ \t]*:[ \t]*([^\s#]+)", re.M)
_LINE = re.compile(r"(?:[^\n#]*\\\n)*.*\n?")
"""One line of shell, with its continuations."""
_ASSIGNMENT = r"""\w+=(?:[\w./:,@%+=${}-]|"[^"`(\\]*"|'[^']*')*+"""
_VARIABLES = re.compile(rf"(?:export )?((?:{_ASSIGNMENT}\s*)+)(?:\s#.*)?")
_SHELL_STATE = re.compile(r"set [-+][\w -]+|export \w+=[\w./:-]*")
_INSTALL = re.compile(
    r"(?:\w+=\w+ )?(?:apt-get|apt|pip3?|python3 -m pip|rm -rf /var/lib/apt/lists/\*)"
    r"(?: [\w =.:+-]*)?"
)


class Definition(NamedTuple):
    dockerfile: str
    startup: str
    """What Apptainer runs as an instance starts, and an image cannot hold."""


def convert(text: str) -> Definition:
    header, *parts = _SECTION.split(text)
    steps, startup = [f"FROM {_base(header)}"], []
    sections = [("environment", "", f"HOME={_HOME}")]
    sections += zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    # Apptainer's order, whatever the file's: variables are not yet set when %post runs.
    for name, arguments, body in sorted(sections, key=lambda section: _rank(section[0])):
        match name.lower(), (arguments or "").partition("#")[0].split():
            case "files", []:
                steps += _copies(body)
            case "post", [] | ["-c", _, *_] as options:
                shell = options[1:] or ["/bin/sh"]
                steps += (f"RUN {json.dumps([*shell, '-ec', s])}" for s in _scripts(body))
            case "environment", _:
                lines = [_VARIABLES.fullmatch(line) for line in _commands(body)]
                steps += (f"ENV {line[1].strip()}" for line in lines if line)
                if not all(lines):
                    startup.append(f"eval {shlex.quote(body)} || true")
            case "startscript", _:
                startup.append(f"(sh -c {shlex.quote(body)} >/dev/null 2>&1 &)")
            case other, options if other not in _IDLE:
                section = " ".join([f"%{other}", *options])
                raise TaskError(f"treadle does not support {section} in container.def")
    steps.append(f"WORKDIR {_HOME}")
    return Definition("\n".join(steps) + "\n", "\n".join(startup))


def _rank(section: str) -> int:
    return {"files": 0, "post": 1, "environment": 2}.get(section.lower(), 3)


def _base(header: str) -> str:
    keys: dict[str, str] = {key.lower(): value for key, value in _HEADER.findall(header)}
    if "stage" in keys:
        raise TaskError("treadle does not support Stage in container.def")
    kind, source = keys.get("bootstrap", "").lower(), keys.get("from", "")
    if not (kind and source):
        raise TaskError("container.def must start with Bootstrap and From")
    if kind not in ("docker", "localimage"):
        raise TaskError(f"treadle does not support Bootstrap: {kind} in container.def")
    image = source.removeprefix("docker://")
    if image.endswith(".sif"):  # `apptainer pull` saves name:tag as name_tag.sif.
        image = ":".join(PurePosixPath(image).stem.rsplit("_", 1))
    if not re.match(IMAGE_NAME, image):
        raise TaskError(f"container.def: From: {source} names no image")
    return image


def _copies(body: str) -> Iterator[str]:
    for line in _commands(body):
        source, *target = line.split(maxsplit=1)
        yield f"COPY {json.dumps([source, *(target or [str(PurePosixPath('/', source))])])}"


def _scripts(post: str) -> list[str]:
    """The opening package installs apart from the rest, so that tasks can share their layer."""
    state: list[str] = []
    opening: list[str] = []
    end = 0
    for line in _LINE.finditer(post):
        commands = [part.strip() for text in _commands(line[0]) for part in text.split("&&")]
        if not all(_SHELL_STATE.fullmatch(c) or _INSTALL.fullmatch(c) for c in commands):
            break
        state += filter(_SHELL_STATE.fullmatch, commands)
        opening += [" && ".join(" ".join(c.split()) for c in commands)] if commands else []
        end = line.end()
    rest = "\n".join([*state, post[end:]])
    return ["\n".join(opening), rest] if any(map(_INSTALL.search, opening)) else [post]


def _commands(script: str) -> list[str]:
    lines = (line.replace("\\\n", " ").strip() for line in _LINE.findall(script))
    return [line for line in lines if line and not line.startswith("#")]
