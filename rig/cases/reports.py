"""Converts confirmed wrong answers, from CSV, JSON Lines or the store, to scenarios that ask again."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rig.cases.editor import SuiteEditor
from rig.cases.files import Changes, Data, Notes, to_list
from rig.config import PiiKind
from rig.errors import BadInput
from rig.privacy.entities import PiiDetector
from rig.production.runs import resolve_redaction_kinds
from rig.production.transcript import strip_control_characters
from rig.record import Call
from rig.store.production import CallFilter, list_production_calls, load_production_call
from rig.store.store import Store
from rig.suite.parser import Document, pause_gc
from rig.suite.writer import escape_variables
from rig.text.files import EXPORT_ENCODINGS, CsvError, find_table, normalize_line_endings, read_text
from rig.text.tokenizer import split_words

MAX_BYTES = 20_000_000

_COLUMNS = {
    "question": ("question", "query", "caller", "user", "userinput", "input", "prompt"),
    "wrong": ("wronganswer", "wrong", "badanswer", "incorrectanswer", "answer", "agentanswer", "response"),
    "right": ("rightanswer", "correctanswer", "expectedanswer", "exampleresponse"),
    "note": ("note", "notes", "comment", "reason"),
    "status": ("confirmed", "confirmedwrong", "status"),
    "report": ("id", "reportid"),
    "call": ("call", "callid"),
}
"""The accepted header names of each column, in order of preference."""
_CONFIRMED = {"confirmed", "confirmedwrong", "wrong", "yes", "y", "true", "1", "10", "x"}
_NOT_CONFIRMED = {"", "no", "n", "false", "0", "00", "open", "new", "pending", "unconfirmed", "rejected"}
_NOT_CONFIRMED |= {"dismissed", "correct"}
_REQUIRED_COLUMNS_HINT = "It needs `question` and `wrong_answer`."


@dataclass(frozen=True)
class Report:
    question: str
    wrong: str
    right: str = ""
    note: str = ""
    source: dict[str, str] = field(default_factory=dict)
    language: str | None = None
    line: int = 1
    is_confirmed: bool = True


def read_reports(path: Path) -> list[Report]:
    text = normalize_line_endings(
        read_text(path, "Name a CSV or JSON Lines file.", MAX_BYTES, EXPORT_ENCODINGS)
    )
    rows = _read_json_rows(path, text) if text.lstrip().startswith(("{", "[")) else _read_csv_rows(path, text)
    return [_parse_report(path, line, row) for line, row in rows]


def _read_json_rows(path: Path, text: str) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Read consecutive JSON objects, or an array of objects."""
    offset, line = 0, 1

    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(row := dict(pairs)) < len(pairs):
            duplicate = Counter(name for name, _ in pairs).most_common(1)[0][0]
            raise BadInput(f"{path}:{line}: {duplicate!r:.40} is here twice. Remove one.")
        return row

    decoder = json.JSONDecoder(object_pairs_hook=reject_duplicate_keys, parse_float=str, parse_int=str)
    separator = re.compile(r"[\s,\[\]]*")
    while (gap := separator.match(text, offset)) and gap.end() < len(text):
        line += gap[0].count("\n")
        try:
            row, offset = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it nests too deep")
            raise BadInput(
                f"{path}:{line}: this is not JSON ({cause}). Write an object on each line."
            ) from error
        if not isinstance(row, dict):
            raise BadInput(f"{path}:{line}: this is not an object. {_REQUIRED_COLUMNS_HINT}")
        yield line, row
        line += text.count("\n", gap.end(), offset)


def _read_csv_rows(path: Path, text: str) -> Iterator[tuple[int, Mapping[str, Any]]]:
    if not (table := find_table(text, lambda cells: {"question", "wrong"} <= _map_columns(cells).keys())):
        raise BadInput(f"{path}:1: no line names the columns. {_REQUIRED_COLUMNS_HINT}")
    header = table.header
    if duplicate := next((name for name in _map_columns(header).values() if header.count(name) > 1), None):
        raise BadInput(f"{path}:{table.header_line}: two columns are named {duplicate!r}. Rename one.")
    try:
        for line, cells in table.iter_rows():
            if problem := table.describe_overflow(cells):
                raise CsvError(line, problem)
            if any(map(str.strip, cells)) and cells != header:
                yield line, dict(zip(header, cells + [""] * len(header), strict=False))
    except CsvError as error:
        raise BadInput(f"{path}:{error.line}: {error.message}") from error


def _map_columns(headers: Any) -> dict[str, str]:
    """Map each recognized column to the header in `headers` that provides it."""
    normalized = {_normalize_text(name): name for name in headers}
    matches = {
        column: [normalized[alias] for alias in aliases if alias in normalized]
        for column, aliases in _COLUMNS.items()
    }
    return {column: candidates[0] for column, candidates in matches.items() if candidates}


def _normalize_text(text: str) -> str:
    return re.sub(r"[\W_]", "", text).lower()


def _parse_report(path: Path, line: int, row: Mapping[str, Any]) -> Report:
    cells = {}
    for column, name in _map_columns(row).items():
        if isinstance(row[name], dict | list):
            raise BadInput(f"{path}:{line}: {name} takes text. Give it one value.")
        text = "" if row[name] is None else strip_control_characters(str(row[name]))
        cells[column] = text.encode(errors="replace").decode().strip()  # JSON allows a lone surrogate
    status = _normalize_text(cells.get("status", "confirmed"))
    if status not in _CONFIRMED | _NOT_CONFIRMED:
        cause = f"it is not clear whether {cells['status']!r:.40} means that the answer was confirmed wrong"
        raise BadInput(f"{path}:{line}: {cause}. Write confirmed, open or rejected.")
    for name, label in (("question", "question"), ("wrong", "wrong answer")):
        if status in _CONFIRMED and not _normalize_text(cells.get(name, "")):
            raise BadInput(f"{path}:{line}: this report has no {label}. {_REQUIRED_COLUMNS_HINT}")
    return Report(
        question=cells.get("question", ""),
        wrong=cells.get("wrong", ""),
        right=cells.get("right", ""),
        note=cells.get("note", ""),
        source={name: cells[name] for name in ("report", "call") if cells.get(name)},
        line=line,
        is_confirmed=status in _CONFIRMED,
    )


