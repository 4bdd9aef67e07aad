"""The call record. Times are offsets in milliseconds into the recording; None means not measured."""

from datetime import datetime
from itertools import takewhile
from typing import Literal

from pydantic import BaseModel, Field, JsonValue

from rig.record.comparison import Divergence
from rig.record.judgement import JudgeResult, ProbeAnswer, Score, Severity, Verdict
from rig.record.metrics import TurnMetrics
from rig.record.turn import PhraseVerification, Turn


class FetchedCart(BaseModel):
    body: JsonValue = None
    problem: str | None = None
    """The error message, if the request failed."""


class CustomCheckResult(BaseModel):
    outcome: Literal["pass", "fail", "error"]
    reason: str


class StateWriters(BaseModel):
    """The stubs that write each piece of state. Shows whether injected faults let any write succeed."""

    of_state: dict[str, list[str]] = {}
    """Stub names, by cart or store name."""
    opaque: list[str] = []
    """Python and forwarded stubs, which may write anything."""
    changed: list[str] = []
    """The names of the carts and stores that changed during the call."""


class ExternalResults(BaseModel):
    """The results of the user's cart endpoints and Python checks, collected when the call ended."""

    carts: dict[str, FetchedCart] = {}
    """Keyed by a hash of the URL as written in the suite."""
    checks: dict[str, CustomCheckResult] = {}
    """Keyed by function name."""
    writers: StateWriters | None = None


class GeneratedTurn(BaseModel):
    """A turn that a dynamic caller generated, in the form of a scripted turn."""

    say: str | None = None
    dtmf: str | None = None
    silence_ms: int | None = None
    """Set if the agent spoke again while the caller's response was still being generated."""
    interrupt_after_ms: int | None = None
    backchannel_after_ms: int | None = None
    reply: Literal["required", "optional"] = "required"


class Caller(BaseModel):
    """The configuration and the generated turns of a dynamic caller."""

    type: str | None = None
    """The persona type."""
    outcome: str | None = None
    difficulty: int | None = None
    goal: str | None = None
    facts: dict[str, str] = {}
    opening: int = 0
    """The number of scripted turns before the first generated turn."""
    turns: list[GeneratedTurn] = []
    thinking: list[tuple[int, int]] = []
    """The (start_ms, end_ms) intervals in which the caller's response was due but still being generated."""

    @property
    def generation_ms(self) -> int:
        return sum(end_ms - start_ms for start_ms, end_ms in self.thinking)

    @property
    def silent_steps(self) -> set[int]:
        """The steps in which the agent spoke again before the caller's response was ready."""
        return {step for step, turn in enumerate(self.turns, self.opening) if turn.silence_ms is not None}

    def get_generation_ms_between(self, range_start_ms: int, range_end_ms: int) -> int:
        return sum(
            max(0, min(end, range_end_ms) - max(start, range_start_ms)) for start, end in self.thinking
        )


class RingTiming(BaseModel):
    """SIP call set-up times, in milliseconds from the first INVITE, which precedes the recording."""

    ring_ms: float | None = None
    early_media_ms: float | None = None
    """The start of audio that arrived before the answer."""
    answer_ms: float | None = None

    @property
    def caption(self) -> str:
        times_ms = {"rang": self.ring_ms, "early media": self.early_media_ms, "answered": self.answer_ms}
        return ", ".join(f"{name} after {ms:.0f} ms" for name, ms in times_ms.items() if ms is not None)


Rating = Literal["positive", "neutral", "negative"]


