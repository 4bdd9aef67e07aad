"""Converts Google's resources to suite data and merges them by name, keeping settings that they lack."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.alias_generators import to_camel

from rig.cases.editor import SuiteEditor
from rig.cases.files import Changes, Data, Notes, to_list
from rig.cases.google import schema
from rig.cases.google.exporting import GoogleExporter
from rig.cases.google.schema import (
    CASES,
    CONTEXT_FIELDS,
    CONTEXTS,
    DATASETS,
    KINDS,
    MATCHERS,
    PRESERVED_KEY,
    SUPPORTED_EXPECTATIONS,
    convert_matcher,
    is_reference,
)
from rig.cases.inheritance import MISSING_EXPECTATION, iter_matcher_names, list_references
from rig.errors import BadInput
from rig.suite.loader import SuiteFile, format_validation_errors, parse_resource_name
from rig.suite.parser import Document, KeyPath
from rig.suite.writer import escape_variables, to_json_data

_IDENTIFYING_KEYS = {
    DATASETS: {CASES},
    CASES: {"staticTextTurnCase", "dynamicTextTurnCase"},
    MATCHERS: {"orderResultMatcher", "agentUtteranceStringMatcher", "llmJudgementMatcher"},
    CONTEXTS: {"store", "menu", "daypartId", "testSessionStartTime"},
}
_MODELS: dict[str, type[schema.Resource]] = {
    DATASETS: schema.Dataset,
    CASES: schema.Case,
    MATCHERS: schema.Matcher,
    CONTEXTS: schema.Context,
}
_SECTIONS = {DATASETS: "datasets", CASES: "scenarios", MATCHERS: "matchers", CONTEXTS: "contexts"}
_MAX_PROBLEMS = 10


@dataclass
class Resources:
    """Imported resources as suite data, keyed by their names in the suite."""

    scenarios: dict[str, Data] = field(default_factory=dict)
    matchers: dict[str, Data] = field(default_factory=dict)
    contexts: dict[str, Data] = field(default_factory=dict)
    datasets: dict[str, list[str]] = field(default_factory=dict)
    """The scenario ids of each dataset."""
    preserved: dict[str, Any] = field(default_factory=dict)
    """Fields with no suite equivalent, keyed by `KIND/NAME`, and the `parent` of the resource names."""
    references: dict[str, str] = field(default_factory=dict)
    """The original reference to each matcher."""
    origins: dict[KeyPath, tuple[Document, KeyPath]] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)


def is_google_format(data: Any) -> bool:
    roots = data if isinstance(data, list) else [data]
    return any(isinstance(root, dict) and (_detect_kind(root) or _find_list_keys(root)) for root in roots)


def read_resources(document: Document, into: Resources) -> None:
    for key_path, kind, data in _iter_resources(document):
        try:
            resource = _MODELS[kind].model_validate(data)
        except ValidationError as error:
            errors: Any = [
                error_details | {"loc": (*key_path, *error_details["loc"])}
                for error_details in error.errors()[:_MAX_PROBLEMS]
            ]
            problems = format_validation_errors(errors, _MODELS[kind], document)
            raise BadInput("\n".join(document.format_error(*problem) for problem in problems)) from None
        _ResourceReader(document, into).add_resource(kind, resource, key_path)


def _iter_resources(document: Document) -> Iterator[tuple[KeyPath, str, Any]]:
    data = document.data
    roots = [((index,), item) for index, item in enumerate(data)] if isinstance(data, list) else [((), data)]
    for key_path, root in roots:
        if isinstance(root, dict) and "/sessionRecords/" in str(root.get("name")):
            continue  # a production call, which `rig import` takes from the same file
        if not (isinstance(root, dict) and (_find_list_keys(root) or _detect_kind(root))):
            problem = "this is no dataset, case, matcher or context. Remove it, or check its `name`."
            raise BadInput(document.format_error(key_path, problem))
        if not (lists := _find_list_keys(root)):
            yield key_path, _detect_kind(root), root
        for key in lists:
            yield from (
                ((*key_path, key, index), to_camel(key), item) for index, item in enumerate(root[key])
            )


def _find_list_keys(root: Data) -> list[str]:
    """Return the keys of the resource lists, if `root` is the API's response to a list request."""
    keys = [key for key in root if key not in ("nextPageToken", "unreachable")]
    return keys if all(to_camel(key) in KINDS and isinstance(root[key], list) for key in keys) else []


