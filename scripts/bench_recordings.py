"""Measures the accuracy, speed and memory use of recording analysis.

    python scripts/bench_recordings.py gaps [--calls N] [--noise FOLDER] [--trim DB] [--speakers WHO]
    python scripts/bench_recordings.py calls FOLDER [--clips N] [--set tuning|held-out] [--cache FILE]
    python scripts/bench_recordings.py barge-ins FOLDER... [--clips N] [--set tuning|held-out]
    python scripts/bench_recordings.py long [--minutes 120] [--talk 1.0]

`calls` takes a directory as bench_recognition.py does. Each `barge-ins` directory has a labels.json:
{"clips": [{"id", "file", "expected": "yield" or "hold", "caller_onset_ms"}]}.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import beds
import built_calls as built
import jiwer
import numpy as np
import psutil
import soundfile
import soxr
from bench_recognition import group_turns as labelled_turns
from faster_whisper import WhisperModel

from rig.audio.files import read_mono
from rig.production.audio.analysis import Recording, analyze_recording
from rig.speech.analysis import RecognizerConfig
from rig.speech.whisper_decoder import DEFAULT_BEAM, PACK_BEAM
from rig.speech.whisper_models import DEFAULT_WHISPER, locate_whisper
from rig.text.matching import to_spoken_form

HELD_OUT = (  # noqa: SIM905
    "03a17cc36d474151 3a20358e1bfc4a17 ff0296d00e5e4184 one-word-stop backchannel-mhm rapid-2 "
    "greeting-overlap en2002b-bc-1114 es2002a-bc-0687 en2002b-take-0930 es2002a-take-0677"
).split()
CLEAN_MS = 10
"""The tolerance for a latency with no reported uncertainty."""
SPEAKERS = ("caller", "agent")


def analyze_file(path, recognizer=None):
    with tempfile.TemporaryDirectory() as directory:
        return analyze_recording(Recording(path), recognizer, "en", Path(directory) / "call.flac").turns


def iter_clip_sets(directories, options):
    clips = [
        clip | {"path": directory / clip["file"]}
        for directory in directories
        for clip in json.loads((directory / "labels.json").read_bytes())["clips"]
    ]
    for name in [options.set] if options.set else ["tuning", "held-out"]:
        if selected := [clip for clip in clips if (clip["id"] in HELD_OUT) == (name == "held-out")]:
            yield name, selected[: options.clips]


def compute_overlap_ms(spans, others):
    return sum(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a in spans for b in others)


def count_turns(clip, turns):
    """A turn is detected if at least half of its labelled time is assigned to its speaker."""
    counts = Counter(heard=len(turns))
    labelled = [
        (turn[0]["speaker"], [(segment["start_ms"], segment["end_ms"]) for segment in turn])
        for turn in labelled_turns(clip["segments"])
    ]
    for speaker, spans in labelled:
        measured_spans = [span for turn in turns if turn.speaker == speaker for span in turn.spans]
        counts.update(
            labelled=1,
            found=2 * compute_overlap_ms(spans, measured_spans) >= compute_overlap_ms(spans, spans),
        )
    for turn in turns:
        counts["extra"] += not any(
            speaker_name == turn.speaker and compute_overlap_ms(turn.spans, labelled_spans)
            for speaker_name, labelled_spans in labelled
        )
    return counts


def measure_calls(options):
    recognizer = RecognizerConfig(locate_whisper(options.model), threads=options.threads)
    stock = WhisperModel(
        str(recognizer.model_directory), device="cpu", compute_type="int8", cpu_threads=options.threads
    )
    cache = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}

    def transcribe_with_stock(path, beam):
        # faster-whisper's `decode_audio` does not run on PyAV 19.
        sides = np.ascontiguousarray(soxr.resample(*soundfile.read(path, dtype="float32"), 16000).T)
        runs = (stock.transcribe(side, language="en", vad_filter=True, beam_size=beam) for side in sides)
        return ["".join(segment.text for segment in segments) for segments, _ in runs]

    def time_job(job, *arguments):
        wall, cpu = time.perf_counter(), time.process_time()
        return job(*arguments), time.perf_counter() - wall, time.process_time() - cpu

    print(f"{options.model}, int8, {options.threads} thread(s) each. Times run from the file to the words.")
    with tempfile.NamedTemporaryFile(suffix=".wav") as warm_up:
        soundfile.write(warm_up.name, built.build_call(1, 0).channels, built.RATE)
        analyze_file(Path(warm_up.name), recognizer), transcribe_with_stock(warm_up.name, 1)
    for name, clips in iter_clip_sets([options.folder], options):
        counts, references, rows = Counter(), [], {}
        for clip in clips:
            for beam in (DEFAULT_BEAM, 1):
                key = f"{options.model} {options.threads} {beam} {clip['id']}"
                cache[key] = cache.get(key) or time_job(transcribe_with_stock, clip["path"], beam)
                rows.setdefault(f"stock with VAD, beam {beam}", []).append(cache[key])
            turns, *times = time_job(analyze_file, clip["path"], recognizer)
            texts = [
                " ".join(turn.text or "" for turn in turns if turn.speaker == speaker_name)
                for speaker_name in SPEAKERS
            ]
            rows.setdefault(f"the rig, beam {PACK_BEAM}", []).append((texts, *times))
            counts += count_turns(clip, turns)
            segments = sorted(clip["segments"], key=lambda segment: segment["start_ms"])
            for speaker_name in SPEAKERS:
                text = " ".join(segment["text"] for segment in segments if segment["speaker"] == speaker_name)
                references.append(to_spoken_form(re.sub(r"\[.*?\]|<.*?>", " ", text), "en"))
        audio_s = sum(clip["duration_ms"] for clip in clips) / 1000
        print(f"\n{name}: {len(clips)} calls, {audio_s:.0f} s, {len(' '.join(references).split())} words")
        print(
            f"found and given to the right speaker: {counts['found']} of {counts['labelled']} turns "
            f"({counts['found'] / counts['labelled']:.1%}); "
            f"{counts['extra']} of {counts['heard']} have no label"
        )
        print(f"{'':24}{'wall s':>8}{'CPU s':>8}{'x stock (wall)':>16}{'(CPU)':>7}{'WER':>8}")
        base = None
        for engine, results in rows.items():
            wall_s, cpu_s = (sum(result[column] for result in results) for column in (1, 2))
            base = base or (wall_s, cpu_s)
            wer = jiwer.wer(
                references, [to_spoken_form(text, "en") for result in results for text in result[0]]
            )
            print(
                f"{engine:24}{wall_s:8.1f}{cpu_s:8.1f}{base[0] / wall_s:16.2f}"
                f"{base[1] / cpu_s:7.2f}{wer:8.1%}"
            )
    if options.cache:
        options.cache.write_text(json.dumps(cache))


def measure_barge_ins(options):
    """The label `yield` expects a speech turn, and `hold` expects a backchannel."""
    recognizer = RecognizerConfig(locate_whisper(options.model), threads=options.threads)
    for name, clips in iter_clip_sets(options.folders, options):
        print(f"\n{name}\n{'':22}{'label':7}{'heard':13}{'onset off':>10}{'stop':>7}{'by energy':>11}")
        agreed = []
        for clip in filter(lambda clip: clip["expected"], clips):
            turns, onset_ms = analyze_file(clip["path"], recognizer), clip["caller_onset_ms"]
            near = (turn for turn in turns if turn.speaker == "caller" and abs(turn.span[0] - onset_ms) < 300)
            turn = next(near, None)
            kind = turn.kind if turn else "nothing"
            agreed.append(kind == {"yield": "speech", "hold": "backchannel"}[clip["expected"]])
            stop_ms = next(
                (
                    candidate.stop_ms
                    for candidate in turns
                    if candidate.span[0] < onset_ms < candidate.span[1]
                ),
                None,
            )
            energy = clip.get("energy_spans_ms", {}).get("agent", [])
            by_energy = next((end - onset_ms for start, end in energy if start < onset_ms < end), None)
            off_ms = turn and turn.span[0] - onset_ms
            print(
                f"{clip['id']:22}{clip['expected']:7}{kind:13}{off_ms!s:>10}{stop_ms!s:>7}{by_energy!s:>11}"
            )
        print(f"agrees on {sum(agreed)} of {len(agreed)}")


def measure_gaps(options):
    def create_noise_condition(noise):
        return lambda call: built.add_noise(call.channels, noise, 15)

    conditions = {
        "clean": lambda call: call.channels,
        "cross-talk, -15 dB": lambda call: built.add_echo(call.channels, -15, 0),
        "echo, -15 dB, 250 ms": lambda call: built.add_echo(call.channels, -15, 250, ring_ms=30),
        "room echo, -20 dB": lambda call: built.add_echo(call.channels, -20, 400, ring_ms=300),
        "hold music": lambda call: built.add_hold_music(call, beds.generate_music(10, built.RATE)),
        "hold music, hiss 30 dB": lambda call: built.add_noise(
            built.add_hold_music(call, beds.generate_music(10, built.RATE)),
            beds.generate_hiss(20, built.RATE),
            30,
        ),
        "hiss, 15 dB": create_noise_condition(beds.generate_hiss(20, built.RATE)),
        "echo and hiss, 30 dB": lambda call: built.add_noise(
            built.add_echo(call.channels, -15, 250, ring_ms=30), beds.generate_hiss(20, built.RATE), 30
        ),
    }
    for path in sorted(options.noise.glob("*.flac")) if options.noise else ():
        conditions[f"{path.stem}, 15 dB"] = create_noise_condition(read_mono(path))
    calls = [
        built.build_call(10, options.seed + index, options.trim, options.speakers)
        for index in range(options.calls)
    ]
    print(
        f"Error in latency, ms, over mu-law. {10 * len(calls)} gaps on each line; a missed one is infinite."
    )
    print(
        f"{'':24}{'bias':>7}{'p50':>7}{'p95':>7}{'max':>7}{'missed':>8}{'extra turns':>13}"
        f"{'doubt':>7}{'within it':>11}"
    )
    for name, impair in conditions.items():
        if options.only and options.only not in name:
            continue
        errors, uncertainties, extra = [], [], 0
        for call in calls:
            with tempfile.NamedTemporaryFile(suffix=".wav") as file:
                soundfile.write(file.name, built.round_trip_mulaw(impair(call)), built.RATE)
                turns = analyze_file(Path(file.name))
            extra += max(0, len(turns) - 2 * len(call.gaps))
            for asked_ms, answered_ms in call.gaps:
                near = (
                    turn
                    for turn in turns
                    if turn.latency_ms is not None and abs(turn.span[0] - answered_ms) < 1000
                )
                reply = next(near, None)
                errors.append(reply.latency_ms - (answered_ms - asked_ms) if reply else np.inf)
                uncertainties.append((reply and reply.latency_doubt_ms) or 0)
        p50, p95, maximum = np.percentile(np.abs(errors), [50, 95, 100], method="inverted_cdf")
        print(
            f"{name:24}{np.median(errors):7.0f}{p50:7.0f}{p95:7.0f}{maximum:7.0f}{errors.count(np.inf):8}{extra:13}"
            f"{np.median(uncertainties):7.0f}"
            f"{np.mean(np.abs(errors) <= np.maximum(uncertainties, CLEAN_MS)):11.0%}",
            flush=True,
        )


def measure_memory(options):
    """Report the peak RSS of `rig import` and its child processes, sampled at 20 Hz."""
    with tempfile.TemporaryDirectory() as directory:
        path, exchanges = Path(directory) / "long.wav", 0
        with soundfile.SoundFile(path, "w", 16000, 2, "PCM_16") as file:
            while (remaining := options.minutes * 60 * 16000 - file.frames) > 0:
                call = built.build_call(10, exchanges)
                talk = built.add_noise(
                    built.add_echo(call.channels, -20, 200), beds.generate_hiss(20, built.RATE), 35
                )
                talk = soxr.resample(talk, built.RATE, 16000)[:remaining]
                file.write(talk)
                file.write(
                    np.zeros((min(remaining - len(talk), round(len(talk) * (1 / options.talk - 1))), 2))
                )
                exchanges += sum(answered_ms * 16 < len(talk) for _, answered_ms in call.gaps)
        result, started, peak = Path(directory) / "result.json", time.perf_counter(), 0
        command = [Path(sys.executable).with_name("rig"), "import", path, "--json", result]
        job = psutil.Popen(
            command, cwd=directory, env=os.environ | {"RIG_HOME": directory}, stdout=subprocess.DEVNULL
        )
        while job.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(
                    peak, sum(process.memory_info().rss for process in (job, *job.children(recursive=True)))
                )
            time.sleep(0.05)
        [call] = json.loads(result.read_text())["calls"]
    timed_count = sum(turn["latency_ms"] is not None for turn in call["turns"])
    print(
        f"{options.minutes} minutes, {options.talk:.0%} of it talk: {peak / 1e6:.0f} MB at most, "
        f"{time.perf_counter() - started:.0f} s; {timed_count} replies timed, of {exchanges}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)

    def add_command(name, job):
        command = commands.add_parser(name)
        command.set_defaults(job=job)
        return command

    gaps = add_command("gaps", measure_gaps)
    gaps.add_argument("--calls", type=int, default=4, help="of ten exchanges each")
    gaps.add_argument("--seed", type=int, default=0)
    gaps.add_argument("--noise", type=Path, metavar="FOLDER", help="recorded noises, each tried at 15 dB")
    gaps.add_argument("--trim", type=float, metavar="DB", help="cut off onsets and decays this soft")
    gaps.add_argument("--speakers", default="voices", help="or held-out, or a directory as for `calls`")
    gaps.add_argument("--only", help="run only the conditions whose name contains this")
    calls = add_command("calls", measure_calls)
    calls.add_argument("folder", type=Path)
    calls.add_argument("--cache", type=Path, help="caches the stock model's transcripts and timings")
    barge_ins = add_command("barge-ins", measure_barge_ins)
    barge_ins.add_argument("folders", type=Path, nargs="+")
    for command in (calls, barge_ins):
        command.add_argument("--clips", type=int, help="the maximum from each set")
        command.add_argument("--set", choices=("tuning", "held-out"))
        command.add_argument("--model", default=DEFAULT_WHISPER)
        command.add_argument("--threads", type=int, default=1)
    long = add_command("long", measure_memory)
    long.add_argument("--minutes", type=int, default=120)
    long.add_argument("--talk", type=float, default=1, help="the fraction that is not silence")
    options = parser.parse_args()
    options.job(options)


if __name__ == "__main__":
    main()
