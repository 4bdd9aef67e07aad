"""Imports datasets and scenarios into a suite, creating or updating each by name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from rig.cases.editor import SuiteEditor
from rig.cases.files import Changes, Data, EditableFile, Notes, get_scenario_id, to_list
from rig.cases.google.importing import Resources, is_google_format, merge_resources, read_resources
from rig.cases.google.schema import PRESERVED_KEY
from rig.cases.inheritance import complete_drafts, inline_inherited, remove_inherited
from rig.cases.listing import CredentialRestorer
from rig.errors import BadInput
from rig.suite.includes import INHERITED_KEYS, NAMED_SECTIONS, rebase_paths
from rig.suite.loader import SuiteValidationError
from rig.suite.parser import Document, parse_yaml, pause_gc
from rig.suite.schema import Suite
from rig.suite.secrets import REDACTED
from rig.suite.writer import emit_block, parse_raw
from rig.text.files import read_text

_IMPORTED_KEYS = {"scenarios", "include", "name", "description", *NAMED_SECTIONS, *INHERITED_KEYS}


class Upload(NamedTuple):
    """An uploaded file. Paths in `text` are relative to the suite's directory."""

    name: str
    text: str


@dataclass
class _ImportTarget:
    """The suite as it is on disk. It is read only if the import contains a masked credential."""

    path: Path

    def restore_credentials(self, section: str, name: str, value: Any) -> Any:
        if REDACTED not in str(value) or not self.path.exists():
            return value
        suite = self._suite
        if section != "scenarios":
            existing = suite.get_named(section).get(name)
        else:
            existing = name in suite and inline_inherited(
                suite.get_scenario(name), suite.main_file.suite_settings, suite.get_named("contexts")
            )
        try:
            return self._restorer.restore(value, existing)
        except SuiteValidationError:
            raise
        except BadInput as error:
            raise BadInput(f"{self.path}: {section[:-1]} {name!r}: {error}") from None

    @cached_property
    def _suite(self) -> SuiteEditor:
        return SuiteEditor(self.path)

    @cached_property
    def _restorer(self) -> CredentialRestorer:
        return CredentialRestorer(self._suite.load().secrets, [file.data for file in self._suite.files])


@pause_gc()
def import_cases(
    files: Sequence[Path | Upload], into: Path, version: str | None = None, *, dry_run: bool = False
) -> Changes:
    """Import suite YAML or Google's format atomically. `into` is created if it does not exist."""
    suite, resources = SuiteEditor(into, version, initial_data={}), Resources()
    changes, target = Changes(suite.version), _ImportTarget(into)
    for file in files:
        document = _parse_upload(file, suite.directory) if isinstance(file, Upload) else _read_file(file)
        if is_google_format(document.data):
            read_resources(document, resources)
        else:
            _import_suite(_open_source(document), suite, changes, resources.notes, target)
    if resources.origins:
        merge_resources(resources, suite, changes)
    _restore_merged_credentials(suite, changes, resources.notes, target)
    changes.completed = complete_drafts(suite)
    touched = (*changes.added, *changes.updated, *changes.unchanged)
    changes.drafts = [name for name in touched if suite.get_scenario(name).get("draft")]
    for message, name in _iter_requirement_notes(suite, changes, is_google_format=bool(resources.origins)):
        resources.notes.add(message, name)
    changes.notes = resources.notes.format_lines()
    changes.version = suite.save(dry_run=dry_run, allow_existing_errors=version is not None)
    return changes


def _read_file(path: Path) -> Document:
    if not path.is_file():
        raise BadInput(f"{path} is not a file. Name a dataset, in YAML or JSON.")
    return parse_yaml(path, read_text(path), substitutes_variables=False)


def _parse_upload(upload: Upload, directory: Path) -> Document:
    document = parse_yaml(
        directory / Path(upload.name).name, upload.text.removeprefix("\ufeff"), substitutes_variables=False
    )
    if isinstance(document.data, dict) and "include" in document.data:
        problem = "this includes other files, which did not come with it. Export that suite, and import that."
        raise BadInput(document.format_error(("include",), problem))
    return document


def _open_source(document: Document) -> SuiteEditor:
    data, path = document.data, document.path
    if isinstance(data, list) and data and all(isinstance(item, dict) and "id" in item for item in data):
        raw_document = parse_raw(path, emit_block({"scenarios": data}))
        raw_document.lines = {("scenarios", *key_path): line for key_path, line in document.lines.items()}
        return SuiteEditor(EditableFile(path, raw_document.text, raw_document, dict(raw_document.data)))
    source = SuiteEditor(EditableFile.read(path, document.text)) if isinstance(data, dict) else None
    if not source or not (source.ids or any(map(source.get_named, NAMED_SECTIONS))):
        raise BadInput(
            f"{path}:1: this holds no cases. It needs `scenarios:`, or Google's `evaluationCases`."
        )
    return source


