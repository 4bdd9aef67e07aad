"""Merges a suite with the scenario files that it includes, rebasing their relative paths."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rig.errors import BadInput, suggest_name
from rig.suite.parser import MAX_CHARACTERS, Document, KeyPath, parse_yaml
from rig.suite.scenario import CallSettings, Scenario
from rig.suite.schema import Suite
from rig.text.files import read_text

_PATH_KEYS = ("audio", "replay")
_NAME_OR_PATH_KEYS = ("voice", "background", "sound")
_FUNCTION_KEYS = ("python", "before_call", "after_call")
_PATH_CONTAINER_KEYS = ("turns", "expect", "noise", "matrix", "replay")


def rebase_paths(data: Any, old: Path, new: Path, name: str = "turns") -> Any:
    """Rewrite the paths in a scenario or matcher from relative to directory `old` to relative to `new`."""
    if old == new:
        return data
    if isinstance(data, list):
        return [rebase_paths(item, old, new, name) for item in data]
    if isinstance(data, dict) and name in _PATH_CONTAINER_KEYS:
        return {key: rebase_paths(item, old, new, key) for key, item in data.items()}
    if not isinstance(data, str) or not data.strip() or data.startswith(("/", "~", "${")):
        return data
    is_path = (
        name in _PATH_KEYS
        or (name in _FUNCTION_KEYS and ".py:" in data)
        or (name in _NAME_OR_PATH_KEYS and (Path(data).suffix or "/" in data))
    )
    return os.path.relpath(old / data, new) if is_path else data


NAMED_SECTIONS = ("matchers", "contexts")
MAX_FILES = 20_000
MAX_VALUES = 2_000_000
"""The total over all files of a suite."""

_SUITE_ONLY_KEYS = Suite.model_fields.keys() - Scenario.model_fields.keys()
INHERITED_KEYS = {field.alias or name for name, field in CallSettings.model_fields.items()}
_CALLER_KEYS = {"turns", "persona", "answers", "replay"}
_FILE_SEPARATOR = "\n--- # included: {}\n"
_FILE_SEPARATOR_PATTERN = re.compile(_FILE_SEPARATOR.format('(".*")'))


def bundle_files(text: str, included: Mapping[str, str]) -> str:
    """Concatenate a suite and its included files into one text."""
    return text + "".join(
        _FILE_SEPARATOR.format(json.dumps(name)) + content for name, content in included.items()
    )


def unbundle_files(text: str) -> tuple[str, dict[str, str]]:
    suite_text, *rest = _FILE_SEPARATOR_PATTERN.split(text)
    return suite_text, dict(zip(map(json.loads, rest[::2]), rest[1::2], strict=True))


def is_single_scenario(data: Mapping[str, Any]) -> bool:
    """Whether the file is a single scenario, with its keys at the top level."""
    return not _CALLER_KEYS.isdisjoint(data) and "scenarios" not in data and "include" not in data


def extract_single_scenario(data: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the scenario of a single-scenario file."""
    scenario = {key: value for key, value in data.items() if key not in _SUITE_ONLY_KEYS and key[:2] != "x-"}
    return {"id": path.stem} | scenario


def load_included_documents(document: Document, copies: Mapping[str, str]) -> dict[str, Document]:
    """Parse the included files, keyed by relative path. Non-empty `copies` replace all files on disk."""
    included, value_count, character_count = {}, document.value_count, document.character_count
    for name in copies or list_included_files(document):
        path = document.path.parent / name
        part = included[name] = _parse_included_file(path, copies[name] if copies else read_text(path))
        value_count, character_count = (
            value_count + part.value_count,
            character_count + max(part.character_count, len(part.text)),
        )
        if value_count > MAX_VALUES or character_count > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"
            problem = f"include: with {name} the suite is over {limits}. Split it into several suites."
            raise BadInput(document.format_error(("include",), problem))
    return included


def merge_documents(document: Document, included: Mapping[str, Document]) -> dict[str, Any]:
    """Merge the data of all files, and record the source of each part in `document.parts`."""
    data = _to_suite_data(document)
    if is_single_scenario(document.data):
        document.parts["scenarios", 0] = (document, ())
    for part in included.values():
        included_data, directories = _to_suite_data(part), (part.path.parent, document.path.parent)
        document.variables |= part.variables
        document.source_texts |= part.source_texts
        scenarios = _get_section(data, "scenarios", list, document)
        for index, scenario in enumerate(_get_section(included_data, "scenarios", list, part)):
            key_path: KeyPath = () if is_single_scenario(part.data) else ("scenarios", index)
            document.parts["scenarios", len(scenarios)] = (part, key_path)
            scenarios.append(rebase_paths(scenario, *directories))
        for section in NAMED_SECTIONS:
            for name, value in _get_section(included_data, section, dict, part).items():
                value = rebase_paths(value, *directories) if section == "matchers" else value
                _add_named_entry(
                    _get_section(data, section, dict, document), (section, name), value, part, document
                )
    return data