class Origin(BaseModel):
    """The provenance of an imported call."""

    format: str
    """`audio`, `vapi`, `retell` and so on."""
    key: str
    """The deduplication key, equal for every copy of the call."""
    recording_key: str | None = None
    """The deduplication key of the recording. Equals `key` if the call had no transcript."""
    file_keys: list[str] = []
    """Hashes of the file's path and inode. Set only for a call without a unique id."""
    vendor_id: str | None = None
    file: str | None = None
    """The file name, without its directory."""
    agent: str | None = None
    """The agent name from the user, or else from the export."""
    end_reason: str | None = None
    """The vendor's own end reason, unmapped."""
    sentiment: Rating | None = None
    """The caller's overall sentiment, from the vendor's analysis."""
    is_dated: bool = True
    """Whether the export has a start time. If not, `started_at` is the file's modification time."""
    times: Literal["measured", "reported", "coarse", "none"] = "none"
    """The source of turn times. `coarse` times are too imprecise to measure latency."""
    starts_at_speech: bool = False
    """Times are relative to the first turn, so greeting latency is unknown."""
    is_mix: bool = False
    """The recording was mono, so overlapping speech appears on both channels."""
    interrupted: list[int] = []
    """The indexes of the turns that the vendor reports as interrupted."""
    redacted: list[str] = []
    """The PII entity types that redaction searched for."""
    pending: bool = False
    """The call was stored on arrival and has not been judged yet."""
    forgotten: bool = False
    """The call was erased: its text, phone numbers and audio are deleted, and only counts remain."""


class WrongAnswer(BaseModel):
    """An answer that a reviewer confirmed wrong."""

    turn: int
    """An index into the call's turns."""
    note: str | None = None


class Review(BaseModel):
    rating: Rating | None = None
    """The caller's rating from the export, or a reviewer's rating."""
    wrong: list[WrongAnswer] = []


ReplayTiming = Literal["retimed", "original"]


class ReplayedTurn(GeneratedTurn):
    """A production caller's turn, in the form of a scripted turn. The transcript is in `Call.turns`."""

    old_turn: int
    """An index into the original call's turns."""


class ReplayMetadata(BaseModel):
    """The link from a replay to the original production call."""

    call_id: str | None = None
    """The id of the original call. None for a recording that was never imported."""
    file: str | None = None
    """The recording's file name, without its directory."""
    timing: ReplayTiming = "retimed"
    turns: list[ReplayedTurn] = []
    """One entry per replayed caller turn, followed by the turns that the replay did not reach."""
    old_latencies_ms: list[float] = []
    """The original call's latencies, for replies without a tool call."""
    divergence: Divergence | None = None
    """Compares the original call with the replay. None if they do not diverge, or have no speech."""


ExpectationOutcome = Literal["pass", "fail", "not_applicable", "not_checked"]
ReviewDecision = Literal["said", "not_said"]

NEEDS_REVIEW = "needs_review"
"""The kind of finding for an inconclusive forbidden phrase that has no decision yet."""
WAIT_FOR_TIMEOUT = "wait_for_timeout"
"""The end reason of a call on which the caller did not hear a turn's `wait_for` phrase."""


class ToolCall(BaseModel):
    name: str
    arguments: JsonValue = None
    valid: bool | None = None
    problem: str | None = None
    """The validation error for `arguments`."""
    status: int | None = None
    response: JsonValue = None
    fault: str | None = None
    """The error that the stub injected."""
    added_latency_ms: float = 0
    start_ms: int | None = None
    end_ms: int | None = None
    """None if the stub never responded."""
    dead_air_ms: float | None = None
    """The longest silence between the request and the reply that reports its result."""
    step: int | None = None
    """The index of the last caller turn before the request."""
    turns_before: int | None = None
    """The number of turns before the request. Orders the events of a text call."""

    @property
    def caption(self) -> str:
        outcome = self.fault or (self.status and f"status {self.status}") or "no answer"
        waited = f" after {self.added_latency_ms:.0f} ms" if self.added_latency_ms else ""
        return f"{self.name}: {outcome}{waited}"


class AudioSegment(BaseModel):
    """One reply on the recording."""

    start_ms: int
    end_ms: int
    clip: str | None = None
    """The name of a file beside the recording that contains the inconclusive segment."""


class PhraseReview(BaseModel):
    segments: list[AudioSegment] = Field(min_length=1)
    """The replies that may contain the phrase."""
    decision: ReviewDecision | None = None
    reviewed_at: datetime | None = None


