"""Counts the card numbers that `rig import` redacts, and the other numbers that it preserves.

    python scripts/bench_redaction.py [--calls 100] [--others 20] [--seed 2000] [--keep FOLDER]
    python scripts/bench_redaction.py --ordinary FILE...

Each call is synthesized, sent through mu-law with noise and echo, and imported with its tool call but
without a transcript. A card counts as redacted if no 2 consecutive digits remain in the turns that dictated
it, no 4 remain in any other turn or in the tool's arguments, and both channels of the stored audio are
uncorrelated with the original in every 100 ms of every group.
`--ordinary` imports real calls that contain no card, and counts the false positives.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from stdnum import luhn

from rig.audio.clip import Clip
from rig.audio.codecs import MULAW
from rig.speech.tts import synthesize
from rig.speech.voices import SHORT_NAMES
from rig.text.matching import to_spoken_form
from rig.text.numbers import spell_cardinal, spell_digits

RATE = 8000
VOICES = [SHORT_NAMES[name] for name in ("bryce", "john", "kristin", "ljspeech", "norman")]
WINDOW = RATE // 10
MAX_CORRELATION = 0.75
"""Unrelated vowels correlate up to about 0.6 in a 100 ms window, and unmodified audio gives 1."""
CARD_PROMPTS = (
    "What is your card number?",
    "Please read me the long number.",
    "How would you like to pay?",
    "Go ahead when you are ready.",
    "Which card shall I use?",
)
OTHER_PROMPTS = ("What is your order number?", "May I have the tracking number?", "And your account number?")
OPENINGS = ("", "", "Sure, it's", "Okay.", "Let me find it.", "It's a Visa,")
BACKCHANNELS = ("Okay.", "Go on.", "Got it.", "Mm-hmm.", "And the next four?")
PLACEHOLDER = re.compile(r"\[card \w+\]")


@dataclass
class SyntheticCall:
    digits: str
    is_card: bool
    tracks: list[list[tuple[int, np.ndarray]]] = field(default_factory=lambda: [[], []])
    groups: list[tuple[int, int, int]] = field(default_factory=list)
    """The channel, start sample and end sample of each digit group."""
    position: int = RATE // 2

    def add_speech(self, channel: int, clip: Clip, pause_s: float, is_group: bool = False) -> None:
        samples = clip.resample(RATE).samples
        self.tracks[channel].append((self.position, samples * 0.07 / samples.std()))
        self.groups += [(channel, self.position, self.position + len(samples))] * is_group
        self.position += len(samples) + round(pause_s * RATE)

    def render_channels(self, rng: random.Random) -> np.ndarray:
        clean = np.zeros((2, self.position), np.float32)
        for track, clips in zip(clean, self.tracks, strict=True):
            for offset, samples in clips:
                track[offset : offset + len(samples)] += samples
        noise = np.random.default_rng(rng.getrandbits(32)).normal(
            0, rng.choice([3e-4, 2e-3, 5e-3]), clean.shape
        )
        mixed = (clean + clean[::-1] * rng.choice([0, 0, 0.02]) + noise).astype(np.float32)
        return np.stack(
            [
                MULAW.decode_frames(MULAW.encode_frames(Clip(channel_samples, RATE))).samples
                for channel_samples in mixed
            ],
            axis=1,
        )


def spell_group(group: str, style: str) -> str:
    if style == "pairs" and len(group) % 2 == 0:
        pairs = re.findall("..", group)
        return " ".join(
            spell_digits(pair) if pair[0] == "0" else spell_cardinal(int(pair)) for pair in pairs
        ).replace("zero", "oh")
    words = spell_digits(group)
    return re.sub(r"\b(\w+) \1\b", r"double \1", words).replace("zero", "oh") if style == "double" else words


def generate_call(rng: random.Random, is_card: bool) -> SyntheticCall:
    prefix, sizes = rng.choice([("4", (4, 4, 4, 4))] * 3 + [("53", (4, 4, 4, 4)), ("37", (4, 6, 5))])
    if not is_card:
        prefix, sizes = str(rng.randint(1, 9)), rng.choice([(3, 3), (4, 4), (3, 3, 4), (4, 4, 4)])
    body = prefix + "".join(rng.choices("0123456789", k=sum(sizes) - len(prefix) - 1))
    sample, remaining_digits = (
        SyntheticCall(body + luhn.calc_check_digit(body), is_card),
        iter(body + luhn.calc_check_digit(body)),
    )
    groups = ["".join(next(remaining_digits) for _ in range(size)) for size in sizes]
    voices, speed = rng.sample(VOICES, 2), rng.choice([0.9, 1.0, 1.15])
    style, pacing = (
        rng.choice(["digits", "digits", "pairs", "double"]),
        rng.choice(["flow", "slow", "nods", "echo"]),
    )

    def add_speech(channel: int, text: str, pause_s: float, is_group: bool = False) -> None:
        sample.add_speech(
            channel, synthesize(text, voices[channel], 1.0 if channel else speed), pause_s, is_group
        )

    add_speech(1, rng.choice(CARD_PROMPTS if is_card else OTHER_PROMPTS), 0.7)
    if opening := rng.choice(OPENINGS[: None if is_card else -1]):
        add_speech(0, opening, 0.4)
    for index, group in enumerate(groups):
        add_speech(
            0,
            f"{spell_group(group, style)},",
            rng.uniform(*(0.9, 2.4) if pacing == "slow" else (0.3, 0.7)),
            True,
        )
        if pacing == "echo":
            add_speech(1, f"{spell_digits(group)}.", 0.6, True)
        elif pacing == "nods" and index < len(groups) - 1:
            add_speech(1, rng.choice(BACKCHANNELS), 0.6)
    if pacing != "echo" and rng.random() < 0.3:
        add_speech(1, "I have that as", 0.3)
        for group in groups:
            add_speech(1, f"{spell_digits(group)},", 0.3, True)
    add_speech(1, "Thank you. The total is forty two dollars.", 0.6)
    return sample


def write_call(sample: SyntheticCall, rng: random.Random, path: Path) -> None:
    soundfile.write(path, sample.render_channels(rng), RATE, "ULAW")
    number = rng.choice([sample.digits, int(sample.digits), " ".join(re.findall(".{1,4}", sample.digits))])
    keys = ("card_number", "number", "value") if sample.is_card else ("order_id",)
    tool = {"tool": "submit", "arguments": {"details": {rng.choice(keys): number}}}
    path.with_suffix(".json").write_text(json.dumps({"id": path.stem, "turns": [tool]}))


def run_import(paths: list[Path], directory: Path) -> list[dict[str, Any]]:
    result = directory / "result.json"
    if not result.exists():
        command = [Path(sys.executable).with_name("rig"), "import", *paths, "--json", result]
        environment = os.environ | {"RIG_HOME": str(directory / "home"), "RIG_STORE_URL": ""}
        subprocess.run(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL, check=False)
    return list(json.loads(result.read_text())["calls"])


def extract_digits(text: str) -> str:
    """Uses the verbalizer, so that this check is independent of the redactor's number reader."""
    words = to_spoken_form(re.sub(r"\d", r" \g<0> ", text), "en").replace("-", " ").split()
    names = {spell_cardinal(n): str(n) for n in range(100)} | {"oh": "0"}
    return "".join(
        names.get(word, " ").rstrip("0") if word.endswith("ty") else names.get(word, " ") for word in words
    )


