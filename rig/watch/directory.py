"""Finding the files in a watched directory that are new, completely written and ready to pair."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import psutil

from rig.config.watch import WatchSettings
from rig.errors import BadInput
from rig.files import write_atomically
from rig.production.discovery import AudioFiles, ImportFiles, read_export
from rig.production.transcript import Transcript
from rig.store.store import Store

_LOG_SUFFIXES = (".jsonl", ".ndjson")
"""Log files may stay open indefinitely, and each line is a complete call."""
_IDLE_WRITER_TIMEOUT = timedelta(hours=1)
"""Any other open file that has not changed for this long is treated as complete."""
_MAX_CATCH_UP_TIME = timedelta(hours=6)


@dataclass
class _FileState:
    file_hash: str
    """A hash of path, size and modification time. The name is not stored: it may contain a phone number."""
    since: datetime
    existed_at_start: bool


def validate_directory(directory: Path, store: Store) -> None:
    data_directory, resolved = store.home.resolve(), directory.resolve()
    if data_directory.is_relative_to(resolved) and not any(
        part[0] == "." for part in data_directory.relative_to(resolved).parts
    ):
        raise BadInput(f"rig.toml: watch.folder contains the store, {store.home}. Watch another directory.")
    if not (directory.is_dir() and os.access(directory, os.R_OK)):
        raise BadInput(
            f"rig.toml: {directory} is not a readable directory. Create it, or correct watch.folder."
        )


class WatchedDirectory:
    """Files are never moved. The set of imported files is persisted in the data directory."""

    def __init__(self, store: Store) -> None:
        self._store, self._state_path = store, store.home / "watch" / "folder.json"
        self._files: dict[Path, _FileState] = {}
        self._imported: dict[str, list[str | None]] = {}
        """The vendor ids of each imported file's calls, by file hash, for recordings that arrive later."""
        self._vendor_ids: dict[str, list[str | None]] = {}
        self._started_at: datetime | None = None
        self._has_scanned = False
        self.waits_for_transcripts = True

    def has_backlog(self, now: datetime) -> bool:
        """Whether files present at start-up are not imported yet. False after `_MAX_CATCH_UP_TIME`."""
        self._started_at = self._started_at or now
        pending = (
            file_state.existed_at_start and file_state.file_hash not in self._imported
            for file_state in self._files.values()
        )
        return now - self._started_at < _MAX_CATCH_UP_TIME and (not self._has_scanned or any(pending))

    def find_ready_files(self, settings: WatchSettings, now: datetime) -> list[Path]:
        """Return the files to import now, with the previously imported files of the same calls."""
        assert settings.folder
        validate_directory(settings.folder, self._store)
        files = ImportFiles([settings.folder])
        self._scan_files(
            [
                *files.transcripts,
                *(path for item in files.get_unclaimed_recordings() for path in _get_audio_paths(item)),
            ],
            now,
        )
        ages = {
            path: now - item.since
            for path, item in self._files.items()
            if item.file_hash not in self._imported
        }
        if not ages:
            return []
        incomplete = {path for path, age in ages.items() if age.total_seconds() < settings.settle_s}
        incomplete |= _find_open_for_writing(
            {path for path, age in ages.items() if age < _IDLE_WRITER_TIMEOUT}
        )
        calls = [self._pair_recordings(files, path, incomplete) for path in files.transcripts]
        wait_s = settings.transcript_wait_s if self.waits_for_transcripts else 0
        too_recent = incomplete | {path for path, age in ages.items() if age.total_seconds() < wait_s}
        calls += [
            channel_paths
            for channel_paths in map(_get_audio_paths, files.get_unclaimed_recordings())
            if too_recent.isdisjoint(channel_paths)
        ]
        return [
            path for call in calls if not ages.keys().isdisjoint(call) for path in call if path in self._files
        ]

    def mark_imported(self, paths: list[Path]) -> None:
        """Record the files as of the last scan. A file that has changed since counts as new."""
        self._imported |= {
            file_hash: self._vendor_ids.get(file_hash, [])
            for file_hash in (self._files[path].file_hash for path in paths)
        }
        current_hashes = {file_state.file_hash for file_state in self._files.values()}
        self._imported, self._vendor_ids = (
            {file_hash: ids for file_hash, ids in self._imported.items() if file_hash in current_hashes},
            {},
        )
        with self._store.translate_errors():
            self._state_path.parent.mkdir(exist_ok=True)
            write_atomically(self._state_path, json.dumps(self._imported).encode())

    def _scan_files(self, paths: list[Path], now: datetime) -> None:
        with suppress(OSError, ValueError):  # without the state file, files are reread and deduplicated
            self._imported = json.loads(self._state_path.read_bytes())
        seen = {}
        for path in paths:
            with suppress(OSError):  # the file was removed during the scan
                stat = path.stat()
                description = (
                    f"{self._store.location} {path!a} {stat.st_size} {stat.st_mtime_ns} {stat.st_mode}"
                )
                file_hash, previous = (
                    hashlib.sha256(description.encode()).hexdigest()[:20],
                    self._files.get(path),
                )
                seen[path] = (
                    previous
                    if previous and previous.file_hash == file_hash
                    else _FileState(file_hash, now, not self._has_scanned)
                )
        self._files, self._has_scanned = seen, True

    def _pair_recordings(self, files: ImportFiles, transcript: Path, incomplete: set[Path]) -> list[Path]:
        """A transcript never waits for its recording, but a partially written one delays that recording."""
        if transcript in incomplete or transcript not in self._files:
            files.claim_recording(transcript, None, is_only_call=True)
            return []
        file_hash = self._files[transcript].file_hash
        ids = self._vendor_ids[file_hash] = (
            self._imported[file_hash] if file_hash in self._imported else list(_read_vendor_ids(transcript))
        )
        claimed = filter(
            None,
            (files.claim_recording(transcript, vendor_id, is_only_call=len(ids) == 1) for vendor_id in ids),
        )
        complete = [
            channel_paths
            for channel_paths in map(_get_audio_paths, claimed)
            if incomplete.isdisjoint(channel_paths)
        ]
        return [transcript, *(path for channel_paths in complete for path in channel_paths)]


def _read_vendor_ids(path: Path) -> Iterator[str | None]:
    return (entry.vendor_id for entry in read_export(path) if isinstance(entry, Transcript))


def _get_audio_paths(audio: AudioFiles) -> list[Path]:
    return [audio.path, *filter(None, [audio.agent_path])]


def _find_open_for_writing(paths: set[Path]) -> set[Path]:
    """A partial file would be imported as a separate call. Only local writers can be detected."""
    by_name = {str(path.resolve()): path for path in paths if path.suffix.lower() not in _LOG_SUFFIXES}
    return {
        by_name[file.path]
        for process in (psutil.process_iter(["open_files"]) if by_name else ())
        for file in process.info["open_files"] or ()
        if file.path in by_name and getattr(file, "mode", "r") != "r"
    }
