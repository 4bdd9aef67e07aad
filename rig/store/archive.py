"""Exporting and importing a run as a zip archive, and selecting recordings to prune.

An archive is untrusted input. Only validated names become paths, and fields that could affect a later
command (the suite's path, the agent's settings) are dropped.
"""

import re
import shutil
import zlib
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from pydantic import ValidationError
from sqlalchemy import func, select
from sqlalchemy.exc import DataError, IntegrityError

from rig.errors import BadInput, RigError
from rig.files import replace_atomically
from rig.outputs import check_output, is_stream
from rig.privacy.erasure import erase_call
from rig.record import Call, Run
from rig.store.rows import to_utc
from rig.store.store import Store
from rig.store.tables import calls, production, runs

MAX_RECORD_BYTES = 20_000_000
MAX_EXPANSION_RATIO = 50
"""Exports are not compressed, so this ratio only has to allow for an archive that was repacked."""

_RUN_ENTRY, _CALLS_ENTRY, _SUITE_ENTRY = "run.json", "calls.jsonl", "suite.yaml"
_LOG_ENTRY, _PROMPT_ENTRY = "agent.log", "prompt.md"
_RUN_ID = re.compile(r"[0-9][0-9A-Za-z-]{0,63}")
_CALL_ID = re.compile(r"[0-9A-Za-z][0-9A-Za-z_-]{0,127}")
_CLIP_NAME = re.compile(r"[0-9A-Za-z][0-9A-Za-z_.-]{0,200}\.(flac|wav)")
_ALLOWED_OPTIONS = {"seed": int, "repeat": int, "transcribe": bool}


def export_run(store: Store, run_id: str, path: Path, *, with_audio: bool = True) -> None:
    if is_stream(path):
        raise BadInput(f"cannot write an archive to the stream {path}. Name a regular file.")
    check_output(path, "archive")
    run = store.load(run_id)
    if run.status == "running":
        raise BadInput(f"run {run.id} is still under way. Wait for it, or stop it.")
    files = {name: store.folder_of(run.id) / name for name in (_LOG_ENTRY, _PROMPT_ENTRY)}
    for call in run.calls:
        if call.audio and with_audio:
            files[f"{call.id}.flac"] = Path(call.audio)
            files |= {
                finding.clip: Path(call.audio).with_name(finding.clip)
                for finding in call.findings
                if finding.clip
            }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            replace_atomically(path) as temporary_path,
            ZipFile(temporary_path, "w", strict_timestamps=False) as archive,
        ):
            archive.writestr(_RUN_ENTRY, run.model_dump_json(exclude={"calls", "agent_log", "suite_path"}))
            archive.writestr(_SUITE_ENTRY, store.load_suite_text(run.id))
            with archive.open(_CALLS_ENTRY, "w", force_zip64=True) as lines:
                lines.writelines(
                    f"{call.model_dump_json(exclude={'audio'})}\n".encode() for call in run.calls
                )
            for name, file in files.items():
                if file.is_file():
                    archive.write(file, f"files/{name}")
    except OSError as error:
        raise RigError(
            f"could not write {path}: {error.strerror}. Check its disk and permissions."
        ) from error


def import_run(store: Store, path: Path) -> tuple[str, bool]:
    """Import the archive atomically. Return the run id, and whether the run is new to this store."""
    try:
        archive = ZipFile(path)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}. Name a file from `rig runs export`.") from error
    except (BadZipFile, NotImplementedError, ValueError) as error:
        raise _build_import_error(path, "it is not a zip file, or is truncated") from error
    with archive:
        try:
            _validate_entries(archive, path.stat().st_size)
            return _import_archive(store, archive)
        except ValidationError as error:
            first_error = error.errors()[0]
            if first_error["loc"] == ("format",):
                raise BadInput(f"{path} was written by a newer voicerig. Upgrade to import it.") from error
            raise _build_import_error(
                path, f"{'.'.join(map(str, first_error['loc'])):.80}: {first_error['msg']}"
            ) from error
        except (BadZipFile, EOFError, NotImplementedError, OverflowError, ValueError, zlib.error) as error:
            raise _build_import_error(path, f"{error!s:.200}") from error


def _build_import_error(path: Path, cause: str) -> BadInput:
    return BadInput(f"{path} cannot be imported: {cause}. Export the run again with `rig runs export`.")


def _validate_entries(archive: ZipFile, size: int) -> None:
    """zipfile reads at most an entry's declared size, so these checks bound all later reads."""
    entries = archive.infolist()
    if missing := sorted({_RUN_ENTRY, _CALLS_ENTRY, _SUITE_ENTRY} - {entry.filename for entry in entries}):
        raise ValueError(f"it has no {missing[0]}")
    if not all(0 <= entry.header_offset < size for entry in entries):
        raise ValueError("its central directory is corrupt")
    if sum(entry.file_size for entry in entries) > MAX_EXPANSION_RATIO * size:
        raise ValueError(f"it would unpack to over {MAX_EXPANSION_RATIO} times its size of {size:,} bytes")
    if any(entry.flag_bits & 1 or entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for entry in entries):
        raise ValueError("it is encrypted, or uses a compression method other than store or deflate")
    if any(archive.getinfo(name).file_size > MAX_RECORD_BYTES for name in (_RUN_ENTRY, _SUITE_ENTRY)):
        raise ValueError(f"{_RUN_ENTRY} or {_SUITE_ENTRY} exceeds {MAX_RECORD_BYTES // 10**6} MB")


