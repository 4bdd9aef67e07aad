"""Builds a call's script, with all of its audio encoded, before dialling."""

from dataclasses import dataclass, replace

from rig.audio.codecs import Codec
from rig.caller.call_handle import CallerCoroutine, CallHandle
from rig.caller.dynamic import DynamicConversation
from rig.caller.replay import OriginalTimingReplay, RecordedCaller, RetimedReplay
from rig.caller.synthesis import CleanTurn, TurnSynthesizer, Utterance
from rig.caller.turn_taking import Conversation
from rig.record.call import Caller, ReplayTiming
from rig.suite.agent import Agent
from rig.suite.scenario import Scenario, Step, apply_persona_voice, build_step

_CONVERSATIONS = {None: Conversation, "retimed": RetimedReplay, "original": OriginalTimingReplay}


@dataclass(frozen=True)
class Script:
    scenario: Scenario
    utterances: list[Utterance]
    """One per turn."""
    greeting_wait_ms: int
    gap: Utterance | None = None
    """The audio looped between turns. None for silence."""
    dynamic_caller: Caller | None = None
    """The dynamic caller that continues after the scripted turns. Its turns are appended during the call."""
    is_interactive: bool = False
    timing: ReplayTiming | None = None
    """Set only for a replay."""

    def run_conversation(self, call: CallHandle) -> CallerCoroutine[str]:
        """Run the conversation, and return the caller's reason for hanging up."""
        if not self.dynamic_caller:
            return _CONVERSATIONS[self.timing](call, self.scenario, self.greeting_wait_ms).run_turns(
                self.utterances
            )
        return DynamicConversation(
            call,
            self.scenario,
            self.greeting_wait_ms,
            self.dynamic_caller,
            is_interactive=self.is_interactive,
        ).run_turns(self.utterances)


class ReplayWriter:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._clean_turns: dict[RecordedCaller, list[CleanTurn]] = {}

    def write(self, recorded_caller: RecordedCaller, synthesizer: TurnSynthesizer) -> Script:
        scenario = synthesizer.scenario
        steps = [build_step(scenario, cue) for cue in recorded_caller.cues]
        if not synthesizer.codec:
            steps = [
                step.model_copy(update={"say": text})
                for step, text in zip(steps, recorded_caller.texts, strict=True)
            ]
            utterances = [
                synthesizer.synthesize_turn(step, turn_index) for turn_index, step in enumerate(steps)
            ]
        else:
            synthesize_turn = (
                _synthesize_fixed_length
                if recorded_caller.timing == "original"
                else TurnSynthesizer.synthesize_turn
            )
            self._clean_turns[recorded_caller] = self._clean_turns.get(recorded_caller) or _encode_excerpts(
                recorded_caller, synthesizer.codec
            )
            clean_turns = zip(steps, self._clean_turns[recorded_caller], strict=True)
            utterances = [
                synthesize_turn(synthesizer, step, turn_index, clean)
                for turn_index, (step, clean) in enumerate(clean_turns)
            ]
        return Script(
            scenario.model_copy(update={"turns": steps}),
            utterances,
            self._get_greeting_wait_ms(scenario, recorded_caller),
            synthesizer.synthesize_gap(),
            timing=recorded_caller.timing,
        )

    def _get_greeting_wait_ms(self, scenario: Scenario, recorded_caller: RecordedCaller) -> int:
        """A greeting is not required because the original had one, but the new agent gets as much time."""
        if self._agent.greeting == "auto":
            return max(
                self._agent.greeting_wait_ms, min(recorded_caller.first_word_ms, scenario.reply_timeout_ms)
            )
        return scenario.required_reply_timeout_ms if self._agent.greeting == "required" else 0


def _encode_excerpts(recorded_caller: RecordedCaller, codec: Codec) -> list[CleanTurn]:
    clips = [excerpt.clip.resample(codec.rate) for excerpt in recorded_caller.excerpts]
    return [
        (clip, Utterance(codec.encode_frames(clip), excerpt.spans, text))
        for clip, excerpt, text in zip(clips, recorded_caller.excerpts, recorded_caller.texts, strict=True)
    ]


