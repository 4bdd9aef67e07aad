"""Suites as the editor sees them: confined to the project, with secrets masked, and possibly invalid.

Also converts a suite's parts between YAML and the form's JSON, and lists the form's choices.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from textwrap import dedent, indent
from typing import Annotated, Any, get_args

from fastapi import Depends, HTTPException, Query
from pydantic import BaseModel, ConfigDict

from rig.cases.editor import Kind, SuiteEditor, compute_version
from rig.cases.files import build_verbatim_item, escape_unset_variables, find_unset_variables
from rig.cases.listing import CredentialMask, find_credentials
from rig.console.project import Project, is_suite
from rig.console.web import ProjectDependency
from rig.errors import BadInput
from rig.suite.callers import Outcome, PersonaType
from rig.suite.expectations import Expect
from rig.suite.fields import Unquoted
from rig.suite.includes import bundle_files, list_included_files
from rig.suite.loader import SuiteFile, SuiteValidationError
from rig.suite.noise import BACKGROUNDS, SOUNDS, Preset
from rig.suite.parser import Document, read_document
from rig.suite.reference import read_field_descriptions
from rig.suite.writer import ChangedOnDisk, emit_block, parse_raw
from rig.text.files import read_text
from rig.text.formatting import map_scalars

_CACHE_SIZE = 64


class SuiteSnapshot:
    """A read-only snapshot of a suite's files, shared by all requests until a file changes."""

    def __init__(self, root: Path, path: Path, texts: dict[str, str], error_message: str | None) -> None:
        """`texts` is keyed by path relative to the suite's directory, with the suite's own file first."""
        self.root, self.path, self.texts = root, path, texts
        self.file = path.relative_to(root).as_posix()
        main_file, *included = texts.items()
        self._text = bundle_files(main_file[1], dict(sorted(included)))
        self.version = compute_version(self._text)
        self.unset = find_unset_variables(self._text)
        self.parts: SuiteEditor | None = None
        """None if the suite does not parse, so that only its source text can be edited."""
        self.loaded: SuiteFile | None = None
        try:
            if not error_message:
                self.parts = SuiteEditor(path, self.version)
                self.loaded = self.parts.load()
        except ChangedOnDisk:
            raise
        except BadInput as error:
            error_message = str(error)
        self.load_error = error_message and self.sanitize_message(error_message)

    @property
    def name(self) -> str:
        raw_name = self.parts.main_file.suite_settings.get("name") if self.parts else None
        return str(self.mask.mask(raw_name or self.path.stem))

    @property
    def suite(self) -> SuiteEditor:
        if not self.parts:
            raise BadInput(f"{self.load_error}\nFix that in the file's source text first.")
        return self.parts

    @cached_property
    def mask(self) -> CredentialMask:
        """Masks the secrets in scenarios, matchers and contexts."""
        return (
            CredentialMask(self.loaded.secrets.select_literals().placeholders)
            if self.loaded
            else self.source_mask
        )

    @cached_property
    def source_mask(self) -> CredentialMask:
        known = self.loaded.secrets.select_literals().placeholders if self.loaded else ()
        return CredentialMask([*known, *find_credentials(self._text)])

    def list_names(self, kind: Kind) -> list[str]:
        if not self.parts:
            return []
        return self.parts.ids if kind == "scenarios" else list(self.parts.get_named(kind))

    def get_part(self, kind: Kind, name: str) -> Any:
        suite = self.suite
        if name not in self.list_names(kind):
            raise HTTPException(404, f"{self.file} has no {kind[:-1]} {name!r}.")
        return suite.get_scenario(name) if kind == "scenarios" else suite.get_named(kind)[name]

    def sanitize_message(self, message: str) -> str:
        return str(self.mask.mask(message)).replace(f"{self.root}/", "")

    @contextmanager
    def guard_edit(self, version: str | None = None) -> Iterator[SuiteEditor]:
        """Reject a stale `version`, and remove secrets and absolute paths from errors in the block."""
        try:
            if version not in (None, self.version):
                raise ChangedOnDisk(self.path)
            yield self.suite
        except BadInput as error:
            error.args = (self.sanitize_message(str(error)),)
            if isinstance(error, SuiteValidationError):
                error.problems = [
                    (key_path, self.sanitize_message(message)) for key_path, message in error.problems
                ]
            raise


def open_suite(
    project: ProjectDependency, suite: Annotated[str, Query(description="Its path in the project.")]
) -> SuiteSnapshot:
    if not is_suite(path := project.inside(suite), to_edit=True):
        raise HTTPException(404, f"{suite} is not a suite of this project.")
    texts, error_message = {path.name: read_text(path)}, None
    try:
        texts |= read_included_files(project, path, texts[path.name])
    except BadInput as error:
        error_message = str(error)
    return _get_snapshot(project.root, path, tuple(texts.items()), error_message)


def read_included_files(project: Project, path: Path, text: str) -> dict[str, str]:
    names = list_included_files(_parse_document(path, text)) if "include" in text else []
    return {name: read_text(project.inside(path.parent / name)) for name in names}


def list_suite_files(project: Project) -> list[str]:
    """Return the suites' paths, excluding files that have no agent and that another suite includes."""
    runnable, files = set(project.list_suite_paths()), project.list_suite_paths(to_edit=True)
    included = set()
    for path in (project.root / file for file in files if len(files) > len(runnable)):
        with suppress(BadInput):
            names = read_included_files(project, path, read_text(path))
            included |= {project.get_relative_path(path.parent / name) for name in names}
    return [file for file in files if file in runnable or file not in included]


@lru_cache(_CACHE_SIZE)
def _get_snapshot(
    root: Path, path: Path, texts: tuple[tuple[str, str], ...], error_message: str | None
) -> SuiteSnapshot:
    return SuiteSnapshot(root, path, dict(texts), error_message)


