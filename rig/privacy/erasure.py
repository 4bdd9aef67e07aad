"""Erasure: removes the text from a call record, and finds the scenarios that were derived from the call.

Fields are erased by type, so a numeric field that is added later is retained and a text field is erased.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rig.errors import BadInput
from rig.privacy.entities import normalize_phone_number
from rig.record import Call, Ending, Finding, Score, ToolCall, Turn
from rig.record.call import Caller, Origin, ReplayMetadata
from rig.record.judgement import AssertionResult, JudgeResult, ProbeAnswer
from rig.record.turn import Recognition
from rig.suite.includes import bundle_files, extract_single_scenario, is_single_scenario, unbundle_files
from rig.suite.writer import emit_block, parse_raw
from rig.text.files import read_text
from rig.text.formatting import map_scalars

ERASED_PLACEHOLDER = "[forgotten]"
_ERASED_NOTE = "This call has been forgotten. Only its counts are left."
_LOCAL_DIGITS = 7

_RETAINED_FIELDS: dict[type[BaseModel], set[str]] = {
    Call: {"id", "scenario", "scenario_hash", "language", "variant", "noise"},
    Origin: {"format", "key", "recording_key", "file_keys", "vendor_id", "agent", "redacted"},
    Turn: {"language"},
    Recognition: {"language"},
    Ending: {"reason"},
    ReplayMetadata: {"call_id"},
    ToolCall: {"name"},
    Caller: {"type", "outcome"},
    Score: {"rubric", "rubric_hash"},
    JudgeResult: {"model", "rubric", "rubric_hash"},
    AssertionResult: {"id"},
    ProbeAnswer: {"name", "hash"},
}
"""Text chosen by the rig or the suite, by which calls are grouped. `kind` and `matcher` are retained too."""
_PLACEHOLDER_FIELDS = {(Turn, "text"), (Finding, "expected"), (ToolCall, "fault")}
"""These get a placeholder, because their presence affects metrics."""
_DROPPED_FIELDS = {(Call, "hearings"), (Call, "observed"), (ReplayMetadata, "divergence")}


def erase_call(call: Call) -> Call:
    is_id_private = _is_phone_number_in_id(call)
    is_name_private = is_id_private or (call.origin and call.scenario != call.origin.vendor_id)
    call = _erase_text_fields(call)
    call.notes = [_ERASED_NOTE]
    if call.origin:
        call.origin.forgotten, call.origin.pending = True, False
        # A recording's name often has the caller's name or number in it.
        call.scenario = f"forgotten-{call.origin.key[:12]}" if is_name_private else call.scenario
        call.origin.vendor_id = None if is_id_private else call.origin.vendor_id
    return call


def _is_phone_number_in_id(call: Call) -> bool:
    """A spreadsheet or a PBX may derive the call's id from the caller's number."""
    vendor_id = (call.origin and call.origin.vendor_id) or ""
    local_numbers = (
        normalize_phone_number(number or "")[-_LOCAL_DIGITS:] for number in (call.from_number, call.to_number)
    )
    return any(
        len(number) == _LOCAL_DIGITS and number in re.sub(r"\D", "", vendor_id) for number in local_numbers
    )


def is_forgotten(call: Call) -> bool:
    """A replayed call has no `origin`, so its note marks it."""
    return call.origin.forgotten if call.origin else _ERASED_NOTE in call.notes


def _erase_text_fields[Record: BaseModel](record: Record) -> Record:
    model_name, changes = type(record), {}
    for name, field in type(record).model_fields.items():
        value = getattr(record, name)
        if not value or name in ("kind", "matcher") or name in _RETAINED_FIELDS.get(model_name, ()):
            continue
        if (model_name, name) in _DROPPED_FIELDS or name in _get_text_fields(type(record)):
            changes[name] = (
                ERASED_PLACEHOLDER
                if (model_name, name) in _PLACEHOLDER_FIELDS
                else _get_empty_value(field, value)
            )
        else:
            changes[name] = map_scalars(
                value, lambda item: _erase_text_fields(item) if isinstance(item, BaseModel) else item
            )
    return record.model_copy(update=changes)


def _get_empty_value(field: FieldInfo, value: Any) -> Any:
    if not field.is_required():
        return field.get_default(call_default_factory=True)
    return ERASED_PLACEHOLDER if isinstance(value, str) else type(value)()


@cache
def _get_text_fields(model: type[BaseModel]) -> set[str]:
    return {name for name, field in model.model_fields.items() if _may_contain_text(field.annotation)}


def _may_contain_text(annotation: Any) -> bool:
    """Nested models and mapping keys do not count."""
    if get_origin(annotation) is Literal:
        return False
    if arguments := get_args(annotation):
        return any(map(_may_contain_text, arguments[get_origin(annotation) is dict :]))
    return not (
        isinstance(annotation, type) and issubclass(annotation, (BaseModel, int, float, datetime, NoneType))
    )


_IDENTIFIER = re.compile(r"[\w-]+")
_ERASED_COMMENT = "# Without the scenarios from calls that have been forgotten.\n"
_MAX_SEARCH_DEPTH = 6
_IGNORED_DIRECTORIES = {"node_modules", "site-packages", "venv", "__pycache__"}


@dataclass(frozen=True)
class CallReferences:
    """Identifies, in one run, the scenarios that were generated from some calls or replay them."""

    ids: Collection[str]
    names: Collection[str]
    """Every name by which a replay can refer to the calls, such as their recordings' file names."""
    is_replay_by_scenario: Mapping[str, bool]
    """By scenario id, whether it replayed one of the calls. Recordings' names need not be unique."""

    def may_match_text(self, text: str) -> bool:
        may_replay = "replay" in text and (
            any(self.is_replay_by_scenario.values()) or any(map(text.count, self.names))
        )
        return may_replay or _mentions_any_id(text, self.ids)

    def matches_scenario(self, scenario: Any) -> bool:
        if not isinstance(scenario, dict):
            return False
        source, replay = scenario.get("source"), scenario.get("replay")
        if isinstance(source, dict) and any(str(value) in self.ids for value in source.values()):
            return True
        name = replay.get("audio") or replay.get("call") if isinstance(replay, dict) else replay
        return bool(replay) and self.is_replay_by_scenario.get(
            str(scenario.get("id")), Path(str(name)).name in self.names
        )


