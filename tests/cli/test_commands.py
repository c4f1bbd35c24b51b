"""The installed command, run as a user runs it."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import torch
import yaml
from safetensors.torch import load_file

from helpers import LETTERS_ENV, MODEL, ROOT, TREADLE, cli, letters_config, write_files
from treadle.cli.console import plain
from treadle.core.errors import RunError
from treadle.core.text import shorten
from treadle.engines.base import EngineSettings
from treadle.model.local import LocalModel
from treadle.store.audit import audit
from treadle.store.reader import read_run
from treadle.trainer.settings import TrainSettings
from treadle.trainer.trainer import Trainer

SANDBOXED_ENV = LETTERS_ENV.replace(
    "        return sum(",
    "        async with episode.sandbox() as sandbox:\n"
    "            await sandbox.run('sleep 0.05')\n"
    "        return sum(",
)


def as_json(*arguments):
    result = cli(*arguments, "--json")
    assert result.returncode == 0, result.stderr + result.stdout
    return json.loads(result.stdout)


def episodes_in(folder):
    with suppress(RunError), read_run(folder) as run:
        return run.episode_counts().get("scored", 0)
    return 0


def start_until_it_progresses(config, folder, *options):
    before = episodes_in(folder)
    command = ["env", "--default-signal", TREADLE, "train", config, "--run", folder, *options]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while episodes_in(folder) == before:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    return process


def test_help_and_reading_commands_import_nothing_heavy():
    code = (
        "import sys, treadle, treadle.cli.main; assert 'pydantic' not in sys.modules; "
        "import treadle.cli.logfile; assert 'treadle.app.config' not in sys.modules; "
        "import treadle.app.train, treadle.cli.results, treadle.cli.doctor; treadle.Env; "
        "import treadle.cli.bug_report, treadle.cli.replay; "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_terminal_escapes_stay_text():
    assert plain("a\x1b[2J\r\x9b\nb") == "a\\x1b[2J\\r\\x9b\nb"


def test_one_of_a_thing_is_singular(tmp_path, tiny, treadle):
    config = letters_config(tmp_path, tiny)
    keys = [f"model={tiny}", f"env.name={config.with_name('env.py')}:Letters", "train.steps=1"]
    keys += ["sampling.max_tokens=6", "eval.tasks=1"]
    said = treadle("demo", "--run", tmp_path / "run", *(f"--set={key}" for key in keys)).output
    assert "rate on 1 task:" in said and "after 1 step." in said and "of 1 task (" in said
    assert shorten("abc", 2) == "a\n[1 character left out]\nc"


def test_status_tells_apart_evaluations_that_sampled_differently(tmp_path, tiny, treadle):
    command = "eval", letters_config(tmp_path, tiny), "--run", tmp_path / "run"
    treadle(*command)
    assert "temperature" not in treadle("status", tmp_path / "run").output
    treadle(*command, "--set", "eval.temperature=0.5", "--set", "eval.samples=2")
    said = " ".join(treadle("status", tmp_path / "run").output.split())
    assert "1 episode a task at temperature 1 " in said
    assert "2 episodes a task at temperature 0.5" in said


def test_config_prints_utf8_in_any_locale():
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    result = cli(
        "config", ROOT / "examples/reverse.yaml", "--set", "agent.system_prompt=é", env=env
    )
    assert "system_prompt: é" in result.stdout


def test_config_prints_every_key():
    printed = yaml.safe_load(
        cli("config", ROOT / "examples/reverse.yaml", "--set", "seed=3").stdout
    )
    assert (printed["seed"], printed["train"]["group_size"]) == (3, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "missing.yaml", "--run", "r"], "missing.yaml: No such file"),
        (["demo", "--run", "r", "--set", "train.step=1"], "did you mean train.steps"),
        (["demo", "--run", "r", "--set", "env.tasks=."], "holds no task folders"),
        (["demo", "--run", "r", "--set", "sandbox.mounts./in=gone"], "gone, for /in, does not"),
        (["status", "r", "--json"], "not a run folder"),
        (["report", "r"], "not a run folder"),
        (["replay", "r", "1"], "not a run folder"),
        (["audit", "r"], "not a run folder"),
    ],
)
def test_an_error_is_one_line_and_leaves_nothing(tmp_path, arguments, message):
    result = cli(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr and not list(tmp_path.iterdir())


def test_an_unusable_sandbox_is_named_before_any_work(tmp_path):
    refusal = "#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1"
    (write_files(tmp_path, {"bwrap": refusal}) / "bwrap").chmod(0o755)
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = cli("demo", "--run", tmp_path / "run", "--set", "sandbox.kind=bubblewrap", env=env)
    assert result.returncode == 1 and "No permissions" in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_doctor_passes_here():
    checks = {check["name"]: check["ok"] for check in as_json("doctor")["checks"]}
    assert checks["sandbox"] and checks["training"]


@pytest.mark.slow
def test_the_example_environment_collects_exports_and_evaluates(tmp_path):
    config, folder = ROOT / "examples/reverse.yaml", tmp_path / "run"
    assert cli("rollout", config, "--run", folder, "--groups", 2).returncode == 0
    result = as_json("eval", config, "--run", folder, "--set", "eval.samples=2")
    assert (result["step"], result["episodes"], list(result["pass_at_k"])) == (0, 6, ["1", "2"])

    lines = list(map(json.loads, cli("export", folder, "--format", "tokens").stdout.splitlines()))
    held_out = map(json.loads, cli("export", folder, "--split", "eval").stdout.splitlines())
    assert len({line["session"] for line in lines}) == 16
    assert not {line["task"] for line in lines} & {line["task"] for line in held_out}
    for line in lines:
        assert len(line["tokens"]) == len(line["loss_mask"]) == len(line["logprobs"])
        assert (line["policy_version"], set(line["loss_mask"])) == (0, {0, 1})

    assert as_json("status", folder)["model"] == MODEL
    assert as_json("audit", folder)["ok"]
    (folder / "ledger.db").write_bytes(b"x" * 5000)
    assert cli("audit", folder, "--json").returncode == 1


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_stops_cleanly_and_says_how_to_resume(tmp_path, tiny, stop):
    config, folder = letters_config(tmp_path, tiny, SANDBOXED_ENV), tmp_path / "run"
    process = start_until_it_progresses(config, folder, "--set", "train.steps=999")
    process.send_signal(stop)
    _, said = process.communicate(timeout=120)
    assert process.returncode == 130 and "Traceback" not in said
    assert said.endswith(f"train {config} --run {folder} --set train.steps=999\n")
    result = audit(folder)
    assert result.ok and "running" not in result.episodes


@pytest.mark.slow
async def test_ten_kills_lose_nothing_and_train_no_group_twice(tmp_path, tiny):
    config, folder = letters_config(tmp_path, tiny, SANDBOXED_ENV), tmp_path / "run"
    options = ["--set", "train.steps=40", "--set", "train.checkpoint_every=2"]
    rng = random.Random(0)
    for _ in range(10):
        process = start_until_it_progresses(config, folder, *options)
        time.sleep(rng.uniform(0, 0.6))
        acknowledged = episodes_in(folder)
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
        assert episodes_in(folder) >= acknowledged and audit(folder).problems == []
    assert cli("train", config, "--run", folder, *options).returncode == 0
    status = as_json("status", folder)
    assert status["step"] == 40 and as_json("audit", folder)["ok"]

    # The weights are what one pass over the ledger's groups makes, each taken once.
    model = LocalModel(str(tiny), EngineSettings(dtype="float32", device="cpu"))
    trainer, seen = Trainer(model, None, TrainSettings(learning_rate=0.01), seed=0), []
    with read_run(folder) as run:
        for step in run.steps():
            sql = "SELECT group_id FROM step_groups WHERE step = :step ORDER BY 1"
            groups = [id_ for [id_] in run.query(sql, step=step.version)]
            seen += groups
            await trainer.step([trainer.objective.examples(run.group(id_)) for id_ in groups])
    trainer.save(tmp_path)
    assert len(seen) == len(set(seen)) == status["groups"]["trained"]
    torch.testing.assert_close(
        load_file(tmp_path / "adapter_model.safetensors"),
        load_file(f"{status['checkpoint']}/adapter_model.safetensors"),
    )