def _detect_kind(root: Data) -> str:
    keys, collection = set(map(to_camel, root)), str(root.get("name", "")).split("/")[-2:][0]
    if collection in KINDS:
        return collection
    return next((kind for kind, identifying_keys in _IDENTIFYING_KEYS.items() if identifying_keys & keys), "")


class _ResourceReader:
    def __init__(self, document: Document, resources: Resources) -> None:
        self._document, self._resources = document, resources

    def add_resource(
        self, kind: str, resource: schema.Resource, key_path: KeyPath, outer_context: str = ""
    ) -> str:
        """Return the resource's name in the suite."""
        resources, full_name = self._resources, resource.name.strip("/ ")
        name = (
            parse_resource_name(full_name)
            if full_name
            else re.sub(r"\W+", "-", resource.display_name.lower()).strip("-")
        )
        parent = full_name.rpartition(f"/{kind}/")[0]
        if parent:
            resources.preserved.setdefault("parent", parent)
        if kind == MATCHERS:
            resources.references.setdefault(name, full_name or name)
        if is_reference(resource):
            return name
        preserved = {
            "name": full_name if parent not in ("", resources.preserved.get("parent")) else "",
            "displayName": resource.display_name if resource.display_name != name else "",
            "description": resource.description if kind != CASES else "",
        }
        preserved = {key: value for key, value in preserved.items() if value} | to_json_data(
            resource.model_extra
        )
        for unknown in _iter_unknown_fields(resource):
            outcome = "Kept for export, and not used" if "." not in unknown else "Left out"
            resources.notes.add(f"{outcome}: {unknown}", name)
        converted = self._convert_resource(name, resource, key_path, outer_context, preserved)
        section = getattr(resources, _SECTIONS[kind])
        if converted is None:
            resources.notes.add("Left out, as matchers of no kind that can be checked here", name)
            return name
        if section.setdefault(name, converted) != converted:
            first = resources.origins[_SECTIONS[kind], name]
            problem = (
                f"{name!r} is also at {first[0].format_error(first[1], 'it differs there')}. Rename one."
            )
            raise BadInput(self._document.format_error(key_path, problem))
        resources.origins.setdefault((_SECTIONS[kind], name), (self._document, key_path))
        resources.preserved[f"{kind}/{name}"] = preserved
        return name

    def _convert_resource(
        self, name: str, resource: schema.Resource, key_path: KeyPath, outer_context: str, preserved: Data
    ) -> Any:
        if isinstance(resource, schema.Matcher):
            return escape_variables(convert_matcher(resource)) or None
        if isinstance(resource, schema.Context):
            fields = resource.model_dump(by_alias=True)
            return escape_variables(
                {variable: fields[key] for variable, key in schema.CONTEXT_FIELDS.items() if fields[key]}
            )
        assert isinstance(resource, schema.Case | schema.Dataset)
        context_resource = resource.evaluation_context
        context = (
            self.add_resource(CONTEXTS, context_resource, (*key_path, "evaluationContext"))
            if context_resource
            else ""
        )
        if isinstance(resource, schema.Case):
            preserved |= {"inherits": True} if outer_context and not context else {}
            return escape_variables(self._convert_case(resource, key_path, context or outer_context))
        preserved |= {"evaluationContext": context} if context else {}
        cases = enumerate(resource.evaluation_cases)
        return [self.add_resource(CASES, case, (*key_path, CASES, index), context) for index, case in cases]

    def _convert_case(self, case: schema.Case, key_path: KeyPath, context: str) -> Data:
        scenario: Data = {"description": case.description, "context": context}
        scenario = {key: value for key, value in scenario.items() if value}
        if case.dynamic_text_turn_case:
            scenario["persona"] = {"goal": case.dynamic_text_turn_case.ordering_instruction}
        if case.static_text_turn_case:
            scenario["turns"] = list(map(_convert_turn, case.static_text_turn_case.text_turns))
        matchers = enumerate(case.evaluation_matchers)
        names = [
            self.add_resource(MATCHERS, matcher, (*key_path, MATCHERS, index)) for index, matcher in matchers
        ]
        return scenario | ({"expect": names} if names else {})


def _convert_turn(turn: schema.TextTurn) -> Data:
    example = turn.example_agent_response
    return {"say": turn.user_text_input} | ({} if example is None else {"example_response": example})


def _iter_unknown_fields(message: BaseModel, path: str = "") -> Iterator[str]:
    yield from (path + name for name in message.model_extra or ())
    for name in message.model_fields_set - set(message.model_extra or ()):
        value = getattr(message, name)
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, schema.Message) and not isinstance(inner, schema.Resource):
                yield from _iter_unknown_fields(inner, f"{path}{to_camel(name)}.")


