"""The suite editor: one scenario, matcher or context; a file's source text; import and export."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from fastapi import HTTPException, Query
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field

from rig.cases import edits
from rig.cases.editor import Kind, compute_version
from rig.cases.exporting import Export, ExportFormat, export_cases
from rig.cases.files import Changes, Data, build_verbatim_item, load_for_editing, to_list
from rig.cases.importing import Upload, import_cases
from rig.console import suite_documents
from rig.console.project import OutsideProjectError, Project
from rig.console.suite_documents import (
    EditRequest,
    RequestBody,
    SaveResponse,
    SuiteDependency,
    SuiteSnapshot,
    build_form_choices,
    read_included_files,
)
from rig.console.web import Page, ProjectDependency, Visit
from rig.errors import BadInput
from rig.suite.includes import bundle_files
from rig.suite.loader import Problem, SuiteValidationError
from rig.suite.writer import ChangedOnDisk, Rewrite, emit_block, match_line_endings, save_files
from rig.text.files import MAX_BYTES

_EMPTY_PARTS: dict[Kind, Any] = {
    "scenarios": {"id": "", "turns": [{"say": ""}]},
    "matchers": [{"says": ""}],
    "contexts": {},
}

page = Page("Suite editor")


class PartContent(RequestBody):
    value: Any = None
    """As JSON, with each `${NAME}` unexpanded."""
    yaml: str | None = None
    """As YAML. If both are given, `value` supplies the data and `yaml` the comments."""


class PartEditRequest(EditRequest, PartContent):
    name: str | None = None
    """The name of a new matcher or context. A scenario is named by its `id`."""


class PartResponse(BaseModel, use_attribute_docstrings=True):
    version: str
    value: Any
    """A literal credential is masked as `REDACTED-…`, and is restored on saving."""
    yaml: str


class PartSaveResponse(SaveResponse):
    name: str


@page.api.get("/suite/parts/{kind}")
def read_part(opened: SuiteDependency, kind: Kind, name: str) -> PartResponse:
    """A scenario, a matcher or a context, as written in its file."""
    value = opened.get_part(kind, name) or {}
    text = emit_block(
        [opened.suite.find_file(name).with_comments(name, value)] if kind == "scenarios" else value
    )
    hide = opened.mask.mask
    return PartResponse(
        version=opened.version, value=suite_documents.to_browser_value(hide(value)), yaml=hide(text)
    )


@page.api.post("/suite/parts/{kind}", status_code=201)
def add_part(
    project: ProjectDependency, opened: SuiteDependency, kind: Kind, change: PartEditRequest
) -> PartSaveResponse:
    """Add a part. Validation errors are returned as `fields`, each with its key path in `place`."""
    return _save_part(project, opened, kind, None, change)


@page.api.put("/suite/parts/{kind}")
def replace_part(
    project: ProjectDependency, opened: SuiteDependency, kind: Kind, name: str, change: PartEditRequest
) -> PartSaveResponse:
    """Replace a part, in the file that defines it. A scenario's `id` may change."""
    return _save_part(project, opened, kind, name, change)


@page.api.post("/suite/convert/{kind}")
def convert_part(kind: Kind, content: PartContent) -> PartContent:
    """Convert JSON or YAML to both. Only the syntax is checked, and nothing is written."""
    value = _parse_content(kind, content, None)
    return PartContent(
        value=suite_documents.to_browser_value(value),
        yaml=suite_documents.serialize_part(kind, value, content.yaml),
    )


@page.html.get("/suite/edit")
def render_part_editor(
    visit: Visit, opened: SuiteDependency, kind: Kind = "scenarios", name: str | None = None, new: str = ""
) -> HTMLResponse:
    """`new` prefills the name of a part that does not exist yet."""
    blank = PartResponse(version=opened.version, value=_EMPTY_PARTS[kind], yaml="")
    part = blank if name is None else read_part(opened, kind, name)
    file = opened.suite.find_file(name) if kind == "scenarios" and name else opened.suite.main_file
    initial_state = {"suite": opened.file, "kind": kind, "name": name, "choices": build_form_choices(opened)}
    return visit.render(
        "suites/editor.html",
        opened=opened,
        kind=kind,
        name=name,
        new=new,
        source_file=visit.project.get_relative_path(file.path),
        saves_comments=kind == "scenarios" and not file.is_single_scenario,
        start=json.dumps(initial_state | part.model_dump()),
    )


