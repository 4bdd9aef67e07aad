"""Side talk, self-correction and hold music, on a fake clock."""

import pytest
from pydantic import ValidationError

from rig.audio.codecs import MULAW
from rig.caller.script import ScriptWriter
from rig.suite.agent import Agent
from rig.suite.scenario import Step
from tests.support.simulation import Simulation, create_scenario, list_finding_kinds
from tests.support.sounds import SHORT, synthesize_speech

QUESTION = {"say": "What is there?"}
SIDE_TALK = {"side_talk": "Get the door, please."}
HOLD_MUSIC = {"hold_music_ms": 3000}
CORRECTION = {"say": "Book it for Tuesday.", "correction": "No, sorry, Wednesday."}


def write_utterance(turn, codec=MULAW, **settings):
    script = ScriptWriter(Agent(url="ws://127.0.0.1"), codec).write(create_scenario([turn], **settings), 0)
    return script.utterances[0]


def measure_power(utterance):
    return float((MULAW.decode_frames(utterance.frames).samples ** 2).mean())


@pytest.mark.parametrize("turn", [SIDE_TALK, HOLD_MUSIC, CORRECTION])
def test_stimulus_is_seeded(turn):
    first, same, other = (write_utterance(turn, seed=seed) for seed in (1, 1, 2))
    assert first == same and first.frames != other.frames and measure_power(first) > 1e-4


@pytest.mark.parametrize("noise", ["off", {"background": "street", "snr_db": 40}])
def test_side_talk_is_quieter_than_speech(noise):
    speech = write_utterance({"say": SIDE_TALK["side_talk"]}, noise=noise)
    assert measure_power(write_utterance(SIDE_TALK, noise=noise)) < measure_power(speech) / 5


@pytest.mark.parametrize("turn", [SIDE_TALK, HOLD_MUSIC])
@pytest.mark.parametrize(("responds", "expected_kinds"), [(False, []), (True, ["stays_silent"])])
def test_no_reply_is_required_or_timed(turn, responds, expected_kinds):
    def simulate_agent(call, turn):
        if turn.kind == "speech":
            call.send_burst(turn.end_ms + 700, synthesize_speech())
        elif responds:
            call.send_burst(turn.start_ms + 2500, synthesize_speech(SHORT))

    simulation = Simulation([turn | {"expect": {"stays_silent": True}}, QUESTION], simulate_agent)
    call = simulation.run()
    assert (list_finding_kinds(call), len(call.latencies_ms)) == (expected_kinds, 1)
    stimulus = call.caller_turns[0]
    sent = [frame for at_ms, frame in simulation.frames if at_ms < stimulus.end_ms]
    assert stimulus.caption.startswith(("[to someone else] Get", "[hold music]"))
    assert abs(MULAW.decode_frames(sent).samples).max() > 0.05


@pytest.mark.parametrize("waits", [True, False])
def test_correction_is_part_of_the_turn(waits):
    first_part_ms = write_utterance({"say": CORRECTION["say"]}).spans[-1].end_ms

    def simulate_agent(call, turn):
        call.send_burst(
            turn.end_ms + 700 if waits else turn.start_ms + first_part_ms + 300, synthesize_speech()
        )

    call = Simulation([CORRECTION], simulate_agent).run()
    assert call.caller_turns[0].text == call.caller_turns[0].intended == " ".join(CORRECTION.values())
    assert ("talked_over" in list_finding_kinds(call)) != waits
    assert call.latencies_ms == ([pytest.approx(700, abs=2)] if waits else [])


def test_correction_is_appended_to_a_chat_message():
    assert write_utterance(CORRECTION, codec=None).text == " ".join(CORRECTION.values())


@pytest.mark.parametrize(
    "turn",
    [
        {"dtmf": "1", "correction": "No."},
        CORRECTION | {"backchannel_after_ms": 1},
        SIDE_TALK | {"interrupt_after_ms": 1},
        HOLD_MUSIC | {"backchannel_after_ms": 1},
        SIDE_TALK | QUESTION,
    ],
)
def test_invalid_combination_is_rejected(turn):
    with pytest.raises(ValidationError):
        Step.model_validate(turn)