@lru_cache(_CACHE_SIZE)
def _parse_document(path: Path, text: str) -> Document:
    return read_document(path, escape_unset_variables(text))


SuiteDependency = Annotated[SuiteSnapshot, Depends(open_suite)]
"""The dependency for the suite that the `suite` query parameter names."""


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class EditRequest(RequestBody):
    version: str
    """The version that was read. If a file has changed since, the route returns 409 and writes nothing."""


class SaveResponse(BaseModel, use_attribute_docstrings=True):
    version: str
    """The version to send with the next edit."""


def create_field_error(field: str, message: str) -> SuiteValidationError:
    """Create a validation error that the form shows beside `field`."""
    return SuiteValidationError(message, [((field,), message)])


_MIN_UNSAFE_INTEGER = 2**53
_LEADING_COMMENTS = re.compile(r"(?:[ \t]*(?:#.*)?\n)*")


def to_browser_value(value: Any) -> Any:
    """Convert integers of 2**53 or more, such as card numbers, to strings, since JavaScript rounds them."""
    return map_scalars(value, lambda scalar: str(scalar) if _is_unsafe_integer(scalar) else scalar)


def from_browser_value(value: Any, old: Any) -> Any:
    """Restore the unquoted scalars of `old`, such as `1.50` or a large integer, which JSON loses."""
    unquoted: dict[str, Any] = {}
    map_scalars(
        old,
        lambda scalar: (
            (isinstance(scalar, Unquoted) or _is_unsafe_integer(scalar))
            and unquoted.setdefault(str(scalar), scalar)
        ),
    )
    return map_scalars(
        value, lambda scalar: unquoted.get(scalar, scalar) if isinstance(scalar, str) else scalar
    )


def to_list_item(text: str) -> str:
    """Return a scenario's YAML as a list item, adding the dash if it is missing."""
    text = dedent(text.replace("\r\n", "\n")).strip("\n")
    body = _LEADING_COMMENTS.sub("", text, count=1)
    return text if body.startswith("-") else f"{text.removesuffix(body)}- {indent(body, '  ')[2:]}"


def parse_part(kind: Kind, text: str) -> Any:
    value = parse_raw(Path("YAML"), text).data
    if kind == "scenarios" and isinstance(value, list) and len(value) == 1:
        value = value[0]
    return require_part_type(kind, value)


def require_part_type(kind: Kind, value: Any) -> Any:
    if not isinstance(value, dict | list if kind == "matchers" else dict):
        raise BadInput(f"This is not one {kind[:-1]}. Write its settings as `name: value`.")
    return value


def serialize_part(kind: Kind, value: Any, previous_text: str | None) -> str:
    """Serialize `value`, keeping the comments and layout of `previous_text`."""
    if kind != "scenarios":
        return emit_block(value)
    return emit_block([(previous_text and build_verbatim_item(to_list_item(previous_text), value)) or value])


def _is_unsafe_integer(value: Any) -> bool:
    return isinstance(value, int) and abs(value) >= _MIN_UNSAFE_INTEGER


_MODIFIER_ACTIONS = ("add", "no", "extra", "light", "side")
_EXPECTATION_LABELS = {
    "Words": {
        "says": "Says",
        "says_any": "Says any of",
        "says_all": "Says all of",
        "never_says": "Never says",
        "matches": "Matches",
        "never_matches": "Never matches",
    },
    "Named": {"matcher": "Matcher"},
    "Meaning": {
        "answer": "Answer means",
        "never_repeat": "Never repeats",
        "behaviour": "Behaviour",
        "judge": "Judged true",
        "judge_not": "Judged false",
    },
    "Actions": {
        "order": "Order",
        "calls_tool": "Calls tool",
        "never_calls_tool": "Never calls tool",
        "stays_silent": "Stays silent",
        "hangs_up": "Hangs up",
        "transfers": "Transfers",
        "transfers_to": "Transfers to",
    },
    "Timing": {
        "latency_p50_ms": "Latency, median",
        "latency_p90_ms": "Latency, p90",
        "latency_p95_ms": "Latency, p95",
        "latency_p99_ms": "Latency, p99",
        "latency_max_ms": "Latency, worst",
        "answer_latency_max_ms": "Latency of the answer",
        "tool_latency_p95_ms": "Tool latency, p95",
        "tool_latency_max_ms": "Tool latency, worst",
        "barge_in_stop_ms": "Stops within",
        "greeting_ms": "Greets within",
        "dead_air_ms": "Dead air",
        "tool_dead_air_ms": "Tool dead air",
        "call_length_ms": "Call length",
    },
    "Other": {"no_finding": "No finding", "python": "Python check"},
}


def build_form_choices(snapshot: SuiteSnapshot) -> dict[str, Any]:
    descriptions = read_field_descriptions(Expect)
    return {
        "expectations": [
            {
                "kind": kind,
                "group": group,
                "label": label,
                "hint": descriptions[kind].replace("`", ""),
            }
            for group, labels in _EXPECTATION_LABELS.items()
            for kind, label in labels.items()
        ],
        "behaviours": get_args(get_args(Expect.model_fields["behaviour"].annotation)[0]),
        "presets": get_args(Preset),
        "backgrounds": BACKGROUNDS,
        "sounds": SOUNDS,
        "tempers": get_args(PersonaType),
        "outcomes": get_args(Outcome),
        "actions": _MODIFIER_ACTIONS,
        "matchers": snapshot.list_names("matchers"),
        "contexts": snapshot.list_names("contexts"),
        "holdsAll": snapshot.suite.has_suite_checks,
        "hasModel": snapshot.suite.has_model,
    }
