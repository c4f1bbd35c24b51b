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

SAMPLES = sorted(Path(__file__).with_name("formats").glob("*.sql"))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
@pytest.mark.parametrize("written_again", [False, True])
def test_an_older_run_opens_whole(tmp_path, sample, written_again):
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as db:
        db.executescript(sample.read_text(encoding="utf-8"))
    if written_again:
        with write_run(tmp_path) as ledger:
            assert len(ledger.group(*ledger.ready_groups()).members) == 2
    assert audit(tmp_path).problems == []
    output = io.BytesIO()
    export(tmp_path, "tokens", "all", None, output)
    then = sample.with_suffix(".jsonl").read_bytes().splitlines()
    for old, new in zip(then, output.getvalue().splitlines(), strict=True):
        assert json.loads(old).items() <= json.loads(new).items()