def _import_suite(
    source: SuiteEditor, suite: SuiteEditor, changes: Changes, notes: Notes, target: _ImportTarget
) -> None:
    suite_settings, contexts = source.main_file.suite_settings, source.get_named("contexts")
    for key in suite_settings.keys() - _IMPORTED_KEYS:
        if key in Suite.model_fields and suite_settings[key] != suite.main_file.suite_settings.get(key):
            notes.add("Left out, as settings of the other suite", key)
        elif key not in Suite.model_fields and key[:2] != "x-":
            source.load()  # raises the error for the unknown key
    for file in source.files:
        for index, name in enumerate(file.ids):
            scenario = rebase_paths(
                inline_inherited(source.get_scenario(name), suite_settings, contexts),
                source.directory,
                suite.directory,
            )
            suite.origins["scenarios", name] = (
                file.document,
                () if file.is_single_scenario else ("scenarios", index),
            )
            _import_scenario(target.restore_credentials("scenarios", name, scenario), file, suite, changes)
        for section in NAMED_SECTIONS:
            suite.origins |= {
                (section, name): (file.document, (section, name)) for name in file.data.get(section) or ()
            }
        if isinstance(preserved := file.data.get(PRESERVED_KEY), dict):
            suite.main_file.edit_section(PRESERVED_KEY).update(preserved)
    for section in NAMED_SECTIONS:
        existing = suite.get_named(section)
        for name, value in source.get_named(section).items():
            value = rebase_paths(value, source.directory, suite.directory) if section == "matchers" else value
            value = target.restore_credentials(section, name, value)
            if name not in existing or (value and value != existing[name]):
                suite.set_named(section, name, value)
                getattr(changes, section).append(name)


def _import_scenario(scenario: Data, file: EditableFile, suite: SuiteEditor, changes: Changes) -> None:
    name, suite_settings = get_scenario_id(scenario), suite.main_file.suite_settings
    reduced = remove_inherited(scenario, suite_settings)
    if name not in suite:
        suite.add_scenario(file.with_comments(name, reduced))
        changes.added.append(name)
    elif reduced == (old := suite.get_scenario(name)) or scenario == inline_inherited(
        old, suite_settings, suite.get_named("contexts")
    ):
        changes.unchanged.append(name)
    else:
        suite.replace_scenario(name, reduced)
        changes.updated.append(name)


def _restore_merged_credentials(
    suite: SuiteEditor, changes: Changes, notes: Notes, target: _ImportTarget
) -> None:
    """Data in Google's format has the suite's key paths only after the merge."""
    entries: list[tuple[str, str, Any]] = [
        ("scenarios", name, suite.get_scenario(name)) for name in (*changes.added, *changes.updated)
    ]
    for section in NAMED_SECTIONS:
        named = suite.get_named(section)
        entries += [(section, name, named.get(name)) for name in getattr(changes, section)]
    for section, name, value in entries:
        if (restored := target.restore_credentials(section, name, value)) != value:
            if section == "scenarios":
                suite.replace_scenario(name, restored)
            else:
                suite.set_named(section, name, restored)
        if REDACTED in str(restored):
            notes.add(f"Replace {REDACTED} with the credential in", name)


def _iter_requirement_notes(
    suite: SuiteEditor, changes: Changes, *, is_google_format: bool
) -> Iterator[tuple[str, str]]:
    """Yield notes on what the imported scenarios need in order to run, and on differences in matching."""
    suite_settings, matchers = suite.main_file.suite_settings, suite.get_named("matchers")
    has_model = suite.has_model
    for name in changes.matchers:
        for expect in (item for item in to_list(matchers[name]) if isinstance(item, dict)):
            if isinstance(expect.get("order"), list) and "stubs" not in suite_settings:
                yield "These need `stubs`, or a `url` in their `order`, to find the cart", name
            if expect.keys() & {"judge", "judge_not"} and not has_model:
                yield "These need an `llm`", name
            if expect.keys() & {"says", "never_says"} and is_google_format:
                yield "Here `contains` matches whole words. For part of a word, use `matches`", name
    for name in changes.added:
        if "persona" in suite.get_scenario(name) and not has_model:
            yield "These need an `llm`", name
