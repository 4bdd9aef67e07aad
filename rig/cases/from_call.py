"""Converts a production call to an editable scenario, and saves the caller's audio next to the suite."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any, Literal

import soundfile

from rig.audio.clip import Clip
from rig.cases.editor import SuiteEditor
from rig.cases.files import Changes, Data, EditableFile, Notes
from rig.errors import BadInput, RigError
from rig.files import write_atomically
from rig.record import Call
from rig.replay.excerpts import extract_caller_part
from rig.suite.includes import rebase_paths
from rig.suite.writer import VerbatimItem, emit_block, emit_flow, escape_variables

IGNORED_DIRECTORY, COMMITTED_DIRECTORY = "real-calls", "clips"


class CallerAudioWriter:
    """The `add_` methods return paths relative to the suite. No file exists until `write_files`."""

    def __init__(self, suite_directory: Path, call_id: str, *, is_ignored: bool) -> None:
        self._suite_directory, self._is_ignored = suite_directory, is_ignored
        self.directory = (
            suite_directory / (IGNORED_DIRECTORY if is_ignored else COMMITTED_DIRECTORY) / call_id
        )
        self.files: dict[Path, bytes] = {}

    def add_clip(self, clip: Clip) -> str:
        flac = BytesIO()
        soundfile.write(flac, clip.samples.clip(-1, 1), clip.rate, format="FLAC", subtype="PCM_16")
        return self._add_file(f"turn-{len(self.files) + 1:02}", flac.getvalue())

    def add_recording(self, recording: Path) -> str:
        return self._add_file("call", recording.read_bytes())

    @contextmanager
    def write_files(self) -> Iterator[None]:
        """Write the files, and remove the new ones again if the block raises."""
        new_paths = [path for path in self.files if not path.exists()]
        try:
            self._write_paths(new_paths)
            yield
        except BaseException:
            with suppress(OSError):
                for path in new_paths:
                    path.unlink(missing_ok=True)
                self.directory.rmdir()
            raise

    def _add_file(self, name: str, content: bytes) -> str:
        """Reuse an existing file only if its content is identical: another scenario may have edited it."""
        path, number = self.directory / f"{name}.flac", 1
        while path.exists() and path.read_bytes() != content:
            path = self.directory / f"{name}-{(number := number + 1)}.flac"
        self.files[path] = content
        return os.path.relpath(path, self._suite_directory)

    def _write_paths(self, paths: list[Path]) -> None:
        try:
            for path in paths:
                self.directory.mkdir(parents=True, exist_ok=True)
                if self._is_ignored and not (ignore := self.directory.parent / ".gitignore").exists():
                    ignore.write_text("# The voices of real callers.\n*\n")
                write_atomically(path, self.files[path])
        except OSError as error:
            raise RigError(
                f"could not write in {self.directory}: {error.strerror}. Nothing was added."
            ) from error


Mode = Literal["clips", "replay", "text"]

_MINIMAL_EXPECTATION = {"no_finding": "no_reply"}


def from_call(
    call: Call,
    into: Path | None,
    version: str | None = None,
    *,
    mode: Mode | None = None,
    id: str | None = None,
    context: Sequence[str | Mapping[str, str]] = (),
    expect: Sequence[Any] = (),
    tags: Sequence[str] = (),
    file: Path | None = None,
    commit_audio: bool = False,
) -> Changes:
    """Add the scenario to the suite `into`, or write it to a new `file`, which the suite then includes.

    By default, a call with a recording gets one clip per turn, in a directory that git ignores unless
    `commit_audio` is set. `context` and `expect` are raw suite data. An answer that a review marked wrong
    becomes a `never_repeat` expectation.
    """
    if not (path := into or file):
        raise BadInput("no destination is given. Name a suite with --suite, or a new file with --output.")
    if file and file.exists():
        raise BadInput(f"{file} exists already. Name another file.")
    suite, notes = SuiteEditor(path, version, initial_data={}), Notes()
    mode = _select_mode(call, mode, suite)
    name = id or (file.stem if file else "-".join(["call", *call.id.split("-")[-2:]]))
    audio = CallerAudioWriter(suite.directory, call.id, is_ignored=not commit_audio)
    transcripts: dict[str, str] = {}
    settings = {
        "tags": list(tags),
        "language": call.language != suite.main_file.suite_settings.get("language", "en") and call.language,
        "context": list(context) if len(context) != 1 else context[0],
    }
    scenario: Data = {"id": escape_variables(name), "source": {"call": call.id}}
    scenario |= {key: value for key, value in settings.items() if value}
    expect = list(expect)
    if mode == "replay":
        scenario["replay"] = (
            audio.add_recording(Path(call.audio or "")) if commit_audio else {"call": call.id}
        )
        expect += [{"never_repeat": escape_variables(text)} for text in _get_wrong_answers(call).values()]
    else:
        scenario["turns"] = escape_variables(
            list(_build_steps(call, audio if mode == "clips" else None, suite, transcripts))
        )
    if not (
        expect or (_get_wrong_answers(call) and "never_repeat" in repr(scenario)) or suite.has_suite_checks
    ):
        expect = [_MINIMAL_EXPECTATION]
        notes.add(
            "It only expects a reply to each turn. Say what else, with --expect or under `expect`", name
        )
    scenario |= {"expect": expect} if expect else {}
    if call.context and not context:
        notes.add("Left out, unless given with --context, are the call's variables", ", ".join(call.context))
    _insert_scenario(scenario, transcripts, suite, file)
    changes = Changes(suite.save(dry_run=True), added=[name])
    with audio.write_files():
        changes.version = suite.save()
    if audio.files:
        git_status = (
            "to be committed" if commit_audio else "which git ignores, so that other checkouts lack it"
        )
        notes.add(f"The caller's audio is in a directory {git_status}", str(audio.directory))
    elif mode == "replay":
        notes.add("Without --commit-audio, it plays from this store, which other checkouts lack", name)
    changes.notes = notes.format_lines()
    return changes


def _select_mode(call: Call, mode: Mode | None, suite: SuiteEditor) -> Mode:
    if call.origin and call.origin.forgotten:
        raise BadInput(f"call {call.id} has been forgotten, so its words are gone. Name another.")
    if mode in ("clips", "replay") and not call.audio:
        raise BadInput(f"call {call.id} has no recording. Make it a scenario with `--as text`.")
    return mode or ("clips" if call.audio and _get_agent_setting(suite, "transport") != "chat" else "text")


def _get_agent_setting(suite: SuiteEditor, name: str) -> Any:
    return agent.get(name) if isinstance(agent := suite.main_file.suite_settings.get("agent"), dict) else None


def _get_wrong_answers(call: Call) -> dict[int, str]:
    texts = {
        answer.turn: call.turns[answer.turn].text for answer in (call.review.wrong if call.review else ())
    }
    return {index: text for index, text in texts.items() if text}


def _build_steps(
    call: Call, audio: CallerAudioWriter | None, suite: SuiteEditor, transcripts: dict[str, str]
) -> Iterator[Data]:
    """Fills `transcripts` with the text of each clip, by path."""
    is_timed = bool(call.audio) and _get_agent_setting(suite, "transport") != "chat"
    part = extract_caller_part(call.turns, "retimed", Path(call.audio or "") if is_timed or audio else None)
    cues = {cue.old_turn: (cue_index, cue) for cue_index, cue in enumerate(part.cues)}
    steps: dict[int, Data] = {}
    for index, turn in enumerate(call.turns):
        if turn.speaker == "caller" and turn.kind == "dtmf" and turn.text:
            steps[index] = {"dtmf": turn.text}
        elif index in cues and (audio or re.search(r"[^\W_]", turn.text or "")):
            cue_index, cue = cues[index]
            if turn.kind == "backchannel" and not is_timed:
                continue
            steps[index] = (
                {"audio": audio.add_clip(part.excerpts[cue_index].clip)} if audio else {"say": turn.text}
            )
            transcripts |= {steps[index]["audio"]: turn.text} if audio and turn.text else {}
            if len(steps) > 1 or _get_agent_setting(suite, "greeting") != "none":
                steps[index] |= cue.model_dump(
                    include={"interrupt_after_ms", "backchannel_after_ms"}, exclude_none=True
                )
            steps[index] |= {"reply": "optional"} if cue.reply == "optional" and turn.kind == "speech" else {}
    if not steps:
        reason = "says nothing" if audio else "has no words on record"
        raise BadInput(f"the caller of {call.id} {reason}, so there is no turn to make. Name another call.")
    _add_replies(call, steps)
    yield from steps.values()


def _add_replies(call: Call, steps: dict[int, Data]) -> None:
    """Record each agent reply as `example_response`, or as `never_repeat` if it was marked wrong."""
    wrong_answers, step = _get_wrong_answers(call), None
    for index, turn in enumerate(call.turns):
        if index in steps and turn.kind != "backchannel":
            step = steps[index]
        elif step is not None and index in wrong_answers:
            step.setdefault("expect", []).append({"never_repeat": wrong_answers[index]})
        elif step is not None and turn.speaker == "agent" and turn.text:
            step["example_response"] = f"{step.get('example_response', '')} {turn.text}".strip()


def _insert_scenario(
    scenario: Data, transcripts: dict[str, str], suite: SuiteEditor, file: Path | None
) -> None:
    directory = file.parent if file else suite.directory
    comments = {
        f"audio: {emit_flow(rebase_paths(path, suite.directory, directory, 'audio'))}": (
            f"  # {emit_flow(text, quoted=True)}"
        )
        for path, text in transcripts.items()
    }
    item = VerbatimItem(rebase_paths(scenario, suite.directory, directory))
    lines = emit_block([dict(item)] if not file else dict(item)).split("\n")
    item.text = "\n".join(line + comments.get(line.lstrip(" -"), "") for line in lines)
    if not file:
        suite.add_scenario(item)
    elif file == suite.path:
        suite.main_file = EditableFile.from_text(file, item.text)
    else:
        suite.include_file(EditableFile.from_text(file, item.text))
