"""Suite models for a scenario and its turns, and the conversion of a dynamic call back into a script."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rig.record import Call
from rig.record.call import Caller, GeneratedTurn, ReplayTiming
from rig.record.turn import TurnKind
from rig.suite.callers import Answer, ContextSelection, Generated, Persona
from rig.suite.expectations import Expect
from rig.suite.fields import (
    DtmfDigits,
    Milliseconds,
    NameOrPath,
    OneOrMany,
    PhoneNumber,
    Scalar,
    Section,
    Shorthand,
    SpokenText,
    SuitePath,
    Text,
)
from rig.suite.noise import Matrix, Noise, get_cell_noise
from rig.suite.stubs import Faults


class Limits(Section):
    stop_ms: Milliseconds = 1000
    """The time that the agent may keep speaking after a barge-in. Longer is a `talked_over` finding."""
    pause_ms: Milliseconds = 1000
    """If the agent takes the turn during a caller's pause of up to this length, that is `talked_over`."""
    hole_ms: Annotated[Milliseconds, Field(ge=40)] = 100
    """An audio dropout of at least this length inside a phrase is an `underrun` finding."""
    silence_ms: Milliseconds = 5000
    """A silence longer than this while a reply is expected is a `dead_air` finding."""
    idle_ms: Milliseconds = 3000
    """An idle prompt ("are you there?") after less silence than this is an `early_idle_prompt` finding."""
    hang_up_ms: Milliseconds = 10_000
    """A call that stays open this long after the agent's goodbye is a `no_hang_up` finding."""
    slowdown_ms: Milliseconds = 500
    """A steady rise in reply latency of this much during a call is a `slowing_down` finding."""
    loop_likeness: Annotated[float, Field(gt=0, le=1)] = 0.9
    """Two consecutive replies with at least this similarity, from 0 to 1, are a `loop` finding."""


class Replay(Shorthand):
    """A recorded call whose caller is replayed to the agent."""

    shorthand_field = "audio"

    audio: SuitePath | None = None
    """A stereo recording with one party per channel. `replay: FILE` is shorthand for this setting."""
    call: Text | None = None
    """The id of an imported call, instead of `audio`."""
    caller_channel: Literal["left", "right"] = "left"
    """The channel of `audio` that contains the caller. `left` is the first channel."""
    timing: ReplayTiming = "retimed"
    """`retimed` makes each turn wait for the agent's reply. `original` keeps the recording's timing."""
    tools: Literal["stubs", "recorded"] = "stubs"
    """`recorded` makes the stubs return the imported call's tool results, with the recorded latencies."""

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if self.audio and self.call:
            raise ValueError("this replay has both audio and call. Keep one")
        if not (self.audio or self.call):
            raise ValueError("this replay plays nothing. Give it a file as audio, or an imported id as call")
        if self.call and self.caller_channel != "left":
            raise ValueError("an imported call has its channels in order already. Remove caller_channel")
        return self

    @property
    def channel_index(self) -> int:
        return int(self.caller_channel == "right")


_ACTIONS = ("say", "audio", "sound", "dtmf", "silence_ms", "side_talk", "hold_music_ms")
_REQUIRED_REPLY_TIMEOUT_MS = 15_000
_OVERLAP_FIELDS = ("interrupt_after_ms", "backchannel_after_ms", "interrupt_tool_after_ms")


