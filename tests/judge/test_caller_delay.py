"""The time that the dynamic caller takes to generate a reply never counts against the agent."""

from datetime import UTC, datetime

import pytest

from rig.judge.verdict import judge_call
from rig.record import Call, Ending, Turn
from rig.record.call import Caller, GeneratedTurn
from rig.record.turn import Sentence
from tests.support.simulation import create_scenario, list_finding_kinds


def create_turn(speaker, step, text, start_ms, end_ms, **fields):
    spans = [(start_ms, end_ms)] if text else []
    sentences = [Sentence(text=text, start_ms=start_ms, end_ms=end_ms)] * (speaker == "agent")
    return Turn(
        speaker=speaker,
        step=step,
        text=text,
        start_ms=start_ms,
        end_ms=end_ms,
        spans=spans,
        sentences=sentences,
        **fields,
    )


def get_finding_kinds(turns, *, is_dynamic, reason="caller_done", **settings):
    """Return the finding kinds, with the wait attributed to the dynamic caller or to a script."""
    caller_turns = [caller_turn for caller_turn in turns if caller_turn.speaker == "caller"]
    steps = [
        GeneratedTurn(say=caller_turn.text) if caller_turn.text else GeneratedTurn(silence_ms=600)
        for caller_turn in caller_turns
    ]
    script = [] if is_dynamic else [step.model_dump(exclude_defaults=True) for step in steps]
    call = Call(
        id="test",
        scenario="test",
        scenario_hash="",
        started_at=datetime.now(UTC),
        ended=Ending(by="caller", reason=reason, at_ms=turns[-1].end_ms + 1500),
        turns=turns,
        caller=Caller(turns=steps, thinking=[(4500, 20_000)]) if is_dynamic else None,
    )
    return list_finding_kinds(judge_call(call, create_scenario(script, **settings)))


def create_waiting_turns(reply, prompt=None):
    opening = [
        create_turn("caller", 0, "A cola.", 0, 1000),
        create_turn("agent", 0, reply, 1500, 3000, latency_ms=500),
    ]
    if prompt:
        return [
            *opening,
            create_turn("caller", 1, "", 4500, 5100, kind="silence"),
            create_turn("agent", 1, prompt, 5000, 6000),
        ]
    return [
        *opening,
        create_turn("caller", 1, "Fine.", 20_000, 21_000),
        create_turn("agent", 1, "Done.", 21_500, 22_000),
    ]


@pytest.mark.parametrize(
    ("kind", "turns", "settings"),
    [
        ("early_idle_prompt", create_waiting_turns("Which size?", "Are you still there?"), {}),
        ("loop", create_waiting_turns("Which size?", "Which size?"), {}),
        ("no_hang_up", create_waiting_turns("Goodbye."), {}),
        ("call_length_ms", create_waiting_turns("Which size?"), {"expect": [{"call_length_ms": 7000}]}),
    ],
)
def test_dynamic_caller_delay_causes_no_finding(kind, turns, settings):
    assert get_finding_kinds(turns, is_dynamic=False, **settings) == [kind]
    assert get_finding_kinds(turns, is_dynamic=True, **settings) == []


def test_loop_ending_is_reported_regardless_of_transcript():
    assert get_finding_kinds(create_waiting_turns("Which size?"), is_dynamic=True, reason="loop") == ["loop"]
