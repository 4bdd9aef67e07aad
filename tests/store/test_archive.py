import json
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZipFile

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from rig.errors import BadInput
from rig.record import Finding
from rig.store.archive import export_run, find_audio_to_prune, import_run
from rig.store.store import Store

INCONCLUSIVE_FINDING = {"kind": "doubt", "severity": "warn", "message": "in doubt"}


@pytest.fixture
def exported_run(history, tmp_path):
    options = {"seed": 3, "agent": {"command": "touch ran", "url": "ws://127.0.0.1:1/${HOME}"}}
    run = history.add_run(
        [{"outcome": "fail", "findings": [Finding(**INCONCLUSIVE_FINDING)]}], flac=b"audio", options=options
    )
    call = run.calls[0]
    next(finding for finding in call.findings if finding.kind == "doubt").clip = f"{call.id}-doubt.flac"
    Path(call.audio).with_name(f"{call.id}-doubt.flac").write_bytes(b"clip")
    Path(call.audio).with_name("prompt.md").write_text("Be kind.")
    history.store.update_call(call)
    export_run(history.store, run.id, tmp_path / "run.zip")
    return run


@pytest.fixture
def other_store(empty_data_directory, tmp_path):
    (tmp_path / "deep/other").mkdir(parents=True)
    (tmp_path / "deep/other/rig.db").write_bytes((empty_data_directory / "rig.db").read_bytes())
    with closing(Store(tmp_path / "deep/other")) as store:
        yield store


def repack_archive(directory, run=None, call=None, entries=None, compression=ZIP_DEFLATED):
    """Copy the archive with overrides for its run, its first call or its entries."""
    with ZipFile(directory / "run.zip") as archive:
        content = {name: archive.read(name) for name in archive.namelist()}
    first, rest = content["calls.jsonl"].split(b"\n", 1)
    content["run.json"] = json.dumps(json.loads(content["run.json"]) | (run or {}))
    content["calls.jsonl"] = json.dumps(json.loads(first) | (call or {})).encode() + b"\n" + rest
    with ZipFile(directory / "changed.zip", "w", compression) as archive:
        for name, data in (content | (entries or {})).items():
            if data is not None:
                archive.writestr(name, data)
    return directory / "changed.zip"


def test_import_is_complete_idempotent_and_drops_executable_settings(
    exported_run, other_store, history, tmp_path
):
    assert import_run(other_store, tmp_path / "run.zip") == (exported_run.id, True)
    assert import_run(other_store, tmp_path / "run.zip") == (exported_run.id, False)
    run, directory = other_store.load(exported_run.id), other_store.folder_of(exported_run.id)
    excluded = {"imported": True, "options": True, "calls": {"__all__": {"audio"}}}
    assert run.model_dump(exclude=excluded) == exported_run.model_dump(exclude=excluded)
    assert (run.imported, run.options, run.suite_path) == (True, {"seed": 3}, None)
    assert [Path(call.audio).read_bytes() for call in run.calls] == [b"audio", b"audio"]
    assert (directory / f"{run.calls[0].id}-doubt.flac").read_bytes() == b"clip"
    assert (directory / "prompt.md").read_text() == "Be kind."
    assert other_store.load_suite_text(run.id) == history.path.read_text()
    with pytest.raises(BadInput, match="no run 'last'"):
        other_store.resolve_run_id("last")


def test_import_ignores_paths_in_archive(exported_run, other_store, tmp_path):
    private = str(tmp_path / "suite.yaml")
    path = repack_archive(
        tmp_path,
        run={"imported": False, "suite_path": private, "agent_log": private, "status": "running"},
        call={
            "id": "other",
            "audio": private,
            "findings": [INCONCLUSIVE_FINDING | {"clip": "../../../out.flac"}],
        },
        entries={"files/../../../out.flac": "x", str(tmp_path / "out.flac"): "x", "files/hooks.py": "x"},
    )
    run = other_store.load(import_run(other_store, path)[0])
    assert (run.imported, run.suite_path, run.agent_log, run.status) == (True, None, None, "interrupted")
    assert (run.calls[0].audio, run.calls[0].findings[0].clip) == (None, None)
    assert not [*tmp_path.rglob("out.flac"), *tmp_path.rglob("hooks.py")]


def test_invalid_archive_is_rejected_without_side_effects(exported_run, other_store, tmp_path):
    for change, cause in [
        ({"run": {"id": "../../up"}}, "invalid run id"),
        ({"run": {"id": "last"}}, "invalid run id"),
        ({"run": {"format": 2}}, "newer voicerig"),
        ({"run": {"started_at": "0001-01-01T00:00:00+09:00"}}, "year of started_at"),
        ({"call": {"id": "../up"}}, "invalid call id"),
        ({"call": {"id": exported_run.calls[1].id}}, "already exists"),
        ({"call": {"verdict": "fine"}}, "verdict"),
        ({"entries": {"calls.jsonl": "[" * 999}}, "JSON"),
        ({"entries": {"run.json": None}}, "no run.json"),
        ({"entries": {"suite.yaml": b"\xff"}}, "utf-8"),
        ({"entries": {"files/agent.log": bytes(2_000_000)}}, "would unpack"),
        ({"compression": ZIP_BZIP2}, "compression method"),
    ]:
        with pytest.raises(BadInput, match=cause):
            import_run(other_store, repack_archive(tmp_path, **change))
        assert not other_store.run_ids() and not list(other_store.home.glob("runs/*"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@example(position=0.0625, byte=1, is_truncated=False)
@given(position=st.floats(0, 1, exclude_max=True), byte=st.integers(0, 255), is_truncated=st.booleans())
def test_corrupt_archive_is_rejected_or_imported_completely(
    exported_run, other_store, tmp_path, position, byte, is_truncated
):
    content = bytearray((tmp_path / "run.zip").read_bytes())
    index = int((1 - position**3) * (len(content) - 1))  # the zip's directory is at its end
    content[index : None if is_truncated else index + 1] = [byte]
    (tmp_path / "damaged.zip").write_bytes(content)
    try:
        import_run(other_store, tmp_path / "damaged.zip")
    except BadInput:
        return
    assert len(other_store.load(exported_run.id).calls) == 2


def test_pruning_deletes_audio_and_retains_results(exported_run, history):
    store = history.store
    large_run = history.add_run("fail" + " pass" * 10, flac=b"audio")
    history.add_run(flac=b"audio", status="running")
    history.add_run(flac=b"audio", started_at=datetime.now(UTC))
    retained = {path.name for path in find_audio_to_prune(store, [large_run.id])}
    retained -= {path.name for path in find_audio_to_prune(store, [large_run.id], keep_failures=True)}
    assert retained == {f"{large_run.id}-1.flac"}
    for path in find_audio_to_prune(store, before=datetime(2021, 1, 1, tzinfo=UTC)):
        path.unlink()
    assert len(list(store.home.rglob("*.flac"))) == 4
    pruned = store.load(exported_run.id).calls[0]
    assert (pruned.audio, pruned.verdict, pruned.turns) == (None, "fail", exported_run.calls[0].turns)
    assert not any(finding.clip for finding in pruned.findings)


def test_import_rejects_call_that_fails_round_trip(exported_run, other_store, tmp_path):
    with pytest.raises(BadInput, match=r"score\.composite"):
        import_run(other_store, repack_archive(tmp_path, call={"score": {"rubric": "a", "composite": "inf"}}))