class Expectation(BaseModel):
    kind: str
    outcome: ExpectationOutcome
    reason: str
    expected: str
    step: int | None = None
    """The scripted turn whose reply is checked. None for a call-level expectation."""
    met_by: int | None = None
    """The scripted turn whose reply satisfied the expectation."""
    matcher: str | None = None
    """The named matcher that contains the expectation."""
    review: PhraseReview | None = None
    """Set where recognition could not decide whether a forbidden phrase was said."""

    @property
    def key(self) -> tuple[int | None, str]:
        """Identifies the expectation across evaluations of the same call."""
        return self.step, self.expected


class Finding(BaseModel):
    kind: str
    severity: Severity
    at_ms: int | None = None
    message: str
    step: int | None = None
    expected: str | None = None
    matcher: str | None = None
    heard: str | None = None
    """The transcript of what the agent said."""
    usual_cause: str | None = None
    clip: str | None = None
    """The name of a file beside the recording that contains the inconclusive segment."""
    preceded_by: list[str] = []
    """The noise edits and injected faults that preceded the finding."""
    is_downgraded: bool = False
    """The finding would be a failure, but scheduling lag or a stub worker crash could explain it."""
    origin: Literal["call", "judge"] = "call"
    """`call` findings were observed live and persist. `judge` findings are recomputed on each evaluation."""


class PreMaskingResults(BaseModel):
    """Results computed before secrets or card numbers were masked, where masking would change them."""

    has_masked_audio: bool = False
    expectations: list[Expectation] = []
    findings: dict[str, list[Finding]] = {}
    """By kind. These replace the detectors' findings of the same kind."""

    def find_expectation(self, step: int | None, expected: str) -> Expectation | None:
        return next(
            (expectation for expectation in self.expectations if expectation.key == (step, expected)), None
        )


class Ending(BaseModel):
    by: Literal["caller", "agent", "rig", "unknown"]
    """`unknown` occurs only on imported calls."""
    reason: str
    at_ms: int | None = None
    target: str | None = None
    """The transfer destination."""


class Retry(BaseModel):
    """An earlier attempt at a call, which ended in the rig's own error and was repeated."""

    kind: str
    message: str
    """The kind and the message of the error finding."""
    carrier_call_id: str | None = None
    """The id by which the agent knew that attempt."""


