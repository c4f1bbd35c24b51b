"""What the agent and the verifier each see of the holder, as bubblewrap command lines.

Each view has a user namespace of its own, so neither can look into the other through /proc,
though they share process numbers and a network.
"""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from treadle.sandbox import host
from treadle.sandbox.base import TOOLS, Image, SandboxSettings, Wrecked
from treadle.sandbox.holder import ROOT, Holder
from treadle.sandbox.shell import BASH

_PRISTINE = "/.treadle/image"
_OWN = {"/proc", "/dev", "/tests", "/logs/verifier", "/.treadle"}
"""Paths that the verifier takes from neither the episode nor the image."""
_MAX_ENTRIES = 1000


def agent(image: Image, settings: SandboxSettings) -> list[str]:
    files = ["--bind", ROOT, "/", *([] if image.layers else host.binds())]
    return _view(files, image, settings, image.env.get("PATH", host.DEFAULT_PATH))


def verifier(holder: Holder, private: str, image: Image, settings: SandboxSettings) -> list[str]:
    """Built on a root of its own, so that the agent cannot move a mount by renaming a folder."""
    path = image.env.get("PATH", host.DEFAULT_PATH).split(":")
    if image.layers:
        files = list(_merge(holder, PurePosixPath("/"), settings.protected, []))
        files += ["--ro-bind", "/image", _PRISTINE]
        # The image's programs come first; the agent's are found only under new names.
        fixed = [entry for entry in path if _matches(entry, settings.protected)]
        path = [entry if entry in fixed else _PRISTINE + entry for entry in path] + path
    else:
        hidden = [*host.SHARED, "/etc/ld.so.*", "/etc/python*", "/usr/local/lib"]
        files = [*_merge(holder, PurePosixPath("/"), [], hidden), *host.layout()]
        path = [*host.SYSTEM_PATH.split(":"), *path]
    files += ["--ro-bind", "/tools", TOOLS, "--bind", f"{private}/tests", "/tests"]
    files += ["--bind", f"{private}/logs", "/logs/verifier"]
    files += ["--setenv", "PYTHONNOUSERSITE", "1"]  # The home folder is the agent's.
    if host.bwrap_version() >= (0, 8):
        files = ["--size", str(settings.disk_mb << 20), "--tmpfs", "/", *files]
    return _view(files, image, settings, ":".join(path))


def _view(files: list[str], image: Image, settings: SandboxSettings, path: str) -> list[str]:
    # Started in the background, we ignore SIGINT, and the shell must not inherit that.
    command = ["/usr/bin/env", "--default-signal"]
    command += ["/bwrap/bin/bwrap", "--unshare-user", "--uid", "0", "--gid", "0", "--new-session"]
    if host.bwrap_version() >= (0, 8):
        command += ["--disable-userns"]  # In one, a process could mount a disk with no limit.
    command += ["--cap-drop", "ALL"]
    for capability in ("CHOWN", "DAC_OVERRIDE", "FOWNER"):
        command += ["--cap-add", f"CAP_{capability}"]
    home = "/root" if image.layers else "/home/user"
    env = {"HOME": home, "LANG": "C.UTF-8", "TERM": "dumb", **image.env, "PATH": path}
    for name, value in env.items():
        command += ["--setenv", name, value]
    command += [*files, "--proc", "/proc", "--dev", "/dev"]
    command += ["--bind", "/episode/shm", "/dev/shm", "--remount-ro", "/dev"]
    for index, target in enumerate(settings.mounts):
        command += ["--ro-bind", f"/mounts/{index}", target]
    return [*command, "--chdir", "/", "--", *BASH]


def _merge(
    holder: Holder, folder: PurePosixPath, protected: Sequence[str], hidden: Sequence[str]
) -> Iterator[str]:
    """Mounts the episode's entries of `folder`, but the image's where they are protected."""
    episode, pristine = (_entries(holder, root, folder) for root in (ROOT, "/image"))
    if len(episode) > _MAX_ENTRIES:
        raise Wrecked(f"{folder} holds more than {_MAX_ENTRIES} entries")
    special = [*protected, *hidden, *_OWN]
    for name in sorted(episode.keys() | pristine.keys()):
        path = str(folder / name)
        if _matches(path, [*hidden, *_OWN]):
            continue
        if any(pattern.startswith(path + "/") for pattern in special):
            yield from ("--dir", path)
            yield from _merge(holder, folder / name, protected, hidden)
            continue
        root, entries = ("/image", pristine) if _matches(path, protected) else (ROOT, episode)
        if link := entries.get(name):
            yield from ("--symlink", link, path)
        elif name in entries:
            yield from ("--bind-try", root + path, path)


def _entries(holder: Holder, root: str, folder: PurePosixPath) -> dict[str, str | None]:
    """A folder's names, each with its target if it is a link. Links on the way give nothing."""
    descriptors = [os.open(holder.path(root), os.O_DIRECTORY)]
    try:
        for part in folder.parts[1:]:
            flags = os.O_DIRECTORY | os.O_NOFOLLOW
            descriptors.append(os.open(part, flags, dir_fd=descriptors[-1]))
        with os.scandir(descriptors[-1]) as entries:
            return {
                entry.name: os.readlink(entry.name, dir_fd=descriptors[-1])
                if entry.is_symlink()
                else None
                for entry in entries
            }
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return {}
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _matches(path: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in patterns)
