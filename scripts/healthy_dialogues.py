"""Renders the dialogues of `healthy_dialogues.yaml` as scenarios for `healthy_agent.py`."""

import hashlib
import json
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import soundfile
from fault_agent import RATE
from ruamel.yaml import YAML

from rig.audio.clip import Clip, average_blocks, compute_power_per_ms
from rig.diagnostics.doctor import normalize_level
from rig.speech.tts import synthesize
from rig.speech.voices import choose_voice

DIALOGUES = YAML(typ="safe").load(Path(__file__).with_suffix(".yaml"))
AGENT_CHANNELS = {"production_agent": 0, "harper_valley": 1}
VOICE_SPEEDS = {"kristin": 1, "john": 1.1, "ljspeech": 0.95}
MAX_SPEECH_MS = 25_000
BLOCK_MS, FADE_MS = 20, 15
SLOW_REPLY_MS, VERY_SLOW_REPLY_MS = (2000, 6000), 11_000
LONG_PAUSE_MS, SENTENCE_PAUSE_MS, GREETING_PAUSE_MS = (2000, 3000), (350, 700), (2500, 5000)


@dataclass(frozen=True)
class Directories:
    recordings: Path
    asterisk: Path
    output: Path


@dataclass(frozen=True)
class Utterance:
    path: Path
    duration_ms: int
    leading_silence_ms: int
    trailing_silence_ms: int


@cache
def read_agent_channel(path):
    channels, rate = soundfile.read(path, dtype="float32")
    return Clip(channels[:, AGENT_CHANNELS[path.parent.name]].copy(), rate).resample(RATE)


def find_quietest_ms(clip, start_ms, end_ms):
    start_ms = max(0, start_ms)
    power = average_blocks(compute_power_per_ms(clip.slice_ms(start_ms, end_ms)), BLOCK_MS)
    return start_ms + int(power.argmin()) * BLOCK_MS + BLOCK_MS // 2 if len(power) else start_ms


