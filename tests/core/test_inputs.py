"""What users type into variables, configs and their own files."""

import pytest
from pydantic import TypeAdapter, ValidationError

from helpers import write_files
from treadle.agents.settings import AgentSettings
from treadle.core.errors import ConfigError
from treadle.core.files import cache_folder
from treadle.core.plugins import resolve
from treadle.core.progress import Progress
from treadle.core.settings import Url
from treadle.envs.base import EnvSettings
from treadle.envs.loading import load_env, usable_tasks
from treadle.sandbox.base import SandboxSettings


@pytest.mark.parametrize("line", ["raise KeyError", "import sys; sys.exit()"])
def test_a_file_that_fails_or_exits_as_it_is_imported_is_named_with_its_line(tmp_path, line):
    write_files(tmp_path, {"env.py": f"class Mine: ...\n{line}\n"})
    for _ in range(2):  # Half a module is not kept.
        with pytest.raises(ConfigError, match=r"env\.name: importing .*env\.py, line 2"):
            resolve("env.name", f"{tmp_path}/env.py:Mine", {})


@pytest.mark.parametrize("login", ["me", "me:word", ":word"])
def test_a_url_may_hold_no_login(login):
    with pytest.raises(ValidationError, match="no login"):
        TypeAdapter(Url).validate_python(f"http://{login}@engine.invalid")


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TREADLE_CACHE", "~/kept")
    assert cache_folder() == tmp_path / "kept"


@pytest.mark.parametrize(
    ("method", "says"), [("__init__", "cannot make Mine"), ("tasks", "cannot list its tasks")]
)
async def test_an_environment_that_exits_is_named_with_its_line(tmp_path, method, says):
    code = "import sys, treadle\nclass Mine(treadle.Env):\n    async def run(self): ...\n"
    code += "    def tasks(self): ...\n"
    write_files(tmp_path, {"env.py": f"{code}    def {method}(self): sys.exit()\n"})
    settings = EnvSettings(name=f"{tmp_path}/env.py:Mine")
    with pytest.raises(ConfigError, match=rf"{says}.*env\.py, line 5"):
        await usable_tasks(load_env(settings, AgentSettings(), SandboxSettings(), 0), Progress())
