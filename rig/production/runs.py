"""The setup of an import: the suite's expectations, the run record and the redaction settings."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from rig.config import PiiKind, find_settings, read_settings
from rig.errors import BadInput
from rig.hooks import Hooks
from rig.judge.checks import CHECKS
from rig.judge.detectors import validate_adjustable_kind
from rig.production.calls import UNNAMED_AGENT, CallLabels
from rig.production.transcript import apply_text_timings
from rig.record import Call, Run
from rig.record.turn import contains_redaction
from rig.runner.context import generate_run_id, resolve_label
from rig.runner.models import Models
from rig.runner.preflight import catch_validation_error, validate_models, validate_references
from rig.store.tables import PRODUCTION
from rig.stubs.schema import ArgumentSchema, validate_schema
from rig.suite.expectations import Expect
from rig.suite.fields import Unquoted
from rig.suite.hashing import compute_prompt_hash
from rig.suite.includes import bundle_files, list_included_files, unbundle_files
from rig.suite.loader import Problem, SuiteFile, load_suite
from rig.suite.parser import Document, KeyPath, parse_yaml
from rig.suite.scenario import Scenario
from rig.suite.schema import Suite
from rig.text.files import read_text

_APPLICABLE_KEYS = {
    "name",
    "language",
    "expect",
    "forbidden",
    "severities",
    "limits",
    "reply_timeout_ms",
    "matchers",
}
_APPLICABLE_KEYS |= {"judge", "llm", "probes", "recognition"}
_FIELDS = {field.alias or name for model in (Suite, Scenario) for name, field in model.model_fields.items()}
_PLAIN_SCALAR = re.compile(r"(?:[+-]?[\w.~][\w.+-]*)?")


def reduce_suite_for_import(path: Path, text: str) -> str:
    """Remove callers, scenarios and connection settings, so that their variables and files are optional."""
    text, copies = unbundle_files(text)
    document = parse_yaml(path, text, substitutes_variables=False)
    if not isinstance(document.data, dict):
        return text
    suite_text = "".join(_emit_yaml(_select_applicable_settings(document.data), (), document, [1]))
    return bundle_files(suite_text, dict(_extract_included_matchers(document, copies)))


def _extract_included_matchers(document: Document, copies: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each included file's matchers that the suite uses. Read no file if the suite defines them all."""
    expected = _collect_matcher_names(document.data.get("expect"))
    if not (missing := expected - _select_keys(document.data.get("matchers"), *expected).keys()):
        return
    directory = document.path.parent
    for name in copies or list_included_files(document):
        part = parse_yaml(
            directory / name,
            copies[name] if copies else read_text(directory / name),
            substitutes_variables=False,
        )
        if matchers := _select_keys(_select_keys(part.data, "matchers").get("matchers"), *missing):
            yield name, "".join(_emit_yaml({"matchers": matchers}, (), part, [1]))


def _collect_matcher_names(expect: Any) -> set[str]:
    if isinstance(expect, list):
        return {name for item in expect for name in _collect_matcher_names(item)}
    if isinstance(expect, dict):
        return _collect_matcher_names(expect.get("matcher"))
    return {expect} if isinstance(expect, str) else set()


def _select_applicable_settings(data: dict[str, Any]) -> dict[str, Any]:
    """Retain unknown keys, so that validation reports them."""
    settings = {
        key: item
        for key, item in data.items()
        if key in _APPLICABLE_KEYS or not (key in _FIELDS or key[:2] == "x-")
    }
    agent = _select_keys(data.get("agent"), "name", "prompt", "greeting") | {"url": "ws://agent.invalid"}
    tools = _select_keys(data.get("stubs"), "tools").get("tools")
    stubs = {
        name: _select_keys(tool, "description", "parameters") | {"response": "none"}
        for name, tool in (tools.items() if isinstance(tools, dict) else ())
    }
    settings |= {"agent": agent} | ({"stubs": {"tools": stubs}} if stubs else {})
    return {key: settings[key] for key in (*data, "agent") if key in settings}


def _select_keys(section: Any, *names: str) -> dict[str, Any]:
    return {key: item for key, item in section.items() if key in names} if isinstance(section, dict) else {}


def _emit_yaml(data: Any, key_path: KeyPath, document: Document, line: list[int]) -> Iterator[str]:
    """Emit flow-style YAML with each value on its original line, so that errors cite the right line."""
    if not isinstance(data, dict | list):
        yield data if isinstance(data, Unquoted) and _PLAIN_SCALAR.fullmatch(data) else _quote_scalar(data)
        return
    is_mapping = isinstance(data, dict)
    yield "{" if is_mapping else "["
    for key, item in data.items() if isinstance(data, dict) else enumerate(data):
        if (line_gap := document.lines.get((*key_path, key), 0) - line[0]) > 0:
            line[0] += line_gap
            yield "\n" * line_gap + "  " * (len(key_path) + 1)
        yield f"{_quote_scalar(key)}: " if is_mapping else ""
        yield from _emit_yaml(item, (*key_path, key), document, line)
        yield ", "
    yield "}" if is_mapping else "]"


