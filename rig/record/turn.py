"""The turn record. Times are offsets in milliseconds into the recording; None means not measured."""

from collections.abc import Iterable
from itertools import groupby, pairwise
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel

VerificationOutcome = Literal["said", "not_said", "in_doubt", "error"]


class PhraseVerification(BaseModel):
    """The second-pass verification of one phrase in one reply. A reply with no candidate may have none."""

    phrase: str
    kind: Literal["phrase", "pattern"] = "phrase"
    wanted: bool = True
    """True if the phrase is expected, False if it is forbidden."""
    start_ms: int
    end_ms: int
    """With `start_ms`, the span of the reply."""
    outcome: VerificationOutcome
    """`in_doubt` means inconclusive."""
    readings: list[str] = []
    """Each model's unprompted ASR hypothesis, starting with the first pass."""
    odds: float | None = None
    """The log-likelihood ratio (natural log) of the phrase against the best hypothesis without it."""
    models: list[str] = []
    problem: str | None = None
    """The error message, if verification could not be completed."""
    clip: str | None = None
    """The name of a file beside the recording that contains the inconclusive segment."""

    @classmethod
    def from_query(
        cls, query: tuple[str, Any, bool], span: tuple[int, int], outcome: VerificationOutcome, **fields: Any
    ) -> Self:
        phrase, kind, is_expected = query
        return cls(
            phrase=phrase,
            kind=kind,
            wanted=is_expected,
            start_ms=span[0],
            end_ms=span[1],
            outcome=outcome,
            **fields,
        )


RedactionPlaceholder = Literal["[card number]", "[card detail]", "[phone number]", "[e-mail address]"]

_PLACEHOLDERS = get_args(RedactionPlaceholder)


def contains_redaction(value: object) -> bool:
    """Whether `value` has a redaction placeholder. Two equal redacted values may have differed."""
    text = str(value)
    return any(placeholder in text for placeholder in _PLACEHOLDERS)


TurnKind = Literal["speech", "backchannel", "dtmf", "silence"]

MIN_CONTINUED_SPEECH_MS = 1000
"""If the agent still speaks this long after the caller stops, its reply may continue its previous turn."""
NOTICE_PAUSE_MS = 1000
"""The shortest pause that can separate a notice from the greeting."""
REACTION_MS = 600
"""An agent that starts within this time of the caller's onset could not yet have reacted to it."""
MAX_RESUMED_PAUSE_MS = 1000
"""After a collision, speech continues the agent's earlier reply until a pause of this duration."""
_MIN_CALLER_PAUSE_MS = 200


class Edit(BaseModel, frozen=True):
    """One change that simulated recognition noise made to the caller's text."""

    kind: str
    was: str
    now: str

    def __str__(self) -> str:
        if not self.was:
            return f"added {self.now!r}"
        return f"said {self.now!r} for {self.was!r}" if self.now else f"dropped {self.was!r}"


class Injection(BaseModel):
    """A channel impairment injected during a turn, such as packet loss, a stall or a cough."""

    kind: str
    start_ms: int
    end_ms: int


class Sentence(BaseModel):
    text: str
    start_ms: int
    end_ms: int
    holds: bool = False
    """Whether the sentence is a filler phrase or asks the caller to wait."""


class VoiceProfile(BaseModel):
    """The features by which the voices of two replies are compared."""

    pitch_hz: float
    """The median fundamental frequency."""
    distances: list[tuple[int, float]] = []
    """The `start_ms` of each recent agent turn, and the distance to its voice. One speaker is near 1."""


class AudioArtifact(BaseModel):
    """A sound in or beside a reply that is no part of its speech."""

    kind: Literal["crackle", "loop", "hum", "tone", "noise_burst", "hiss", "stale", "stutter", "sustained"]
    start_ms: int
    end_ms: int
    value: float | None = None
    """The event count of `crackle` and `stutter`, the period (ms) of `loop`, the frequency (Hz) of `hum` and
    `tone`, or the signal-to-noise ratio (dB) of `hiss`."""


class AudioQuality(BaseModel):
    """The audio quality of an agent turn."""

    loudness_db: float
    """The speech level, in dBFS."""
    clipped: float = 0
    """The fraction of samples that are clipped."""
    holes: list[tuple[int, int]] = []
    """Dropouts: playout underruns inside a phrase, as (start_ms, end_ms)."""
    starts_abruptly: bool = False
    """Whether the speech is at full level from its first sample."""
    drops_ms: list[int] = []
    """The offsets at which full-level speech drops abruptly to silence."""
    clicks_ms: list[int] = []
    """The offsets of loud transients, a few ms long, that directly precede speech."""
    saturated: float | None = None
    """The fraction of samples near the turn's own peak, which reveals clipping before an attenuation."""
    gaps: list[tuple[int, int]] = []
    """Silences with full-level speech on both sides, whether or not the playout queue was empty."""
    inserted_silences: list[tuple[int, int]] = []
    """Digital silences of 3 to 60 ms inside speech, which the agent sent while audio was still queued."""
    end_drop_db: float | None = None
    """The level of the last 10 ms relative to `loudness_db`, if the turn stops without a decay."""
    artifacts: list[AudioArtifact] = []
    voice: VoiceProfile | None = None


UnreliableCause = Literal["garbled", "foreign"]


