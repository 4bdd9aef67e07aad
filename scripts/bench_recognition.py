"""Compares the rig's recognizer with stock faster-whisper, on the same model, threads and replies.

    python scripts/bench_recognition.py [--calls FOLDER]

FOLDER holds two-channel recordings (caller first) and a labels.json of the form
{"clips": [{"file", "segments": [{"speaker", "start_ms", "end_ms", "text", "has_words"}]}]}.
"""

import argparse
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jiwer
import numpy as np
import soundfile
from faster_whisper import WhisperModel

from rig.audio.clip import Clip
from rig.audio.codecs import MULAW
from rig.speech.asr import Recognizer
from rig.speech.segmentation import find_speech
from rig.speech.tts import synthesize
from rig.speech.voices import SHORT_NAMES
from rig.speech.whisper_models import DEFAULT_WHISPER, locate_whisper
from rig.text.matching import to_spoken_form

MARGIN_MS = 200
MAX_PAUSE_MS = 2000
REPLIES_PER_CALL = 8
RIG_BATCHED = "rig, call by call"
RIG_UNBATCHED = "rig, reply by reply"
STOCK_FULL_TRACK, RIG_FULL_TRACK = "stock, whole + VAD", "rig, whole"
CALLER_TURN_S = 3

Engine = Callable[[list[Clip]], list[str | None]]
Segment = dict[str, Any]
Result = tuple[float, float]
"""CPU seconds, and the word error rate."""


class Reply(NamedTuple):
    clip: Clip
    text: str


def apply_telephone_channel(speech: Clip) -> Clip:
    samples = np.pad(speech.resample(8000).samples / 2, MARGIN_MS * 8)
    return Clip.from_pcm16(MULAW.decode(MULAW.encode(Clip(samples, 8000).to_pcm16())), 8000)


def generate_synthetic_calls(rounds: int) -> Iterator[list[Reply]]:
    """Each round synthesizes every line once, with a different voice from the previous round."""
    lines = Path(__file__).with_name("agent_replies.txt").read_text().splitlines()
    voices = list(SHORT_NAMES.values())
    for round_index in range(rounds):
        replies = [
            Reply(
                apply_telephone_channel(synthesize(text, voices[(index + round_index) % len(voices)])), text
            )
            for index, text in enumerate(lines)
        ]
        for first in range(0, len(replies), REPLIES_PER_CALL):
            yield replies[first : first + REPLIES_PER_CALL]


def load_recorded_calls(directory: Path) -> Iterator[list[Reply]]:
    """Each side of a call counts as a call, since the rig transcribes only the agent's."""
    for call in json.loads((directory / "labels.json").read_bytes())["clips"]:
        channels, rate = soundfile.read(directory / call["file"], dtype="float32")
        for channel, speaker in enumerate(("caller", "agent")):
            track = Clip(channels[:, channel].copy(), rate)
            yield [
                Reply(
                    track.slice_ms(turn[0]["start_ms"] - MARGIN_MS, turn[-1]["end_ms"] + MARGIN_MS),
                    re.sub(r"\[.*?\]|<.*?>", " ", " ".join(segment["text"] for segment in turn)),
                )
                for turn in group_turns(call["segments"])
                if turn[0]["speaker"] == speaker
            ]


def group_turns(segments: list[Segment]) -> list[list[Segment]]:
    groups: list[list[Segment]] = []
    for segment in sorted(
        (entry for entry in segments if entry["has_words"]), key=lambda entry: entry["start_ms"]
    ):
        last = groups[-1][-1] if groups else None
        if (
            not last
            or last["speaker"] != segment["speaker"]
            or segment["start_ms"] - last["end_ms"] > MAX_PAUSE_MS
        ):
            groups.append([])
        groups[-1].append(segment)
    return groups


