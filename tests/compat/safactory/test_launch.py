"""The example's script, with a train.py that only reports how it was called."""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from helpers import ROOT, processes_with, write_files
from outside import until

TRAIN = """
import json, os, sys, urllib.request
flags = dict(zip(sys.argv[1:], sys.argv[2:]))
if "ROLLOUT_BUFFER_URL" not in os.environ:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    flags["health"] = json.load(opener.open(flags["--rollout-buffer-url"] + "/health"))
print(json.dumps({**os.environ, **flags}))
"""


@pytest.fixture
def launch(tmp_path):
    files = {"train.py": TRAIN, "scripts/models/m.sh": "MODEL_ARGS=(--num-layers 2)"}
    home = write_files(tmp_path / "my slime", files)
    defaults = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SLIME_HOME": str(home),
        "HF_CHECKPOINT": "my models/it",
        "MODEL_SCRIPT": "m.sh",
        "NUM_GPUS": "2",
        "ROLLOUT_BUFFER_URL": "http://127.0.0.1:1",
    }

    def launch(*arguments, **changes):
        environ = {name: value for name, value in (defaults | changes).items() if value is not None}
        command = [ROOT / "examples/slime/launch.sh", *arguments]
        done = subprocess.run(command, env=environ, cwd=tmp_path, capture_output=True, text=True)
        return done.stderr if done.returncode else json.loads(done.stdout)

    return launch


@pytest.mark.parametrize(
    ("gpus", "asked", "training"), [(2, "", 1), (3, "", 1), (6, "", 2), (8, "", 4), (5, "4", 4)]
)
def test_the_gpus_are_split_and_rollout_keeps_one(launch, gpus, asked, training):
    seen = launch(NUM_GPUS=str(gpus), TRAIN_GPUS=asked)
    split = seen["--actor-num-gpus-per-node"], seen["--rollout-num-gpus"]
    assert split == (str(training), str(gpus - training))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"NUM_GPUS": "1"}, "need one each"),
        ({"NUM_GPUS": None}, "set NUM_GPUS"),
        ({"NUM_GPUS": "2 4"}, "NUM_GPUS must be a whole number"),
        ({"TRAIN_GPUS": "2"}, "leaves none for rollout"),
        ({"NUM_GPUS": "4", "TRAIN_GPUS": "3"}, "must be a multiple"),
        ({"MODEL_SCRIPT": "other.sh"}, "there is no"),
        ({"ROLLOUT_BUFFER_URL": None, "CONFIG": "gone.yaml"}, "gone.yaml"),
    ],
)
def test_what_cannot_work_is_refused(launch, changes, message):
    assert message in launch(**changes)


def test_the_caller_s_values_stay_and_the_working_folder_stays_off_the_path(launch, tmp_path):
    mine = {f"AIEVOBOX_GATEWAY_{name}": "mine" for name in ("HOST", "PORT", "BASE_URL")}
    seen = launch("--lr", "1", **mine)
    assert mine.items() <= seen.items()
    assert (seen["--lr"], seen["--hf-checkpoint"]) == ("1", "my models/it")
    assert seen["PYTHONPATH"] == str(tmp_path / "my slime")
    seen = launch(PYTHONPATH="/a", MEGATRON_HOME="/m")
    assert seen["PYTHONPATH"] == f"{tmp_path}/my slime:/m:/a"
    for flag in ("--rollout-function-path", "--custom-reward-post-process-path"):
        module, _, name = seen[flag].rpartition(".")
        assert callable(getattr(import_module(module), name))


async def test_the_server_runs_the_example_s_config_for_as_long_as_slime_does(launch, tmp_path):
    seen = launch(ROLLOUT_BUFFER_URL=None, RUN=str(tmp_path / "run"))
    assert seen["health"]["status"] == "healthy"
    await until(lambda: not processes_with(str(tmp_path / "run")))