class Call(BaseModel):
    id: str
    scenario: str
    scenario_hash: str
    repeat: int = 0
    variant: dict[str, JsonValue] = {}
    """The call's cell in the scenario's matrix."""
    seed: int | None = None
    noise: dict[str, JsonValue] = {}
    """The scenario's noise settings, with any preset expanded."""
    source: Literal["simulated", "imported", "replay"] = "simulated"
    origin: Origin | None = None
    review: Review | None = None
    replayed: ReplayMetadata | None = None
    started_at: datetime
    language: str = "en"
    medium: Literal["audio", "text"] = "audio"
    """A text call has no times. An imported call is `text` unless all of its turns have times."""
    timed_only: bool = False
    """The call is outside a load test's transcription sample, so unchecked expectations do not warn."""
    carrier_call_id: str | None = None
    """The id by which the agent knew the call, for finding its logs."""
    from_number: str | None = None
    to_number: str | None = None
    ringing: RingTiming | None = None
    ended: Ending
    verdict: Verdict = "error"
    audio: str | None = None
    """The recording: the caller on channel 0, the agent on channel 1."""
    pacing_p99_ms: float | None = None
    """The scheduling lag of outbound frames and of inbound timestamps."""
    pacing_max_ms: float | None = None
    non_speech_spans: list[tuple[int, int]] = []
    """Audible agent audio that is not speech, as (start_ms, end_ms). Empty for an imported call."""
    caller: Caller | None = None
    """None for a scripted caller."""
    context: dict[str, str] = {}
    turns: list[Turn] = []
    tool_calls: list[ToolCall] = []
    tool_trace: Literal["whole", "partial", "unreached"] | None = None
    """`partial` if a request in the run matched no call; `unreached` if the stubs received no request."""
    state: dict[str, JsonValue] = {}
    """The stubs' state at the end of the call."""
    hearings: list[PhraseVerification] = []
    """Phrase verification results."""
    observed: ExternalResults | None = None
    """The results of external checks."""
    opinion: JudgeResult | None = None
    """The LLM judge's raw result."""
    probes: list[ProbeAnswer] = []
    figures: TurnMetrics | None = None
    """Turn-taking metrics."""
    expectations: list[Expectation] = []
    findings: list[Finding] = []
    overruled: list[Finding] = []
    """The original live findings whose severity the suite overrode or disabled."""
    retries: list[Retry] = []
    notes: list[str] = []
    """Informational messages. They do not affect the verdict."""
    score: Score | None = None
    masking: PreMaskingResults | None = None
    """None where masking changed nothing that a check reads."""

    @property
    def agent_turns(self) -> list[Turn]:
        return [turn for turn in self.turns if turn.speaker == "agent"]

    @property
    def caller_turns(self) -> list[Turn]:
        return [turn for turn in self.turns if turn.speaker == "caller"]

    @property
    def was_connected(self) -> bool:
        """Whether the agent was reached and the rig did not abort the call."""
        return self.ended.by != "rig" and self.ended.reason != "unreachable"

    @property
    def has_untranscribed_speech(self) -> bool:
        return any(turn.text is None for turn in self.agent_turns)

    @property
    def unreliable_replies(self) -> list[Turn]:
        """The agent turns with an unreliable transcript, except for notices and menus.

        Those precede the caller's first speech, in a call whose opening also has reliable speech.
        """
        opening = list(takewhile(lambda turn: (turn.speaker, turn.kind) != ("caller", "speech"), self.turns))
        has_greeting = any(turn.speaker == "agent" and not turn.is_unreliable for turn in opening)
        replies = self.turns[len(opening) if has_greeting else 0 :]
        return [turn for turn in replies if turn.is_unreliable and not turn.is_notice]

    @property
    def events(self) -> list[Turn | ToolCall]:
        """Turns and tool calls in chronological order."""
        events: list[Turn | ToolCall] = list(self.turns)
        for tool in reversed(self.tool_calls):
            events.insert(tool.turns_before or 0, tool)
        if all(event.start_ms is not None for event in events):  # an export may time only some
            events.sort(key=lambda event: event.start_ms or 0)
        return events

    @property
    def greeting(self) -> Turn | None:
        """The agent's turn before the first caller turn, after any notices."""
        first = next((turn for turn in self.turns if not turn.is_notice), None)
        return first if first and first.speaker == "agent" else None

    @property
    def first_audio_ms(self) -> int | None:
        """The start of the agent's speech before the first caller turn: a notice, or else the greeting."""
        return self.turns[0].start_ms if self.turns and self.turns[0].speaker == "agent" else None

    @property
    def latencies_ms(self) -> list[float]:
        """The latencies of replies without a tool call."""
        return [
            turn.latency_ms
            for turn in self.turns
            if turn.latency_ms is not None and not self.has_tool_call_for(turn)
        ]

    @property
    def tool_latencies_ms(self) -> list[float]:
        return [
            turn.latency_ms
            for turn in self.turns
            if turn.latency_ms is not None and self.has_tool_call_for(turn)
        ]

    @property
    def stops_ms(self) -> list[float]:
        return [turn.stop_ms for turn in self.turns if turn.stop_ms is not None and not turn.stop_is_doubtful]

    def has_finding(self, *kinds: str) -> bool:
        return any(finding.kind in kinds for finding in self.findings)

    def get_generation_ms_between(self, range_start_ms: int, range_end_ms: int) -> int:
        """The milliseconds of the interval that were spent generating the caller's next turn."""
        return self.caller.get_generation_ms_between(range_start_ms, range_end_ms) if self.caller else 0

    def has_tool_call_for(self, reply: Turn) -> bool:
        """Whether the agent called a tool for this reply, rather than after it."""
        return any(
            tool.step == reply.step and (tool.start_ms or 0) <= (reply.end_ms or 0)
            for tool in self.tool_calls
        )
