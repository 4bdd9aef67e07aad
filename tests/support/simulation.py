"""A complete call on a fake clock: the real caller, playout, audio analysis and judge, with no socket."""

import asyncio
import heapq
from concurrent.futures import Future
from datetime import UTC, datetime
from itertools import count

from rig.audio.codecs import MULAW
from rig.call.session import CallCallbacks, CallSession
from rig.caller.call_handle import RemainderRequest, ResponseRequest
from rig.caller.policy import CallerController, RuleBasedPolicy
from rig.caller.script import ScriptWriter
from rig.judge.verdict import judge_call
from rig.record import Call
from rig.runner.call_record import finalize_dynamic_caller
from rig.speech.analysis import analyze_audio
from rig.speech.live_transcript import LiveTranscript
from rig.speech.vad import VadBatch
from rig.suite.agent import Agent
from rig.suite.scenario import create_caller_record
from rig.suite.schema import Suite
from rig.wire.events import Audio
from rig.wire.transport import Line


def create_scenario(turns, **settings):
    scenario = {"id": "test", "turns": turns, "expect": [{"latency_max_ms": 60_000}], **settings}
    suite = Suite.model_validate(
        {"name": "test", "agent": {"url": "ws://127.0.0.1"}, "scenarios": [scenario]}
    )
    return suite.resolve_scenario(suite.scenarios[0])


class Simulation(Line, CallCallbacks):
    """`agent` is called as each caller turn begins, and schedules the agent's events.

    With `answers` or a `persona` the caller is dynamic. A persona needs `create_policy`, which takes its
    voice. Each response takes `thinking_ms`, and the remainder of a long turn takes `rest_ms`.
    """

    def __init__(
        self,
        turns,
        agent=None,
        *,
        greeting_wait_ms=0,
        transcripts=(),
        create_policy=None,
        thinking_ms=0,
        rest_ms=0,
        **settings,
    ):
        self.scenario = create_scenario(turns, **settings)
        agent_settings = Agent(url="ws://127.0.0.1", greeting_wait_ms=greeting_wait_ms)
        self.writer = ScriptWriter(agent_settings, MULAW)
        self.caller = create_caller_record(self.scenario) if self.scenario.has_dynamic_caller else None
        script = self.writer.write(self.scenario, 0, self.caller)
        voice = self.writer.create_synthesizer(self.scenario, 0, None)
        self._controller = CallerController(
            create_policy(voice) if create_policy else RuleBasedPolicy(self.scenario), voice, _run_inline
        )
        self._delays_ms = {ResponseRequest: thinking_ms, RemainderRequest: rest_ms}
        self.vad_batch = VadBatch()
        self.session = CallSession(self, MULAW, script, self, self.vad_batch)
        self.frames = []
        self.sent = []
        self._agent, self._transcripts = agent, iter(transcripts)
        self._events, self._sequence_numbers = [], count()

    def schedule_event(self, at_ms, event):
        heapq.heappush(self._events, (at_ms, next(self._sequence_numbers), event))

    def send_burst(self, at_ms, clip):
        self.schedule_event(at_ms, Audio(clip.to_pcm16(), clip.rate))

    def send_paced(self, at_ms, clip, get_lag_ms=lambda frame: 0):
        for frame, start_ms in enumerate(range(0, int(clip.duration_ms), 20)):
            self.send_burst(at_ms + start_ms + get_lag_ms(frame), clip.slice_ms(start_ms, start_ms + 20))

    def run(self, *, greeting_required=False):
        while not self.session.ended:
            assert self.session.now_ms < 300_000
            while self._events and self._events[0][0] <= self.session.now_ms + 20:
                at_ms, _, event = heapq.heappop(self._events)
                if isinstance(event, int):
                    self.session.set_pending_tool_count(event)
                else:
                    event() if callable(event) else self.session.receive_event(event, at_ms)
            if self.session.send_frame(0):
                self.session.advance()
            self.vad_batch.classify_pending()
        self.capture = self.session.finish_capture()
        analysis = analyze_audio(self.capture, None, "en")
        self.flac = analysis.flac
        call = Call(
            id="test",
            scenario="test",
            scenario_hash="",
            started_at=datetime.now(UTC),
            ended=self.capture.ended,
            turns=analysis.turns,
            non_speech_spans=analysis.non_speech_spans,
            findings=self.capture.findings,
            caller=self.caller,
        )
        if self.caller:
            finalize_dynamic_caller(call, self.scenario)
        return judge_call(call, self.scenario, greeting_required=greeting_required)

    def on_turn_started(self, turn):
        if self._agent:
            self._agent(self, turn)

    def request_transcript(self, get_request):
        assert get_request().speech.duration_ms > 0
        transcript = Future()
        result = self.next_transcript()
        transcript.set_result(LiveTranscript(result) if isinstance(result, str) else result)
        return transcript

    def next_transcript(self):
        return next(self._transcripts, None)

    def send_request(self, request):
        pending, answer = Future(), asyncio.run(self._controller.handle_request(request))
        due_ms = self.session.now_ms + self._delays_ms.get(type(request), 0)
        self.schedule_event(due_ms, lambda: pending.cancelled() or pending.set_result(answer))
        return pending

    def press(self, key):
        self.sent.append((self.session.now_ms, key))

    played = press

    def send_audio(self, frame):
        self.frames.append((self.session.now_ms, frame))

    def on_call_ended(self): ...
    def start(self, listener): ...
    async def close(self): ...


async def _run_inline(function, *arguments):
    return function(*arguments)


def list_finding_kinds(call):
    return [finding.kind for finding in call.findings]
