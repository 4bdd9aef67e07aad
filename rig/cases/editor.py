"""An editing session on a suite and its included files. Changes are validated, then saved together."""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, cast

from rig.cases.files import (
    Data,
    EditableFile,
    escape_unset_variables,
    find_unset_variables,
    get_scenario_id,
    load_for_editing,
    to_list,
)
from rig.errors import BadInput, suggest_name
from rig.suite.includes import NAMED_SECTIONS, bundle_files, list_included_files, rebase_paths
from rig.suite.loader import Problem, SuiteFile, SuiteValidationError
from rig.suite.parser import Document, KeyPath, pause_gc, read_document
from rig.suite.writer import ChangedOnDisk, Rewrite, emit_block, parse_raw, save_files

Kind = Literal["scenarios", "matchers", "contexts"]

_ANY_EXPECTATION = {"hangs_up": True}
_NO_EXPECTATION = "expect: there is no expectation, so this scenario checks nothing. Add one."


def validate_entry(
    path: Path, kind: Kind, value: Any, names: Mapping[str, Collection[str]], *, has_suite_checks: bool
) -> list[Problem]:
    """Validate one scenario, matcher or context in isolation, whatever errors the rest of its suite has.

    Key paths are relative to `value`. `names` has the names of the suite's matchers and contexts.
    """
    key = 0 if kind == "scenarios" else "this one"
    suite_data: Data = {
        "expect": [_ANY_EXPECTATION],
        "matchers": dict.fromkeys(_select_relevant_names(names["matchers"], value), _ANY_EXPECTATION),
        "contexts": {name: {} for name in _select_relevant_names(names["contexts"], value)},
    }
    suite_data[kind] = [value] if kind == "scenarios" else suite_data[kind] | {key: value}
    text, problems = emit_block(suite_data), []
    try:
        load_for_editing(path, text)
    except SuiteValidationError as error:
        document = parse_raw(path, text)
        source_problems = [
            (document.to_source_path(key_path), problem) for key_path, problem in error.problems
        ]
        problems = [
            (key_path[2:], problem)
            for key_path, problem in source_problems
            if not _has_unset_variable(document, key_path)
        ]
    if kind == "scenarios" and not (has_suite_checks or _has_expectation(value)):
        problems.append((("expect",), _NO_EXPECTATION))
    return problems


def _select_relevant_names(names: Collection[str], value: Any, hint_count: int = 20) -> list[str]:
    """Return the names that `value` may use, plus `hint_count` more for hints. A suite may have thousands."""
    text = emit_block(value)
    return [
        name for index, name in enumerate(names) if index < hint_count or emit_block(name).strip('"') in text
    ]


def _has_unset_variable(document: Document, key_path: KeyPath) -> bool:
    """Whether the value at `key_path` refers to an unset environment variable."""
    value = document.data
    for part in key_path:
        value = value[part]
    return isinstance(value, str) and bool(find_unset_variables(value))


def _has_expectation(scenario: Data) -> bool:
    turns = [turn for turn in to_list(scenario.get("turns")) if isinstance(turn, dict)]
    return any(section.get("expect") for section in (scenario, *turns)) or any(
        map(scenario.get, ("forbidden", "draft"))
    )