def _parse_content(kind: Kind, content: PartContent, old: Any) -> Any:
    if content.value is None and content.yaml is None:
        raise BadInput("The request has neither `value` nor `yaml`. Give one of them.")
    yaml_value = suite_documents.parse_part(kind, content.yaml) if content.yaml is not None else None
    return (
        yaml_value
        if content.value is None
        else suite_documents.from_browser_value(
            suite_documents.require_part_type(kind, content.value), [yaml_value, old]
        )
    )


def _save_part(
    project: Project, snapshot: SuiteSnapshot, kind: Kind, old_name: str | None, change: PartEditRequest
) -> PartSaveResponse:
    with snapshot.guard_edit(change.version) as suite:
        old = None if old_name is None else snapshot.get_part(kind, old_name)
        value = snapshot.mask.unmask(_parse_content(kind, change, old))
        name = str((value.get("id") if kind == "scenarios" else old_name or change.name) or "").strip()
        errors = _validate_name(snapshot, kind, name, old_name)
        if kind == "scenarios":
            errors += suite.validate_entry(kind, value if name else value | {"id": "unnamed"})
            errors += _validate_clips(project, snapshot, value, old)
        else:
            errors += suite.validate_entry(kind, value)
        if errors:
            raise SuiteValidationError("\n".join(message for _, message in errors), errors)
        text = change.yaml and snapshot.mask.unmask(suite_documents.to_list_item(change.yaml))
        if kind != "scenarios":
            version = edits.set_named(snapshot.path, change.version, kind, name, value)
        elif old_name:
            version = edits.replace_scenario(snapshot.path, change.version, old_name, value, text)
        else:
            version = edits.add_scenarios(
                snapshot.path, change.version, [(text and build_verbatim_item(text, value)) or value]
            )
    return PartSaveResponse(version=version, name=name)


def _validate_name(snapshot: SuiteSnapshot, kind: Kind, name: str, old_name: str | None) -> list[Problem]:
    key_path = ("id",) if kind == "scenarios" else ("#name",)
    if not name:
        return [(key_path, f"Give this {kind[:-1]} a name.")]
    if name != old_name and name in snapshot.list_names(kind):
        return [(key_path, f"There is a {kind[:-1]} {name!r} already. Choose another name.")]
    return []


def _validate_clips(
    project: Project, snapshot: SuiteSnapshot, scenario: Data, old: Data | None
) -> Iterator[Problem]:
    """Check that each newly referenced clip exists inside the project."""
    known = _get_clip_paths(old or {}).values()
    for index, clip in _get_clip_paths(scenario).items():
        if clip in known or "${" in clip:
            continue
        key_path = ("turns", index, "audio")
        try:
            if not project.inside(snapshot.path.parent / re.sub("^~", "/~", clip)).is_file():
                yield key_path, f"There is no file {clip!r}. Paths are relative to the suite's directory."
        except OutsideProjectError:
            yield key_path, f"{clip} is outside the project. Copy it in."


def _get_clip_paths(scenario: Data) -> dict[int, str]:
    turns = enumerate(to_list(scenario.get("turns")))
    return {index: str(turn["audio"]) for index, turn in turns if isinstance(turn, dict) and "audio" in turn}


SourceText = Annotated[str, Field(max_length=MAX_BYTES)]
IncludedFile = Annotated[
    str | None, Query(description="An included file, relative to the suite's directory.")
]


class FileText(BaseModel, use_attribute_docstrings=True):
    version: str
    """The hash of this file only."""
    yaml: str
    """A literal credential is masked as `REDACTED-…`, and is restored on saving."""


class FileEditRequest(EditRequest):
    yaml: SourceText