_IMPORTED_FIELDS = ("description", "context", "persona", "turns", "expect")


def merge_resources(new: Resources, suite: SuiteEditor, changes: Changes) -> None:
    source = SuiteEditor(suite.path).load() if suite.main_file.text is not None else None
    merger = _Merger(new, _round_trip_suite(source), suite, changes)
    suite.origins |= new.origins
    for name in new.scenarios:
        merger.merge_scenario(name)
    merger.merge_datasets()
    merger.merge_named_entries()
    merger.update_drafts()


def _round_trip_suite(source: SuiteFile | None) -> Resources:
    """Return the suite as it would be exported. An identical import is no change, though export is lossy."""
    old = Resources()
    if source:
        exporter = GoogleExporter(source)
        exporter.export_suite()
        read_resources(Document(source.document.path, "", exporter.list_resources()), old)
    return old


class _Merger:
    def __init__(self, new: Resources, old: Resources, suite: SuiteEditor, changes: Changes) -> None:
        self._new, self._old, self._suite, self._changes = new, old, suite, changes
        self._existing = {section: suite.get_named(section) for section in ("matchers", "contexts")}
        self._needed: dict[str, dict[str, None]] = {"matchers": {}, "contexts": {}}
        self._preserve_fields("parent")

    def merge_scenario(self, name: str) -> None:
        new, old = self._new.scenarios[name], self._old.scenarios.get(name, {})
        if name not in self._suite:
            self._suite.add_scenario({"id": escape_variables(name)} | new)
            self._changes.added.append(name)
            changed = list(new)
        elif changed := [
            key
            for key in _IMPORTED_FIELDS
            if new.get(key) != old.get(key) or self._is_generated_entry_changed(key, new)
        ]:
            self._suite.replace_scenario(
                name, self._update_scenario(self._suite.get_scenario(name), new, changed)
            )
            self._changes.updated.append(name)
        else:
            self._changes.unchanged.append(name)
        for section, names in list_references({key: new[key] for key in changed if key in new}).items():
            self._needed[section] |= dict.fromkeys(names)
        self._preserve_fields(f"{CASES}/{name}")

    def merge_datasets(self) -> None:
        """A dataset maps to a tag. A case that has left a dataset loses the tag, and is never removed."""
        for dataset, names in self._new.datasets.items():
            members, before = set(names), set(self._old.datasets.get(dataset, ()))
            key = f"{DATASETS}/{dataset}"
            if members == before and self._new.preserved[key] == self._old.preserved.get(key):
                continue
            self._preserve_fields(key, always=True)
            for name in (*names, *sorted(before - members)):
                if name not in self._suite:
                    self._new.notes.add("Left out, as cases that are only referred to", name)
                    continue
                scenario, tag = self._suite.get_scenario(name), escape_variables(dataset)
                tags = [
                    existing_tag for existing_tag in to_list(scenario.get("tags")) if str(existing_tag) != tag
                ]
                if (len(tags) != len(to_list(scenario.get("tags")))) != (name in members):
                    self._suite.replace_scenario(
                        name, _set_key(scenario, "tags", tags + [tag] * (name in members))
                    )
                if name not in members:
                    self._new.notes.add(f"No longer in {dataset}, and kept without its tag", name)

    def merge_named_entries(self) -> None:
        for section, kind in (("matchers", MATCHERS), ("contexts", CONTEXTS)):
            new, old, existing = (
                getattr(self._new, section),
                getattr(self._old, section),
                self._existing[section],
            )
            for name, value in (old | new).items():
                if value != old.get(name) or (name in self._needed[section] and name not in existing):
                    existing[name] = (_merge_matcher if kind == MATCHERS else _merge_context)(
                        existing.get(name), value
                    )
                    self._suite.set_named(section, name, existing[name])
                    getattr(self._changes, section).append(name)
                if name in existing and name in new:
                    self._preserve_fields(f"{kind}/{name}")
        for name in self._needed["contexts"]:
            if name not in self._existing["contexts"]:
                self._suite.set_named("contexts", name, {})
                self._new.notes.add("Contexts that are only referred to, and are empty until imported", name)

    def update_drafts(self) -> None:
        for name in (*self._changes.added, *self._changes.updated):
            scenario = self._suite.get_scenario(name)
            used = list_references(scenario)["matchers"]
            draft = [
                self._new.references.get(matcher_name, matcher_name)
                for matcher_name in used
                if matcher_name not in self._existing["matchers"]
            ]
            parts = (scenario, *to_list(scenario.get("turns")))
            if not (
                self._suite.has_suite_checks
                or any(part.get("expect") or part.get("forbidden") for part in parts)
            ):
                draft = [MISSING_EXPECTATION]
            if draft or any(map(_is_imported_reference, to_list(scenario.get("draft")))):
                self._suite.replace_scenario(name, _set_key(scenario, "draft", escape_variables(draft)))

    def _is_generated_entry_changed(self, key: str, scenario: Data) -> bool:
        """Whether a matcher or context that an export generated from inline settings has been edited."""
        section = {"expect": "matchers", "context": "contexts"}.get(key)
        return section is not None and any(
            name not in self._existing[section]
            and name in (new := getattr(self._new, section))
            and new[name] != getattr(self._old, section).get(name, new[name])
            for name in to_list(scenario.get(key))
        )

    def _update_scenario(self, scenario: Data, new: Data, changed: list[str]) -> Data:
        for key in changed:
            value, existing = new.get(key), scenario.get(key)
            if key == "turns" and value:
                value = _merge_turns(to_list(existing), value)
            elif key == "persona" and value and isinstance(existing, dict):
                value = existing | value
            elif key == "context":
                custom_variables = [
                    _merge_context(part, {}) for part in to_list(existing) if isinstance(part, dict)
                ]
                value = [*to_list(value), *filter(None, custom_variables)] if any(custom_variables) else value
            elif key == "expect":
                value = [*to_list(value), *filter(None, map(self._remove_imported_checks, to_list(existing)))]
            scenario = _set_key(scenario, key, value) | ({key: []} if key == "turns" and value == [] else {})
        return scenario

    def _remove_imported_checks(self, expect: Any) -> Any:
        """Return the part of `expect` that the imported matchers do not replace."""
        names = [name for name in iter_matcher_names(expect) if name not in self._old.references]
        if not isinstance(expect, dict):
            return expect if names else None
        return _set_key(
            {kind: value for kind, value in expect.items() if kind not in SUPPORTED_EXPECTATIONS},
            "matcher",
            names,
        )

    def _preserve_fields(self, key: str, *, always: bool = False) -> None:
        value = self._new.preserved.get(key)
        if value is not None and (always or value != self._old.preserved.get(key)):
            self._suite.main_file.edit_section(PRESERVED_KEY)[key] = escape_variables(value)