def _import_archive(store: Store, archive: ZipFile) -> tuple[str, bool]:
    run = _sanitize_run(_parse_record(Run, archive.read(_RUN_ENTRY)))
    # Ids are compared case-insensitively, because the file system may be case-insensitive.
    if existing := store.fetch_value(select(runs.c.id).where(func.lower(runs.c.id) == run.id.lower())):
        return existing, False
    directory, names = store.folder_of(run.id), set(archive.namelist())
    available_files = {name.removeprefix("files/") for name in names if name.startswith("files/")}
    file_names = available_files & {_LOG_ENTRY, _PROMPT_ENTRY}
    erased_keys = set(store.fetch_values(select(production.c.key).where(production.c.is_forgotten)))
    for _, call in _read_calls(archive, directory, available_files, erased_keys):
        file_names |= {Path(call.audio).name} if call.audio else set()
        file_names |= {finding.clip for finding in call.findings if finding.clip}
    run.agent_log = str(directory / _LOG_ENTRY) if _LOG_ENTRY in file_names else None
    with store.translate_errors():
        directory.parent.mkdir(exist_ok=True)
        with TemporaryDirectory(prefix=".import-", dir=directory.parent) as staging_directory:
            for name in file_names:
                with archive.open(f"files/{name}") as entry, Path(staging_directory, name).open("wb") as file:
                    shutil.copyfileobj(entry, file)
            with store.write_transaction() as rows:
                try:
                    rows.add_run(run, archive.read(_SUITE_ENTRY).decode())
                    rows.add_calls(run.id, _read_calls(archive, directory, available_files, erased_keys))
                except (DataError, IntegrityError) as error:
                    raise ValueError("a call id already exists, or the database rejected a value") from error
                directory.mkdir(exist_ok=True)
                for name in file_names:
                    Path(staging_directory, name).replace(directory / name)
    return run.id, True


def _parse_record[Record: (Run, Call)](model: type[Record], text: bytes) -> Record:
    if len(text) > MAX_RECORD_BYTES:
        raise ValueError(f"a record in {_CALLS_ENTRY} exceeds {MAX_RECORD_BYTES // 10**6} MB")
    # Validate the round trip: an infinite number is accepted, but serialized as null.
    return model.model_validate_json(model.model_validate_json(text).model_dump_json())


def _sanitize_run(run: Run) -> Run:
    if not _RUN_ID.fullmatch(run.id):
        raise ValueError(f"invalid run id {run.id!r:.80}")
    if not all(1970 < timestamp.year < 9999 for timestamp in (run.started_at, run.resumed_at) if timestamp):
        raise ValueError("the year of started_at or resumed_at is outside 1971 to 9998")
    run.imported, run.suite_path, run.calls = True, None, []
    run.options = {
        name: value for name, value in run.options.items() if type(value) is _ALLOWED_OPTIONS.get(name)
    }
    run.status = "interrupted" if run.status == "running" else run.status
    return run


def _read_calls(
    archive: ZipFile, directory: Path, available_files: set[str], erased_keys: set[str]
) -> Iterator[tuple[int, Call]]:
    with archive.open(_CALLS_ENTRY) as lines:
        for position, line in enumerate(iter(lambda: lines.readline(MAX_RECORD_BYTES + 1), b"")):
            call = _parse_record(Call, line)
            if not _CALL_ID.fullmatch(call.id):
                raise ValueError(f"invalid call id {call.id!r:.80}")
            call.audio = str(directory / name) if (name := f"{call.id}.flac") in available_files else None
            for finding in call.findings:
                if not (finding.clip in available_files and _CLIP_NAME.fullmatch(finding.clip)):
                    finding.clip = None
            yield position, erase_call(call) if call.origin and call.origin.key in erased_keys else call


AUDIO_SUFFIXES = (".flac", ".wav")


def find_audio_to_prune(
    store: Store, run_ids: Sequence[str] = (), before: datetime | None = None, *, keep_failures: bool = False
) -> Iterator[Path]:
    """Yield the recordings and clips of `run_ids`, or of all runs. Runs in progress are skipped.

    Pruning writes no record, so it also works on a full disk.
    """
    query = select(runs.c.id, runs.c.status)
    query = query.where(runs.c.id.in_(run_ids)) if run_ids else query
    query = query.where(runs.c.started_at < to_utc(before)) if before else query
    selected_runs = store.fetch_rows(query)
    for run_id, status in selected_runs:
        files = [path for path in store.folder_of(run_id).glob("*") if path.suffix in AUDIO_SUFFIXES]
        if not files or (status == "running" and store.is_running(run_id)):
            continue
        retained_call_ids = _get_failed_call_ids(store, run_id) if keep_failures else set()
        yield from (
            path for path in files if retained_call_ids.isdisjoint(list_candidate_call_ids(path.name))
        )


def _get_failed_call_ids(store: Store, run_id: str) -> set[str]:
    return set(
        store.fetch_values(select(calls.c.id).where(calls.c.run_id == run_id, calls.c.verdict == "fail"))
    )


def list_candidate_call_ids(name: str) -> list[str]:
    """Return the prefixes of `name` that could be a call id. Call 1 must not match a file of call 12."""
    return [name[:end] for end, character in enumerate(name) if not character.isdigit()]
