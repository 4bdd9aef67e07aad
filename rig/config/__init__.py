"""Finds, parses and validates the project's `rig.toml`."""

import re
import tomllib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import ErrorDetails

from rig.config.quality import (
    CASE_INSENSITIVE,
    ONE_OR_MORE,
    ProjectSettings,
    QualitySettings,
    ReportSettings,
    Section,
)
from rig.config.watch import AlarmSettings, AlertSettings, DriftSettings, MailSettings, WatchSettings
from rig.errors import BadInput
from rig.text.files import normalize_line_endings, read_text

FILE_NAME = "rig.toml"
MAX_BYTES = 200_000

_MAX_PROBLEMS = 10
_MAX_VALUE_LINES = 20
"""Per multi-line value, in lines that resemble statements. Beyond it, an error may name a later line."""
_STATEMENT = re.compile(r"""(?m)^[ \t]*(?:\[|[\w"'. -]+=)""")

GateMode = Literal["off", "warn", "block"]
PiiKind = Literal["cards", "phones", "emails"]


class GateSettings(Section):
    mode: Annotated[GateMode, CASE_INSENSITIVE] = "block"
    """The effect of a failed run on the deploy."""


class StoreSettings(Section):
    url: str | None = None
    """The URL of a PostgreSQL database for results. It may contain `${NAME}`."""


class PrivacySettings(Section):
    redact: Annotated[list[Annotated[PiiKind, CASE_INSENSITIVE]], ONE_OR_MORE] = ["cards"]
    """The kinds of personal data removed from a production call before it is stored."""
    retention_days: Annotated[int, Field(strict=True, ge=1, le=36_500)] | None = None
    """A production call is erased this many days after it was made."""


class Settings(Section):
    gate: GateSettings = GateSettings()
    store: StoreSettings = StoreSettings()
    privacy: PrivacySettings = PrivacySettings()
    project: ProjectSettings = ProjectSettings()
    quality: QualitySettings = QualitySettings()
    report: ReportSettings = ReportSettings()
    watch: WatchSettings = WatchSettings()
    alarms: AlarmSettings = AlarmSettings()
    drift: DriftSettings = DriftSettings()
    alerts: AlertSettings = AlertSettings()
    mail: MailSettings = MailSettings()


def find_settings(directory: Path | None = None) -> Path | None:
    """Search `directory` and its parents up to the git root. A file above that may be another user's."""
    directory = (directory or Path.cwd()).absolute()
    ancestors = [directory, *directory.parents]
    git_root_index = next(
        (index for index, ancestor in enumerate(ancestors) if (ancestor / ".git").exists()), 0
    )
    return next(
        (
            ancestor / FILE_NAME
            for ancestor in ancestors[: git_root_index + 1]
            if (ancestor / FILE_NAME).exists()
        ),
        None,
    )


def read_settings(path: Path | None) -> Settings:
    """Return the defaults if `path` is None."""
    if not path:
        return Settings()
    text = normalize_line_endings(read_text(path, "Make it a file that you can read.", MAX_BYTES))
    try:
        return Settings.model_validate(tomllib.loads(text), context={"folder": path.parent})
    except tomllib.TOMLDecodeError as error:
        fix = 'Write each setting once, with text in straight quotes, as in mode = "warn".'
        raise BadInput(f"{path}: this is not valid TOML: {error}. {fix}") from None
    except ValidationError as error:
        problems = (
            f"{path}:{_find_error_line(error_details, text)}: {_format_error(error_details)}"
            for error_details in error.errors()
        )
        raise BadInput("\n".join(islice(problems, _MAX_PROBLEMS))) from None
    except RecursionError, ValueError:
        raise BadInput(f"{path}: a value is far too deep or too long for any setting. Remove it.") from None


def _format_error(error: ErrorDetails) -> str:
    """The message never includes the value, which may be a password."""
    name = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "missing":
        return f"{name} is missing. Add it."
    if error["type"] != "extra_forbidden" and not (
        error["type"] == "model_type" and name not in _list_table_arrays()
    ):
        cause = error["msg"].removeprefix("Input ").removeprefix("Value error, ").rstrip(".")
        fix = f" Begin each with a line `[[{name}]]`." if name in _list_table_arrays() else ""
        return f"{name}: {cause}.{fix}"
    settings_by_name = {f"{header.strip('[]')}.{key}": (header, key) for header, key in _iter_keys(Settings)}
    if isinstance(error["input"], dict) and (
        matches := get_close_matches(f"[{name.lower()}]", _list_table_headers(), n=1)
    ):
        return f"there is no section named `[{name}]`. Did you mean `{matches[0]}`?"
    misplaced = [
        dotted_name
        for dotted_name, (_, key) in settings_by_name.items()
        if key == str(error["loc"][-1]).lower()
    ]
    header, key = settings_by_name[
        get_close_matches(name.lower(), misplaced or settings_by_name, n=1, cutoff=0)[0]
    ]
    return f"there is no setting named {name!r}. Did you mean `{key}`, under a line `{header}`?"


def _list_table_headers() -> set[str]:
    return {header for header, _ in _iter_keys(Settings)}


def _list_table_arrays() -> set[str]:
    """Return the names of the arrays of tables."""
    return {header.strip("[]") for header, _ in _iter_keys(Settings) if header.startswith("[[")}


def _iter_keys(annotation: Any, name: str = "", is_array: bool = False) -> Iterator[tuple[str, str]]:
    """Yield the table header and the key of every setting in `annotation`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for key, field in annotation.model_fields.items():
            key = field.alias or key
            nested_keys = list(_iter_keys(field.annotation, f"{name}.{key}".lstrip(".")))
            yield from nested_keys or [(f"[[{name}]]" if is_array else f"[{name}]", key)]
    for argument in get_args(annotation):
        inner_name = f"{name}.NAME" if get_origin(annotation) is dict else name
        yield from _iter_keys(argument, inner_name, is_array or get_origin(annotation) in (list, tuple))


def _find_error_line(error: ErrorDetails, text: str) -> int:
    """tomllib keeps no positions, so bisect for the shortest prefix of `text` that has the error's key."""
    starts = [0, *(match.start() for match in _STATEMENT.finditer(text)), len(text)]

    def measure_prefix_depth(index: int) -> int:
        for end in starts[index : max(0, index - _MAX_VALUE_LINES) : -1]:
            with suppress(tomllib.TOMLDecodeError):  # the prefix ends inside a multi-line value
                return _measure_depth(error["loc"], tomllib.loads(text[:end]))
        return 0

    end_index = bisect_left(
        range(len(starts)), measure_prefix_depth(len(starts) - 1), key=measure_prefix_depth
    )
    return text.count("\n", 0, starts[max(0, end_index - 1)]) + 1


def _measure_depth(key_path: Sequence[str | int], values: Any) -> int:
    """Return how many components of `key_path` exist in `values`."""
    for depth, part in enumerate(key_path):
        if not isinstance(values, dict | list) or part not in (
            values if isinstance(values, dict) else range(len(values))
        ):
            return depth
        values = values[part]  # type: ignore[index]
    return len(key_path)