class SuiteEditor:
    """Paths in arguments and results are relative to the suite's directory, whichever file contains them."""

    @pause_gc()
    def __init__(
        self, file: Path | EditableFile, version: str | None = None, *, initial_data: Data | None = None
    ) -> None:
        """`version` is the version that the client read. `initial_data` starts a file that is missing."""
        if isinstance(file, Path):
            file = (
                EditableFile.from_data(file, dict(initial_data))
                if initial_data is not None and not file.exists()
                else EditableFile.read(file)
            )
        self.main_file, self.directory = file, file.path.parent
        self.path = path = file.path
        names = (
            read_included_names(path, self.main_file.text or "")
            if "include" in self.main_file.document.data
            else []
        )
        self.included = {name: EditableFile.read(self.directory / name) for name in names}
        self.origins: dict[KeyPath, tuple[Document, KeyPath]] = {}
        """The source location of each new scenario, matcher and context, for error messages."""
        if version is not None and version != self.version:
            raise ChangedOnDisk(path)
        if not all(map(_has_valid_structure, self.files)):
            self.load()  # raises the validation error
        self._build_index()
        if sum(len(file.scenarios) for file in self.files) > len(self._locations):
            self.load()  # raises the error for the duplicate id

    @property
    def files(self) -> list[EditableFile]:
        return [self.main_file, *self.included.values()]

    @property
    def version(self) -> str:
        """The hash of the suite and its included files, as read or as last saved."""
        texts = {name: file.text or "" for name, file in sorted(self.included.items())}
        return compute_version(bundle_files(self.main_file.text or "", texts))

    def load(self, rewrites: Iterable[Rewrite] = ()) -> SuiteFile:
        """Load the suite with `rewrites` applied. An unset variable is left as `${NAME}`."""
        new_texts = {rewrite.path: rewrite.new for rewrite in rewrites}
        main_text, *included_texts = (new_texts.get(file.path, file.text or "") for file in self.files)
        return load_for_editing(
            self.path, bundle_files(main_text, dict(zip(self.included, included_texts, strict=True)))
        )

    def validate_entry(self, kind: Kind, value: Any) -> list[Problem]:
        """Validate one scenario, matcher or context as if it were part of this suite."""
        names = {
            section: [name for file in self.files for name in file.data.get(section) or ()]
            for section in NAMED_SECTIONS
        }
        return validate_entry(self.path, kind, value, names, has_suite_checks=self.has_suite_checks)

    @property
    def has_model(self) -> bool:
        judge = self.main_file.suite_settings.get("judge")
        return "llm" in self.main_file.suite_settings or (isinstance(judge, dict) and "llm" in judge)

    @property
    def has_suite_checks(self) -> bool:
        """Whether suite-level checks apply to every scenario, so that a scenario needs no expectation."""
        settings = self.main_file.suite_settings
        uses_rules = isinstance(settings.get("judge"), dict) and settings["judge"].get("rubric") == "rules"
        return bool(
            settings.get("expect") or settings.get("forbidden") or (self.has_model and not uses_rules)
        )

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    @property
    def ids(self) -> list[str]:
        return list(self._locations)

    def find_file(self, name: str) -> EditableFile:
        if name not in self._locations:
            hint = suggest_name(name, self.ids) if self._locations else "It has none."
            raise BadInput(f"{self.path}: there is no scenario {name!r}. {hint}")
        return self._locations[name][0]

    def get_scenario(self, name: str) -> Data:
        file = self.find_file(name)
        return dict(rebase_paths(file.scenarios[self._locations[name][1]], file.path.parent, self.directory))

    def add_scenario(self, scenario: Data) -> None:
        if self.main_file.is_single_scenario:
            raise BadInput(f"{self.path} is a single-scenario file. Name a suite to add to.")
        scenarios = self.main_file.edit_section("scenarios")
        self._locations[self._validate_new_id(scenario)] = (self.main_file, len(scenarios))
        scenarios.append(scenario)

    def replace_scenario(self, name: str, scenario: Data) -> None:
        """Replace the scenario in the file that contains it."""
        file, index = self.find_file(name), self._locations[name][1]
        if str(scenario.get("id", "")).strip() != name:
            self._locations[self._validate_new_id(scenario)] = self._locations.pop(name)
        scenario = rebase_paths(scenario, self.directory, file.path.parent)
        if not file.is_single_scenario:
            file.edit_section("scenarios")[index] = scenario
            return
        is_implied = "id" not in file.data and scenario["id"] == file.path.stem
        file.data = {
            key: value for key, value in scenario.items() if key != "id" or not is_implied
        } | file.suite_settings

    def remove_scenarios(self, names: list[str]) -> None:
        """A single-scenario file is removed from `include`, and stays on disk."""
        files = {id(self.find_file(name)): self.find_file(name) for name in names}.values()
        for file in files:
            if file.is_single_scenario:
                self._exclude_file(file)
            else:
                removed_ids = set(names)
                file.edit_section("scenarios")[:] = [
                    scenario for scenario in file.scenarios if get_scenario_id(scenario) not in removed_ids
                ]
        self._build_index()

    def include_file(self, file: EditableFile) -> None:
        name = os.path.relpath(file.path, self.directory)
        if name in self.included or file.path.resolve() == self.path.resolve():
            raise BadInput(f"{file.path} is part of {self.path} already.")
        if not any(
            _matches_pattern(name, str(pattern)) for pattern in to_list(self.main_file.data.get("include"))
        ):
            self.main_file.edit_section("include").append(name)
        self.included[name] = file
        self._build_index()

    def get_named(self, section: str) -> Data:
        """Return the merged `matchers` or `contexts` of all files."""
        entries: Data = {}
        for file in self.files:
            for name, value in (file.data.get(section) or {}).items():
                if not entries.get(name):
                    entries[name] = (
                        rebase_paths(value, file.path.parent, self.directory)
                        if section == "matchers"
                        else value
                    )
        return entries

    def set_named(self, section: str, name: str, value: Any) -> None:
        """Set `name` in every file that defines it, or else in the suite's file. None removes it."""
        for file in [
            candidate for candidate in self.files if name in (candidate.data.get(section) or ())
        ] or [self.main_file]:
            if value is None:
                del file.edit_section(section)[name]
            else:
                is_matcher = section == "matchers"
                file.edit_section(section)[name] = (
                    rebase_paths(value, self.directory, file.path.parent) if is_matcher else value
                )

    def _prepare_rewrites(self, *, allow_existing_errors: bool) -> list[Rewrite]:
        """Return the pending rewrites, after validating the suite that they would produce."""
        rewrites = {file.path: rewrite for file in self.files if (rewrite := file.build_rewrite())}
        if not rewrites:
            return []
        try:
            self.load(rewrites.values())
        except SuiteValidationError as error:
            problems = list(self._format_errors(error))
            try:
                if self.main_file.text is not None:
                    SuiteEditor(self.path).load()  # an error that is already on disk has a line number
            except SuiteValidationError:
                if not allow_existing_errors:
                    raise
                problems = list(self._validate_changed_entries())
            if problems:
                raise BadInput("\n".join([*problems, "Nothing was written."])) from None
        return list(reversed(rewrites.values()))  # write an included file before the suite refers to it

    def _validate_changed_entries(self) -> Iterator[str]:
        for kind, name, value in (part for file in self.files for part in file.iter_changed_entries()):
            for _, problem in self.validate_entry(cast(Kind, kind), value):
                yield f"{self.path}: {kind[:-1]} {name!r}: {problem}"

    @pause_gc()
    def save(self, *others: SuiteEditor, dry_run: bool = False, allow_existing_errors: bool = True) -> str:
        """Return the new version.

        With `allow_existing_errors`, only the changed parts of an already invalid suite are validated.
        """
        rewrites = {
            rewrite.path: rewrite
            for suite in (self, *others)
            for rewrite in suite._prepare_rewrites(allow_existing_errors=allow_existing_errors)
        }
        if dry_run:
            return self.version
        save_files(list(rewrites.values()))
        for file in (file for suite in (self, *others) for file in suite.files):
            file.text = rewrites[file.path].new if file.path in rewrites else file.text
        return self.version

    def _build_index(self) -> None:
        self._locations = {name: (file, index) for file in self.files for index, name in enumerate(file.ids)}

    def _validate_new_id(self, scenario: Data) -> str:
        if not (name := str(scenario.get("id") or "").strip()):
            raise BadInput(f"{self.path}: this scenario has no `id`. Give it one.")
        if name in self._locations:
            raise BadInput(f"{self.find_file(name).path} has a scenario {name!r} already. Choose another id.")
        return name

    def _exclude_file(self, file: EditableFile) -> None:
        name = next((name for name, included_file in self.included.items() if included_file is file), None)
        patterns = to_list(self.main_file.data.get("include"))
        others = [pattern for pattern in patterns if str(Path(pattern)) != name]
        if not name or any(_matches_pattern(name, pattern) for pattern in others):
            cause = "is a file of its own, which a pattern includes" if name else "is one scenario"
            raise BadInput(f"{file.path} {cause}. Move or delete the file itself.")
        self.main_file.edit_section("include")[:] = others
        del self.included[name]

    def _format_errors(self, error: SuiteValidationError) -> Iterator[str]:
        ids = [name for file in self.files for name in file.ids]
        for key_path, problem in error.problems:
            key = key_path[:2]
            if len(key) == 2 and key[0] == "scenarios":
                key = ("scenarios", ids[int(key[1])])
            if key in self.origins:
                document, start = self.origins[key]
                yield document.format_error((*start, *key_path[2:]), problem)
            elif (
                len(key) == 2
                and key[0] in ("scenarios", *NAMED_SECTIONS)
                and not problem.startswith("scenario ")
            ):
                yield f"{self.path}: {str(key[0])[:-1]} {key[1]!r}: {problem}"
            else:
                yield f"{self.path}: {problem}"


def read_included_names(path: Path, text: str) -> list[str]:
    return list_included_files(read_document(path, escape_unset_variables(text)))


def compute_version(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _has_valid_structure(file: EditableFile) -> bool:
    scenarios = file.scenarios
    has_ids = isinstance(scenarios, list) and all(
        isinstance(scenario, dict) and "id" in scenario for scenario in scenarios
    )
    return has_ids and all(isinstance(file.data.get(name) or {}, dict) for name in NAMED_SECTIONS)


def _matches_pattern(name: str, pattern: str) -> bool:
    return len(Path(name).parts) == len(Path(pattern).parts) and Path(name).match(pattern)
