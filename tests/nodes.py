"""Real Ray nodes that can reach nothing but each other."""

import os
import secrets
import socket
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

RAY = str(Path(sys.executable).with_name("ray"))
ADDRESS = "127.0.0.2:6379"
_hosts = count(3)
_SEALED = "TREADLE_SEALED"
_BWRAP = ["bwrap", "--dev-bind", "/", "/", "--die-with-parent"]
_OWN_PROCESSES = ["--unshare-pid", "--proc", "/proc"]


def is_sealed():
    return _SEALED in os.environ and [name for _, name in socket.if_nameindex()] == ["lo"]


def run_sealed(command, **options):
    """With a network and processes of its own, which all end with it."""
    assert _SEALED not in os.environ
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with TemporaryDirectory(prefix="ray") as home:  # Ray's sockets need a short path.
        # Without this file, a head asks the clouds' metadata services where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HF_HOME": str(caches / "huggingface"),
            **os.environ,
            **dict.fromkeys(("HOME", "RAY_TMPDIR", _SEALED), home),
            "HF_HUB_OFFLINE": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        sealed = [*_BWRAP, "--unshare-net", *_OWN_PROCESSES, *map(str, command)]
        return subprocess.run(sealed, env=variables, **options)


def start_node(name, cpus, hidden, head=False):
    """A node with its own cache, to which `hidden` is empty. Killing it kills all that it runs."""
    assert is_sealed()
    home = Path(os.environ[_SEALED])
    if head:
        (home / ".ray").mkdir()
        (home / ".ray" / "auth_token").write_text(secrets.token_hex(32))
    role = ["--head", "--include-dashboard=false", "--disable-usage-stats"]
    command = [RAY, "start", "--block", f"--num-cpus={cpus}", "--object-store-memory=200000000"]
    command.append(f"--node-ip-address=127.0.0.{2 if head else next(_hosts)}")
    # A raylet watches its driver by process id, so the head must see ours.
    walls = [*_BWRAP, "--tmpfs", hidden, "--chdir", "/", *([] if head else _OWN_PROCESSES)]
    log = home / f"{name}.log"
    with log.open("w") as output:
        node = subprocess.Popen(
            [*walls, *command, *(role if head else [f"--address={ADDRESS}"])],
            env={**os.environ, "NODE": name, "TREADLE_CACHE": str(home / name)},
            stdout=output,
            stderr=output,
        )
    wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
    assert node.poll() is None, log.read_text()
    return node


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