def _synthesize_fixed_length(
    synthesizer: TurnSynthesizer, step: Step, turn_index: int, clean: CleanTurn
) -> Utterance:
    """Neither an inserted pause nor a reverberation tail may shift the following turns."""
    step = step.model_copy(update={"noise": step.noise.expand_preset().model_copy(update={"pause_ms": 0})})
    noisy = synthesizer.synthesize_turn(step, turn_index, clean)
    return replace(noisy, frames=noisy.frames[: len(clean[1].frames)])


class ScriptWriter:
    def __init__(self, agent: Agent, codec: Codec | None, *, keys_as_tones: bool = False) -> None:
        """If `codec` is None, the scripts are for a chat and contain only text."""
        self._agent, self._codec, self._keys_as_tones = agent, codec, keys_as_tones
        self._clean_turns: dict[object, CleanTurn] = {}
        self._replays = ReplayWriter(agent)

    def write(
        self, scenario: Scenario, repeat: int, caller: Caller | None = None, *, is_interactive: bool = False
    ) -> Script:
        """If `caller` is from a stored call, its generated turns are synthesized exactly as before."""
        synthesizer = self.create_synthesizer(scenario, repeat, caller)
        opening = apply_persona_voice(scenario).turns[: caller.opening if caller else None]
        utterances = [
            synthesizer.synthesize_turn(step, index, self.synthesize_clean(step, scenario.language))
            for index, step in enumerate(opening)
        ]
        turn_index = len(opening)
        for step in scenario.turns[len(opening) :]:
            is_silence = step.kind == "silence"
            utterances.append(
                synthesizer.synthesize_clean(step)[1]
                if is_silence
                else synthesizer.synthesize_in_clauses(step, turn_index)
            )
            turn_index += not is_silence
        dynamic_caller = caller if scenario.has_dynamic_caller or is_interactive else None
        wait_ms = self._get_greeting_wait_ms(scenario, has_turns=bool(scenario.turns or dynamic_caller))
        return Script(
            scenario, utterances, wait_ms, synthesizer.synthesize_gap(), dynamic_caller, is_interactive
        )

    def write_replay(self, scenario: Scenario, repeat: int, recorded_caller: RecordedCaller) -> Script:
        return self._replays.write(recorded_caller, self.create_synthesizer(scenario, repeat, None))

    def create_synthesizer(self, scenario: Scenario, repeat: int, caller: Caller | None) -> TurnSynthesizer:
        expected = [
            phrase for _, expect in scenario.list_expectations() for phrase in expect.list_protected_phrases()
        ]
        protected = (*expected, *(caller.facts.values() if caller else ()))
        is_persona = bool(caller and caller.type)
        return TurnSynthesizer(
            scenario, self._codec, self._keys_as_tones, repeat, protected, caches_speech=not is_persona
        )

    def synthesize_clean(self, step: Step, language: str) -> CleanTurn:
        """Raises BadInput if `step` cannot be synthesized."""
        content = step.say, step.audio, step.sound, step.dtmf, step.silence_ms, step.beep, step.side_talk
        key = step.language or language, content, step.voice, step.speed
        if key not in self._clean_turns:
            minimal_scenario = Scenario.model_construct(id="", language=language)
            self._clean_turns[key] = TurnSynthesizer(
                minimal_scenario, self._codec, self._keys_as_tones
            ).synthesize_clean(step)
        return self._clean_turns[key]

    def _get_greeting_wait_ms(self, scenario: Scenario, *, has_turns: bool) -> int:
        starts_with_barge_in = bool(scenario.turns) and scenario.turns[0].overlap_after_ms is not None
        if self._agent.greeting == "required":
            return scenario.required_reply_timeout_ms
        if starts_with_barge_in or not has_turns:
            return scenario.reply_timeout_ms
        return self._agent.greeting_wait_ms if self._agent.greeting == "auto" else 0
