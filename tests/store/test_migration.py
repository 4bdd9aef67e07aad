"""revision-0001.sql is a dump of a store that the first release wrote."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from rig.analysis.changes import backfill_changes
from rig.analysis.gate import evaluate_gate
from rig.record.run import Changes
from rig.store.queries import list_runs
from rig.store.store import Store
from rig.suite.loader import load_suite


@pytest.fixture
def legacy_database(rig_home):
    rig_home.mkdir()
    with closing(sqlite3.connect(rig_home / "rig.db")) as database:
        database.executescript(Path(__file__).with_name("revision-0001.sql").read_text())
        yield database


def read_records(database):
    queries = "SELECT id, suite_text, record FROM runs", "SELECT id, run_id, position, record FROM calls"
    return [sorted(database.execute(query)) for query in queries]


def test_migration_preserves_records_and_builds_history(legacy_database, write_suite, rig_home):
    before = read_records(legacy_database)
    for *_, record in before[1]:
        if audio := json.loads(record)["audio"]:
            (rig_home / audio).parent.mkdir(parents=True, exist_ok=True)
            (rig_home / audio).touch()
    with closing(Store()) as store:
        assert read_records(legacy_database) == before
        calls = [call for run_id in store.run_ids() for call in store.load(run_id).calls]
        assert sorted(call.id for call in calls) == [row[0] for row in before[1]]
        assert any(call.audio for call in calls)

        failed, passed = (entry.run for entry in list_runs(store, suite="burger-line"))
        source = load_suite(write_suite(store.load_suite_text(failed.id)))
        unversioned = evaluate_gate(store, source, "block")
        assert unversioned.exit_code == 2 and "earlier release" in unversioned.scenarios[0].notes[0]
        gate = evaluate_gate(store, source, "block", any_version=True)
        assert [(entry.status, entry.run) for entry in gate.scenarios] == [
            ("failed", failed.id),
            ("passed", failed.id),
        ]
        for run, changes in (
            (failed, Changes(began_to_fail=["combo"])),
            (passed, Changes(new=["combo", "salad"])),
        ):
            backfill_changes(store, run)
            assert store.load(run.id).changes == changes


def test_interrupted_migration_rolls_back(legacy_database, monkeypatch):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    before = list(legacy_database.iterdump())
    monkeypatch.setattr("rig.store.database.rebuild_derived_rows", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        Store()
    assert list(legacy_database.iterdump()) == before