def _is_imported_reference(reference: Any) -> bool:
    """Whether an import wrote this `draft` entry. An entry that the user wrote keeps the scenario a draft."""
    return reference == MISSING_EXPECTATION or f"{MATCHERS}/" in str(reference)


def _merge_turns(existing: list[Data], new: list[Data]) -> list[Data]:
    """Keep the settings of the old turn with the same text or, at equal script length, the same index."""
    unused, texts, turns = list(existing), [turn["say"] for turn in new], []
    for index, turn in enumerate(new):
        same_index_turn = (
            existing[index]
            if len(existing) == len(new) and str(existing[index].get("say", texts[0])) not in texts
            else {}
        )
        old = next(
            (candidate for candidate in unused if str(candidate.get("say")) == turn["say"]), same_index_turn
        )
        unused = [candidate for candidate in unused if candidate is not old]
        turns.append(_set_key(old, "example_response", None) | turn)
    return turns


def _merge_matcher(existing: Any, new: Data) -> Data:
    """An updated `order` keeps its cart source."""
    orders = (expect.get("order") for expect in to_list(existing) if isinstance(expect, dict))
    order = next(
        (candidate for candidate in orders if isinstance(candidate, dict) and "items" in candidate), None
    )
    return new | {"order": order | {"items": new["order"]}} if order and "order" in new else new


def _merge_context(existing: Data | None, new: Data) -> Data:
    return {
        key: value for key, value in (existing or {}).items() if key in new or key not in CONTEXT_FIELDS
    } | new


def _set_key(data: Data, key: str, value: Any) -> Data:
    """Set `key`, or remove it if `value` is empty. Short settings are inserted before the turns."""
    if not value or key in data:
        return {name: value if name == key else item for name, item in data.items() if value or name != key}
    later_keys = ("turns", "persona", "expect") if key in ("description", "tags", "draft", "context") else ()
    items = list(data.items())
    items.insert(
        next((index for index, (name, _) in enumerate(items) if name in later_keys), len(items)), (key, value)
    )
    return dict(items)
