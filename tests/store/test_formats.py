"""Each released format has a run that its release wrote, and what that release exported of it."""

import io
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from treadle.exports.write import write as export
from treadle.store.audit import audit
from treadle.store.ledger import write_run
from treadle.store.reader import read_run

SAMPLES = sorted(Path(__file__).with_name("formats").glob("*.sql"))


def restore(sample, folder):
    with closing(sqlite3.connect(folder / "ledger.db")) as db:
        db.executescript(sample.read_text(encoding="utf-8"))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
@pytest.mark.parametrize("written_again", [False, True])
def test_an_older_run_opens_whole(tmp_path, sample, written_again):
    restore(sample, tmp_path)
    if written_again:
        with write_run(tmp_path) as ledger:
            assert len(ledger.group(*ledger.ready_groups()).members) == 2
    assert audit(tmp_path).problems == []
    output = io.BytesIO()
    export(tmp_path, "tokens", "all", None, output)
    then = sample.with_suffix(".jsonl").read_bytes().splitlines()
    now = map(json.loads, output.getvalue().splitlines())
    episodes = [line for line in now if line["session"]]  # Posted groups were not exported then.
    for old, new in zip(then, episodes, strict=True):
        assert json.loads(old).items() <= new.items()


def test_a_group_posted_in_format_2_is_still_read_and_served(tmp_path):
    restore(SAMPLES[1], tmp_path)
    with read_run(tmp_path) as run:
        [posted] = run.posted_groups()
        group, data = run.group(posted), run.scored_data(posted)
    assert (group.exact, group.extra) == (False, {"env_id": 0})
    assert (data.tokens, data.masks, data.scores) == ([[1, 2]] * 2, [[-100, 2]] * 2, [0, 1])
