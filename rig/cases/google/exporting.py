"""Converts a suite to Google's resources, with a note for each setting that they cannot represent."""

from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import quote

from rig.cases.files import Data, Notes
from rig.cases.google.schema import (
    CASES,
    CONTEXT_FIELDS,
    CONTEXTS,
    DATASETS,
    KINDS,
    MATCHERS,
    PRESERVED_KEY,
    convert_expectation,
    iter_unsupported_order_fields,
)
from rig.suite.callers import get_context_names
from rig.suite.expectations import Expect
from rig.suite.loader import SuiteFile, parse_resource_name
from rig.suite.parser import VARIABLE
from rig.suite.scenario import CallSettings, Scenario
from rig.suite.writer import to_json_data

PLACEHOLDER_PARENT = "projects/PROJECT/locations/global/brands/BRAND"

_EXPORTED_FIELDS = {
    "id",
    "description",
    "context",
    "expect",
    "forbidden",
    "turns",
    "persona",
    "draft",
    "tags",
}
_SUITE_ONLY_FIELDS = {"name", "description", "agent", "scenarios", "matchers", "contexts", "include"}
_INTERNAL_FIELDS = ("name", "inherits", "evaluationContext")
"""Preserved fields that are not exported verbatim."""


class GoogleExporter:
    def __init__(self, source: SuiteFile, parent: str | None = None) -> None:
        self._source, self._suite, self._given_parent = source, source.suite, parent
        self._preserved: Data = {}
        for document in (*source.included.values(), source.document):
            self._preserved |= (
                to_json_data(preserved)
                if isinstance(preserved := document.data.get(PRESERVED_KEY), dict)
                else {}
            )
        self.parent = (parent or self._preserved.get("parent") or PLACEHOLDER_PARENT).strip("/")
        self.notes = Notes()
        self.resources_by_kind: dict[str, dict[str, Data]] = {kind: {} for kind in KINDS}
        self._matcher_names: dict[str, list[str]] = {}
        self._literal_secrets = source.secrets.select_literals()

    def export_suite(self, only: Collection[str] | None = None) -> None:
        suite = self._suite
        for name in sorted(suite.model_fields_set - _SUITE_ONLY_FIELDS - _EXPORTED_FIELDS):
            self._note_omission(name, "the suite")
        for scenario in suite.scenarios:
            if only is None or scenario.id in only:
                self._export_case(scenario)
        for name in suite.matchers if only is None else ():
            self._export_named_matcher(name)
        for name in suite.contexts if only is None else ():
            self._export_context(name, suite.contexts[name].get_variables())

    def list_resources(self) -> list[Data]:
        """Return all resources. A case is nested in its datasets, or is top-level if it has none."""
        resources = self.resources_by_kind
        nested_ids = {id(case) for dataset in resources[DATASETS].values() for case in dataset[CASES]}
        top_level_cases = [case for case in resources[CASES].values() if id(case) not in nested_ids]
        return [
            *resources[DATASETS].values(),
            *top_level_cases,
            *resources[MATCHERS].values(),
            *resources[CONTEXTS].values(),
        ]

    def _export_case(self, scenario: Scenario) -> None:
        name, suite = scenario.id, self._suite
        if not (caller := self._export_caller(scenario)):
            self.notes.add("Left out whole, as a case is only lines of text, or only an instruction", name)
            return
        for setting in sorted(scenario.model_fields_set - _EXPORTED_FIELDS):
            self._note_omission(setting, name)
        case = self._build_resource(CASES, name, scenario.description)
        context, matchers = (
            self._export_scenario_context(scenario),
            list(dict.fromkeys(self._export_scenario_matchers(scenario))),
        )
        datasets = [tag for tag in scenario.tags if f"{DATASETS}/{tag}" in self._preserved]
        for tag in (*suite.tags, *(tag for tag in scenario.tags if tag not in datasets)):
            self._note_omission(f"the tag {tag}", name)
        dataset_contexts = {
            self._get_preserved(DATASETS, dataset_name).get("evaluationContext") for dataset_name in datasets
        }
        if context and not (
            self._get_preserved(CASES, name).get("inherits") and dataset_contexts == {context}
        ):
            case["evaluationContext"] = self._get_resource_name(CONTEXTS, context)
        case |= {MATCHERS: matchers} if matchers else {}
        self.resources_by_kind[CASES][name] = case | caller
        for dataset_name in datasets or ([] if f"{CASES}/{name}" in self._preserved else [suite.name]):
            self._ensure_dataset(dataset_name)[CASES].append(self.resources_by_kind[CASES][name])

    def _export_caller(self, scenario: Scenario) -> Data | None:
        persona, turns = scenario.persona, scenario.turns
        if scenario.replay or scenario.answers or (persona and turns) or not all(step.say for step in turns):
            return None
        if persona:
            for setting in sorted(persona.model_fields_set - {"goal"}):
                self._note_omission(f"persona.{setting}", scenario.id)
            return {"dynamicTextTurnCase": {"orderingInstruction": self._mask_text(persona.goal)}}
        text_turns = []
        for step in turns:
            for setting in sorted(step.model_fields_set - {"say", "example_response"}):
                self._note_omission(f"a turn's {setting}", scenario.id)
            texts = {"userTextInput": step.say, "exampleAgentResponse": step.example_response}
            text_turns.append({key: self._mask_text(text) for key, text in texts.items() if text is not None})
        return {"staticTextTurnCase": {"textTurns": text_turns}}

    def _ensure_dataset(self, name: str) -> Data:
        if name not in self.resources_by_kind[DATASETS]:
            dataset = self._build_resource(
                DATASETS, name, self._suite.description if name == self._suite.name else ""
            )
            if context := self._get_preserved(DATASETS, name).get("evaluationContext"):
                dataset["evaluationContext"] = self._get_resource_name(CONTEXTS, str(context))
            self.resources_by_kind[DATASETS][name] = dataset | {CASES: []}
        return self.resources_by_kind[DATASETS][name]

    def _export_scenario_matchers(self, scenario: Scenario) -> Iterator[str]:
        missing = {
            parse_resource_name(reference): reference
            for reference in scenario.draft
            if "/" in reference and not self._given_parent
        }
        owners: list[tuple[str, CallSettings]] = [
            (f"all-{self._suite.name}", self._suite),
            (scenario.id, scenario),
        ]
        for owner, section in owners:
            for name in (name for expect in section.expect for name in expect.matcher or ()):
                if name in self._suite.matchers:
                    yield from self._export_named_matcher(name)
                else:
                    yield missing.get(name) or self._get_resource_name(MATCHERS, name)
            forbidden = [Expect.model_construct(never_says=phrase) for phrase in section.forbidden]
            yield from self._export_matchers(f"{owner}.expect", [*section.expect, *forbidden])

    def _export_named_matcher(self, name: str) -> list[str]:
        return self._export_matchers(name, self._suite.matchers[name])

    def _export_matchers(self, name: str, expects: list[Expect]) -> list[str]:
        """A matcher keeps its name only if it is exported completely, so that an import cannot weaken it."""
        if name not in self._matcher_names:
            parts = [(kind, value) for expect in expects for kind, value in expect.list_checks()]
            bodies = []
            for kind, value in parts:
                bodies += (converted := convert_expectation(kind, value, self._mask_text))
                for omitted in (
                    iter_unsupported_order_fields(value)
                    if kind == "order"
                    else []
                    if converted
                    else [f"the expectation {kind}"]
                ):
                    self._note_omission(omitted, name.removesuffix(".expect"))
            is_complete = len(parts) == len(bodies) == 1 and name in self._suite.matchers
            names = [name] if is_complete else [f"{name}.{number + 1}" for number in range(len(bodies))]
            for matcher_name, body in zip(names, bodies, strict=True):
                self.resources_by_kind[MATCHERS][matcher_name] = (
                    self._build_resource(MATCHERS, matcher_name) | body
                )
            self._matcher_names[name] = [
                self._get_resource_name(MATCHERS, matcher_name) for matcher_name in names
            ]
        return self._matcher_names[name]

    def _export_scenario_context(self, scenario: Scenario) -> str | None:
        suite, variables = self._suite, self._suite.resolve_context(scenario)
        names = get_context_names(scenario.context) or get_context_names(suite.context)
        is_named = len(names) == 1 and not (scenario.context or suite.context)
        if not (is_named or variables):
            return None
        has_scenario_context = scenario.context or get_context_names(scenario.context)
        name = (
            names[0]
            if is_named
            else f"{scenario.id if has_scenario_context else f'all-{suite.name}'}.context"
        )
        return name if self._export_context(name, variables) or is_named else None

    def _export_context(self, name: str, variables: dict[str, str]) -> bool:
        for variable in variables.keys() - CONTEXT_FIELDS.keys():
            self._note_omission(f"the context's {variable}", name.removesuffix(".context"))
        fields = {
            key: self._mask_text(variables[variable_name])
            for variable_name, key in CONTEXT_FIELDS.items()
            if variable_name in variables
        }
        if fields or f"{CONTEXTS}/{name}" in self._preserved:
            self.resources_by_kind[CONTEXTS][name] = self._build_resource(CONTEXTS, name) | fields
        return bool(fields)

    def _build_resource(self, kind: str, name: str, description: str | None = None) -> Data:
        preserved = {
            key: value
            for key, value in self._get_preserved(kind, name).items()
            if key not in _INTERNAL_FIELDS
        }
        described = {"description": self._mask_text(description)} if description else {}
        return {
            "name": self._get_resource_name(kind, name),
            "displayName": name,
            **described,
            **self._mask_data(preserved),
        }

    def _get_resource_name(self, kind: str, name: str) -> str:
        preserved_name = None if self._given_parent else self._get_preserved(kind, name).get("name")
        return preserved_name or f"{self.parent}/{kind}/{quote(name, safe='')}"

    def _get_preserved(self, kind: str, name: str) -> Data:
        return preserved if isinstance(preserved := self._preserved.get(f"{kind}/{name}"), dict) else {}

    def _mask_data(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: self._mask_data(item) for key, item in data.items()}
        if isinstance(data, list):
            return list(map(self._mask_data, data))
        return self._mask_text(data) if isinstance(data, str) else data

    def _mask_text(self, text: str) -> str:
        """Return `text` with each `${NAME}` of the suite restored, and never the variable's value."""
        source_text = self._source.document.source_texts.get(text.strip())
        if source_text is None:  # a context's JSON combines scalars that were substituted separately
            return (self._source.secrets if text.startswith(("[", "{")) else self._literal_secrets).mask(text)
        for match in VARIABLE.finditer(source_text):
            if not match[1]:
                self.notes.add("Written as variables, which nothing there fills in", match[0])
        return VARIABLE.sub(lambda match: match[0][len(match[1]) :], source_text)

    def _note_omission(self, setting: str, name: str) -> None:
        self.notes.add(f"Left out: {setting}, of", name)
