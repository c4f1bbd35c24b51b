"""Holds a sandbox to its memory limit without cgroups, which most users may not create."""

import asyncio
import contextlib
import os
import re
import signal
from pathlib import Path

_INTERVAL = 0.1
_RESIDENT = re.compile(rb"^Rss(?:Anon|Shmem):\s+(\d+) kB", re.MULTILINE)


async def enforce(proc: Path, limit_mb: int) -> None:
    """Kills the largest processes under `proc` whenever all together pass the limit."""
    with contextlib.suppress(OSError):  # The sandbox is gone.
        while True:
            await asyncio.sleep(_INTERVAL)
            usage = {path: _kilobytes(path) for path in proc.iterdir() if path.name.isdigit()}
            excess = sum(usage.values()) - limit_mb * 1024
            while excess > 0:
                largest = max(usage, key=usage.__getitem__)
                excess -= usage.pop(largest)
                _kill(largest)


def _kilobytes(process: Path) -> int:
    try:
        return sum(map(int, _RESIDENT.findall((process / "status").read_bytes())))
    except OSError:  # It has just ended.
        return 0


def _kill(process: Path) -> None:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        handle = os.open(process, os.O_DIRECTORY)  # A /proc folder serves as a pidfd.
        try:
            signal.pidfd_send_signal(handle, signal.SIGKILL)
        finally:
            os.close(handle)
