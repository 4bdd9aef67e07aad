import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from rig.errors import RigError
from rig.record import Run
from rig.store.database import open_database
from rig.store.store import Store
from rig.store.tables import metadata

FORMAT_1 = Path(__file__).with_name("format-1.json")


def store_sample_run(data_directory):
    run = Run.model_validate_json(FORMAT_1.read_text())
    with closing(Store(data_directory)) as store:
        store.add_run(run, "name: demo")
        run.calls = [store.add_call(run.id, n, call, b"flac") for n, call in enumerate(run.calls)]
    return run


def test_run_round_trips(rig_home):
    run = store_sample_run(rig_home)
    with closing(Store()) as store:
        assert [store.load(run_id) for run_id in store.run_ids()] == [run]


def test_data_directory_can_be_moved(rig_home, tmp_path):
    run = store_sample_run(rig_home)
    with closing(Store(shutil.move(rig_home, tmp_path / "moved ?%"))) as store:
        assert Path(store.load(run.id).calls[0].audio).read_bytes() == b"flac"


def test_migrations_match_table_metadata(tmp_path):
    engine = open_database(tmp_path / "rig.db")
    with engine.connect() as connection:
        # The full-text index is dialect-specific, so the metadata omits it.
        options = {"include_name": lambda name, *_: not (name or "").startswith("spoken")}
        assert compare_metadata(MigrationContext.configure(connection, opts=options), metadata) == []
    engine.dispose()


def test_newer_store_is_rejected_unmodified(rig_home):
    store_sample_run(rig_home)
    with closing(sqlite3.connect(rig_home / "rig.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    before = (rig_home / "rig.db").read_bytes()
    with pytest.raises(RigError, match="newer voicerig"):
        Store()
    assert (rig_home / "rig.db").read_bytes() == before


def test_corrupt_database_raises_rig_error(rig_home):
    rig_home.mkdir()
    (rig_home / "rig.db").write_text("not a database, but long enough to have a header" * 9)
    with pytest.raises(RigError, match="not a database"):
        Store()


def test_threads_create_stores_concurrently(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        assert len(list(threads.map(store_sample_run, [tmp_path / str(number) for number in range(8)]))) == 8
