from contextlib import closing

import pytest
from sqlalchemy import func, select, text
from typer.testing import CliRunner

import rig
from rig.cli.main import app
from rig.store.store import Store
from rig.store.tables import metadata
from tests.support.chat_agent import serve_chat_agent
from tests.support.production_calls import build_production_call, store_calls


def count_rows(store):
    counts = {
        name: store.fetch_value(select(func.count()).select_from(table))
        for name, table in metadata.tables.items()
    }
    return counts | {"spoken": store.fetch_value(text("SELECT count(*) FROM spoken"))}


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_deleting_runs_removes_all_rows_and_files(database, request, write_suite, rig_home):
    if database == "postgres":
        request.getfixturevalue("postgres")
    suite = write_suite("scenarios: [{id: a, turns: [{say: Hi}], expect: {says: hello}}]")
    with closing(Store()) as store:
        with serve_chat_agent(lambda _: "Hello.") as (agent, _):
            retained = rig.run_suite(suite, agent=agent)
        counts = count_rows(store)
        with serve_chat_agent(lambda _: "Hello, Zanzibar.") as (agent, _):
            deleted = rig.run_suite(suite, agent=agent)
        (store.folder_of(deleted.id) / "agent.log").write_text("Zanzibar")
        store_calls(store, build_production_call("I live in Zanzibar.", "Noted."))
        run_ids = [run_id for run_id in store.run_ids() if run_id != retained.id]

        assert CliRunner().invoke(app, ["runs", "delete", deleted.id, "no-such-run"]).exit_code == 2
        assert len(store.run_ids()) == 3
        result = CliRunner().invoke(app, ["runs", "delete", *run_ids])

        assert f"Deleted run {deleted.id}, with 1 call and 2 files." in result.output
        assert (result.exit_code, count_rows(store)) == (0, counts)
        assert store.load(retained.id).calls == retained.calls
    assert [path.name for path in (rig_home / "runs").iterdir()] == [retained.id]
    assert not any(b"anzibar" in path.read_bytes() for path in rig_home.rglob("*") if path.is_file())


@pytest.mark.parametrize(("reply", "expects_warning"), [("Hello.", False), ("Goodbye.", True)])
def test_deleting_failed_run_warns_about_gate(write_suite, reply, expects_warning):
    suite = write_suite("scenarios: [{id: a, turns: [{say: Hi}], expect: {says: hello}}]")
    with serve_chat_agent(lambda _: reply) as (agent, _):
        rig.run_suite(suite, agent=agent)

    result = CliRunner().invoke(app, ["runs", "delete", "last"])

    assert result.exit_code == 0
    assert ("`rig gate` no longer counts it" in " ".join(result.output.split())) == expects_warning


def test_running_run_is_not_deleted(write_suite):
    results = []

    def respond(_):
        results.append(CliRunner().invoke(app, ["runs", "delete", "last"]))
        return "Hello."

    with serve_chat_agent(respond) as (agent, _):
        suite = write_suite("scenarios: [{id: a, turns: [{say: Hi}], expect: {says: hello}}]")
        assert rig.run_suite(suite, agent=agent).verdict == "pass"
    assert results[0].exit_code == 2 and "still under way" in results[0].output