class TurnSettings(Section):
    """Settings for a suite, a scenario or a turn. The innermost level wins."""

    voice: NameOrPath | None = None
    """The caller's Piper voice: a name, or the path of a `.onnx` file. Defaults to the language's voice."""
    speed: Annotated[float, Field(ge=0.5, le=2)] = 1
    """The caller's speaking rate, from 0.5 to 2."""
    noise: Noise = Noise()
    """Audio, network and text impairments: a mapping of settings, or a preset's name."""
    end_of_turn_ms: Annotated[Milliseconds, Field(ge=100)] = 1500
    """The silence after which the caller responds to a reply that ends in a question or a request."""
    pause_wait_ms: Milliseconds = 3500
    """The silence to wait for after a statement, in case the agent has only paused. If `end_of_turn_ms` is
    set and this is not, that value applies instead."""
    notice_wait_ms: Milliseconds = 8000
    """The silence to wait for after a recording notice or a menu that precedes the greeting."""
    filler_wait_ms: Milliseconds = 4000
    """The silence to wait for after a short reply that may be a filler phrase. If only `end_of_turn_ms` is
    set, that value applies instead."""
    reply_timeout_ms: Annotated[Milliseconds, Field(ge=100)] = 8000
    """The timeout for a reply to start. Exceeding it is a `no_reply` finding. Unless this is set, a
    required reply gets 15000."""
    max_reply_ms: Annotated[Milliseconds, Field(ge=1000)] = 120_000
    """The maximum duration of a reply. Exceeding it is an `endless_reply` finding."""

    @property
    def required_reply_timeout_ms(self) -> int:
        """The timeout for a required reply. The default is long, because a slow reply is no missing reply."""
        return (
            self.reply_timeout_ms
            if "reply_timeout_ms" in self.model_fields_set
            else _REQUIRED_REPLY_TIMEOUT_MS
        )

    @property
    def statement_end_of_turn_ms(self) -> int:
        """The end-of-turn silence for a reply that does not yield the turn."""
        if self.model_fields_set & {"end_of_turn_ms", "pause_wait_ms"} == {"end_of_turn_ms"}:
            return self.end_of_turn_ms
        return max(self.end_of_turn_ms, self.pause_wait_ms)

    @property
    def filler_end_of_turn_ms(self) -> int:
        """The end-of-turn silence for a reply that may be only a filler phrase."""
        if self.model_fields_set & {"end_of_turn_ms", "filler_wait_ms"} == {"end_of_turn_ms"}:
            return self.end_of_turn_ms
        return max(self.end_of_turn_ms, self.filler_wait_ms)


LanguageTag = Annotated[str, Field(pattern=r"^[A-Za-z]{2,3}([-_][A-Za-z0-9]{2,4})?$")]