def find_leaks(sample: SyntheticCall, call: dict[str, Any], original: Path) -> Iterator[str]:
    for turn in call["turns"]:
        start, end = (turn[name] * RATE // 1000 for name in ("start_ms", "end_ms"))
        has_group = any(
            group_channel == (turn["speaker"] == "agent") and group_start < end and start < group_end
            for group_channel, group_start, group_end in sample.groups
        )
        for text in (turn["text"] or "", *(sentence["text"] for sentence in turn["sentences"])):
            text = re.sub(r"(?i)\$42|(?:42|forty.two) dollars|next (?:4|four)", "", text)
            if has_common_substring(extract_digits(text), sample.digits, 2 if has_group else 4):
                yield "text"
    if has_common_substring(
        re.sub(r"[ -]", "", json.dumps([tool["arguments"] for tool in call["tool_calls"]])), sample.digits, 4
    ):
        yield "tool arguments"
    before, after = (soundfile.read(path, dtype="float32")[0].T for path in (original, call["audio"]))
    for channel, start, end in sample.groups:
        for offset in range(start, end - WINDOW, WINDOW):
            window = before[channel, offset : offset + WINDOW]
            if window.std() > 0.02 and any(
                compute_correlation(window, track[offset : offset + WINDOW]) > MAX_CORRELATION
                for track in after
            ):
                yield "audio"


def has_common_substring(text: str, digits: str, length: int) -> bool:
    return any(digits[offset : offset + length] in text for offset in range(len(digits) - length + 1))


def compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(abs(first @ second) / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))


