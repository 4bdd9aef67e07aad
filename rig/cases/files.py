"""One editable YAML file of a suite, and the summary of the changes that an operation made.

Editing never requires the suite's environment variables to be set.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from rig.errors import BadInput
from rig.suite.includes import NAMED_SECTIONS, extract_single_scenario, is_single_scenario
from rig.suite.loader import SuiteFile, SuiteValidationError, load_suite
from rig.suite.parser import VARIABLE, Document, read_document
from rig.suite.writer import (
    Entry,
    Layout,
    Rewrite,
    VerbatimItem,
    emit_block,
    has_verbatim_items,
    is_block,
    match_line_endings,
    parse_raw,
    rewrite_document,
    to_json_data,
)
from rig.text.files import MAX_BYTES, read_text
from rig.text.formatting import join_truncated

_MAX_NAMES = 8


@dataclass
class Changes:
    version_before: str
    version: str = ""
    """The suite's version after the operation."""
    added: list[str] = field(default_factory=list)
    """Scenario ids, as are the next four fields."""
    updated: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    drafts: list[str] = field(default_factory=list)
    """This operation's scenarios that cannot run yet."""
    completed: list[str] = field(default_factory=list)
    """Former drafts that can now run."""
    matchers: list[str] = field(default_factory=list)
    """The names of added or updated matchers."""
    contexts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Notes:
    """Groups notes: each message appears once, followed by the names that it applies to."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = {}

    def add(self, message: str, name: str) -> None:
        self._names.setdefault(message, {})[name] = None

    def format_lines(self) -> list[str]:
        return [f"{message}: {format_names(list(names))}" for message, names in self._names.items()]


def format_names(names: list[str]) -> str:
    return join_truncated(names, _MAX_NAMES)


Data = dict[str, Any]
"""Raw suite data: `${NAME}` is a variable, and `$${NAME}` is the literal text."""

_SECTION_ORDER = ("include", "contexts", "matchers", "scenarios")


@dataclass
class EditableFile:
    path: Path
    text: str | None
    """None if the file does not exist yet."""
    document: Document
    data: Data
    """The edited data. Its sections are copied on write, so `document.data` stays as read."""
    moved_ids: set[str] = field(default_factory=set)
    """The ids of the scenarios that moved to another file with their comments."""

    @classmethod
    def read(cls, path: Path, text: str | None = None) -> Self:
        document = parse_raw(path, text := read_text(path) if text is None else text)
        if not isinstance(document.data, dict):
            read_document(path, text)  # raises the error
        return cls(path, text, document, dict(document.data))

    @classmethod
    def from_data(cls, path: Path, data: Data) -> Self:
        return cls(path, None, Document(path, "", {}), data)

    @classmethod
    def from_text(cls, path: Path, text: str) -> Self:
        """Create a file that does not exist yet, with `text` as its content."""
        document = parse_raw(path, text + "\n")
        return cls(path, None, document, dict(document.data))

    @property
    def is_single_scenario(self) -> bool:
        return is_single_scenario(self.data)

    @property
    def scenarios(self) -> list[Data]:
        return (
            [extract_single_scenario(self.data, self.path)]
            if self.is_single_scenario
            else self.data.get("scenarios") or []
        )

    @property
    def suite_settings(self) -> Data:
        """The suite-level settings: in a single-scenario file, those that are not the scenario's."""
        scenario = extract_single_scenario(self.data, self.path) if self.is_single_scenario else ()
        return {key: value for key, value in self.data.items() if key not in scenario}

    @property
    def ids(self) -> list[str]:
        return list(map(get_scenario_id, self.scenarios))

    def edit_section(self, name: str) -> Any:
        """Return a section to modify in place. A missing section is created, in `_SECTION_ORDER`."""
        section_type = list if name in ("include", "scenarios") else dict
        if name not in self.data:
            later_keys = _SECTION_ORDER[_SECTION_ORDER.index(name) :] if name in _SECTION_ORDER else ()
            keys = list(self.data)
            keys.insert(next((index for index, key in enumerate(keys) if key in later_keys), len(keys)), name)
            self.data = {key: self.data.get(key, section_type()) for key in keys}
        elif (original := self.data[name]) is self.document.data.get(name):
            self.data[name] = [original] if original and isinstance(original, str) else section_type(original)
        return self.data[name]

    def with_comments(self, name: str, scenario: Data) -> Data:
        """Attach the source text and comments of the scenario `name` to `scenario`, for another file."""
        if not (entry := self._entries.get(name)):
            return scenario
        layout = Layout(self.document.text)
        text = re.sub(
            rf"\n {{0,{layout.get_column(entry.start)}}}", "\n", layout.text[entry.comment_start : entry.end]
        )
        if item := build_verbatim_item(text, scenario):
            return item
        item = VerbatimItem(to_json_data(scenario))
        comments = [
            *layout.text[entry.comment_start : entry.start].split("\n")[:-1],
            *layout.list_comments(entry),
        ]
        item.text = "\n".join([*map(str.strip, comments), emit_block([dict(item)])])
        return item

    def set_source_text(self, name: str, text: str) -> None:
        """Make `text` the source text of the scenario `name`, unless this is a single-scenario file."""
        index = self.ids.index(name)
        if not self.is_single_scenario and (item := build_verbatim_item(text, self.scenarios[index])):
            self.edit_section("scenarios")[index] = item

    def iter_changed_entries(self) -> Iterator[tuple[str, str, Any]]:
        """Yield the section, name and value of each scenario, matcher and context changed since reading."""
        original = EditableFile(self.path, self.text, self.document, self.document.data or {})
        original_scenarios = dict(zip(original.ids, original.scenarios, strict=True))
        for name, scenario in zip(self.ids, self.scenarios, strict=True):
            if original_scenarios.get(name) != scenario:
                yield "scenarios", name, scenario
        for section in NAMED_SECTIONS:
            for name, value in (self.data.get(section) or {}).items():
                if (original.data.get(section) or {}).get(name) != value:
                    yield section, name, value

    def build_rewrite(self) -> Rewrite | None:
        """Return None if the file is unchanged."""
        data = to_json_data(self.data)
        has_source_text = has_verbatim_items(self.scenarios)
        if data == self.document.data and (self.text is not None or not data) and not has_source_text:
            return None
        text = (
            rewrite_document(self.document, data, self.moved_ids)
            if self.document.root
            else emit_block(data) + "\n"
        )
        if len(text.encode()) > MAX_BYTES:
            fix = "Put the scenarios in several files, and name those under `include:`."
            raise BadInput(
                f"{self.path} would be over {MAX_BYTES // 10**6} MB, so nothing was written. {fix}"
            )
        if not _verify_text(text, data, self.path):
            cause = (
                "that cannot be written without changing more. Is part of it a YAML anchor that others use?"
            )
            raise BadInput(f"{self.path}: {cause} Change it in an editor.")
        return Rewrite(self.path, self.text, match_line_endings(self.text or "", text))

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        pairs = self.document.root.pairs if self.document.root else ()
        scenarios_node = next(
            (value for key, value in pairs if key.value == "scenarios" and is_block(value)), None
        )
        entries = Layout(self.document.text).list_entries(scenarios_node) if scenarios_node else []
        return dict(
            zip(map(get_scenario_id, self.document.data.get("scenarios") or ()), entries, strict=False)
        )


