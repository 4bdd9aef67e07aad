"""Converts a caller's turn to frames: text noise, speech synthesis, line impairments and encoding."""

import re
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random

import numpy as np

from rig.audio.clip import Clip, Span, compute_power_per_ms, measure_level
from rig.audio.codecs import FRAME_MS, Codec, LostFrame
from rig.audio.files import read_mono
from rig.audio.noise import fit_to_size, ms_to_samples
from rig.audio.tones import DTMF_PERIOD_MS, DTMF_TONE_MS, append_beep, generate_dtmf_tones
from rig.caller.audio_noise import (
    SPEECH_LEVEL,
    ImpairedAudio,
    has_audio_noise,
    impair_gap,
    impair_turn,
    load_sound_effect,
)
from rig.caller.stimuli import (
    CORRECTION_PAUSE_MS,
    SIDE_TALK_LEVEL,
    SIDE_TALK_WAIT_MS,
    apply_side_talk_acoustics,
    generate_hold_music,
)
from rig.caller.text_noise import DistortedText, distort_text
from rig.errors import BadInput
from rig.record.call import GeneratedTurn
from rig.record.turn import Edit
from rig.speech.segmentation import find_audible_spans
from rig.speech.tts import synthesize
from rig.speech.voices import choose_voice
from rig.stats import create_rng
from rig.suite.scenario import Scenario, Step, build_step
from rig.text.verbalizer import prepare_tts_text

_MAX_PEAK = 0.9
_MAX_PAUSE_MS = 300
"""Some voices pause for a second at a comma, which an agent correctly treats as the end of the turn."""


@dataclass(frozen=True)
class Utterance:
    frames: list[bytes] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    """The audible ranges, or the duration of DTMF or silence, relative to the first frame."""
    text: str | None = None
    edits: list[Edit] = field(default_factory=list)
    keys: str = ""
    """DTMF digits to send out of band."""
    delays_ms: list[int] = field(default_factory=list)
    """The delivery delay of each frame. Empty if no frame is delayed."""
    injections: list[tuple[str, int, int]] = field(default_factory=list)


def render_clean_audio(
    step: Step, language: str, rate: int, *, keys_as_tones: bool, use_cache: bool = True
) -> tuple[Clip | None, list[Span]]:
    if step.say is not None:
        language = step.language or language
        return _synthesize_trimmed(
            step.say, language, choose_voice(language, step.voice), step.speed, rate, use_cache
        )
    if step.audio is not None:
        clip = read_mono(step.audio).resample(rate)
        if not (spans := find_audible_spans(clip)):
            raise BadInput(f"{step.audio} is silent. For a silence, use silence_ms.")
        return clip, spans
    if step.sound is not None:
        clip = _normalize_level(load_sound_effect(step.sound, np.random.default_rng(0)).resample(rate))
        return clip, find_audible_spans(clip)
    if step.dtmf is not None:
        dtmf_spans = [Span(0, (len(step.dtmf) - 1) * DTMF_PERIOD_MS + DTMF_TONE_MS)]
        return generate_dtmf_tones(step.dtmf, rate) if keys_as_tones else None, dtmf_spans
    return None, [Span(0, step.silence_ms or 0)]


def _normalize_level(clip: Clip) -> Clip:
    gain = min(
        (SPEECH_LEVEL / measure_level(compute_power_per_ms(clip))) ** 0.5,
        _MAX_PEAK / np.abs(clip.samples).max(),
    )
    return Clip(clip.samples * np.float32(gain), clip.rate)


def _synthesize_trimmed(
    text: str, language: str, voice: str, speed: float, rate: int, use_cache: bool
) -> tuple[Clip, list[Span]]:
    clip = _normalize_level(
        synthesize(prepare_tts_text(text, language), voice, speed, use_cache=use_cache).resample(rate)
    )
    # Trim to the audible range, so that the agent and the rig agree on when the caller stopped.
    segments, spans, at_ms = [], [], 0
    audible_spans = find_audible_spans(clip)
    for (start_ms, end_ms), next_span in zip(audible_spans, [*audible_spans[1:], None], strict=True):
        until_ms = min(end_ms + _MAX_PAUSE_MS, next_span.start_ms) if next_span else end_ms
        segments.append(clip.slice_ms(start_ms, until_ms).samples)
        spans.append(Span(at_ms, at_ms + end_ms - start_ms))
        at_ms += until_ms - start_ms
    return Clip(np.concatenate(segments), rate), spans


