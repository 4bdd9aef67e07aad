"""The rows of the tables of suites, scenarios, matchers and contexts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from pydantic import BaseModel, ValidationError

from rig.cases.editor import Kind
from rig.cases.files import Data, find_unset_variables, to_list
from rig.cases.inheritance import list_references
from rig.cases.listing import CallerKind, get_caller_kind
from rig.console.project import Project
from rig.console.suite_documents import SuiteSnapshot, open_suite
from rig.errors import BadInput
from rig.store.results import LatestResult, get_latest_results
from rig.suite.hashing import compute_scenario_hash
from rig.suite.loader import parse_resource_name
from rig.suite.order import Order
from rig.suite.writer import emit_flow

_MAX_SUMMARY_LENGTH = 160


class SuiteRow(BaseModel, use_attribute_docstrings=True):
    file: str
    """Its path in the project."""
    name: str
    version: str = ""
    """The version to send with an edit."""
    transport: str | None = None
    """Null if the suite has no agent."""
    scenarios: int = 0
    drafts: int = 0
    matchers: int = 0
    contexts: int = 0
    unset: list[str] = []
    """The environment variables that a run needs and the console lacks."""
    trouble: str | None = None
    """The error, if the suite does not load."""


class LastResult(BaseModel, use_attribute_docstrings=True):
    run: str
    at: datetime
    verdict: str
    is_edited_since: bool
    """Whether the scenario's hash has changed since this result."""


class ScenarioRow(BaseModel, use_attribute_docstrings=True):
    id: str
    included_from: str | None
    """The included file that defines the scenario, if any."""
    caller: CallerKind
    turns: int
    gist: str
    """The description, or else the persona's goal or the caller's first utterance."""
    tags: list[str]
    draft: list[str]
    """The missing matchers. A scenario that lacks any is skipped."""
    last: LastResult | None


class NamedRow(BaseModel, use_attribute_docstrings=True):
    name: str
    gist: str
    used_by: int
    """The number of scenarios that reference it."""


def build_suite_row(snapshot: SuiteSnapshot) -> SuiteRow:
    scenarios = (
        [scenario for file in snapshot.parts.files for scenario in file.scenarios] if snapshot.parts else []
    )
    has_agent = snapshot.parts and "agent" in snapshot.parts.main_file.suite_settings
    return SuiteRow(
        file=snapshot.file,
        name=snapshot.name,
        version=snapshot.version,
        transport=snapshot.loaded.secrets.mask(snapshot.loaded.suite.agent.transport)
        if snapshot.loaded and has_agent
        else None,
        scenarios=len(scenarios),
        drafts=sum(bool(scenario.get("draft")) for scenario in scenarios),
        matchers=len(snapshot.list_names("matchers")),
        contexts=len(snapshot.list_names("contexts")),
        unset=snapshot.unset,
        trouble=snapshot.load_error,
    )


def build_suite_rows(project: Project, files: Sequence[str]) -> list[SuiteRow]:
    rows = []
    for file in files:
        try:
            rows.append(build_suite_row(open_suite(project, file)))
        except BadInput as error:
            rows.append(SuiteRow(file=file, name=file, trouble=str(error)))
    return rows


def search_parts(
    snapshot: SuiteSnapshot, kind: Kind, query: str = "", tag: str = "", *, drafts: bool = False
) -> list[str]:
    """Return the names of the parts that contain every word of `query` and match the filters."""
    names, terms = snapshot.list_names(kind), query.casefold().split()
    if not (names and (terms or tag or drafts)):
        return names
    suite = snapshot.suite
    parts = (
        {name: suite.get_scenario(name) for name in names} if kind == "scenarios" else suite.get_named(kind)
    )
    if kind == "scenarios":
        parts = {
            name: part for name, part in parts.items() if not tag or tag in _to_strings(part.get("tags"))
        }
        parts = {name: part for name, part in parts.items() if not drafts or part.get("draft")}
    texts = {name: snapshot.mask.mask(f"{name} {part}").casefold() for name, part in parts.items()}
    return [name for name, text in texts.items() if all(word in text for word in terms)]


def list_tags(snapshot: SuiteSnapshot) -> list[str]:
    files = snapshot.parts.files if snapshot.parts else []
    return sorted(
        {tag for file in files for scenario in file.scenarios for tag in _to_strings(scenario.get("tags"))}
    )


def build_scenario_rows(project: Project, snapshot: SuiteSnapshot, names: Sequence[str]) -> list[ScenarioRow]:
    last_by_name = get_latest_results(project.store, snapshot.name, names) if names else {}
    indexes, rows = {name: index for index, name in enumerate(snapshot.list_names("scenarios"))}, []
    for name in names:
        raw, file, last = (
            snapshot.mask.mask(snapshot.suite.get_scenario(name)),
            snapshot.suite.find_file(name),
            last_by_name.get(name),
        )
        is_edited = bool(
            last
            and not find_unset_variables(repr(raw))
            and _is_edited(project, snapshot, indexes[name], last)
        )
        row = ScenarioRow(
            id=name,
            included_from=None if file is snapshot.suite.main_file else project.get_relative_path(file.path),
            caller=get_caller_kind(raw),
            turns=len(to_list(raw.get("turns"))),
            gist=_summarize_scenario(raw)[:_MAX_SUMMARY_LENGTH],
            tags=_to_strings(raw.get("tags")),
            draft=list(map(parse_resource_name, _to_strings(raw.get("draft")))),
            last=last
            and LastResult(run=last.run, at=last.at, verdict=last.verdict, is_edited_since=is_edited),
        )
        rows.append(row)
    return rows


def build_named_rows(snapshot: SuiteSnapshot, kind: Kind, names: Sequence[str]) -> list[NamedRow]:
    if not names:
        return []
    suite, named = snapshot.suite, snapshot.suite.get_named(kind)
    uses = Counter(
        name
        for scenario_id in suite.ids
        for name in set(list_references(suite.get_scenario(scenario_id))[kind])
    )
    summaries = {name: " · ".join(_format_settings(snapshot.mask.mask(named[name]))) for name in names}
    return [
        NamedRow(name=name, gist=summary[:_MAX_SUMMARY_LENGTH], used_by=uses[name])
        for name, summary in summaries.items()
    ]


def _format_settings(raw: Any) -> Iterator[str]:
    for name, value in (pair for item in to_list(raw) if isinstance(item, dict) for pair in item.items()):
        with suppress(ValidationError):
            value = str(Order.model_validate(value)) if name == "order" else value
        yield f"{name}: {value if isinstance(value, str) else emit_flow(value)}"


def _is_edited(project: Project, snapshot: SuiteSnapshot, index: int, last: LatestResult) -> bool:
    with suppress(BadInput):  # a clip is missing, or is outside the project
        if source := snapshot.loaded:
            scenario = source.suite.resolve_scenario(source.suite.scenarios[index])
            for part in (*scenario.turns, scenario.replay):
                project.inside((part and part.audio) or ".")
            return compute_scenario_hash(scenario, source) != last.hash
    return False


def _summarize_scenario(scenario: Data) -> str:
    persona = scenario.get("persona")
    utterances = (turn.get("say") for turn in to_list(scenario.get("turns")) if isinstance(turn, dict))
    goal = persona.get("goal") if isinstance(persona, dict) else persona
    return str(
        scenario.get("description")
        or goal
        or next((f"“{utterance}”" for utterance in utterances if utterance), "")
    )


def _to_strings(raw: Any) -> list[str]:
    return list(map(str, to_list(raw)))
