import re
import subprocess
import sys

from helpers import ROOT, letters_config, write_files
from treadle import run
from treadle.config import load_config
from treadle.core.progress import Progress
from treadle.store.status import read_status


def python_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def test_the_config_reference_is_current():
    table = subprocess.check_output([sys.executable, ROOT / "scripts/config_reference.py"])
    assert (ROOT / "docs/configuration.md").read_bytes().endswith(table)


async def test_the_manual_s_environment_runs(tmp_path, tiny):
    path = letters_config(tmp_path, tiny, python_in("docs/environments.md"))
    config = load_config(path, [f"env.name={tmp_path}/env.py:Reverse"])
    await run.rollout(config, tmp_path / "run", 2, Progress())
    assert read_status(tmp_path / "run").episodes == {"scored": 8}


async def test_the_manual_s_advantage_and_loss_train(tmp_path, tiny):
    mine = write_files(tmp_path, {"mine.py": python_in("docs/training.md")}) / "mine.py"
    overrides = [f"train.advantage={mine}:ranked", f"train.loss={mine}:reinforce"]
    await run.train(
        load_config(letters_config(tmp_path, tiny), overrides), tmp_path / "r", Progress()
    )
    assert all(step.metrics["grad_norm"] > 0 for step in read_status(tmp_path / "r").steps)