def load_engines(directory: Path, threads: int) -> dict[str, Engine]:
    recognizer = Recognizer(directory, threads=threads)
    model = WhisperModel(str(directory), device="cpu", compute_type="int8", cpu_threads=threads)

    def transcribe_stock(clip: Clip, **options: int) -> str:
        # Both get the language: detection would cost faster-whisper a second encoder pass.
        segments, _ = model.transcribe(clip.resample(16000).samples, language="en", **options)
        return "".join(segment.text for segment in segments)

    def build_full_track(clips: list[Clip]) -> Clip:
        silence_samples = CALLER_TURN_S * clips[0].rate
        return Clip(
            np.concatenate([np.pad(clip.samples, (silence_samples, 0)) for clip in clips]), clips[0].rate
        )

    def transcribe_full_track(clips: list[Clip]) -> list[str | None]:
        find_speech(
            build_full_track(clips)
        )  # included for its cost, since a call's replies are segmented this way
        return recognizer.transcribe(clips, "en")

    return {
        STOCK_FULL_TRACK: lambda clips: [transcribe_stock(build_full_track(clips), vad_filter=True)],
        RIG_FULL_TRACK: transcribe_full_track,
        "stock": lambda clips: [transcribe_stock(clip) for clip in clips],
        "stock, beam_size=1": lambda clips: [transcribe_stock(clip, beam_size=1) for clip in clips],
        RIG_UNBATCHED: lambda clips: [recognizer.transcribe([clip], "en")[0] for clip in clips],
        RIG_BATCHED: lambda clips: recognizer.transcribe(clips, "en"),
    }


def join_normalized(texts: Iterable[str | None]) -> str:
    return " ".join(to_spoken_form(text or "", "en") for text in texts)


def compare_engines(title: str, calls: list[list[Reply]], engines: dict[str, Engine]) -> dict[str, Result]:
    wall_s, cpu_s = dict.fromkeys(engines, 0.0), dict.fromkeys(engines, 0.0)
    transcripts: dict[str, list[list[str | None]]] = {name: [] for name in engines}
    replies = [reply for call in calls for reply in call]
    for engine in engines.values():
        engine([replies[0].clip])
    for call in calls:  # interleaved, so that background load affects all engines equally
        for name, engine in engines.items():
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            transcripts[name].append(engine([reply.clip for reply in call]))
            wall_s[name] += time.perf_counter() - wall_start
            cpu_s[name] += time.process_time() - cpu_start

    references = [join_normalized(reply.text for reply in call) for call in calls]
    audio_s = sum(reply.clip.duration_ms for reply in replies) / 1000
    print(
        f"\n{title}: "
        f"{len(replies)} replies, {len(' '.join(references).split())} words, {audio_s:.0f} s of audio"
    )
    print(f"{'':20}{'wall s':>8}{'CPU s':>8}{'x real time':>13}{'x stock':>9}{'WER':>8}{'unusable':>10}")
    results = {}
    for name, by_call in transcripts.items():
        wer = jiwer.wer(references, list(map(join_normalized, by_call)))
        results[name], unusable = (cpu_s[name], wer), sum(texts.count(None) for texts in by_call)
        print(
            f"{name:20}{wall_s[name]:8.1f}{cpu_s[name]:8.1f}{audio_s / wall_s[name]:13.1f}"
            f"{wall_s['stock'] / wall_s[name]:9.2f}{wer:8.2%}{unusable:10}"
        )
    if RIG_UNBATCHED in transcripts:
        print(
            "The rig's two ways give the same texts: "
            f"{transcripts[RIG_BATCHED] == transcripts[RIG_UNBATCHED]}",
            flush=True,
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_WHISPER)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=2, help="voices that read each synthetic reply")
    parser.add_argument("--calls", type=Path, metavar="FOLDER", help="also measure labelled real calls")
    options = parser.parse_args()

    engines = load_engines(locate_whisper(options.model), options.threads)
    print(f"{options.model}, int8, {options.threads} thread(s)")
    if options.rounds:
        compare_engines("Synthetic, 8 kHz mu-law", list(generate_synthetic_calls(options.rounds)), engines)
    if options.calls:
        compare_engines("Real calls", list(load_recorded_calls(options.calls)), engines)


if __name__ == "__main__":
    main()
