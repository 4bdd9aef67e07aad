"""Concurrent writers, a killed writer, and PostgreSQL."""

import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from rig.errors import BadInput, RigError
from rig.store import tables  # noqa: F401  (they add to the metadata)
from rig.store.archive import export_run, import_run
from rig.store.queries import expand_commit_prefix, find_latest_unfinished_run, list_runs
from rig.store.store import Store
from rig.store.tables import metadata
from tests.support.history import HistoryBuilder


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    if request.param == "postgres":
        request.getfixturevalue("postgres")


def test_concurrent_writers_on_empty_store_lose_no_data(database, tmp_path):
    def write_run(number):
        with closing(Store()) as store:
            return HistoryBuilder(store, tmp_path / f"{number}.yaml").add_run("pass " * 5, flac=b"audio")

    with ThreadPoolExecutor(4) as threads:
        written = list(threads.map(write_run, range(4)))
    with closing(Store()) as store:
        assert [store.load(run.id) for run in written] == written


def is_declared(name, *_):
    """The full-text index is dialect-specific, so the metadata omits it."""
    return not (name or "").startswith("spoken")


def test_the_history_is_the_same_in_either_database(database, tmp_path):
    with closing(Store()) as store, closing(Store()) as writer:
        history = HistoryBuilder(store, tmp_path / "suite.yaml")
        first = history.add_run(commit="ab" * 20, label="v1")
        history.add_run("fail", reason="shrink", label="v1")
        assert store.resolve_run_id("v1") == first.id
        live = HistoryBuilder(writer, history.path).add_run("fail", "", status="running")
        assert (
            store.resolve_run_id("last"),
            store.resolve_run_id("last~1"),
            store.resolve_run_id(first.id[9:]),
        ) == (
            live.id,
            first.id,
            first.id,
        )
        assert (store.load(live.id).status, find_latest_unfinished_run(store, None)) == ("running", None)
        with pytest.raises(BadInput, match="locked by another process"):
            store.acquire_run_lock(live.id)

        writer.close()  # releases the locks, as process exit does
        assert store.load(live.id).status == "interrupted"
        assert find_latest_unfinished_run(store, "burgers").id == live.id
        for _ in range(2):  # the first query aggregates the killed run
            assert (history.get_combo_entry().run, history.get_combo_entry().at) == (live.id, live.started_at)
        assert history.get_combo_entry(commit=expand_commit_prefix(store, "abab")).run == first.id
        assert [entry.verdicts for entry in list_runs(store, reason="manual")] == [{"fail": 1}, {"pass": 2}]
        with store.transaction() as connection:
            migrated = MigrationContext.configure(connection, opts={"include_name": is_declared})
            assert compare_metadata(migrated, metadata) == []

        with closing(Store(tmp_path / "other")) as other:
            remote_run = HistoryBuilder(other, history.path).add_run()
            export_run(other, remote_run.id, tmp_path / "run.zip")
        assert import_run(store, tmp_path / "run.zip") == (remote_run.id, True)
        assert history.evaluate_gate().decision == "blocked"


def test_url_is_read_from_rig_toml_and_newer_schema_is_rejected(postgres, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RIG_STORE_URL")
    monkeypatch.setenv("DB_PASSWORD", "s3cret@word")
    (tmp_path / "rig.toml").write_text(f'store.url = "{postgres.replace("s3cret%40word", "${DB_PASSWORD}")}"')
    with closing(Store()) as store:
        assert store.location == postgres.replace(":s3cret%40word", "")
        assert not (store.home / "rig.db").exists()
    with psycopg.connect(postgres, autocommit=True) as connection:
        connection.execute("UPDATE alembic_version SET version_num = '0999'")
        with pytest.raises(RigError, match="newer voicerig"):
            Store()
        assert connection.execute("SELECT * FROM alembic_version").fetchall() == [("0999",)]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://rig:hunter2@{server}/postgres", "authentication failed"),
        ("postgres://rig@{server}/postgres?password=hunter2", "authentication failed"),
        ("postgresql://rig:x@hunter2@{server}/postgres", "%40"),
        ("postgresql://rig:hunter2/postgres", "not a database URL"),
        ("mysql://rig:hunter2@{server}/postgres", "not a PostgreSQL URL"),
        ("host=127.0.0.1 password=hunter2", "not a database URL"),
    ],
)
def test_connection_errors_omit_password(postgres_server, url, cause):
    url = url.format(server=postgres_server.partition("@")[2])
    with pytest.raises((BadInput, RigError), match=cause) as raised:
        Store(url=url)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
