"""Images for bubblewrap. Each layer is unpacked once, however many images have it."""

import fcntl
import json
import os
import shutil
import stat
import subprocess
import tarfile
from pathlib import Path
from typing import IO, Any

from treadle.core.errors import SandboxError, last_words
from treadle.core.files import cache_folder
from treadle.sandbox.base import SYSTEM_PATH, Image
from treadle.sandbox.bubblewrap import host
from treadle.sandbox.images.leases import Lease


def folder() -> Path:
    return cache_folder() / "layers"


def unpack(archive: Path, lease: Lease) -> tuple[list[str], dict[str, Any], int]:
    """A saved image's layers, lowest first, its `config`, and its size in bytes."""
    folder().mkdir(exist_ok=True)
    folder().chmod(0o700)  # Images hold set-user-id programs.
    with tarfile.open(archive) as saved:

        def member(name: str) -> IO[bytes]:
            file = saved.extractfile(name)
            assert file is not None
            return file

        manifest = json.load(member("manifest.json"))[0]
        description = json.load(member(manifest["Config"]))
        layers: list[str] = []
        for name, diff in zip(manifest["Layers"], description["rootfs"]["diff_ids"], strict=True):
            layer = folder() / diff.partition(":")[2]
            lease.claim(layer.name)
            if not layer.exists():
                _install(member(name), layer, archive.parent)
            # An overlay takes a folder once, and only its highest place matters.
            layers = [*(other for other in layers if other != str(layer)), str(layer)]
    return layers, description.get("config") or {}, archive.stat().st_size


def has_program(image: Image, name: str) -> bool:
    for place in image.path if image.layers else SYSTEM_PATH.split(":"):
        paths = (Path(f"{layer}{place}", name) for layer in reversed(image.layers or [""]))
        highest = next(filter(os.path.lexists, paths), None)
        if highest and not stat.S_ISCHR(highest.lstat().st_mode):  # That would be a deletion.
            return True
    return False


def _install(source: IO[bytes], layer: Path, scratch: Path) -> None:
    """One layer at a time, or builds that end together would each unpack their common base."""
    with (cache_folder() / "unpacking").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not layer.exists():
            _extract(source, scratch).rename(layer)


def _extract(source: IO[bytes], scratch: Path) -> Path:
    packed, root = scratch / "layer.tar", scratch / "layer"
    with packed.open("wb") as file:
        shutil.copyfileobj(source, file)
    root.mkdir(mode=0o755)
    # GNU tar keeps a hostile archive's links from leading it out of the folder.
    flags = ["--no-same-owner", "--same-permissions", "--anchored", "--exclude=dev/*"]
    command = ["tar", "-xf", str(packed), "-C", str(root), *flags, "--exclude=./dev/*"]
    result = subprocess.run(command, capture_output=True, check=False)
    if result.returncode:
        raise SandboxError(f"an image layer does not unpack: {last_words(result.stderr, 2)}")
    uid = host.sandbox_uid()
    for parent, folders, files in os.walk(root):
        for name in files:
            if name.startswith(".wh."):
                _whiteout(Path(parent), name)
        if uid:
            for path in (Path(parent, name) for name in (".", *folders, *files)):
                if os.path.lexists(path):
                    os.lchown(path, uid, uid)
    return root


def _whiteout(parent: Path, name: str) -> None:
    """Turns an archive's note of a deletion into the overlay file system's.

    It deletes only from lower layers, so what this layer has under the same name stays.
    """
    mode = parent.stat().st_mode
    parent.chmod(mode | stat.S_IWUSR)
    (parent / name).unlink()
    deleted = parent if name == ".wh..wh..opq" else parent / name.removeprefix(".wh.")
    if not os.path.lexists(deleted):
        os.mknod(deleted, stat.S_IFCHR, 0)
    elif stat.S_ISDIR(deleted.lstat().st_mode):
        os.setxattr(deleted, "user.overlay.opaque", b"y")
    parent.chmod(mode)