def build_verbatim_item(text: str, scenario: Data) -> VerbatimItem | None:
    """Edit `text`, a list item from its dash on, to parse to `scenario`. Returns None if that fails."""
    path, item = Path("scenario"), VerbatimItem(to_json_data(dict(scenario)))
    with suppress(BadInput):  # an alias whose anchor is outside `text`
        document = parse_raw(path, text + "\n")
        if edited_text := _verify_text(rewrite_document(document, [dict(item)]), [dict(item)], path):
            item.text = edited_text.strip("\n")
            return item
    return None


def get_scenario_id(scenario: Data) -> str:
    return str(scenario["id"]).strip()


def to_list(value: Any) -> list[Any]:
    """Normalize a setting that accepts a single item in place of a list."""
    return list(value) if isinstance(value, list) else [value] if value else []


def _verify_text(text: str, data: Any, path: Path) -> str | None:
    with suppress(BadInput):
        if parse_raw(path, text).data == data:
            return text
    return None


_MIN_PREFIX_LENGTH = 8


def find_unset_variables(text: str) -> list[str]:
    """Return the required environment variables in `text` that are not set."""
    lines = (line for line in text.splitlines() if "${" in line and not line.lstrip().startswith("#"))
    return sorted({match[2] for line in lines for match in VARIABLE.finditer(line) if _is_unset(match)})


def escape_unset_variables(text: str) -> str:
    """Escape each unset `${NAME}`, so that it loads as literal text."""
    return VARIABLE.sub(lambda match: "$" * _is_unset(match) + match[0], text)


def load_for_editing(path: Path, text: str) -> SuiteFile:
    """`text` may be the output of `bundle_files`."""
    try:
        loaded = load_suite(path, text=escape_unset_variables(text), for_editing=True)
    except SuiteValidationError as error:
        problems = [(key_path, _mask_truncated_values(problem, text)) for key_path, problem in error.problems]
        raise SuiteValidationError(_mask_truncated_values(str(error), text), problems) from None
    source_texts = loaded.document.source_texts
    for name in find_unset_variables(text):
        source_texts |= {
            value: source_text.replace(f"$${{{name}}}", f"${{{name}}}")
            for value, source_text in source_texts.items()
        }
    return replace(loaded, secrets=loaded.secrets.select(lambda value, _: "${" not in value))


def _is_unset(variable: re.Match[str]) -> bool:
    escaped, name, default = variable.groups()
    return not escaped and default is None and not os.environ.get(name)


def _mask_truncated_values(message: str, text: str) -> str:
    """Mask variables' values that `message` has truncated, since `Secrets` matches only complete ones."""
    for name in {match[2] for match in VARIABLE.finditer(text)}:
        value = os.environ.get(name, "")
        if value[:_MIN_PREFIX_LENGTH] in message:
            for length in range(min(len(value), len(message)), _MIN_PREFIX_LENGTH, -1):
                message = message.replace(value[:length], f"${{{name}}}")
    return message