CleanTurn = tuple[Clip | None, Utterance]

_FIRST_CLAUSE = re.compile(r"(.{8,}?(?:[^\W\d][,;:!?]|[^\W\d]{4}\.))\s+(?=[^\W\d])(.{20,})", re.DOTALL)
"""The clause does not end at an abbreviation or next to a digit."""
_CLAUSE_PAUSE_MS = 160


@dataclass(frozen=True)
class TurnSynthesizer:
    """Synthesizes one call's turns. Deterministic per seed, scenario id and repeat, in any process."""

    scenario: Scenario
    codec: Codec | None
    """None for a chat, where a turn is only text."""
    keys_as_tones: bool = False
    repeat: int = 0
    protected: tuple[str, ...] = ()
    """Phrases that text noise must not change."""
    caches_speech: bool = True
    """Whether to cache synthesized speech. A persona's turns seldom repeat."""

    def create_stream(self, turn: int | str, purpose: str) -> Random:
        return create_rng(self.scenario.seed, self.scenario.id, self.repeat, turn, purpose)

    def synthesize_gap(self) -> Utterance | None:
        if not (self.codec and has_audio_noise(self.scenario.noise)):
            return None
        impaired = impair_gap(self.codec.rate, self.scenario.noise, partial(self.create_stream, "gap"))
        return Utterance(_encode_impaired(impaired, self.codec), delays_ms=impaired.delays_ms)

    def synthesize_clean(self, step: Step) -> CleanTurn:
        """Raises BadInput if `step` cannot be synthesized."""
        text = None if step.audio else step.say or step.dtmf or (f"[{step.sound}]" if step.sound else "")
        if not self.codec:
            return None, Utterance(text=text)
        if step.side_talk:  # `synthesize_turn` adds the seeded acoustics
            step = step.model_copy(update={"say": step.side_talk})
        clip, spans = render_clean_audio(
            step,
            self.scenario.language,
            self.codec.rate,
            keys_as_tones=self.keys_as_tones,
            use_cache=self.caches_speech,
        )
        if clip and step.beep:
            clip, spans = append_beep(clip, spans)
        if clip:
            return clip, Utterance(self.codec.encode_frames(clip), spans, text)
        return None, Utterance([], spans, text, keys=step.dtmf or "")

    def synthesize_turn(self, step: Step, turn_index: int, clean: CleanTurn | None = None) -> Utterance:
        if distorted := self._apply_text_noise(step, turn_index):
            clean = self.synthesize_clean(step.model_copy(update={"say": distorted.text}))
            clean[1].edits.extend(distorted.edits)
        clip, utterance = self._add_stimulus(step, turn_index, clean or self.synthesize_clean(step))
        has_words = not (step.sound or step.dtmf or step.kind == "silence")
        noise = step.noise if has_words else step.noise.model_copy(update={"pause_ms": 0})
        if not (self.codec and has_audio_noise(noise)):
            return utterance
        empty_clip = Clip(np.zeros(0, np.float32), self.codec.rate)
        impaired = impair_turn(
            clip or empty_clip,
            utterance.spans,
            noise,
            partial(self.create_stream, turn_index),
            SIDE_TALK_LEVEL if step.side_talk else SPEECH_LEVEL,
        )
        return replace(
            utterance,
            frames=_encode_impaired(impaired, self.codec),
            spans=impaired.spans,
            delays_ms=impaired.delays_ms,
            injections=impaired.events,
        )

    def synthesize_first_clause(self, step: Step, turn_index: int) -> tuple[Utterance, str | None]:
        """Return the first clause and the remaining text. A turn with audio noise is not split."""
        distorted = self._apply_text_noise(step, turn_index) or DistortedText(step.say or "", [])
        if (
            not self.codec
            or has_audio_noise(step.noise)
            or not (parts := _FIRST_CLAUSE.fullmatch(distorted.text))
        ):
            return self.synthesize_turn(step, turn_index), None
        first = self.synthesize_clause(parts[1])
        pause = [self.codec.encode_silence()] * (_CLAUSE_PAUSE_MS // FRAME_MS)
        return replace(first, frames=first.frames + pause, text=distorted.text, edits=distorted.edits), parts[
            2
        ]

    def synthesize_clause(self, text: str) -> Utterance:
        return self.synthesize_clean(build_step(self.scenario, GeneratedTurn(say=text)))[1]

    def synthesize_in_clauses(self, step: Step, turn_index: int) -> Utterance:
        """Return a complete turn, byte-identical to the one that a dynamic caller sends in two parts."""
        first, remaining_text = self.synthesize_first_clause(step, turn_index)
        if remaining_text is None:
            return first
        remainder, at_ms = self.synthesize_clause(remaining_text), len(first.frames) * FRAME_MS
        spans = [*first.spans, *(Span(at_ms + start, at_ms + end) for start, end in remainder.spans)]
        return replace(first, frames=first.frames + remainder.frames, spans=spans)

    def _add_stimulus(self, step: Step, turn_index: int, clean: CleanTurn) -> CleanTurn:
        """Apply `correction`, `side_talk` or `hold_music_ms`. They are seeded, unlike `clean`."""
        clip, utterance = clean
        if step.correction:
            return self._append_correction(step, turn_index, clean)
        if self.codec and step.hold_music_ms:
            clip = generate_hold_music(
                step.hold_music_ms, self.codec.rate, self.create_stream(turn_index, "hold_music")
            )
            return clip, Utterance(
                self.codec.encode_frames(clip), [Span(0, step.hold_music_ms)], "[hold music]"
            )
        if self.codec and clip and step.side_talk:
            clip = apply_side_talk_acoustics(clip, self.create_stream(turn_index, "side_talk"))
            spans = utterance.spans
            if step.kind == "silence":
                spans = [Span(0, spans[-1].end_ms + SIDE_TALK_WAIT_MS)]
            return clip, Utterance(
                self.codec.encode_frames(clip), spans, f"[to someone else] {step.side_talk}"
            )
        return clean

    def _append_correction(self, step: Step, turn_index: int, clean: CleanTurn) -> CleanTurn:
        clip, utterance = clean
        correction_clip, correction = self.synthesize_clean(step.model_copy(update={"say": step.correction}))
        utterance = replace(utterance, text=f"{utterance.text} {correction.text}")
        if not (self.codec and clip and correction_clip):
            return None, utterance
        pause_ms = self.create_stream(turn_index, "correction").randint(*CORRECTION_PAUSE_MS)
        at_ms = utterance.spans[-1].end_ms + pause_ms
        first_part = fit_to_size(clip.samples, ms_to_samples(at_ms, clip.rate))
        clip = Clip(np.concatenate([first_part, correction_clip.samples]), clip.rate)
        spans = [*utterance.spans, *(Span(at_ms + start, at_ms + end) for start, end in correction.spans)]
        return clip, replace(utterance, frames=self.codec.encode_frames(clip), spans=spans)

    def _apply_text_noise(self, step: Step, turn_index: int) -> DistortedText | None:
        # With an added word, a backchannel would become an interruption.
        if not (step.say and step.noise.text and step.kind != "backchannel"):
            return None
        create_stream = partial(self.create_stream, turn_index)
        return distort_text(
            step.say, step.noise, step.language or self.scenario.language, self.protected, create_stream
        )


def _encode_impaired(impaired: ImpairedAudio, codec: Codec) -> list[bytes]:
    lost = set(impaired.lost)
    return [
        LostFrame(frame) if index in lost else frame
        for index, frame in enumerate(codec.encode_frames(impaired.clip))
    ]
