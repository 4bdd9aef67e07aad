"""Erases production calls on request or after `retention_days`. Their aggregate counts remain."""

import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from rig.config import find_settings, read_settings
from rig.errors import BadInput, RigError
from rig.files import REPLAY_CACHE_DIRECTORY
from rig.llm.client import ResponseCache
from rig.model_cache import remove_cached_speech
from rig.privacy.entities import create_phone_matcher, get_phone_number_forms, normalize_phone_number
from rig.privacy.erasure import erase_call
from rig.production.classification import classify_calls
from rig.record import Call
from rig.store import erasure as stored
from rig.store.production import find_production_call
from rig.store.rows import to_utc
from rig.store.store import Store

_MIN_DIGITS = 7
_BATCH_SIZE = 200
"""Calls per transaction. Other writers block during each."""
_GRACE_PERIOD = timedelta(hours=1)
"""Erasure rewrites the database, so expired calls accumulate for this long before it runs."""


@dataclass
class Forgotten:
    calls: list[str] = field(default_factory=list)
    """The ids of the production calls."""
    copies: list[str] = field(default_factory=list)
    """The ids of calls with their text or audio: re-evaluations, replays and derived scenarios."""
    audio_files: int = 0
    outside: list[Path] = field(default_factory=list)
    """The user's files and directories that were derived from the calls. They are not modified."""
    under_way: list[str] = field(default_factory=list)
    """Active runs that may still store a copy."""