def iter_standalone_strings(included: Mapping[str, Document]) -> Iterator[tuple[str, str]]:
    """Yield the named strings of included files' standalone-only settings, such as `agent`."""
    for part in included.values():
        for key in part.data.keys() & _SUITE_ONLY_KEYS - {"scenarios", *NAMED_SECTIONS}:
            yield from _iter_strings(key, part.data[key])


def _iter_strings(name: str, data: Any) -> Iterator[tuple[str, str]]:
    if isinstance(data, str):
        yield name, data
    else:
        for key, item in data.items() if isinstance(data, dict) else ((name, item) for item in data):
            yield from _iter_strings(key, item)


def _add_named_entry(
    entries: dict[str, Any], key_path: tuple[str, str], value: Any, part: Document, document: Document
) -> None:
    name = key_path[1]
    if name not in entries or (value and not entries[name]):  # an empty entry is only a placeholder
        entries[name], document.parts[key_path] = value, (part, key_path)
    elif value and entries[name] != value:
        problem = (
            f"{document.find_source(key_path)[0].path} has another {key_path[0][:-1]} named {name!r}. "
            "Rename one."
        )
        raise BadInput(part.format_error(key_path, problem))


def _to_suite_data(document: Document) -> dict[str, Any]:
    """Return a copy that is safe to extend. Keys that start with `x-` hold anchors and notes only."""
    data = {key: value for key, value in document.data.items() if key[:2] != "x-"}
    if is_single_scenario(data):
        scenario = extract_single_scenario(data, document.path)
        data = {key: value for key, value in data.items() if key not in scenario} | {"scenarios": [scenario]}
    if data.get("scenarios") == "":
        del data["scenarios"]
    return {key: value.copy() if isinstance(value, list | dict) else value for key, value in data.items()}


def _get_section(data: dict[str, Any], name: str, expected_type: type, document: Document) -> Any:
    if not isinstance(data.setdefault(name, expected_type()), expected_type):
        expected = "a list. Begin each item with a dash" if expected_type is list else "`name: value` pairs"
        raise BadInput(document.format_error((name,), f"{name}: this takes {expected}."))
    return data[name]


def list_included_files(document: Document) -> list[str]:
    patterns, directory = document.data.get("include", []), document.path.parent
    names_by_path: dict[Path, str] = {}
    for index, pattern in enumerate(patterns if isinstance(patterns, list) else [patterns]):
        try:
            for name in _expand_pattern(pattern, directory):
                names_by_path.setdefault((directory / name).resolve(), name)
                if len(names_by_path) > MAX_FILES:
                    raise ValueError(f"this is over {MAX_FILES:,} files. Narrow the pattern")
        except (ValueError, OSError, RuntimeError) as error:  # RuntimeError is a symlink loop
            raise BadInput(document.format_error(("include", index), f"include: {error!s:.300}.")) from error
    names_by_path.pop(document.path.resolve(), None)
    return list(names_by_path.values())


def _expand_pattern(pattern: Any, directory: Path) -> Iterator[str]:
    if not isinstance(pattern, str) or not pattern.strip() or Path(pattern).is_absolute():
        raise ValueError("this takes paths relative to the suite's directory, such as cases/*.yaml")
    if (directory / pattern).is_file():
        yield str(Path(pattern))
    elif (directory / pattern).is_dir():
        raise ValueError(f"{pattern} is a directory. Write {Path(pattern) / '*.yaml'}")
    elif files := sorted(
        str(path.relative_to(directory)) for path in directory.glob(str(pattern)) if path.is_file()
    ):
        yield from files
    else:
        with suppress(FileNotFoundError):
            (directory / pattern).stat()  # raises the errors that is_dir() and glob() suppress
        raise ValueError(f"no file matches {pattern}. Paths are relative to the suite")


def _parse_included_file(path: Path, text: str) -> Document:
    """An included file may have settings such as `agent` for running alone. The suite's apply here."""
    part = parse_yaml(path, text)
    if not isinstance(part.data, dict):
        raise BadInput(f"{path}:1: this is not a scenario file. It needs `turns:` or `scenarios:`.")
    for key in () if is_single_scenario(part.data) else part.data:
        if key == "include":
            problem = "an included file cannot include others. Name them all in the suite."
        elif key in INHERITED_KEYS:
            problem = (
                f"in an included file `{key}` would reach no scenario. Move it into each, or to the suite."
            )
        elif key not in Suite.model_fields and key[:2] != "x-":
            problem = (
                f"there is no setting named {key!r} here. "
                f"{suggest_name(key, ['scenarios', 'turns', *NAMED_SECTIONS])}"
            )
        else:
            continue
        raise BadInput(part.format_error((key,), problem))
    return part
