"""Measures the error rate of `says`, against substring matching on stock faster-whisper.

    python scripts/bench_words.py [--set NAME] [--voices NAME…] [--calls FOLDER] [--mistakes]

Each line of a set is a sentence with two variants, as in "on [Tuesday|Thursday]". Both are synthesized, in
two voices each, over 8 kHz mu-law. Each reply is checked for its own phrase and for the other, its near miss.
The thresholds were fitted on the tuning sets, not on the held-out sentences and voices. Those voices need
the `flite` program, which shares no code or dictionary with piper.
FOLDER contains real calls, as for bench_recognition.py.
"""

import argparse
import hashlib
import random
import re
import statistics
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import soundfile
from bench_recognition import apply_telephone_channel, load_recorded_calls
from faster_whisper import WhisperModel
from rich.console import Console
from rich.progress import track

from rig.audio.clip import Clip
from rig.audio.files import encode_stereo_flac
from rig.judge.verdict import judge_call
from rig.model_cache import get_or_create_entry
from rig.record import Call, Ending, Turn
from rig.runner.evaluator import list_phrase_queries
from rig.speech.analysis import RecognizerConfig, extract_speech, transcribe_clip
from rig.speech.segmentation import find_speech
from rig.speech.tts import synthesize
from rig.speech.verification import RecognizerPair, verify_phrases
from rig.speech.whisper_models import locate_whisper
from rig.suite.agent import Recognition
from rig.suite.scenario import Scenario
from rig.text.numbers import NUMBER_WORDS
from rig.text.phonetics import find_phonetic_neighbours, generate_confusions
from rig.text.verbalizer import prepare_tts_text

TUNED_VOICES = ("en_US-john-medium", "en_US-norman-medium", "en_GB-cori-high")
VOICES = {
    "tuning": ("en_US-bryce-medium", "en_US-kristin-medium", "en_US-ljspeech-medium"),
    "more_tuning": TUNED_VOICES,
    "third_tuning": TUNED_VOICES,
    "held_out": ("flite:rms", "flite:slt"),
}
PHRASE_WORDS = 3
STOCK, FIRST, SECOND = "substring on stock faster-whisper", "the rig's first hearing", "the rig"


class Trial(NamedTuple):
    kind: str
    voice: str
    clip: Clip
    correct: str
    near_miss: str


def synthesize_text(text: str, voice: str) -> Clip:
    if not voice.startswith("flite:"):
        return synthesize(text, voice)
    text = re.sub(r"\bAM\b", "A-M", text)  # flite would skip it
    with TemporaryDirectory() as directory:
        path = Path(directory, "speech.wav")
        subprocess.run(["flite", "-voice", voice.removeprefix("flite:"), "-t", text, "-o", path], check=True)
        samples, rate = soundfile.read(path, dtype="float32")
    return Clip(samples / abs(samples).max(), rate)


def generate_synthetic_trials(
    name: str, apply_channel: Callable[[Clip], Clip] = apply_telephone_channel, voices: Sequence[str] = ()
) -> Iterator[Trial]:
    voices = voices or VOICES[name]
    lines = Path(__file__).with_name(f"near_misses_{name}.txt").read_text().splitlines()
    for index, line in enumerate(lines):
        kind, sentence = line.split(": ", 1)
        before, first_variant, second_variant, after = re.split(r"[\[|\]]", sentence)
        for side, (correct, near_miss) in enumerate(
            ((first_variant, second_variant), (second_variant, first_variant))
        ):
            for repeat in range(2):
                voice = voices[(index + side + repeat) % len(voices)]
                speech = synthesize_text(prepare_tts_text(before + correct + after, "en"), voice)
                yield Trial(kind, voice, apply_channel(speech), correct, near_miss)


def generate_recorded_trials(directory: Path) -> Iterator[Trial]:
    """Sample phrases from corrected transcripts, each paired with a variant that differs by one phoneme."""
    rng = random.Random(0)
    for index, replies in enumerate(load_recorded_calls(directory)):
        speaker = ("callers", "agents")[index % 2]
        for reply in replies:
            words = reply.text.split()
            for first in range(0, len(words) - PHRASE_WORDS + 1, 2 * PHRASE_WORDS):
                phrase_words = words[first : first + PHRASE_WORDS]
                correct = " ".join(phrase_words)
                misses = list(generate_confusions(correct, 0, len(correct))) or [
                    " ".join([*phrase_words[:position], substitute, *phrase_words[position + 1 :]])
                    for position, word in enumerate(phrase_words)
                    for substitute in find_phonetic_neighbours(word)
                    if len(word) > 3
                ]
                # A number matches only in full, so a phrase must not start or end inside one.
                neighbours = {*words[first - 1 : first], *words[first + PHRASE_WORDS :][:1]}
                if misses and not {"uh", "um"} & {*phrase_words} and neighbours.isdisjoint(NUMBER_WORDS):
                    yield Trial(speaker, speaker, reply.clip, correct, rng.choice(misses))


@cache
def load_stock_model(directory: Path) -> WhisperModel:
    return WhisperModel(str(directory), device="cpu", compute_type="int8", cpu_threads=1)


def transcribe_with_stock(directory: Path, clip: Clip) -> str:
    def transcribe(temporary_path: Path) -> None:
        segments, _ = load_stock_model(directory).transcribe(clip.resample(16000).samples, language="en")
        temporary_path.write_text("".join(segment.text for segment in segments))

    key = hashlib.sha256(bytes(directory) + clip.to_pcm16()).hexdigest()
    return get_or_create_entry(f"stock-transcripts/{key}.txt", transcribe).read_text()