def remove_derived_scenarios(references: CallReferences, bundle: str, path: Path) -> tuple[str, list[str]]:
    """Return the run's suite bundle without the derived scenarios, and their ids."""
    root_text, included = unbundle_files(bundle)
    removed_ids: list[str] = []

    def filter_document(text: str, name: Path) -> str:
        if not references.may_match_text(text):
            return text
        document = parse_raw(name, text)
        is_standalone = is_single_scenario(document.data)
        scenarios = (
            [extract_single_scenario(document.data, name)]
            if is_standalone
            else document.data.get("scenarios") or []
        )
        scenario_ids = [
            str(scenario.get("id")) for scenario in scenarios if references.matches_scenario(scenario)
        ]
        retained = [scenario for scenario in scenarios if not references.matches_scenario(scenario)]
        removed_ids.extend(scenario_ids)
        if not scenario_ids:
            return text
        # Serialize the document again, since its comments quote the caller too.
        return (
            _ERASED_COMMENT
            + emit_block({"scenarios": []} if is_standalone else document.data | {"scenarios": retained})
            + "\n"
        )

    root_text = filter_document(root_text, path)
    return bundle_files(
        root_text, {name: filter_document(text, Path(name)) for name, text in included.items()}
    ), removed_ids


def find_derived_files(ids: Collection[str], directory: Path) -> Iterator[Path]:
    """Yield the suites under `directory` that name one of `ids`, and those calls' audio directories."""
    for parent, subdirectories, names in os.walk(directory):
        yield from (Path(parent, name) for name in subdirectories if name in ids)
        is_deep = len(Path(parent).relative_to(directory).parts) >= _MAX_SEARCH_DEPTH
        subdirectories[:] = (
            []
            if is_deep
            else [name for name in subdirectories if name[0] != "." and name not in _IGNORED_DIRECTORIES]
        )
        for path in (Path(parent, name) for name in names if name.lower().endswith((".yaml", ".yml"))):
            with suppress(BadInput):
                if _mentions_any_id(read_text(path), ids):
                    yield path


def _mentions_any_id(text: str, ids: Collection[str]) -> bool:
    return any(name in ids for name in _IDENTIFIER.findall(text))