def forget_calls(
    ids: Collection[str] = (),
    *,
    callers: Collection[str] = (),
    older_than_days: float | None = None,
    dry_run: bool = False,
    home: str | Path | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> Forgotten:
    """Erase the production calls that match any of `ids`, `callers` or `older_than_days`."""
    ids, callers = ([value] if isinstance(value, str) else value for value in (ids, callers))
    if not ids and not callers and older_than_days is None:
        raise BadInput("this needs to know which calls may go. Name them, or give --caller or --older-than.")
    if older_than_days is not None and not 0 <= older_than_days <= 10**5:
        raise BadInput(f"older_than_days is {older_than_days}, but must be from 0 to 100,000.")
    if short := [number for number in callers if len(normalize_phone_number(number)) < _MIN_DIGITS]:
        raise BadInput(
            f"{short[0]!r} is too short for a caller's number. Give all of it, as in +14155550123."
        )
    before = None if older_than_days is None else datetime.now(UTC) - timedelta(older_than_days)
    number_variants = {variant for number in callers for variant in get_phone_number_forms(number)}
    with closing(Store(home)) as store:
        call_ids = {find_production_call(store, name) for name in ids}
        return _erase_calls(
            store, _CallSelector(call_ids, number_variants, before), progress, dry_run=dry_run
        )


def apply_retention(store: Store, now: datetime | None = None) -> Forgotten:
    """Erase the calls older than `retention_days` in `rig.toml`. With none, this costs one query."""
    if not (days := read_settings(find_settings()).privacy.retention_days):
        return Forgotten()
    before = (now or datetime.now(UTC)) - timedelta(days)
    if not stored.find_call_ids_before(store, before - _GRACE_PERIOD, limit=1):
        return Forgotten()
    return _erase_calls(
        store, _CallSelector(set(), set(), before), lambda text: None, dry_run=False, is_retention=True
    )


class _CallSelector:
    """Selects the calls to erase, and collects the ids, keys and file names of those that match."""

    def __init__(self, ids: set[str], numbers: set[str], before: datetime | None) -> None:
        self.ids, self.numbers, self.before = ids, numbers, before
        self._is_caller = create_phone_matcher(numbers)
        self._keys: set[str] = set()
        self._files: set[str] = set()
        self.names: set[str] = set()
        """The names by which a suite can replay the selected calls."""

    def select_call(self, call: Call) -> bool:
        if origin := call.origin:
            is_old = self.before and to_utc(call.started_at) < self.before
            if is_old or call.id in self.ids or origin.key in self._keys or self._is_caller(call.from_number):
                self.ids.add(call.id)
                self._keys.add(origin.key)
                self._files.update(filter(None, [origin.file]))
                self.names.update(filter(None, [call.id, call.scenario, origin.vendor_id, origin.file]))
                return True
        elif replayed := call.replayed:  # a recording may have been replayed before it was imported
            return replayed.call_id in self.ids if replayed.call_id else replayed.file in self._files
        return False

    def select_ids(self, calls: Iterable[Call]) -> set[str]:
        return {call.id for call in calls if self.select_call(call)}


def _erase_calls(
    store: Store,
    selector: _CallSelector,
    progress: Callable[[str], None],
    *,
    dry_run: bool,
    is_retention: bool = False,
) -> Forgotten:
    from rig.privacy.erasure import find_derived_files

    progress("Finding the calls")
    old = stored.find_call_ids_before(store, selector.before) if selector.before else ()
    originals = selector.select_ids(stored.load_calls(store, {*selector.ids, *old}))
    originals |= (
        selector.select_ids(stored.find_calls_by_number(store, selector.numbers))
        if selector.numbers
        else set()
    )
    spooled = [entry for _, entry in store.spool if selector.select_call(entry.call)]
    copies = selector.select_ids(stored.find_copies_and_replays(store))
    suites, scenario_call_ids = _remove_derived_scenarios(store, originals, selector.names, copies)
    copies |= scenario_call_ids
    all_ids = originals | copies | {entry.call.id for entry in spooled}
    project = path.parent if (path := find_settings()) else Path.cwd()
    outside = (
        [entry for entry in find_derived_files(originals, project) if store.home not in entry.parents]
        if originals
        else []
    )
    # Retention runs hourly, so it clears cached speech only if a scenario is known to use the calls.
    if not dry_run and (copies or suites or outside or not is_retention):
        _delete_synthesized_speech(store, originals)
    with store.translate_errors():
        files = {
            *stored.find_call_files(store, all_ids),
            *(store.home / entry.call.audio for entry in spooled if entry.call.audio),
        }
        if all_ids and not dry_run:
            # Some metrics can be computed only before the text is erased.
            classify_calls(store, read_settings(find_settings()).quality, progress=progress)
            # Erase the originals last, so that a retry finds whatever an interrupted attempt left.
            _delete_files_and_caches(store, files, all_ids)
            for entry in spooled:
                store.spool.add_call(entry.model_copy(update={"call": erase_call(entry.call)}))
            _anonymize_calls(store, sorted(copies), progress)
            for run_id, text in suites.items():
                stored.replace_suite_text(store, run_id, text)
            _anonymize_calls(store, sorted(originals), progress)
    if not dry_run:
        progress("Rewriting the database")
        stored.purge_deleted_data(store)
    audio_files = sum(path.suffix != ".log" for path in files)
    under_way = stored.find_running_runs(store) if all_ids else []
    return Forgotten(sorted(originals), sorted(all_ids - originals), audio_files, sorted(outside), under_way)


def _remove_derived_scenarios(
    store: Store, ids: set[str], names: set[str], replays: set[str]
) -> tuple[dict[str, str], set[str]]:
    """Return stored suite texts without the scenarios derived from `ids`, and those scenarios' call ids."""
    from rig.privacy.erasure import CallReferences, remove_derived_scenarios

    texts, calls = {}, set[str]()
    for run_id in stored.find_runs_with_production_data(store) if ids else ():
        path = Path(store.load(run_id, with_calls=False).suite_path or "suite.yaml")
        ids_by_scenario = stored.group_call_ids_by_scenario(store, run_id)
        traces = CallReferences(
            ids, names, {name: not call_ids.isdisjoint(replays) for name, call_ids in ids_by_scenario.items()}
        )
        text, removed = remove_derived_scenarios(traces, store.load_suite_text(run_id), path)
        if removed:
            texts[run_id] = text
            calls.update(call_id for name in removed for call_id in ids_by_scenario.get(name, ()))
    return texts, calls


def _delete_files_and_caches(store: Store, files: Iterable[Path], ids: Collection[str]) -> None:

    for path in files:
        path.unlink(missing_ok=True)
    for call_id in (*ids, None):  # an analysis of a comparison may quote any call
        ResponseCache(store.home).erase(call_id)
    if (replay_cache := store.home / REPLAY_CACHE_DIRECTORY).exists():
        shutil.rmtree(replay_cache)


def _delete_synthesized_speech(store: Store, ids: Collection[str]) -> None:
    """Speech synthesized from a call's text cannot predate the call's import."""
    if imported_at := stored.find_earliest_import_time(store, ids):
        try:
            remove_cached_speech(imported_at)
        except OSError as error:
            raise RigError(
                f"could not delete the cached speech {error.filename}: {error.strerror}. "
                "Delete it, and run the command again."
            ) from error


def _anonymize_calls(store: Store, ids: list[str], progress: Callable[[str], None]) -> None:
    for offset in range(0, len(ids), _BATCH_SIZE):
        progress(f"Forgetting: {offset:,} of {len(ids):,} calls done")
        with store.write_transaction() as rows:
            for call_id in ids[offset : offset + _BATCH_SIZE]:
                rows.update_call(erase_call(rows.load_call_for_update(call_id)))