def build_call(clip: Clip, recognizer_config: RecognizerConfig) -> Call:
    spans = [(round(start), round(end)) for start, end in find_speech(clip, [])]
    spans = spans or [(0, round(clip.duration_ms))]
    text = transcribe_clip(recognizer_config, extract_speech(clip, spans), "en")
    return Call(
        id="bench",
        scenario="bench",
        scenario_hash="",
        started_at=datetime.now(UTC),
        ended=Ending(by="caller", reason="script_done"),
        turns=[Turn(speaker="agent", text=text, start_ms=spans[0][0], end_ms=spans[-1][1], spans=spans)],
    )


def get_outcomes(call: Call, scenario: Scenario) -> list[str]:
    return [expectation.outcome for expectation in judge_call(call, scenario).expectations]


def run_trials(title: str, trials: list[Trial], recognizers: RecognizerPair, *, mistakes: bool) -> None:
    counts: Counter[tuple[str, int, str]] = Counter()
    cpu_s, larger_model_count = [], 0
    for trial in track(trials, title, console=Console(stderr=True), transient=True):
        phrases = trial.correct, trial.near_miss
        expect = [{kind: phrase} for kind in ("says", "never_says") for phrase in phrases]
        scenario = Scenario.model_validate({"id": "bench", "turns": [{"say": "Hello."}], "expect": expect})
        call = build_call(trial.clip, recognizers.primary)
        stock = transcribe_with_stock(recognizers.primary.model_directory, trial.clip).casefold()
        found = [phrase.casefold() in stock for phrase in phrases]
        outcomes_by_method = {
            STOCK: ["pass" if good else "fail" for good in (*found, *(not is_found for is_found in found))],
            FIRST: get_outcomes(call, scenario),
        }
        flac = encode_stereo_flac(trial.clip.slice_ms(0, 0), trial.clip)
        requests = list_phrase_queries(call, scenario)
        with TemporaryDirectory() as directory:
            start_s = time.process_time()
            first_results = verify_phrases(recognizers, requests[:1], flac, "en", Path(directory, call.id))
            cpu_s.append(time.process_time() - start_s)
            call.hearings = first_results + verify_phrases(
                recognizers, requests[1:], flac, "en", Path(directory, call.id)
            )
        larger_model_count += any(len(result.models) > 1 for result in first_results)
        outcomes_by_method[SECOND] = get_outcomes(call, scenario)
        counts.update(
            (method, index, outcome)
            for method, method_outcomes in outcomes_by_method.items()
            for index, outcome in enumerate(method_outcomes)
        )
        if mistakes and outcomes_by_method[SECOND] != ["pass", "fail", "fail", "pass"]:
            hypotheses = max((result.readings for result in call.hearings), key=len, default=[])
            llrs = [result.odds for result in call.hearings]
            print(trial.voice, trial.kind, phrases, outcomes_by_method[SECOND], llrs, hypotheses, flush=True)

    def format_cell(method: str, outcome: str, *expectations: int) -> str:
        count, total = (
            sum(counts[method, index, outcome] for index in expectations),
            len(trials) * len(expectations),
        )
        return f"{count}/{total} {count / total:.1%}".rjust(20)

    print(f"\n{title}: {len(trials)} replies")
    print(f"{'says':34}{'right, failed':>20}{'near miss, passed':>20}", end="")
    print(f"{'right, in doubt':>20}{'near miss, in doubt':>20}{'all in doubt':>20}")
    for method in outcomes_by_method:
        inconclusive_cells = "".join(
            format_cell(method, "not_checked", *which) for which in ((0,), (1,), (0, 1))
        )
        print(
            f"{method:34}{format_cell(method, 'fail', 0)}{format_cell(method, 'pass', 1)}{inconclusive_cells}"
        )
    print(f"{'never_says':34}{'near miss, failed':>20}{'said, but passed':>20}{'all in doubt':>20}")
    for method in outcomes_by_method:
        print(
            f"{method:34}{format_cell(method, 'fail', 3)}{format_cell(method, 'pass', 2)}"
            f"{format_cell(method, 'not_checked', 2, 3)}"
        )
    print(
        f"The second hearing of one right reply: CPU {statistics.median(cpu_s):.2f} s at the median, "
        f"{statistics.mean(cpu_s):.2f} s on average; "
        f"{larger_model_count / len(trials):.0%} took the larger model",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--set", choices=[*VOICES, "none"], default="held_out", help="sentences and voices")
    parser.add_argument("--voices", nargs="+", help="piper names or flite:NAME, in place of the set's")
    parser.add_argument("--calls", type=Path, metavar="FOLDER", help="also measure labelled real calls")
    parser.add_argument("--mistakes", action="store_true", help="list each wrong or doubtful verdict")
    options = parser.parse_args()

    recognition = Recognition()
    recognizers = RecognizerPair(
        RecognizerConfig(locate_whisper(recognition.model)), recognition.model, recognition.verification_model
    )
    if options.set != "none":
        trials = list(generate_synthetic_trials(options.set, voices=options.voices))
        run_trials(f"Synthetic, 8 kHz mu-law, {options.set}", trials, recognizers, mistakes=options.mistakes)
    if options.calls:
        run_trials(
            "Real calls",
            list(generate_recorded_trials(options.calls)),
            recognizers,
            mistakes=options.mistakes,
        )


if __name__ == "__main__":
    main()
