"""Reads users' text files, and CSV as spreadsheets save it: any common delimiter, optional title rows."""

import csv
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rig.errors import BadInput

MAX_BYTES = 10_000_000

UNICODE_ENCODINGS = ("utf_16", "utf_8")
"""UTF-16 requires a byte order mark."""
EXPORT_ENCODINGS = (*UNICODE_ENCODINGS, "cp1252")
"""Adds the Windows spreadsheet encoding. Almost any bytes decode as cp1252, so do not use this for files
that the rig hashes or writes back."""

_MAX_NAME_BYTES, _MAX_PATH_BYTES = 255, 4000
_BINARY_PROBE_LENGTH = 8000
"""A NUL this early marks a file that is not text, as it does for git."""


def read_text(
    path: Path,
    missing_hint: str = "Check the path.",
    max_bytes: int = MAX_BYTES,
    encodings: tuple[str, ...] = UNICODE_ENCODINGS,
) -> str:
    """Return the text with its line endings unchanged and no byte order mark. Raises BadInput."""
    from charset_normalizer import from_bytes

    try:
        with path.open("rb") as file:  # a pipe has no size
            if (
                os.fstat(file.fileno()).st_size > max_bytes
                or len(raw := file.read(max_bytes + 1)) > max_bytes
            ):
                limit = f"{max_bytes / 10**6:g} MB"
                raise BadInput(f"{path}: the file is over {limit}. Shorten it, or split it.")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}. {missing_hint}") from error
    # Rank by `encodings`: by the library's own ranking, valid UTF-8 with a € can lose to cp1252.
    decodings = from_bytes(raw, 1, 16, math.inf, list(encodings), preemptive_behaviour=False)
    decoding = min(decodings, key=lambda candidate: encodings.index(candidate.encoding), default=None)
    if decoding is None or "\0" in str(decoding)[:_BINARY_PROBE_LENGTH]:
        line_number = (
            raw.decode(errors="replace").replace("\0", "\ufffd").partition("\ufffd")[0].count("\n") + 1
        )
        raise BadInput(f"{path}:{line_number}: this is not UTF-8 text. Save the file as UTF-8 text.")
    return str(decoding).removeprefix("\ufeff")


def read_prose(path: Path) -> str:
    """Read a prompt or a document that a suite names, normalizing line endings across git checkouts."""
    return normalize_line_endings(read_text(path, "Paths are relative to the file that names them."))


def resolve_path(directory: str | Path, raw_path: Path) -> Path:
    """Resolve a path against `directory`. Raises ValueError if the result is not a valid path."""
    try:
        path = Path(directory, raw_path.expanduser())
    except RuntimeError:
        prefix = raw_path.parts[0]
        raise ValueError(f"{prefix:.40} is not a known user's home directory. For yours, use ~/") from None
    raw = bytes(path)
    if b"\0" in raw or len(raw) > _MAX_PATH_BYTES or max(map(len, raw.split(b"/"))) > _MAX_NAME_BYTES:
        raise ValueError(
            f"this cannot be a file's path: it has a NUL, a component over {_MAX_NAME_BYTES} bytes, or over "
            f"{_MAX_PATH_BYTES} bytes in total. Put the text in a file, and name that file"
        )
    return path


def normalize_line_endings(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


_LINE = re.compile(r".*\n|.+")
_MAX_TITLE_LINES = 20
_MAX_HEADER_LENGTH = 10_000


class CsvError(Exception):
    def __init__(self, line: int, message: str) -> None:
        self.line, self.message = line, message


@dataclass(frozen=True)
class CsvTable:
    text: str
    delimiter: str
    header_line: int
    header: list[str]

    def iter_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the first line number and the cells of each row. Raises CsvError."""
        lines = (line[0] for line in islice(_LINE.finditer(self.text), self.header_line, None))
        reader = csv.reader(lines, delimiter=self.delimiter, strict=True, skipinitialspace=True)
        line = self.header_line + 1
        try:
            for cells in reader:
                yield line, cells
                line = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise CsvError(line, f"this is not valid CSV ({error}). Check its double quotes.") from error

    def describe_overflow(self, cells: list[str]) -> str | None:
        """Return an error message if `cells` has content beyond the header's columns."""
        if not any(map(str.strip, cells[len(self.header) :])):
            return None
        fix = f"Put text that contains a {self.delimiter!r} in double quotes."
        return f"this row has more cells than the header. {fix}"


def find_table(text: str, is_header: Callable[[list[str]], bool]) -> CsvTable | None:
    """Find the header row, which determines the delimiter. `text` must have LF line endings."""
    for line_number, line in enumerate(islice(_LINE.finditer(text), _MAX_TITLE_LINES), 1):
        line_prefix = line[0][:_MAX_HEADER_LENGTH]
        for delimiter in (candidate for candidate in ",;\t|" if candidate in line_prefix):
            if is_header(
                cells := next(csv.reader([line_prefix], delimiter=delimiter, skipinitialspace=True))
            ):
                return CsvTable(text, delimiter, line_number, cells)
    return None
