"""The API for editing a suite's files.

Each function takes the `version` that `read_cases` returned, and returns the new version. It raises
`ChangedOnDisk` if the files have changed since, and `BadInput` if the suite would not load. In both cases
nothing is written. If the suite is already invalid, only the changed parts are validated, so it can be fixed.
Scenarios are raw suite data: pass callers' text through `rig.suite.writer.escape_variables` first.
"""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any, Literal

from rig.cases.editor import SuiteEditor
from rig.cases.files import Data, EditableFile, escape_unset_variables, get_scenario_id
from rig.cases.inheritance import complete_drafts, list_references
from rig.errors import BadInput
from rig.suite.includes import rebase_paths
from rig.suite.parser import parse_yaml
from rig.suite.writer import emit_block
from rig.text.formatting import map_strings

Section = Literal["matchers", "contexts"]


def create_suite(path: Path, settings: Data) -> str:
    """`settings` are suite settings, such as `name` and `agent`. `scenarios` may be omitted."""
    if path.exists():
        raise BadInput(f"{path} exists already. Choose another name.")
    return SuiteEditor(path, initial_data=settings | {"scenarios": settings.get("scenarios", [])}).save()


def add_scenarios(path: Path, version: str | None, scenarios: Sequence[Data]) -> str:
    suite = SuiteEditor(path, version)
    for scenario in scenarios:
        suite.add_scenario(scenario)
    return suite.save()


def replace_scenario(
    path: Path, version: str | None, name: str, scenario: Data, text: str | None = None
) -> str:
    """Replace the scenario `name`. The id may change. An included scenario changes in its own file.

    `text` is the YAML source of `scenario`. Its comments replace those of the existing scenario.
    """
    suite = SuiteEditor(path, version)
    suite.replace_scenario(name, _restore_variables(suite.get_scenario(name), scenario, path))
    complete_drafts(suite)
    if text:
        suite.find_file(get_scenario_id(scenario)).set_source_text(get_scenario_id(scenario), text)
    return suite.save()


def duplicate_scenarios(path: Path, version: str | None, names: Sequence[str]) -> str:
    """Add copies with ids ending in `-copy`: after the original, or at the end if that is included."""
    suite, sort_ids = SuiteEditor(path, version), {}
    for name in dict.fromkeys(names):
        candidate_ids = (f"{name}-copy{f'-{number}' * (number > 1)}" for number in count(1))
        copy_id = next(candidate for candidate in candidate_ids if candidate not in suite)
        suite.add_scenario(suite.get_scenario(name) | {"id": copy_id})
        sort_ids[copy_id] = name if suite.find_file(name) is suite.main_file else copy_id
    order = {name: index for index, name in enumerate(suite.main_file.ids)}
    suite.main_file.edit_section("scenarios").sort(
        key=lambda scenario: order[sort_ids.get(get_scenario_id(scenario), get_scenario_id(scenario))]
    )
    return suite.save()


def remove_scenarios(path: Path, version: str | None, names: Sequence[str]) -> str:
    suite = SuiteEditor(path, version)
    suite.remove_scenarios(list(names))
    return suite.save()


def reorder_scenarios(
    path: Path, version: str | None, names: Sequence[str], before: str | None = None
) -> str:
    """Move `names` before the scenario `before` in the same file, or to the end of that file."""
    suite = SuiteEditor(path, version)
    files = [suite.find_file(name) for name in (*names, *filter(None, [before]))]
    if before in names or any(file is not files[0] or file.is_single_scenario for file in files):
        raise BadInput(f"{path}: only scenarios of one file can be reordered, and not before themselves.")
    if names:
        by_id = dict(zip(files[0].ids, files[0].scenarios, strict=True))
        moving = [by_id.pop(name) for name in dict.fromkeys(names)]
        rest, index = list(by_id.values()), list(by_id).index(before) if before else len(by_id)
        files[0].edit_section("scenarios")[:] = [*rest[:index], *moving, *rest[index:]]
    return suite.save()


def move_scenarios(
    path: Path,
    version: str | None,
    names: Sequence[str],
    to: Path,
    to_version: str | None,
    *,
    copy: bool = False,
) -> tuple[str, str]:
    """Move scenarios to the suite `to`, with their comments and the matchers and contexts that they use.

    They then inherit settings from the new suite. Returns the versions of `path` and `to`.
    """
    source, target = SuiteEditor(path, version), SuiteEditor(to, to_version)
    if path.resolve() == to.resolve():
        raise BadInput(f"the scenarios are in {to} already. Choose another suite.")
    for name in dict.fromkeys(names):
        file, scenario = source.find_file(name), source.get_scenario(name)
        if file.is_single_scenario:
            target.include_file(EditableFile.read(file.path))
        else:
            target.add_scenario(
                file.with_comments(name, rebase_paths(scenario, source.directory, target.directory))
            )
            file.moved_ids.add(name)
    _copy_named_entries(source, target, [source.get_scenario(name) for name in names])
    complete_drafts(target)
    if not copy:
        source.remove_scenarios(list(names))
    target.save(source)  # a crash between the two writes leaves the scenarios in both suites
    return source.version, target.version


def include_files(path: Path, version: str | None, files: Sequence[Path]) -> str:
    """Add `files` to the suite's `include`."""
    suite = SuiteEditor(path, version)
    for file in files:
        suite.include_file(EditableFile.read(file))
    return suite.save()


def set_named(path: Path, version: str | None, section: Section, name: str, value: Any) -> str:
    """Add or replace a matcher or a context, and complete the drafts that lacked only this one."""
    suite = SuiteEditor(path, version)
    suite.set_named(section, name, _restore_variables(suite.get_named(section).get(name), value, path))
    complete_drafts(suite)
    return suite.save()


def remove_named(path: Path, version: str | None, section: Section, name: str) -> str:
    """Raises BadInput if a scenario still refers to `name`."""
    suite = SuiteEditor(path, version)
    if name not in suite.get_named(section):
        raise BadInput(f"{path}: there is no {section[:-1]} named {name!r}.")
    if user_id := next(
        (
            scenario_id
            for scenario_id in suite.ids
            if name in list_references(suite.get_scenario(scenario_id))[section]
        ),
        None,
    ):
        raise BadInput(
            f"{path}: scenario {user_id!r} uses the {section[:-1]} {name!r}. Take it out there first."
        )
    suite.set_named(section, name, None)
    return suite.save()


def _copy_named_entries(source: SuiteEditor, target: SuiteEditor, scenarios: list[Data]) -> None:
    for section in ("matchers", "contexts"):
        source_entries, target_entries = source.get_named(section), target.get_named(section)
        for name in dict.fromkeys(
            name for scenario in scenarios for name in list_references(scenario)[section]
        ):
            if name not in source_entries:  # a draft's missing reference
                continue
            value = (
                rebase_paths(source_entries[name], source.directory, target.directory)
                if section == "matchers"
                else source_entries[name]
            )
            if not target_entries.get(name):
                target.set_named(section, name, value)
            elif value and target_entries[name] != value:
                raise BadInput(f"{target.path} has another {section[:-1]} named {name!r}. Rename one first.")


def _restore_variables(old: Any, new: Any, path: Path) -> Any:
    """Turn values in `new` back into the `${NAME}` that `old` has, so that no secret is written."""
    source_texts = (
        parse_yaml(path, escape_unset_variables(emit_block([old]))).source_texts if "${" in repr(old) else {}
    )
    variables = {value: text for value, text in source_texts.items() if "$${" not in text}
    return map_strings(new, lambda text: variables.get(text, text))
