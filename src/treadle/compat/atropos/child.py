"""An environment file, run on treadle's library in a process that cannot outlive this one."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_GRACE_SECONDS = 5

# The pipe on standard input closes however the parent ends, `kill -9` included. The watcher then
# kills its process group, which also holds whatever the environment has started.
_TETHER = 'exec 3<&0 </dev/null; (read _ <&3; kill -9 0) & exec "$@" 3<&-'
_TREADLE = (sys.executable, "-P", "-u", "-c", "from treadle.cli.main import main; main()")


@dataclass
class Child:
    process: asyncio.subprocess.Process
    log: Path
    start: int
    """Where in the log this process began."""

    def last_words(self) -> str:
        """Its last line of output, and where the rest is."""
        with self.log.open("rb") as file:
            file.seek(max(self.start, self.log.stat().st_size - 2000))
            lines = file.read().decode(errors="replace").strip().splitlines()
        last = lines[-1].strip().removeprefix("treadle: ") if lines else "it has printed nothing"
        return f"{last} (see {self.log})"


@asynccontextmanager
async def run_child(arguments: Sequence[str], log: Path) -> AsyncIterator[Child]:
    """Runs `treadle atropos` with these arguments while the block lasts."""
    theirs, ours = os.pipe()
    with os.fdopen(ours, "wb"):
        with os.fdopen(theirs, "rb") as tether, log.open("ab") as output:
            start = output.tell()
            process = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _TETHER, "sh", *_TREADLE, "atropos", *arguments),
                stdin=tether,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            yield Child(process, log, start)
        finally:
            with suppress(ProcessLookupError, TimeoutError):
                process.terminate()
                await asyncio.wait_for(process.wait(), _GRACE_SECONDS)
    await process.wait()