class DatasetUpload(RequestBody):
    name: Annotated[str, Field(pattern=r"^[^\x00]{1,255}$")]
    text: SourceText
    """Native YAML, or Google's format in YAML or JSON."""


class ImportRequest(EditRequest):
    files: Annotated[list[DatasetUpload], Field(min_length=1, max_length=100)]
    dry_run: bool = False
    """Report the changes without writing them."""


class ExportRequest(RequestBody):
    shape: ExportFormat = "rig"
    only: list[str] = []
    """Scenario ids. All of them by default."""
    as_json: bool = False
    parent: str | None = None
    """The brand's resource name, for Google's format."""


@page.api.get("/suite/file")
def read_file(opened: SuiteDependency, file: IncludedFile = None) -> FileText:
    """The source text of the suite, or of a file that it includes."""
    text = opened.texts[_resolve_file_name(opened, file)]
    return FileText(version=compute_version(text), yaml=opened.source_mask.mask(text.replace("\r\n", "\n")))


@page.api.put("/suite/file")
def write_file(
    project: ProjectDependency, opened: SuiteDependency, request: FileEditRequest, file: IncludedFile = None
) -> SaveResponse:
    """Replace the source text, unless that adds a validation error."""
    name = _resolve_file_name(opened, file)
    old, mask = opened.texts[name], opened.source_mask
    if request.version != compute_version(old):
        raise ChangedOnDisk(Path(name))
    text = match_line_endings(old, mask.unmask(request.yaml.replace("\r\n", "\n")))
    try:
        _validate_file(project, opened, name, text)
    except BadInput as error:
        error_message = opened.sanitize_message(mask.mask(str(error)))
        if not (
            isinstance(error, SuiteValidationError)
            and _strip_line_numbers(error_message) <= _strip_line_numbers(mask.mask(opened.load_error or ""))
        ):
            raise BadInput(error_message) from None
    save_files([Rewrite(opened.path.parent / name, old, text)])
    return SaveResponse(version=compute_version(text))


@page.api.post("/suite/import")
def import_datasets(opened: SuiteDependency, request: ImportRequest) -> Changes:
    """Create and update by name, atomically. A case whose matchers are missing becomes a draft."""
    uploads = [Upload(dataset.name, dataset.text) for dataset in request.files]
    with opened.guard_edit(request.version):
        return import_cases(uploads, opened.path, request.version, dry_run=request.dry_run)


@page.api.post("/suite/export")
def export_scenarios(opened: SuiteDependency, request: ExportRequest) -> Export:
    """Export scenarios for another suite or for Google's console, with notes on what is omitted."""
    with opened.guard_edit():
        return export_cases(
            opened.path, request.shape, only=request.only, as_json=request.as_json, parent=request.parent
        )


@page.html.get("/suite/file")
def render_file_editor(visit: Visit, opened: SuiteDependency, file: IncludedFile = None) -> HTMLResponse:
    initial_state = {"suite": opened.file, "file": file} | read_file(opened, file).model_dump()
    return visit.render(
        "suites/file.html",
        opened=opened,
        file=_resolve_file_name(opened, file),
        start=json.dumps(initial_state),
    )


def _resolve_file_name(snapshot: SuiteSnapshot, file: str | None) -> str:
    name = file or snapshot.path.name
    if name not in snapshot.texts or not name.lower().endswith((".yaml", ".yml", ".json")):
        raise HTTPException(404, f"{snapshot.file} includes no YAML file {name}.")
    return name


def _validate_file(project: Project, snapshot: SuiteSnapshot, name: str, text: str) -> None:
    is_main_file = name == snapshot.path.name
    main_text = text if is_main_file else snapshot.texts[snapshot.path.name]
    included = read_included_files(project, snapshot.path, main_text) | ({} if is_main_file else {name: text})
    load_for_editing(snapshot.path, bundle_files(main_text, included))


def _strip_line_numbers(error_message: str) -> set[str]:
    return {re.sub(r":\d+: ", " ", line, count=1) for line in error_message.splitlines()}
