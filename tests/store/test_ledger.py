import json
import sqlite3
import subprocess

import pytest

from helpers import TREADLE
from treadle.core.errors import RunError
from treadle.core.types import EpisodeRecord, Task, Turn
from treadle.store import schema
from treadle.store.audit import audit
from treadle.store.browse import totals
from treadle.store.ledger import write_run
from treadle.store.reader import read_run


def turn(version=0):
    messages = [{"role": "user", "content": "é\0\ud800"}, {"role": "assistant", "content": ""}]
    return Turn(None, messages, [1, 200_000], [3, 4], [-0.5, -0.25], version, 0.7, "stop")


@pytest.fixture
def ledger(tmp_path):
    with write_run(tmp_path) as ledger:
        ledger.open_generation({"model": "m"})
        ledger.add_tasks((Task(name, "prompt"), "train") for name in "abc")
        yield ledger


def ready_group(ledger, task, version=0):
    group = ledger.open_group(task, 1, ledger.next_draw(), version)
    episode = ledger.start_episode(group.id, 0)
    ledger.end_episode(episode, EpisodeRecord([turn(version)], reward=1.0))
    ledger.close_group(group, {episode: 1.0})
    return group.id


def test_an_episode_comes_back_as_it_went_in_while_the_writer_lives(ledger, tmp_path):
    record = EpisodeRecord([turn()], reward=0.5, metrics={"m": 2.0}, report="fine")
    ledger.end_episode(ledger.start_episode(ledger.open_group("a", 1, 0, 0).id, 0), record)
    with read_run(tmp_path) as run:
        assert [episode.record for episode in run.usable_episodes()] == [record]


def test_a_run_is_read_in_a_folder_that_cannot_be_written(tmp_path):
    def groups():
        sealed = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", tmp_path, tmp_path]
        shown = subprocess.check_output([*sealed, TREADLE, "status", tmp_path, "--json"])
        return json.loads(shown)["groups"]

    with write_run(tmp_path) as ledger:
        ledger.open_generation({})
        ledger.add_tasks([(Task("a", "prompt"), "train")])
        ready_group(ledger, "a")
        assert groups()["ready"] == 1
    assert groups()["ready"] == 1  # Now that the write-ahead log is gone.


def test_a_folder_has_one_writer(ledger, tmp_path):
    with pytest.raises(RunError, match="another treadle process"), write_run(tmp_path):
        pass


def test_a_folder_of_the_user_s_own_is_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(RunError, match="is no run"), write_run(tmp_path):
        pass


def test_a_late_result_is_dropped(ledger):
    episode = ledger.start_episode(ledger.open_group("a", 1, 0, 0).id, 0)
    ledger.interrupt_episodes()
    assert not ledger.end_episode(episode, EpisodeRecord([turn()], reward=1.0))
    assert totals.failures(ledger) == {"interrupted": 1}


def test_a_group_is_taken_once_and_a_refused_step_changes_nothing(ledger):
    first, second = ready_group(ledger, "a"), ready_group(ledger, "b")
    step = ledger.add_step(None, [first], "", {})
    with pytest.raises(RunError, match="not ready"):
        ledger.add_step(step, [second, first], "", {})
    assert (ledger.steps(), ledger.ready_groups()) == ([step], [second])


def test_a_step_is_refused_a_group_past_its_bound_on_staleness(ledger):
    one = ledger.add_step(None, [ready_group(ledger, "a")], "", {}, max_staleness=0)
    old, fresh = ready_group(ledger, "b"), ready_group(ledger, "c", one.version)
    with pytest.raises(RunError, match=f"group {old} is too stale for step 2"):
        ledger.add_step(one, [fresh, old], "", {}, max_staleness=0)
    assert ledger.add_step(one, [fresh, old], "", {}, max_staleness=1).number == 2


def test_a_roll_back_skips_no_task_and_reuses_no_version(ledger):
    first = ready_group(ledger, "a")
    one = ledger.add_step(None, [first], "", {})
    two = ledger.add_step(one, [ready_group(ledger, "b", one.version)], "", {})
    ledger.open_group("c", 1, ledger.next_draw(), two.version)
    ledger.roll_back(0)
    assert ledger.ready_groups() == [first]
    assert [(group.task, group.draw) for group in ledger.open_groups()] == [("b", 1), ("c", 2)]
    assert totals.skips(ledger) == {"stale": 2}
    again = ledger.add_step(None, [first], "", {})
    assert (again.number, again.version) == (1, two.version + 1)


def test_a_new_generation_erases_nothing(ledger, tmp_path):
    old = ready_group(ledger, "a")
    ledger.open_generation({"model": "other"})
    assert (ledger.config(), ledger.ready_groups()) == ({"model": "other"}, [])
    assert ledger.group(old).members and audit(tmp_path).ok


def test_an_older_format_is_migrated_by_a_writer_and_left_alone_by_a_reader(tmp_path, monkeypatch):
    def on_disk():
        return sqlite3.connect(tmp_path / "ledger.db").execute("PRAGMA user_version").fetchone()[0]

    with write_run(tmp_path) as ledger:
        ledger.open_generation({"model": "m"})
    current = on_disk()
    with monkeypatch.context() as patch:
        added = "ALTER TABLE generations ADD COLUMN note TEXT DEFAULT 'new'"
        patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, added])
        with read_run(tmp_path) as run:
            assert run.query("SELECT note FROM generations").fetchone()[0] == "new"
        assert on_disk() == current
        with write_run(tmp_path) as ledger:
            assert ledger.config() == {"model": "m"}
        assert on_disk() == current + 1
    with pytest.raises(RunError, match="upgrade treadle"), read_run(tmp_path):
        pass


def test_an_episode_s_end_is_synced_although_its_start_is_not(ledger):
    episode = ledger.start_episode(ledger.open_group("a", 1, 0, 0).id, 0)
    assert ledger.query("PRAGMA synchronous").fetchone()[0] == 2
    with read_run(ledger.folder) as run:
        assert run.episode_counts() == {"running": 1}
    assert ledger.end_episode(episode, EpisodeRecord([turn()], reward=1.0))
