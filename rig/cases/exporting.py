"""Exports a suite's scenarios for another suite, or for Google's console."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rig.cases.editor import SuiteEditor
from rig.cases.files import Data, Notes
from rig.cases.google.exporting import PLACEHOLDER_PARENT, GoogleExporter
from rig.cases.google.schema import PRESERVED_KEY
from rig.cases.inheritance import inline_inherited, list_references
from rig.errors import BadInput
from rig.runner.plan import select_scenarios
from rig.suite.includes import INHERITED_KEYS, NAMED_SECTIONS, rebase_paths
from rig.suite.loader import SuiteFile
from rig.suite.parser import pause_gc
from rig.suite.writer import emit_block

ExportFormat = Literal["rig", "google"]
Part = Literal["datasets", "cases", "matchers", "contexts"]


@dataclass(frozen=True)
class Export:
    text: str
    scenarios: list[str]
    notes: list[str]
    """Describes everything that the export omits."""


@pause_gc()
def export_cases(
    path: Path,
    shape: ExportFormat = "rig",
    *,
    only: Collection[str] = (),
    tags: Collection[str] = (),
    as_json: bool = False,
    folder: Path | None = None,
    part: Part | None = None,
    parent: str | None = None,
) -> Export:
    """Make paths relative to `folder`, by default the suite's. `part` and `parent` need `shape="google"`."""
    if shape != "google" and (part or parent):
        raise BadInput(f"--part and --parent do not apply to --shape {shape}. Add --shape google.")
    suite = SuiteEditor(path)
    source = suite.load()
    ids = (
        [source.suite.scenarios[index].id for index in select_scenarios(source, only, tags)]
        if only or tags
        else None
    )
    if shape == "google":
        data, ids, notes = _export_google(source, ids, part, parent)
    else:
        data, ids, notes = _export_suite(suite, ids, folder or path.parent)
    text = json.dumps(data, indent=2, ensure_ascii=False) if as_json else emit_block(data)
    if (masked := source.secrets.select_literals().mask(text)) != text:
        notes.add("Left out, and written as REDACTED", "credentials that were typed into the suite")
    return Export(masked + "\n", ids, notes.format_lines())


def _export_google(
    source: SuiteFile, ids: list[str] | None, part: Part | None, parent: str | None
) -> tuple[object, list[str], Notes]:
    exporter = GoogleExporter(source, parent)
    exporter.export_suite(None if ids is None else set(ids))
    if exporter.parent == PLACEHOLDER_PARENT:
        exporter.notes.add("Name the brand with --parent, in place of", PLACEHOLDER_PARENT)
    resources = {
        kind.removeprefix("evaluation").lower(): by_name
        for kind, by_name in exporter.resources_by_kind.items()
    }
    return (
        list(resources[part].values()) if part else exporter.list_resources(),
        list(resources["cases"]),
        exporter.notes,
    )


def _export_suite(
    suite: SuiteEditor, ids: list[str] | None, directory: Path
) -> tuple[object, list[str], Notes]:
    notes, suite_settings, named = (
        Notes(),
        suite.main_file.suite_settings,
        {section: suite.get_named(section) for section in NAMED_SECTIONS},
    )
    scenarios = {
        name: inline_inherited(suite.get_scenario(name), suite_settings, named["contexts"])
        for name in ids or suite.ids
    }
    data: Data = {}
    for section in reversed(NAMED_SECTIONS):
        used = {name for scenario in scenarios.values() for name in list_references(scenario)[section]}
        selected = {name: value for name, value in named[section].items() if ids is None or name in used}
        if section == "matchers":
            selected = {
                name: rebase_paths(value, suite.directory, directory) for name, value in selected.items()
            }
        data |= {section: selected} if selected else {}
    data["scenarios"] = [
        suite.find_file(name).with_comments(name, rebase_paths(scenario, suite.directory, directory))
        for name, scenario in scenarios.items()
    ]
    for key in suite_settings:
        if key not in {"include", "scenarios", "name", *NAMED_SECTIONS, *INHERITED_KEYS} and key[:2] != "x-":
            notes.add("Left out, as settings of the suite", key)
    for name, scenario in scenarios.items():
        if scenario != rebase_paths(scenario, suite.directory, suite.directory / "elsewhere"):
            notes.add("Their files are named by path, and not copied", name)
    return (
        data | ({PRESERVED_KEY: suite_settings[PRESERVED_KEY]} if PRESERVED_KEY in suite_settings else {}),
        list(scenarios),
        notes,
    )
