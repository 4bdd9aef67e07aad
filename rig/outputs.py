"""Output files that the user names. Only an earlier output of the same kind is ever replaced."""

import errno
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from rig.errors import BadInput
from rig.files import write_atomically

type OutputKind = Literal[
    "run",
    "run_list",
    "gate",
    "comparison",
    "sweep",
    "stress",
    "lint",
    "calibration",
    "case_list",
    "case_export",
    "operations",
    "spreadsheet",
    "junit",
    "markdown",
    "html",
    "schema",
    "suite",
    "archive",
]

_HEAD_BYTES = 65_536
_DESCRIPTOR_PATH = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/(self|\d+)/fd/\d+")
_CASE_EXPORT_KEYS = {"scenarios", "matchers", "contexts"}


def _has_json_keys(required_keys: str, path: Path) -> bool:
    import orjson

    if not _head_matches(r"\s*\{", path):
        return False
    try:
        return set(required_keys.split()).issubset(orjson.loads(path.read_bytes()))
    except orjson.JSONDecodeError:
        return False


def _head_matches(pattern: str, path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(pattern, file.read(_HEAD_BYTES).decode(errors="replace"), re.DOTALL))


def _is_suite_schema(path: Path) -> bool:
    return _has_json_keys("$schema $defs properties", path) and all(
        marker in path.read_bytes() for marker in (b'"title": "Suite"', b'"barge_in_stop_ms"')
    )


def _is_operations_spreadsheet(path: Path) -> bool:
    from zipfile import BadZipFile, ZipFile

    try:
        with ZipFile(path) as archive, archive.open("docProps/core.xml") as properties:
            return b"<dc:title>Operations report " in properties.read(_HEAD_BYTES)
    except BadZipFile, KeyError, RuntimeError:
        return False


def _is_case_export(path: Path) -> bool:
    from rig.suite.parser import parse_yaml

    try:
        data = parse_yaml(path, path.read_text("utf-8-sig"), substitutes_variables=False).data
    except BadInput, ValueError:
        return False
    if isinstance(data, list):  # the Google shape: resources with names such as `…/evaluationCases/ID`
        return all(isinstance(item, dict) and "/evaluation" in str(item.get("name")) for item in data)
    return isinstance(data, dict) and "agent" not in data and not _CASE_EXPORT_KEYS.isdisjoint(data)


class _Format(NamedTuple):
    description: str
    matches: Callable[[Path], bool]


def _define_json_format(description: str, required_keys: str) -> _Format:
    return _Format(description, partial(_has_json_keys, required_keys))


def _define_text_format(description: str, pattern: str) -> _Format:
    return _Format(description, partial(_head_matches, pattern))


# Each signature must also match the output of earlier releases. `suite` and `archive` have none: users edit
# a suite, and an archive may be the only copy of its run.
_FORMATS: dict[OutputKind, _Format] = {
    "run": _define_json_format("JSON result of a run", "format id suite transport seed verdict calls"),
    "run_list": _define_text_format("JSON list of runs", r'\{\s*"format": ?1,\s*"runs":'),
    "gate": _define_json_format("JSON result of the gate", "format suite mode decision scenarios"),
    "comparison": _define_json_format("JSON comparison", "format runs differences scenarios"),
    "sweep": _define_json_format("JSON result of a sweep", "format points stopped not_run"),
    "stress": _define_text_format(
        "JSON result of a stress search", r'\{\s*"format": ?1,\s*"scenarios": ?\[(\]|.*"holds_at":)'
    ),
    "lint": _define_json_format("JSON lint result", "format axes highlights levels"),
    "calibration": _define_json_format("JSON calibration result", "format set model rubric groups cases"),
    "case_list": _define_json_format("JSON list of scenarios", "version name scenarios"),
    "case_export": _Format("export of scenarios", _is_case_export),
    "operations": _define_json_format("JSON operations report", "period made_at trigger project agents"),
    "spreadsheet": _Format("operations spreadsheet", _is_operations_spreadsheet),
    "junit": _define_text_format(
        "JUnit report", r'<\?xml [^>]*>\s*<testsuites name=("voicerig"|.*<property name="rig\.id")'
    ),
    "markdown": _define_text_format(
        "Markdown summary",
        r"## (Nothing to call\s*\Z|\S+ No calls were made\n\n|(❌|🛠️|⚠️|✅) `.*\nRun `[^\n]*\s*\Z)",
    ),
    "html": _define_text_format("HTML report", r"\s*<!doctype html>.*<title>[^<]* · voicerig</title>"),
    "schema": _Format("suite schema", _is_suite_schema),
}
_RESULT_KINDS: dict[str, tuple[OutputKind, ...]] = {
    ".json": ("run", "gate", "comparison"),
    ".xml": ("junit",),
    ".md": ("markdown",),
    ".html": ("html",),
}


