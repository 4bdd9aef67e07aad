"""The project that the console serves: path confinement, suites, settings and cached results."""

import os
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from threading import Lock
from time import monotonic
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

import tomlkit

from rig.config import FILE_NAME, Settings, find_settings, read_settings
from rig.console.jobs import Jobs
from rig.errors import BadInput, RigError
from rig.files import replace_atomically
from rig.store.queries import RunsCacheKey, compute_runs_cache_key
from rig.store.store import Store
from rig.suite.includes import list_included_files
from rig.suite.loader import SuiteFile, load_suite
from rig.suite.parser import pause_gc, read_document
from rig.text.files import EXPORT_ENCODINGS, read_text

Result = TypeVar("Result")

MAX_BLOCKING_CALL_COUNT = 600
_MAX_CACHE_ENTRIES = 16
_STALE_GRACE_S = 3


@dataclass
class _CacheEntry:
    version_key: RunsCacheKey
    future: Future[Any]
    was_delivered: bool = False
    done_at_s: float = inf

    def __post_init__(self) -> None:
        self.future.add_done_callback(lambda _: setattr(self, "done_at_s", monotonic()))

    def is_usable(self, version_key: RunsCacheKey) -> bool:
        """A live run outpaces the computation, so a page that was polling gets a stale entry once."""
        is_awaited = not self.was_delivered and monotonic() < self.done_at_s + _STALE_GRACE_S
        return version_key.forgotten == self.version_key.forgotten and (
            version_key == self.version_key or is_awaited
        )