class Recognition(BaseModel):
    """The recognizer's measurements of an agent turn, or of its unreliable segment if it has one."""

    confidence: float | None = None
    """The geometric mean of the token probabilities, from 0 to 1. None if no text was decoded."""
    language: str | None = None
    """The code of the most probable spoken language. None if the model cannot identify languages."""
    language_probability: float | None = None
    expected_language_probability: float | None = None
    """The probability of the language in which the turn was transcribed."""
    unreliable: UnreliableCause | None = None
    """Why the transcript is no evidence of what was said, or None if it is reliable."""
    is_bilingual: bool = False
    """Whether a turn with foreign speech also has speech in the expected language."""


class Turn(BaseModel):
    speaker: Literal["caller", "agent"]
    kind: TurnKind = "speech"
    text: str | None = None
    """The transcript, or None if the turn was not transcribed."""
    intended: str | None = None
    """The scripted text, before noise was applied."""
    edits: list[Edit] = []
    injections: list[Injection] = []
    start_ms: int | None = None
    end_ms: int | None = None
    latency_ms: float | None = None
    """From the caller's last audible sample to this reply's first."""
    answer_ms: float | None = None
    """Like `latency_ms`, but measured to the substantive answer after a filler phrase."""
    stop_ms: float | None = None
    """From the first audible sample of an interruption to this reply's last."""
    latency_slip_ms: float | None = None
    """The upper bound on the rig's scheduling lag included in `latency_ms`."""
    stop_slip_ms: float | None = None
    """The upper bound on the rig's scheduling lag included in `stop_ms`."""
    max_lag_ms: float | None = None
    """The rig's worst scheduling lag while this turn was being spoken."""
    latency_doubt_ms: float | None = None
    """The uncertainty (±) of `latency_ms`, when noise in a recording obscures the speech boundaries."""
    stop_doubt_ms: float | None = None
    """The uncertainty (±) of `stop_ms`."""
    stop_is_doubtful: bool = False
    """Whether `stop_ms` is inconclusive: the agent may have only paused before continuing the same turn."""
    cuts_ms: list[int] = []
    """The offsets at which speech was truncated."""
    clears_ms: list[int] = []
    """The offsets at which the agent cleared the carrier's playout queue."""
    step: int | None = None
    """The 0-based scripted turn that this turn is, or replies to. None for a greeting."""
    spans: list[tuple[int, int]] = []
    """The speech segments within the turn."""
    sentences: list[Sentence] = []
    """The transcript aligned to `spans`. A boundary is exact at a pause, and estimated elsewhere."""
    spoken_words: int | None = None
    """The word count of the spoken form, with numeric expressions expanded."""
    ends_on_hold: bool = False
    """Whether the turn ends with a filler phrase that asks the caller to wait."""
    is_notice: bool = False
    """Whether this agent turn is a recording notice or a menu that precedes the greeting."""
    resumption_deadline_ms: int | None = None
    """On a caller turn that was not meant to overlap: until when the agent may be resuming its last reply."""
    collision_ms: int | None = None
    """On a caller turn: when agent speech that was no reaction to this turn began to overlap it."""
    sound: AudioQuality | None = None
    language: str | None = None
    """The language tag of the scripted turn that this turn is or replies to, if it overrides the call's."""
    recognition: Recognition | None = None

    @property
    def is_unreliable(self) -> bool:
        """Whether `text` was decoded from unintelligible or foreign speech."""
        return bool(self.recognition and self.recognition.unreliable)

    @property
    def span(self) -> tuple[int, int]:
        """(start_ms, end_ms). The turn must have times."""
        assert self.start_ms is not None and self.end_ms is not None
        return self.start_ms, self.end_ms

    @property
    def is_silent(self) -> bool:
        """False for side talk and hold music, which have the kind `silence` but can interrupt the agent."""
        return self.kind == "silence" and not self.text

    def is_resumption(self, onset_ms: float) -> bool:
        """Whether agent speech from `onset_ms` that overlaps this caller turn is no reaction to it."""
        if self.resumption_deadline_ms is None or onset_ms >= min(self.resumption_deadline_ms, self.span[1]):
            return False
        # After a pause in the caller's speech, the agent may have taken the turn.
        return onset_ms < self.span[0] + REACTION_MS or not any(
            end_ms < onset_ms and start_ms - end_ms >= _MIN_CALLER_PAUSE_MS
            for (_, end_ms), (start_ms, _) in pairwise(self.spans)
        )

    @property
    def speech_ms(self) -> int:
        """The total duration of `spans`."""
        return sum(end_ms - start_ms for start_ms, end_ms in self.spans)

    @property
    def caption(self) -> str:
        """The text to show in a transcript, or a placeholder."""
        if self.kind == "dtmf":
            return f"[presses {self.text}]"
        if self.kind == "silence":
            return self.text or "[stays silent]"  # side talk and hold music have a text
        if self.text is None:
            return "[plays a clip]" if self.speaker == "caller" else "[speech, not transcribed]"
        if self.recognition and (cause := self.recognition.unreliable):
            return f"[unreliable transcript of {cause} speech] {self.text}".rstrip()
        return self.text


def join_transcripts(turns: Iterable[Turn]) -> str:
    """Unreliable transcripts are omitted, so that they are never evidence."""
    return " ".join(turn.text for turn in turns if turn.text and not turn.is_unreliable)


def group_turns_by_step(turns: Iterable[Turn]) -> list[list[Turn]]:
    """Group consecutive agent turns by `step`, giving one reply per answered caller turn."""
    return [list(reply) for _, reply in groupby(turns, lambda turn: turn.step)]