def check_output(path: Path | None, kind: OutputKind, inputs: Iterable[Path] = ()) -> None:
    """Raise BadInput unless `path` is writable, and writing it destroys no data and none of `inputs`."""
    if path is None or is_stream(path):
        return
    target = Path(os.path.realpath(path))
    existing_path = next(candidate for candidate in (target, *target.parents) if os.path.lexists(candidate))
    if existing_path.is_dir() == (existing_path == target) or not os.access(existing_path, os.W_OK):
        raise BadInput(f"cannot write {path}. Name a file in a directory that you can write to.")
    if not target.exists():
        return
    if any(input_path.exists() and target.samefile(input_path) for input_path in inputs):
        raise BadInput(f"{path} is an input of this command, so it cannot be an output. Name another file.")
    if not target.stat().st_size or (kind == "markdown" and is_step_summary(path)):
        return
    if not (output_format := _FORMATS.get(kind)):
        raise BadInput(f"{path} exists already. Name another file, or remove it.")
    with suppress(OSError):
        if output_format.matches(target):
            return
    raise BadInput(
        f"{path} exists and is not an earlier {output_format.description} from voicerig, "
        "so it was not replaced. Name another file, or remove it."
    )


def is_result_file(path: Path) -> bool:
    """Whether `path` is a report that `rig run`, `rig gate` or `rig compare` wrote."""
    kinds = _RESULT_KINDS.get(path.suffix, ())
    with suppress(OSError):
        # The head check avoids parsing large JSON files that the rig did not write.
        if kinds and (path.suffix != ".json" or _head_matches(r'\{\s*"format"', path)):
            return any(_FORMATS[kind].matches(path) for kind in kinds)
    return False


def check_outputs(*outputs: tuple[Path | None, OutputKind], inputs: Iterable[Path] = ()) -> None:
    """As `check_output`, and no two outputs may share a file."""
    inputs, targets = list(inputs), set()
    for path, kind in outputs:
        check_output(path, kind, inputs)
        if path is None or str(path) == os.devnull:
            continue
        if (target := os.path.realpath(path)) in targets:
            raise BadInput(f"two results would be written to {path}. Give each a file of its own.")
        targets.add(target)


def is_stream(path: Path) -> bool:
    """Whether it is `-`, a device, a pipe or an open descriptor, even one that is redirected to a file."""
    if str(path) == "-" or _DESCRIPTOR_PATH.fullmatch(str(path.absolute())):
        return True
    return path.is_char_device() or path.is_fifo()


def is_step_summary(path: Path) -> bool:
    """GitHub's step summary is appended to, since other commands of the same step may have written there."""
    summary_path = os.environ.get("GITHUB_STEP_SUMMARY")
    return bool(summary_path and os.path.realpath(path) == os.path.realpath(summary_path))


def remove_output(path: Path) -> int | None:
    """Remove an earlier output that `check_output` accepted, and return its file mode for `write_output`.

    A command that is killed writes nothing, and the previous result must not be taken for its own.
    """
    if is_stream(path) or is_step_summary(path) or not path.is_file():
        return None
    mode = path.stat().st_mode
    try:
        path.resolve().unlink()
    except OSError:  # a bind mount, or a file in a read-only directory, can only be truncated
        with suppress(OSError):
            path.write_bytes(b"")
    return mode


def write_output(path: Path, content: bytes, mode: int | None = None) -> None:
    """Write to a path that `check_output` accepted: atomically, where it can be renamed. Raises OSError."""
    if str(path) == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
        return
    if is_stream(path) or is_step_summary(path):
        with path.open("ab") as file:
            file.write(content)
        return
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    try:
        write_atomically(path, content, mode)
    except OSError as error:
        if not (error.errno in (errno.EBUSY, errno.EACCES, errno.EPERM, errno.EROFS) and path.is_file()):
            raise
        path.write_bytes(content)  # a bind mount, or a file in a read-only directory