class ResultCache:
    """Caches results that are too slow to compute for each request, until their runs change."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, Lock()
        self._entries: dict[Hashable, _CacheEntry] = {}
        self._workers = ThreadPoolExecutor(2, "memo")

    def get_result(
        self, kind: str, run_ids: Sequence[str], compute: Callable[[], Result], *, wait: bool
    ) -> Result | None:
        """Return the result, or None while it is pending, unless `wait` is set or the runs are small."""
        key, version_key = (kind, *run_ids), compute_runs_cache_key(self._store, run_ids)
        with self._lock:
            entry = self._entries.pop(key, None)
            if not (entry and entry.is_usable(version_key)):
                entry = _CacheEntry(version_key, self._workers.submit(pause_gc()(compute)))
            self._entries = dict([*self._entries.items(), (key, entry)][-_MAX_CACHE_ENTRIES:])
        if not (wait or version_key.calls <= MAX_BLOCKING_CALL_COUNT or entry.future.done()):
            return None
        if entry.future.exception():  # do not cache a failure: the store's error may be transient
            with self._lock:
                self._entries.pop(key, None)
        entry.was_delivered = True
        result: Result = entry.future.result()
        return result


_SUITE_KEY_PATTERNS = [re.compile(rf"\b(?:{names})[\"']?\s*:") for names in ("agent", "scenarios|include")]
_TOP_LEVEL_SCENARIOS = re.compile("(?m)^scenarios:")
_IGNORED_DIRECTORIES = {"node_modules", "site-packages", "venv", "__pycache__"}
_SUITE_SUFFIXES = (".yaml", ".yml")
_MAX_SEARCH_DEPTH = 5


class OutsideProjectError(BadInput):
    """A path resolves to a location outside the project."""


class Project:
    """`root` is the directory that contains `rig.toml`, or else the working directory."""

    def __init__(self, directory: Path, store: Store) -> None:
        settings = find_settings(directory)
        self.root = (settings.parent if settings else directory).resolve()
        self.store = store
        self.jobs = Jobs(directory, store)
        self.memo = ResultCache(store)

    def inside(self, path: str | Path) -> Path:
        """Resolve `path` from the root, or raise if it is outside. Use this for every path in a request."""
        with suppress(ValueError, RuntimeError, OSError):  # a null byte, or a symlink loop
            if (resolved := (self.root / path).resolve()).is_relative_to(self.root):
                return resolved
        raise OutsideProjectError(
            f"{path} is outside the project in {self.root}. The console accesses only that directory."
        )

    def resolve_stored_file(self, path: str | None) -> Path | None:
        """Resolve a file in the data directory. Return None if it is missing or a symlink to outside."""
        resolved = (self.store.home / path).resolve() if path else None
        return (
            resolved
            if resolved and resolved.is_relative_to(self.store.home.resolve()) and resolved.is_file()
            else None
        )

    def get_relative_path(self, path: str | Path | None) -> str | None:
        """Return the file's path relative to the root, or None if it is missing or outside the project."""
        with suppress(OutsideProjectError):
            if path and (resolved := self.inside(path)).is_file():
                return resolved.relative_to(self.root).as_posix()
        return None

    def suite(self, name: str, *, to_edit: bool = False) -> SuiteFile:
        """Load a suite. Raises if the suite or a file that it includes is outside the project."""
        path = self.inside(name)
        if path.suffix.lower() not in _SUITE_SUFFIXES:
            raise BadInput(f"{name} is not a suite. Name a YAML file of the project.")
        if path.is_file() and "include" in read_text(path):
            for included in list_included_files(read_document(path)):
                self.inside(path.parent / included)
        return load_suite(path, for_editing=to_edit)

    def list_suite_paths(self, *, to_edit: bool = False) -> list[str]:
        """Return the suites' paths from the root. With `to_edit`, include suites that have no agent."""
        names = set(filter(None, map(self.get_relative_path, self.walk_files(_SUITE_SUFFIXES))))
        return sorted(name for name in names if is_suite(self.root / name, to_edit=to_edit))

    @property
    def settings_file(self) -> Path:
        """The file need not exist."""
        return self.inside(FILE_NAME)

    def read_settings(self) -> Settings:
        return read_settings(path if (path := self.settings_file).exists() else None)

    def get_time_zone(self) -> ZoneInfo | None:
        """Return the time zone for pages. None, if `rig.toml` sets none, means the system's zone."""
        with suppress(BadInput):  # the page that reports an error in rig.toml must still render
            if "timezone" in (project_settings := self.read_settings().project).model_fields_set:
                return project_settings.zone
        return None

    def walk_files(self, suffixes: tuple[str, ...]) -> Iterator[Path]:
        """Yield files outside hidden and dependency directories. A symlink may point outside the project."""
        for directory, subdirectories, files in os.walk(self.root):
            is_at_max_depth = len(Path(directory).relative_to(self.root).parts) >= _MAX_SEARCH_DEPTH
            subdirectories[:] = [
                name
                for name in subdirectories
                if not (is_at_max_depth or name[0] == "." or name in _IGNORED_DIRECTORIES)
            ]
            yield from (Path(directory, name) for name in files if name.lower().endswith(suffixes))


def is_suite(path: Path, *, to_edit: bool = False) -> bool:
    """Detect a suite by regular expressions: a project may have many YAML files, and parsing is slow."""
    with suppress(BadInput, OSError):
        if path.suffix.lower() in _SUITE_SUFFIXES and path.is_file():
            text = read_text(
                path, encodings=EXPORT_ENCODINGS
            )  # a wrongly encoded suite is listed, with its error
            has_scenarios = to_edit and _TOP_LEVEL_SCENARIOS.search(text)
            return bool(has_scenarios) or all(key.search(text) for key in _SUITE_KEY_PATTERNS)
    return False


_settings_lock = Lock()


def update_settings(project: Project, section: str, values: Mapping[str, Any]) -> None:
    """Update `rig.toml`, keeping comments. None removes a setting. An invalid result is rejected."""
    with _settings_lock:
        path = project.settings_file
        project.read_settings()  # reports an existing error with its line number
        document = tomlkit.parse(read_text(path) if path.exists() else "")
        table = document.setdefault(section, {})
        for name, value in values.items():
            if value is None:
                table.pop(name, None)
            else:
                table[name] = value
        try:
            _replace_settings_file(path, tomlkit.dumps(document))
        except OSError as error:
            raise RigError(f"could not write {path}: {error.strerror}.") from error


def _replace_settings_file(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode())
        try:
            read_settings(temporary_path)
        except BadInput as error:
            raise BadInput(str(error).replace(str(temporary_path), str(path))) from None