class Step(TurnSettings):
    """One turn of the caller."""

    say: SpokenText | None = None
    """Text for the caller to speak."""
    correction: SpokenText | None = None
    """A self-correction, such as "No, sorry, Wednesday.", spoken after `say` and a seeded pause of 400 to
    800 ms."""
    side_talk: SpokenText | None = None
    """Text that the caller speaks to someone else, away from the microphone. No reply is required."""
    hold_music_ms: Annotated[Milliseconds, Field(ge=100, le=600_000)] | None = None
    """Put the agent on hold, with seeded music, for this long. No reply is required."""
    audio: SuitePath | None = None
    """A WAV, FLAC, MP3 or Ogg file to play."""
    beep: bool = False
    """End the turn with a voicemail beep. If this is the first turn, it starts without waiting for the
    agent."""
    sound: Literal["cough", "door"] | None = None
    """A non-speech sound. Requires `backchannel_after_ms`."""
    dtmf: DtmfDigits | None = None
    """DTMF digits to send."""
    silence_ms: Milliseconds | None = None
    """Stay silent for this long."""
    interrupt_after_ms: Milliseconds | None = None
    """Barge in this long after the agent's reply starts."""
    backchannel_after_ms: Milliseconds | None = None
    """Speak as a backchannel this long after the agent's reply starts. The agent should keep speaking."""
    interrupt_tool_after_ms: Milliseconds | None = None
    """Barge in this long after the agent calls a stub."""
    wait_for: SpokenText | None = None
    """Do not start this turn until the agent has said this phrase since the caller's previous turn."""
    wait_ms: Milliseconds = 0
    """An additional delay before this turn starts."""
    reply: Literal["required", "optional"] = "required"
    """Whether the agent must reply to this turn."""
    expect: OneOrMany[Expect] = []
    """Expectations for the agent's reply to this turn."""
    language: LanguageTag | None = None
    """The language of this turn and of its reply, on a bilingual line. Defaults to the call's language."""
    example_response: Scalar | None = None
    """An example of a good reply, for documentation. It is never checked."""

    @model_validator(mode="after")
    def _validate_action(self) -> Self:
        actions = [name for name in _ACTIONS if getattr(self, name) is not None]
        if not actions:
            raise ValueError("this turn does nothing. Give it one of say, audio, dtmf or silence_ms")
        if len(actions) > 1:
            raise ValueError(f"this turn has {' and '.join(actions)}. Start a turn for each, with a dash")
        if len(overlap_fields := [name for name in _OVERLAP_FIELDS if getattr(self, name) is not None]) > 1:
            raise ValueError(
                "a turn either interrupts or is a backchannel. "
                f"Remove {overlap_fields[0]} or {overlap_fields[1]}"
            )
        if self.beep and not (self.say or self.audio):
            raise ValueError("`beep` follows a voicemail greeting. Add `say` or `audio` to this turn")
        if self.correction and not self.say:
            raise ValueError("`correction` follows the words that it corrects. Add `say` to this turn")
        if self.correction and (self.beep or self.kind == "backchannel"):
            raise ValueError("`correction` excludes `beep` and `backchannel_after_ms`. Remove one of them")
        if self.side_talk and self.kind != "backchannel" and overlap_fields:
            raise ValueError(
                f"`side_talk` is no barge-in. Replace `{overlap_fields[0]}` with `backchannel_after_ms`"
            )
        if self.hold_music_ms and overlap_fields:
            raise ValueError(f"`hold_music_ms` starts after the agent's reply. Remove `{overlap_fields[0]}`")
        if self.sound and self.backchannel_after_ms is None:
            raise ValueError("`sound` plays while the agent speaks. Add `backchannel_after_ms: 600`")
        if self.overlap_after_ms is not None and self.silence_ms is not None:
            raise ValueError(
                f"`silence_ms` cannot be combined with `{overlap_fields[0]}`. Use say, audio or dtmf"
            )
        if self.overlap_after_ms is not None and self.wait_ms:
            raise ValueError(f"`wait_ms` cannot be combined with `{overlap_fields[0]}`. Remove wait_ms")
        if self.overlap_after_ms is not None and self.wait_for:
            raise ValueError(f"`wait_for` cannot be combined with `{overlap_fields[0]}`. Remove one")
        return self

    def overrides_language(self, call_language: str) -> bool:
        """Whether the call's voice cannot speak this turn. A regional variant has the same voices."""
        codes = {re.split("[-_]", tag.lower())[0] for tag in (self.language or call_language, call_language)}
        return len(codes) > 1

    @property
    def overlap_after_ms(self) -> int | None:
        return next((ms for name in _OVERLAP_FIELDS if (ms := getattr(self, name)) is not None), None)

    @property
    def kind(self) -> TurnKind:
        if self.backchannel_after_ms is not None:
            return "backchannel"
        if self.dtmf is not None:
            return "dtmf"
        # Side talk and music are not addressed to the agent, so they count as silence for turn taking.
        return "silence" if self.silence_ms is not None or self.side_talk or self.hold_music_ms else "speech"

    @property
    def intended_text(self) -> str | None:
        return f"{self.say} {self.correction}" if self.correction else self.say

    @property
    def expects_reply(self) -> bool:
        return self.kind == "speech" and self.reply == "required"


