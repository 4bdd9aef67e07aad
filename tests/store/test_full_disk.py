import resource
import sqlite3
from contextlib import closing, contextmanager

import pytest

from rig.errors import RigError
from rig.store.store import Store, StoreWriteError


@contextmanager
def limit_file_size(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_call_is_stored_without_oversized_recording(history):
    run = history.add_run(status="running")
    with limit_file_size(2_000_000), pytest.raises(StoreWriteError, match="too large"):
        history.store.add_call(run.id, 2, run.calls[0].model_copy(update={"id": "late"}), bytes(3_000_000))
    late = history.store.load(run.id).calls[2]
    assert (late.id, late.audio, late.notes) == ("late", None, ["Its recording could not be stored."])
    assert [path.name for path in history.store.folder_of(run.id).iterdir()] == [".lock"]


def test_call_is_spooled_and_blocks_gate_when_database_is_full(history):
    failed = history.add_run("fail").calls[0].model_copy(update={"id": "late"})
    history.add_run()
    run = history.add_run(status="running")
    history.store.spool.reserve_space(1)
    with limit_file_size(20_000), pytest.raises(StoreWriteError):
        history.store.add_call(run.id, 2, failed, b"audio")
    assert not (history.store.spool.directory / "reserve").exists()
    with pytest.raises(RigError, match="not stored yet"):
        history.evaluate_gate()
    history.store.close()

    with closing(Store()) as history.store:
        late = history.store.load(run.id).calls[2]
        assert late == failed.model_copy(update={"audio": str(history.store.folder_of(run.id) / "late.flac")})
        assert (history.get_combo_entry().status, history.get_combo_entry().run) == ("failed", run.id)
    with closing(sqlite3.connect(history.store.home / "rig.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_corrupt_spooled_call_blocks_gate_but_store_opens(history):
    run = history.add_run()
    history.store.spool.reserve_space(1)
    (history.store.spool.directory / "cut.json").write_text('{"run_id": ')
    with closing(Store()) as store:
        assert store.load(run.id) == run
    with pytest.raises(RigError, match="not stored yet"):
        history.evaluate_gate()
