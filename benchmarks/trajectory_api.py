"""`treadle serve` beside atroposlib's own server: groups a second, and memory behind a queue.

python benchmarks/trajectory_api.py PYTHON

PYTHON is that of a virtual environment with atroposlib. A group is 16 sequences of 2,048 tokens,
with masks and logprobs. Groups are posted one by one, then fetched eight to a batch. The client
encodes beforehand and decodes afterwards, so the time is the server's and loopback's.
"""

import argparse
import gzip
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from array import array
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import psutil

SEQUENCES, TOKENS, PROMPT, BATCH = 16, 2048, 256, 8
TRAINER = {
    **dict.fromkeys(("wandb_group", "wandb_project", "checkpoint_dir"), ""),
    **dict.fromkeys(("save_checkpoint_interval", "starting_step", "num_steps"), 0),
    "batch_size": BATCH * SEQUENCES,
    "max_token_len": TOKENS,
}


def make_group(rng):
    tokens = [rng.choices(range(150_000), k=TOKENS) for _ in range(SEQUENCES)]
    sampled = [array("f", (-rng.expovariate(1) for _ in row[PROMPT:])) for row in tokens]
    return {
        "tokens": tokens,
        "masks": [[-100] * PROMPT + row[PROMPT:] for row in tokens],
        "scores": [rng.random() for _ in tokens],
        "inference_logprobs": [[1.0] * PROMPT + row.tolist() for row in sampled],
    }


@contextmanager
def serving(command):
    """Yields the server's process, and a function that calls it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def call(path, body=None, encoding="identity"):
        headers = {"Content-Type": "application/json", "Accept-Encoding": encoding}
        if body and encoding == "gzip":
            headers["Content-Encoding"] = encoding
        connection = HTTPConnection("127.0.0.1", port)  # One a call, as stock clients do.
        connection.request("POST" if body else "GET", path, body, headers)
        with connection.getresponse() as response:
            assert response.status == 200, response.read()
            return response.read()

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], **quiet) as server:
        try:
            while server.poll() is None and not server.net_connections():
                time.sleep(0.1)
            call("/register", json.dumps(TRAINER).encode())
            yield server, call
        finally:
            server.kill()


def rate(command, groups, total, encoding):
    """Groups for each second, and for each second of the server's CPU."""
    bodies = [json.dumps(group).encode() for group in groups]
    if encoding == "gzip":
        bodies = [gzip.compress(body) for body in bodies]
    with serving(command) as (server, call):
        started, used = time.perf_counter(), sum(server.cpu_times()[:2])
        for number in range(total):
            call("/scored_data", bodies[number % BATCH], encoding)
        replies = [call("/batch", None, encoding) for _ in range(total // BATCH)]
        seconds, cpu = time.perf_counter() - started, sum(server.cpu_times()[:2]) - used
    for reply in replies:
        batch = json.loads(gzip.decompress(reply) if encoding == "gzip" else reply)["batch"]
        assert all(a.items() <= b.items() for a, b in zip(groups, batch, strict=True))
    return total / seconds, total / cpu


def memory(command, groups, total):
    """Resident MiB."""
    bodies = [json.dumps(group).encode() for group in groups]
    with serving(command) as (server, call):
        for number in range(total):
            call("/scored_data", bodies[number % BATCH])
        assert json.loads(call("/status"))["queue_size"] == total
        return server.memory_info().rss / 2**20


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--batches", type=int, default=16)
    parser.add_argument("--queued", type=int, default=500)
    options, rng = parser.parse_args(), random.Random(0)
    groups = [make_group(rng) for _ in range(BATCH)]

    def both(name, measure, *arguments):
        ours = [Path(sys.executable).with_name("treadle"), "serve", "--run", folder / name]
        theirs = [options.python, "-m", "atroposlib.cli.run_api"]
        return [measure(command, groups, *arguments) for command in (ours, theirs)]

    for name, encoding in ("plain", "identity"), ("gzip", "gzip"):
        (ours, our_cpu), (theirs, their_cpu) = both(name, rate, options.batches * BATCH, encoding)
        print(
            f"{ours / theirs:.1f} times its rate, {name}: {ours:.1f} groups a second against "
            f"{theirs:.1f}; {our_cpu / their_cpu:.1f} times by CPU time"
        )
    ours, theirs = both("memory", memory, options.queued)
    print(
        f"{ours / theirs:.3f} of its memory with {options.queued} groups queued: "
        f"{ours:.0f} MiB against {theirs:.0f} MiB"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as name:  # /tmp may be in memory.
        main(Path(name))