class CallSettings(TurnSettings):
    """Settings for a suite or a scenario. Lists and mappings are merged; otherwise the scenario wins."""

    language: LanguageTag = "en"
    """The call's language tag. It selects the default voice, the recognizer's language and how numbers are
    read."""
    from_number: Annotated[PhoneNumber | None, Field(alias="from")] = None
    """The caller's phone number. Defaults to a different fictional number for each call."""
    to_number: Annotated[PhoneNumber | None, Field(alias="to")] = None
    """The dialled phone number. Defaults to a different fictional number for each call."""
    context: ContextSelection = {}
    """Variables, the name of an entry in `contexts`, or a list of both. The agent receives the variables as
    custom parameters."""
    tags: OneOrMany[Text] = []
    """Labels for selecting scenarios with `--tag`."""
    expect: OneOrMany[Expect] = []
    """Expectations for the whole call."""
    forbidden: OneOrMany[SpokenText] = []
    """Phrases that fail the call if the agent says them."""
    severities: dict[str, Literal["off", "warn", "fail"]] = {}
    """Overrides the severity (`off`, `warn` or `fail`) of built-in findings, by kind."""
    limits: Limits = Limits()
    """The thresholds of the built-in detectors."""
    max_turns: Annotated[int, Field(ge=1, le=2000)] = 20
    """The number of turns after which a dynamic caller (`persona` or `answers`) hangs up."""
    max_call_ms: Annotated[Milliseconds, Field(ge=1000)] = 600_000
    """The call duration after which a dynamic caller starts no new turn."""
    faults: dict[str, Faults] = {}
    """Overrides the stubs' fault settings, by stub name."""
    matrix: Matrix = Matrix()
    """Axes to vary. One call is made for each combination of their values."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed for every random choice that the rig makes."""
    repeat: Annotated[int, Field(ge=1, le=100_000)] = 1
    """How many times to make the call."""
    min_pass: Annotated[int, Field(ge=1)] | None = None
    """The scenario passes if at least this many repeats pass, unless a repeat trips a hard gate."""
    retries: Annotated[int, Field(ge=0, le=2)] = 2
    """How many times to retry a call that ends in a rig error. Set 0 if calls have side effects."""
    first_repeat: Annotated[int, Field(ge=0)] = 0
    """The index of the first repeat. Each index has its own random noise and faults."""
    before_call: Text | None = None
    """A Python function to run before each call, as `file.py:function` or `module:function`."""
    after_call: Text | None = None
    """A Python function to run after each call, as `file.py:function` or `module:function`."""


class Scenario(CallSettings):
    id: Text
    """The scenario's identifier, unique within the suite."""
    description: Scalar | None = None
    """Free text for documentation."""
    known_failure: Text | None = None
    """The reason why the scenario is known to fail. Setting it downgrades the failure to a warning."""
    turns: Annotated[list[Step], Field(max_length=2000)] = []
    """The caller's turns, in order. With `[]`, the caller only listens to the greeting."""
    persona: Persona | None = None
    """A caller played by a language model, who takes over after any `turns`."""
    answers: OneOrMany[Answer] = []
    """A rule-based caller, who responds to the agent's phrases after any `turns`. It needs no model."""
    replay: Replay | None = None
    """A recorded call whose caller is replayed to the agent, instead of `turns`."""
    timing: ReplayTiming | None = None
    """An alternative spelling of `replay.timing`."""
    draft: OneOrMany[Text] = []
    """The missing matchers or contexts that the scenario refers to. A draft is listed but not run."""
    source: dict[Text, Scalar] = {}
    """Where the scenario came from, for documentation."""
    generated: Generated | None = None
    """Hashes written by `rig personas`, which distinguish a stale persona from an edited one."""

    @model_validator(mode="after")
    def _validate_caller(self) -> Self:
        if self.persona and self.answers:
            raise ValueError("this scenario has both a persona and answers. Keep one")
        if self.replay and (self.has_dynamic_caller or self.turns):
            raise ValueError("`replay` excludes other callers. Remove turns, persona and answers")
        if not (self.has_dynamic_caller or self.replay or "turns" in self.model_fields_set):
            raise ValueError("`turns` is missing. Add it, or a `persona`, or `answers`, or a `replay`")
        return self

    @model_validator(mode="after")
    def _validate_timing(self) -> Self:
        if self.timing and not self.replay:
            raise ValueError("`timing` requires `replay`. Add `replay`, or remove `timing`")
        if self.timing and self.replay and "timing" in self.replay.model_fields_set:
            raise ValueError("both `timing` and `replay.timing` are set. Keep one")
        return self

    @property
    def has_dynamic_caller(self) -> bool:
        return bool(self.persona or self.answers)

    @property
    def resolved_replay(self) -> Replay | None:
        """`replay`, with the scenario-level `timing` applied."""
        if self.replay and self.timing:
            return self.replay.model_copy(update={"timing": self.timing})
        return self.replay

    def list_expectations(self) -> list[tuple[int | None, Expect]]:
        """Pair each expectation with its turn's index, or with None if it covers the whole call."""
        turn_expectations = [
            (index, expect) for index, step in enumerate(self.turns) for expect in step.expect
        ]
        return [*turn_expectations, *((None, expect) for expect in self.expect)]

    @property
    def expects_hang_up_or_transfer(self) -> bool:
        return any(
            expect.hangs_up or expect.transfers or expect.transfers_to or expect.behaviour == "hand_off"
            for _, expect in self.list_expectations()
        )

    def apply_cell(self, cell: dict[str, Any]) -> Self:
        """Apply one matrix cell to a resolved scenario. The cell's values override every level."""
        settings = {name: value for name, value in cell.items() if name in ("voice", "speed")}
        noise = get_cell_noise(cell)

        def get_overrides(section: TurnSettings) -> dict[str, Any]:
            return settings | ({"noise": noise.merge_over(section.noise)} if noise.model_fields_set else {})

        turns = [
            step.model_copy(
                update=get_overrides(step)
                | ({"voice": step.voice} if step.overrides_language(self.language) else {})
            )
            for step in self.turns
        ]
        scenario_overrides = {"turns": turns, "matrix": Matrix(), "seed": cell.get("seed", self.seed)}
        return self.model_copy(update=get_overrides(self) | scenario_overrides)


