"""Finds the files of an import, pairs transcripts with recordings, and reads them into candidate calls."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path

import orjson

from rig.errors import BadInput
from rig.production.calls import CallLabels, build_call, compute_recording_key, has_unique_id
from rig.production.formats import TEXT_SUFFIXES, parse_json_export, parse_text
from rig.production.formats.base import ROLES
from rig.production.transcript import NotACallError, Transcript
from rig.record import Call
from rig.text.files import EXPORT_ENCODINGS, normalize_line_endings, read_text

MAX_BYTES = 200_000_000
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_JSON = re.compile(r"\s*(?:\{|\[\s*[{\[\]])")
_LINE = re.compile(r"line (\d+): ")

ParseResults = Iterator[Transcript | BadInput]


def read_export(path: Path) -> ParseResults:
    """Yield each call in the file, or the error for that call or for the whole file."""
    try:
        text = normalize_line_endings(
            read_text(path, "Name a file that you can read.", MAX_BYTES, EXPORT_ENCODINGS)
        )
    except BadInput as error:
        yield error
        return
    try:
        for result in _parse_export(path, text):
            yield _add_error_location(result, path) if isinstance(result, BadInput) else result
    except BadInput as error:
        yield _add_error_location(error, path)


def _parse_export(path: Path, text: str) -> ParseResults:
    if not text or text.isspace():
        raise BadInput("it is empty. Export the call again.")
    if _JSON.match(text) or path.suffix.lower() in JSON_SUFFIXES:
        return _parse_json(text)
    return parse_text(text, path.suffix.lower())


def _parse_json(text: str) -> ParseResults:
    try:
        return parse_json_export(orjson.loads(text))
    except orjson.JSONDecodeError as error:
        lines = text.split("\n")
        if not any(line[:1] in ("{", "[") and _is_json(line) for line in lines[:20]):
            raise _create_json_error(error, error.lineno) from None
        return _parse_json_lines(lines)


def _parse_json_lines(lines: list[str]) -> ParseResults:
    """Parse JSON Lines in which each line is a call, or all lines are the turns of one call."""
    turns: list[object] = []
    for number, line in enumerate(lines, 1):
        try:
            data = orjson.loads(line) if line.strip() else None
        except orjson.JSONDecodeError as error:
            if turns:
                raise _create_json_error(error, number) from None
            yield _create_json_error(error, number)
            continue
        if isinstance(data, dict) and data.keys() & {"speaker", "role", "tool"}:
            turns.append(data)
        elif data is not None:
            for result in parse_json_export(data):
                yield type(result)(f"line {number}: {result}") if isinstance(result, BadInput) else result
    if turns:
        yield from parse_json_export(turns)


def _is_json(line: str) -> bool:
    try:
        orjson.loads(line)
    except orjson.JSONDecodeError:
        return False
    return True


def _create_json_error(error: orjson.JSONDecodeError, line: int) -> BadInput:
    return BadInput(f"line {line}: this is not valid JSON ({error.msg}). Correct it, or export it again.")


def _add_error_location(error: BadInput, path: Path) -> BadInput:
    line = _LINE.match(str(error))
    return type(error)(f"{path}:{line[1]}: {str(error)[line.end() :]}" if line else f"{path}: {error}")


AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".mp4", ".aac", ".webm", ".mka"),
    *(".aif", ".aiff", ".au", ".amr", ".wma", ".caf", ".sph", ".gsm"),
)

_SPEAKER_SUFFIX = re.compile(rf"(?:(.*)[-_. ])?({'|'.join(ROLES)})")
_CONTENT_SUFFIX = re.compile(r"[-_. ](?:transcript|recording|audio|stereo|mono|multi_?channel|dual)$")

CallName = tuple[Path, str]
"""A directory, and a call's name in that directory."""


@dataclass(frozen=True)
class AudioFiles:
    path: Path
    """The recording of both speakers, or of the caller if `agent_path` is set."""
    agent_path: Path | None
    name: str


class ImportFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.errors: list[BadInput] = []
        by_real_path = {os.path.realpath(path): path for root in paths for path in self._expand_path(root)}
        self.transcripts = [
            path for path in by_real_path.values() if path.suffix.lower() not in AUDIO_SUFFIXES
        ]
        self._unclaimed: dict[str, list[AudioFiles]] = defaultdict(list)
        for audio in _pair_recordings(
            [path for path in by_real_path.values() if path.suffix.lower() in AUDIO_SUFFIXES]
        ):
            self._unclaimed[_normalize_stem(audio.name)].append(audio)
        self._count_by_name = Counter(_normalize_stem(path.stem) for path in self.transcripts)
        self._count_by_directory = Counter(path.parent for path in self.transcripts)
        self.total_count = len(self.transcripts) + sum(map(len, self._unclaimed.values()))

    def claim_recording(
        self, transcript: Path, vendor_id: str | None, *, is_only_call: bool
    ) -> AudioFiles | None:
        """Take the recording named after `vendor_id`, or after the transcript file if that has one call."""
        if not self._unclaimed:
            return None
        file_names = [_normalize_stem(transcript.stem)] if is_only_call else []
        if is_only_call and self._count_by_directory[transcript.parent] == 1:
            file_names.append(_normalize_stem(transcript.parent.resolve().name))
        for name in (*file_names, *([vendor_id.lower()] if vendor_id else [])):
            matches = self._unclaimed.get(name, [])
            siblings = [
                audio for audio in matches if audio.path.parent.resolve() == transcript.parent.resolve()
            ]
            is_unambiguous = len(matches) == 1 and self._count_by_name[name] <= 1
            if audio := next(iter(siblings or matches * is_unambiguous), None):
                matches.remove(audio)
                return audio
        return None

    def get_unclaimed_recordings(self) -> list[AudioFiles]:
        return [audio for recordings in self._unclaimed.values() for audio in recordings]

    def _expand_path(self, path: Path) -> Iterator[Path]:
        """Yield `path`, or the files under it except hidden files and unsupported suffixes."""
        if path.is_file():
            yield path
        elif not path.is_dir():
            cause = "this is not a plain file" if path.exists() else "there is no such file or folder"
            self.errors.append(BadInput(f"{path}: {cause}. Check the path."))
        elif paths := list(self._walk_directory(path)):
            yield from paths
        else:
            self.errors.append(BadInput(f"{path}: it holds no recording or transcript. Check the path."))

    def _walk_directory(self, top: Path) -> Iterator[Path]:
        def record_error(error: OSError) -> None:
            self.errors.append(BadInput(f"{error.filename}: {error.strerror}. Check its permissions."))

        for directory, subdirectories, names in os.walk(top, onerror=record_error):
            subdirectories[:] = sorted(name for name in subdirectories if name[0] != ".")
            for path in (Path(directory, name) for name in sorted(names) if name[0] != "."):
                if (
                    path.suffix.lower() in (*AUDIO_SUFFIXES, *JSON_SUFFIXES, *TEXT_SUFFIXES)
                    and path.is_file()
                ):
                    yield path


def _normalize_stem(stem: str) -> str:
    return _CONTENT_SUFFIX.sub("", stem.lower())


def _pair_recordings(paths: list[Path]) -> Iterator[AudioFiles]:
    """`x-caller.wav` and `x-agent.wav` are one call. So are `x/caller.wav` and `x/agent.wav`."""
    sides: dict[CallName, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        if side := _SPEAKER_SUFFIX.fullmatch(path.stem.lower()):
            sides[path.parent, path.stem[: len(side[1] or "")]].setdefault(ROLES[side[2]], path)
    pairs = {name: pair for name, pair in sides.items() if len(pair) == 2}
    for (directory, name), pair in pairs.items():
        yield AudioFiles(pair["caller"], pair["agent"], name or directory.resolve().name)
    paired_paths = {path for pair in pairs.values() for path in pair.values()}
    yield from (AudioFiles(path, None, path.stem) for path in paths if path not in paired_paths)


@dataclass
class ImportCandidate:
    call: Call
    """Built from the transcript. It has no turns if there is only a recording."""
    audio: AudioFiles | None = None
    identifying_path: Path | None = None
    """The source file, if the call has no unique id."""


@dataclass
class CandidateReader:
    files: ImportFiles
    labels: CallLabels
    files_read: int = 0
    skipped: list[NotACallError] = field(default_factory=list)

    def __iter__(self) -> Iterator[ImportCandidate]:
        """File errors are appended to `files.errors`, not raised."""
        for path in self.files.transcripts:
            yield from self._read_candidates(path)
            self.files_read += 1
        for audio in self.files.get_unclaimed_recordings():
            if key := self._compute_recording_key(audio):
                yield self._create_candidate(Transcript("audio", key=key), audio.name, audio.path, audio, key)
            self.files_read += 1

    def _read_candidates(self, path: Path) -> Iterator[ImportCandidate]:
        results = read_export(path)
        is_only_call = len(first := list(islice(results, 2))) == 1
        for number, result in enumerate(chain(first, results), 1):
            if isinstance(result, NotACallError):
                self.skipped.append(result)
            elif isinstance(result, BadInput):
                self.files.errors.append(result)
            else:
                audio = self.files.claim_recording(path, result.vendor_id, is_only_call=is_only_call)
                key = self._compute_recording_key(audio) if audio else None
                self.files_read += bool(audio)
                if result.is_call or key:
                    yield self._create_candidate(
                        result, path.stem if is_only_call else f"{path.stem}-{number}", path, audio, key
                    )
                else:
                    fix = "Export it with its transcript, or import its recording with it."
                    self.files.errors.append(BadInput(f"{path}: call {number} has no turns. {fix}"))

    def _create_candidate(
        self, transcript: Transcript, name: str, path: Path, audio: AudioFiles | None, key: str | None
    ) -> ImportCandidate:
        call = build_call(
            transcript, self.labels, name, path.name, _get_modified_time(path), has_recording=bool(key)
        )
        assert call.origin
        call.origin.recording_key = key
        return ImportCandidate(call, audio if key else None, None if has_unique_id(transcript) else path)

    def _compute_recording_key(self, audio: AudioFiles) -> str | None:
        try:
            return compute_recording_key(filter(None, (audio.path, audio.agent_path)))
        except BadInput as error:
            self.files.errors.append(error)
            return None


def _get_modified_time(path: Path) -> datetime:
    now = datetime.now(UTC)
    try:
        return min(now, datetime.fromtimestamp(path.stat().st_mtime, UTC))
    except OSError:  # the file was moved after it was read
        return now