TAG = "confirmed-wrong"


@pause_gc()
def from_reports(
    reports: Sequence[Path] | Store,
    into: Path,
    version: str | None = None,
    *,
    calls: Sequence[str] = (),
    agent: str | None = None,
    dry_run: bool = False,
) -> Changes:
    """Import report files, or a store's reviews: all of them, or those of `calls` or of `agent`.

    A report that the suite already has is `unchanged`, even if its scenario has been edited since.
    """
    suite, notes = SuiteEditor(into, version, initial_data={}), Notes()
    changes = Changes(suite.version)
    ids_by_key = {key: name for name in suite.ids for key in _iter_report_keys(suite.get_scenario(name))}
    pii_kinds = resolve_redaction_kinds(None)
    sourced_reports = (
        [(None, item) for item in _read_stored_reports(reports, calls, agent, notes)]
        if isinstance(reports, Store)
        else [(path, _redact_report(item, pii_kinds)) for path in reports for item in read_reports(path)]
    )
    for path, report in sourced_reports:
        scenario = escape_variables(
            _build_scenario(
                report,
                key := _compute_report_key(escape_variables(report.question), escape_variables(report.wrong)),
            )
        )
        if report.language not in (None, suite.main_file.suite_settings.get("language", "en")):
            scenario["language"] = report.language
        if not report.is_confirmed:
            notes.add("Skipped, as not confirmed", f"{path}:{report.line}")
        elif key in ids_by_key or scenario["id"] in suite:
            changes.unchanged.append(ids_by_key.get(key, scenario["id"]))
        else:
            suite.add_scenario(scenario)
            changes.added.append(ids_by_key.setdefault(key, scenario["id"]))
            if path:
                suite.origins["scenarios", scenario["id"]] = (Document(path, "", lines={(): report.line}), ())
    if changes.added and not suite.has_model:
        notes.add("With no `llm`, `never_repeat` catches only the very same words. Add one to", str(into))
    changes.notes, changes.version = notes.format_lines(), suite.save(dry_run=dry_run)
    return changes


def _redact_report(report: Report, pii_kinds: Collection[PiiKind]) -> Report:
    """Suites are committed to git, so a report file gets the same redaction as an imported call."""
    finder = PiiDetector(pii_kinds, report.language or "en", ())
    texts = {name: getattr(report, name) for name in ("question", "wrong", "right", "note")}
    return replace(report, **finder.redact_json(texts))


def _read_stored_reports(
    store: Store, call_ids: Sequence[str], agent: str | None, notes: Notes
) -> Iterator[Report]:
    if not call_ids:
        rows = list_production_calls(store, CallFilter(agent=agent, has_wrong_answers=True), limit=None)
        call_ids = [row.call_id for row in reversed(rows)]
    for call in (load_production_call(store, call_id) for call_id in call_ids):
        if not (call.review and call.review.wrong):
            notes.add("Skipped, as calls with no answer marked wrong", call.id)
        for wrong in call.review.wrong if call.review else ():
            question, answer = _extract_question(call, wrong.turn), call.turns[wrong.turn].text or ""
            if split_words(question) and split_words(answer):
                source = {"call": call.id}
                yield Report(question, answer, note=wrong.note or "", source=source, language=call.language)
            else:
                notes.add("Skipped, as answers with no words or no question before them", call.id)


def _extract_question(call: Call, answer_index: int) -> str:
    """Return everything that the caller said since the agent's previous reply."""
    utterances: list[str] = []
    for turn in reversed(call.turns[:answer_index]):
        if turn.speaker == "agent" and utterances:
            break
        if turn.speaker == "caller" and turn.kind == "speech" and turn.text:
            utterances.insert(0, turn.text)
    return " ".join(utterances)


def _build_scenario(report: Report, key: str) -> Data:
    slug = "-".join(split_words(report.question)[:5])[:40].strip("-")
    turn: Data = {"say": report.question, "expect": [{"never_repeat": report.wrong}]}
    return {
        "id": f"wrong-{slug}-{key[:8]}",
        **({"description": report.note} if report.note else {}),
        "tags": [TAG],
        "source": report.source | {"wrong_answer": key},
        "turns": [turn | ({"example_response": report.right} if report.right else {})],
    }


def _iter_report_keys(scenario: Data) -> Iterator[str]:
    """Yield the key of the report that `scenario` came from, and of each report that it tests now."""
    if isinstance(source := scenario.get("source"), dict) and "wrong_answer" in source:
        yield str(source["wrong_answer"])
    for turn in to_list(scenario.get("turns")):
        for expect in to_list(turn.get("expect")) if isinstance(turn, dict) else ():
            if isinstance(expect, dict) and "never_repeat" in expect:
                yield _compute_report_key(str(turn.get("say")), str(expect["never_repeat"]))


def _compute_report_key(question: str, wrong: str) -> str:
    """The key ignores case, whitespace and punctuation."""
    return hashlib.sha256(repr([split_words(question), split_words(wrong)]).encode()).hexdigest()[:16]