_SPEEDS = {"busy": 1.15, "aggressive": 1.1, "talkative": 1.05, "distrustful": 0.95, "confused": 0.9}
_ENGLISH_VOICES = {"female": "kristin", "male": "bryce"}


def to_scripted_scenario(scenario: Scenario, call: Call) -> Scenario:
    """Return `scenario` with the turns that the caller spoke in `call` as its script. Idempotent."""
    if call.replayed:
        return scenario.model_copy(
            update={"turns": [build_step(scenario, turn) for turn in call.replayed.turns]}
        )
    if not (caller := call.caller):
        return scenario
    scenario = apply_persona_voice(scenario)
    turns = [*scenario.turns[: caller.opening], *(build_step(scenario, turn) for turn in caller.turns)]
    return scenario.model_copy(update={"turns": turns, "persona": None, "answers": [], "generated": None})


def apply_persona_voice(scenario: Scenario) -> Scenario:
    """Fill an unset `voice` and `speed` from the persona's gender and type."""
    if not (defaults := _get_persona_defaults(scenario)):
        return scenario

    def select_unset(section: TurnSettings) -> dict[str, Any]:
        return {name: value for name, value in defaults.items() if name not in section.model_fields_set}

    turns = [
        step if step.overrides_language(scenario.language) else step.model_copy(update=select_unset(step))
        for step in scenario.turns
    ]
    return scenario.model_copy(update=select_unset(scenario) | {"turns": turns})


def _get_persona_defaults(scenario: Scenario) -> dict[str, Any]:
    if not (persona := scenario.persona):
        return {}
    is_american = scenario.language.lower() in ("en", "en-us", "en_us")
    voice = _ENGLISH_VOICES.get(persona.gender or "") if is_american else None
    return {name: value for name, value in (("speed", _SPEEDS.get(persona.type)), ("voice", voice)) if value}


def build_step(scenario: Scenario, turn: GeneratedTurn) -> Step:
    names = TurnSettings.model_fields.keys() & scenario.model_fields_set
    inherited = _get_persona_defaults(scenario) | {name: getattr(scenario, name) for name in names}
    return Step.model_construct(**inherited, **turn.model_dump(exclude_defaults=True, exclude={"old_turn"}))


def create_caller_record(scenario: Scenario) -> Caller:
    """Return the initial `Caller` record, with no dynamic turns yet."""
    persona = scenario.persona.model_dump(exclude={"gender"}) if scenario.persona else {}
    return Caller(**persona, opening=len(scenario.turns))


def build_sample_turns(scenario: Scenario) -> list[Step]:
    """Return a sample of the turns generated at run time, so that preflight can check voice and noise."""
    if scenario.replay:
        return [build_step(scenario, GeneratedTurn())]
    return [build_step(scenario, GeneratedTurn(say="Hello."))] if scenario.has_dynamic_caller else []