def _quote_scalar(text: object) -> str:
    return json.dumps(text, ensure_ascii=False)


@dataclass(frozen=True)
class ImportExpectations:
    source: SuiteFile
    hooks: Hooks
    suite_path: str | None
    """None if no suite was given, in which case only the built-in detectors apply."""

    @cached_property
    def scenario(self) -> Scenario:
        return self.source.suite.resolve_scenario(Scenario(id="imported", turns=[]))

    @property
    def needs_phrase_verification(self) -> bool:
        """Whether a check depends on exact words, so recordings need phrase verification as live calls do."""
        text_checks = ("says", "never_says", "matches", "never_matches")
        kinds = (kind for expect in self.scenario.expect for kind, _ in expect.list_checks())
        return bool(self.scenario.forbidden) or any(kind.startswith(text_checks) for kind in kinds)

    def create_labels(self, agent: str | None, language: str | None) -> CallLabels:
        suite = self.source.suite
        return CallLabels(agent or suite.agent.name, language, suite.name, suite.language)

    def prepare_call(self, call: Call) -> None:
        """Add sentence timings, and validate the arguments of each tool call that has a stub schema."""
        apply_text_timings(call)
        for tool in call.tool_calls:
            schema = self._schemas.get(tool.name)
            tool.problem = schema.validate_arguments(tool.arguments, contains_redaction) if schema else None
            is_checked = schema and (tool.problem or not contains_redaction(tool.arguments))
            tool.valid = not tool.problem if is_checked else None

    @cached_property
    def _schemas(self) -> dict[str, ArgumentSchema]:
        stubs = self.source.suite.stubs
        return {
            name: ArgumentSchema(tool.parameters) for name, tool in (stubs.tools.items() if stubs else ())
        }


def load_expectations(path: Path | None, text: str | None = None) -> ImportExpectations:
    """Parse `text`, if given, instead of reading `path`. Raise BadInput if the suite is invalid."""
    if not path:
        source = load_suite(Path(UNNAMED_AGENT), text=f"name: {UNNAMED_AGENT}", for_editing=True)
        return ImportExpectations(source, Hooks(source.directory), None)
    source = load_suite(
        path, text=reduce_suite_for_import(path, read_text(path) if text is None else text), for_editing=True
    )
    expectations = ImportExpectations(source, Hooks(source.directory), str(path.absolute()))
    source.raise_validation_error(list(_validate_expectations(expectations)))
    return expectations


def _validate_expectations(expectations: ImportExpectations) -> Iterator[Problem]:
    suite = expectations.source.suite
    yield from validate_models(suite, [], transcribe=True)
    for name, tool in suite.stubs.tools.items() if suite.stubs else ():
        yield from (
            (("stubs", "tools", name, "parameters"), message) for message in validate_schema(tool.parameters)
        )
    for kind in suite.severities:
        yield from catch_validation_error(("severities", kind), validate_adjustable_kind, kind)
    expects_by_path: dict[KeyPath, list[Expect]] = {
        ("expect",): suite.expect,
        **{("matchers", name): matcher for name, matcher in suite.matchers.items()},
    }
    for key_path, expects in expects_by_path.items():
        for index, expect in enumerate(expects):
            for kind, value in expect.list_checks():
                if validate := CHECKS[kind].validate:
                    yield from catch_validation_error((*key_path, index, kind), validate, value)
            for kind, error_message in validate_references(expect, suite.stubs, expectations.hooks):
                if kind == "python":  # tool names are not checked: production tools need no stubs
                    yield (*key_path, index, kind), error_message


def create_import_run(
    expectations: ImportExpectations, labels: CallLabels, models: Models, label: str | None
) -> Run:
    """The run has no commit, because the version that handled these calls is unknown."""
    now = datetime.now(UTC)
    return Run(
        id=generate_run_id(now),
        suite=expectations.source.suite.name,
        agent=labels.agent or labels.default_agent,
        transport=PRODUCTION,
        reason="import",
        seed=0,
        started_at=now,
        suite_path=expectations.suite_path,
        prompt_hash=compute_prompt_hash(expectations.source),
        models={"judge": models.judge.name} if models.judge else {},
        label=resolve_label(label),
    )


def resolve_redaction_kinds(names: Collection[str] | None) -> list[PiiKind]:
    """Return the union of `names` and the list in `rig.toml`. "none" disables redaction."""
    configured = read_settings(find_settings()).privacy.redact
    all_kinds: list[PiiKind] = list(get_args(PiiKind))
    lists = [names] if isinstance(names, str) else names or ()
    requested = {word.strip().lower() for value in lists for word in value.split(",")}
    if unknown := sorted(requested - {*all_kinds, "all", "none"}):
        raise BadInput(f"{unknown[0]!r:.40} cannot be redacted. Name {', '.join(all_kinds)}, all or none.")
    if "none" in requested and len(requested) > 1:
        raise BadInput("redact: `none` turns redaction off, so it cannot be combined with other values.")
    return [
        kind
        for kind in all_kinds
        if "none" not in requested and (kind in configured or requested & {kind, "all"})
    ]