def cut_at_silences(clip, start_ms, end_ms):
    """Extend the span to the quietest block on each side, which keeps the natural onset and decay."""
    samples = clip.slice_ms(
        find_quietest_ms(clip, start_ms - 260, start_ms - 80),
        find_quietest_ms(clip, end_ms + 100, end_ms + 400),
    ).samples.copy()
    ramp = np.linspace(0, 1, FADE_MS * RATE // 1000, dtype=np.float32)
    samples[: len(ramp)] *= ramp
    samples[-len(ramp) :] *= ramp[::-1]
    return samples


def load_samples(reference, speaker, directories):
    """`reference` and `speaker` are described in `healthy_dialogues.yaml`."""
    if "@" in reference:
        speaker, _, reference = reference.partition("@")
    if speaker in VOICE_SPEEDS:
        clip = synthesize(reference, choose_voice("en", speaker), VOICE_SPEEDS[speaker])
        return np.pad(normalize_level(clip, RATE, -20), RATE // 20)
    if "/" in speaker:
        channel = read_agent_channel(directories.recordings / speaker)
        return cut_at_silences(channel, *map(int, reference.split("-")))
    paths = [directories.asterisk / speaker / f"{name}.wav" for name in reference.split()]
    return np.concatenate([soundfile.read(path, dtype="int16")[0] for path in paths])


@cache
def render_utterance(reference, speaker, directories):
    path = directories.output / f"{hashlib.sha256(f'{speaker}@{reference}'.encode()).hexdigest()[:12]}.wav"
    soundfile.write(path, load_samples(reference, speaker, directories), RATE, "PCM_16")
    power = average_blocks(compute_power_per_ms(Clip(soundfile.read(path, dtype="float32")[0], RATE)))
    first, last = np.flatnonzero(power > power.max() / 1000)[[0, -1]].tolist()
    return Utterance(path, len(power) * BLOCK_MS, first * BLOCK_MS, (len(power) - 1 - last) * BLOCK_MS)


def build_segments(utterances, pauses_ms):
    """Each pause precedes its utterance, and includes the silence that the adjacent clips contain."""
    segments, trailing_silence_ms = [], 0
    for utterance, pause_ms in zip(utterances, pauses_ms, strict=True):
        silence_ms = max(0, pause_ms - trailing_silence_ms - utterance.leading_silence_ms)
        segments.append([silence_ms, str(utterance.path)])
        trailing_silence_ms = utterance.trailing_silence_ms
    return segments


def select_turns(turns, rng, measure_ms, budget_ms):
    """Return two or three turns in their order, within `budget_ms` of speech where two turns allow it."""
    for count in [3] * 3 + [2] * 30:
        selected = [turns[index] for index in sorted(rng.sample(range(len(turns)), min(count, len(turns))))]
        if sum(measure_ms(turn["reply"]) for turn in selected) <= budget_ms:
            return selected
    shortest = sorted(turns, key=lambda turn: measure_ms(turn["reply"]))[:2]
    return [turn for turn in turns if turn in shortest]


def sample_reply_pauses(turn, has_long_pause, rng):
    pauses_ms = [rng.randint(*SENTENCE_PAUSE_MS) for _ in turn["reply"][1:]]
    if pauses_ms and (has_long_pause or turn.get("tag") == "transfer"):
        pauses_ms[-1] = rng.randint(*LONG_PAUSE_MS)
    return pauses_ms


def build_expectations(part):
    return [{"says": phrase} for phrase in part.get("says", [])]


def build_dialogue_scenario(source, index, split, seed, directories):
    """Return call `index` of `source`, which is independent of the other calls."""
    rng = random.Random(f"{seed}/{split}/{source}/{index}")
    dialogues = [dialogue for dialogue in DIALOGUES[source] if dialogue.get("split", split) == split]
    dialogue = dialogues[index % len(dialogues)]
    voice, transfer_voice = rng.sample(list(VOICE_SPEEDS), 2)
    if transfer_voice != "john" and voice != "john":  # the other two voices are both female
        transfer_voice = "john"

    def render_all(references):
        speaker = dialogue.get("speaker", voice)
        return [
            render_utterance(reference.replace("other@", f"{transfer_voice}@"), speaker, directories)
            for reference in references
        ]

    def measure_ms(references):
        return sum(utterance.duration_ms for utterance in render_all(references))

    tags, references = set(), []
    if source == "production" or rng.random() < 0.5:
        for name in ("notice", "menu", "foreign-menu"):
            if name in dialogue and (source == "production" or rng.random() < 0.7):
                tags.add(name)
                references.append(dialogue[name])
    pauses_ms = [rng.randint(200, 900), *(rng.randint(600, 2000) for _ in references)]
    if references:
        pauses_ms[-1] = rng.randint(*GREETING_PAUSE_MS)
    references.append(dialogue["greeting"])
    opening = build_segments(render_all(references), pauses_ms)

    turns = select_turns(dialogue["turns"], rng, measure_ms, MAX_SPEECH_MS - measure_ms(references))
    if "transfer" in dialogue and rng.random() < 0.3:
        turns = [*turns[:1], {**dialogue["transfer"], "tag": "transfer"}]
    is_slow = source == "production" or rng.random() < 0.3
    delays_ms = [rng.randint(*(SLOW_REPLY_MS if is_slow else (800, 1800))) for _ in turns]
    if index % 20 == 7:
        delays_ms[rng.randrange(len(turns))] = VERY_SLOW_REPLY_MS
    if max(delays_ms) == VERY_SLOW_REPLY_MS:
        tags.add("delay-11s")
    elif is_slow:
        tags.add("delay-5-6s" if max(delays_ms) >= 5000 else "delay-2-5s")

    replies, has_long_pause = [], rng.random() < 0.6
    for turn, delay_ms in zip(turns, delays_ms, strict=True):
        pauses_ms = sample_reply_pauses(turn, has_long_pause, rng)
        replies.append(build_segments(render_all(turn["reply"]), [delay_ms, *pauses_ms]))
        if "tag" in turn:
            tags.add(turn["tag"])
        if has_long_pause and pauses_ms:
            tags.add("pause-in-reply")

    is_paced = rng.random() < 0.4
    config = {"voice": "", "lines": [], "paced": is_paced, "endpoint_ms": 700, "interrupt_ms": 300}
    timeline = {"opening": opening, "replies": replies, "sends_silence": rng.random() < 0.5}
    return {
        "id": f"{source}/{index}",
        "tags": sorted(tags),
        "context": {"config": json.dumps(config), "timeline": json.dumps(timeline)},
        "turns": [{"say": turn["say"], "expect": build_expectations(turn)} for turn in turns],
        "expect": build_expectations(dialogue),
    }
