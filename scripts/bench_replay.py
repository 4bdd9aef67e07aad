"""Count new talk-overs when real callers are replayed to a fast agent and a slow one.

It uses the new recordings and the data set's labels. Each caller phrase is detected by energy, and located in
the original call by cross-correlation.

    uv run scripts/bench_replay.py AUDIO_FOLDER [--calls 25] [--delays 300 2000] [--home FOLDER]

The directory holds sets of two-channel calls, each with a `labels.json`. `--home` caches their analysis.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from scipy.signal import correlate

from rig.audio.clip import (
    Clip,
    Span,
    compute_power_per_ms,
    compute_presence_per_ms,
    db_to_power,
    find_runs,
    measure_level,
)
from rig.diagnostics.doctor import synthesize_replies, write_suite
from rig.diagnostics.ground_truth import ReferenceAgentConfig
from rig.record import Call, Run

RATE = 8000
REPLIES = (
    "Sure, I can look into that for you right away and tell you what we have on offer.",
    "Thanks for waiting while I went through all of the details that we keep on file.",
)
SHORTEST_MS = 80
PHRASE_GAP_MS = 200
FLOOR_GAP_MS = 500
"""An agent that pauses for less than this is still speaking."""
TURN_GAP_MS = 1500
SIMULTANEOUS_MS = 100
"""Onsets this close together are simultaneous: neither speaker can have heard the other."""


@dataclass(frozen=True)
class RealCall:
    path: Path
    agent: list[list[int]]
    """The labelled speech spans of the original agent."""


@dataclass
class OverlapCounts:
    phrases: int = 0
    as_before: int = 0
    simultaneous: list[str] = field(default_factory=list)
    talked_over: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    offset_errors_ms: list[int] = field(default_factory=list)
    label_errors_ms: list[int] = field(default_factory=list)


def load_real_calls(directory: Path) -> dict[str, RealCall]:
    calls = {}
    for path in sorted(directory.glob("*/labels.json"), reverse=True):
        labels = json.loads(path.read_text())
        for clip in labels["clips"] if labels.get("channels") == ["caller", "agent"] else ():
            worded = [segment for segment in clip.get("segments", ()) if segment["has_words"]]
            spans = [
                [segment["start_ms"], segment["end_ms"]]
                for segment in worded
                if segment["speaker"] == "agent"
            ]
            of_both = clip.get("energy_spans_ms") or clip.get("speech_ms") or {"agent": spans}
            if "caller" in of_both and all(end - start < SHORTEST_MS for start, end in of_both["caller"]):
                print(
                    f"{clip['id']} is left out: by its labels, the caller makes no sound of {SHORTEST_MS} ms."
                )
                continue
            calls[clip["id"]] = RealCall(path.absolute().with_name(clip["file"]), of_both["agent"])
    return calls


def read_channels(path: Path | str) -> list[Clip]:
    samples, rate = soundfile.read(path, dtype="float32")
    return [Clip(samples[:, channel].copy(), rate).resample(RATE) for channel in (0, 1)]


def find_sound_spans(clip: Clip, gap_ms: int) -> list[Span]:
    found = find_runs(
        compute_presence_per_ms(clip) > measure_level(compute_power_per_ms(clip)) * db_to_power(-20), gap_ms
    )
    return [span for span in found if span.end_ms - span.start_ms >= SHORTEST_MS]


def find_onset_ms(spans: list, at_ms: int, gap_ms: int) -> int | None:
    """Return the onset of the speech in progress at `at_ms`."""
    marks = np.zeros(max([at_ms, *(end for _, end in spans)]) + 1, bool)
    for start_ms, end_ms in spans:
        marks[start_ms:end_ms] = True
    return next((start for start, end in find_runs(marks, gap_ms) if start <= at_ms < end), None)


def locate_phrase(source: Clip, phrase: Clip) -> int:
    energy = correlate(np.square(source.samples), np.ones(len(phrase.samples)), "valid").clip(1e-6)
    return int((correlate(source.samples, phrase.samples, "valid") / energy**0.5).argmax()) * 1000 // RATE


def count_overlaps(call: Call, real: RealCall, counts: OverlapCounts) -> None:
    assert call.audio and call.replayed
    (caller, agent), source = read_channels(call.audio), read_channels(real.path)[0]
    replies, phrases = find_sound_spans(agent, 0), find_sound_spans(caller, PHRASE_GAP_MS)
    phrases += [  # a turn may be too soft to be found, beside the loudest
        Span(*turn.spans[0])
        for turn in call.caller_turns
        if all(abs(start - turn.span[0]) > PHRASE_GAP_MS for start, _ in phrases)
    ]
    old_ms = {
        start: locate_phrase(source, caller.slice_ms(start, min(end, start + 1000))) for start, end in phrases
    }
    for start_ms, was_ms in old_ms.items():
        counts.phrases += 1
        if (since_ms := find_onset_ms(replies, start_ms, FLOOR_GAP_MS)) is None:
            continue
        description = f"{call.scenario} at {start_ms} ms, {start_ms - since_ms} ms after the agent began"
        if find_onset_ms(real.agent, was_ms, FLOOR_GAP_MS) is not None:
            counts.as_before += 1
        else:
            (counts.simultaneous if start_ms - since_ms < SIMULTANEOUS_MS else counts.talked_over).append(
                description
            )
    asked_ms = 0
    for turn, cue in zip(call.caller_turns, call.replayed.turns, strict=False):
        if cue.interrupt_after_ms is not None:
            start_ms = min(old_ms, key=lambda ms: abs(ms - turn.span[0]))
            since_ms = next((start for start, _ in replies if start >= asked_ms), start_ms)
            counts.offset_errors_ms.append(turn.span[0] - since_ms - cue.interrupt_after_ms)
            if (labelled_ms := find_onset_ms(real.agent, old_ms[start_ms], TURN_GAP_MS)) is not None:
                counts.label_errors_ms.append(start_ms - since_ms - (old_ms[start_ms] - labelled_ms))
            if abs(error_ms := counts.offset_errors_ms[-1]) > SIMULTANEOUS_MS:
                counts.missed.append(f"{call.scenario} is {error_ms} ms off its {cue.interrupt_after_ms} ms")
        asked_ms = turn.span[1] if turn.kind == "speech" else asked_ms


def replay_calls(calls: dict[str, RealCall], scratch: Path, data_directory: Path, delay_ms: int) -> Run:
    (directory := scratch / str(delay_ms)).mkdir()
    replies = synthesize_replies(["en_US-kristin-medium"], RATE, REPLIES)
    agent_config = ReferenceAgentConfig(
        RATE, replies, delay_ms / 1000, 0.2, paced=False, bed=None, greets=True, hears_over=100
    )
    scenarios = [{"id": name, "replay": str(call.path)} for name, call in calls.items()]
    expect = [{"call_length_ms": 600_000}]
    suite = write_suite(directory, agent_config, scenarios=scenarios, end_of_turn_ms=1500, expect=expect)
    result = directory / "result.json"
    command = ["run", suite, "--no-transcribe", "--concurrency", len(calls), "--json", result]
    rig = Path(sys.executable).with_name("rig")
    subprocess.run(
        [rig, *map(str, command)],
        env=os.environ | {"RIG_HOME": str(data_directory)},
        stdout=subprocess.DEVNULL,
    )
    return Run.model_validate_json(result.read_bytes())


def format_errors(errors_ms: list[int]) -> str:
    sizes = np.abs(errors_ms or [np.nan])
    return f"median {np.median(sizes):.0f} ms, most {sizes.max():.0f} ms, in {len(errors_ms)}"


def print_report(delay_ms: int, run: Run, calls: dict[str, RealCall]) -> None:
    counts = OverlapCounts()
    for call in run.calls:
        count_overlaps(call, calls[call.scenario], counts)
    print(
        f"\nAn agent of {delay_ms} ms: "
        f"{len(run.calls)} calls, in which callers begin {counts.phrases} phrases"
    )
    print(f"  over the agent, as in the real call       {counts.as_before}")
    print(f"  over the agent, where they did not        {len(counts.talked_over)}")
    print(f"  the same, but both began within {SIMULTANEOUS_MS} ms    {len(counts.simultaneous)}")
    print(f"  interruptions, off the offset as heard    {format_errors(counts.offset_errors_ms)}")
    print(f"  interruptions, off the labels' offset     {format_errors(counts.label_errors_ms)}")
    for description in counts.talked_over + counts.simultaneous + counts.missed:
        print(f"  {description}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--calls", type=int, default=25)
    parser.add_argument("--delays", type=int, nargs="+", default=[300, 2000])
    parser.add_argument("--home", type=Path)
    options = parser.parse_args()
    calls = dict(list(load_real_calls(options.folder).items())[: options.calls])
    with TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        to_agent = partial(replay_calls, calls, Path(scratch), options.home or Path(scratch, "home"))
        for delay_ms, run in zip(options.delays, list(pool.map(to_agent, options.delays)), strict=True):
            print_report(delay_ms, run, calls)


if __name__ == "__main__":
    main()