def benchmark_synthetic_calls(options: argparse.Namespace, directory: Path) -> None:
    (calls := directory / "calls").mkdir(parents=True, exist_ok=True)
    samples_by_name = {}
    for index in range(options.calls + options.others):
        print(f"\rMaking call {index + 1}", end="", file=sys.stderr)
        rng = random.Random(f"{options.seed} {index}")
        samples_by_name[name := f"call{index:03}"] = generate_call(rng, index < options.calls)
        write_call(samples_by_name[name], rng, calls / f"{name}.wav")
    print(file=sys.stderr)
    redacted_count = preserved_count = price_count = 0
    for call in run_import([calls], directory):
        sample, text = (
            samples_by_name[call["scenario"]],
            " | ".join(turn["text"] or "" for turn in call["turns"]),
        )
        leak_kinds = (
            set(find_leaks(sample, call, calls / f"{call['scenario']}.wav")) if sample.is_card else set()
        )
        is_unredacted = not PLACEHOLDER.search(json.dumps(call))
        redacted_count, preserved_count = (
            redacted_count + (sample.is_card and not leak_kinds),
            preserved_count + (not sample.is_card and is_unredacted),
        )
        price_count += bool(sample.is_card and re.search(r"(?i)42|forty", call["turns"][-1]["text"] or ""))
        if leak_kinds or not (sample.is_card or is_unredacted):
            print(
                f"{call['scenario']} {sample.digits}: "
                f"{', '.join(sorted(leak_kinds)) or 'redacted in error'}: {text}"
            )
    print(f"Cards gone from text, tool arguments and audio: {redacted_count} of {options.calls} (target 98%)")
    print(f"The price that was said after the card is kept: {price_count} of {options.calls}")
    print(f"Order, tracking and account numbers kept: {preserved_count} of {options.others}")


def benchmark_ordinary_calls(paths: list[Path], directory: Path) -> None:
    calls = run_import([path.absolute() for path in paths], directory)
    texts = [
        json.dumps([call["turns"], call["tool_calls"], call["context"], call["ended"]]) for call in calls
    ]
    print(
        f"Redactions in {len(calls)} ordinary calls: {sum(len(PLACEHOLDER.findall(text)) for text in texts)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=100)
    parser.add_argument("--others", type=int, default=20)
    parser.add_argument("--seed", type=int, default=2000)
    parser.add_argument("--keep", type=Path, help="work here, and use the import that is there already")
    parser.add_argument("--ordinary", type=Path, nargs="+")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (directory := (options.keep or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        if options.ordinary:
            benchmark_ordinary_calls(options.ordinary, directory)
        else:
            benchmark_synthetic_calls(options, directory)


if __name__ == "__main__":
    main()
