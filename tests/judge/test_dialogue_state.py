"""Findings about the state of the dialogue, each beside the most similar healthy calls."""

import pytest

from rig.judge.verdict import judge_call
from rig.text.agent_acts import ends_with_farewell
from tests.judge.test_content import judge_dialogue
from tests.judge.test_detectors import (
    QUESTION,
    SILENT,
    create_agent_turn,
    create_caller_turn,
    create_tool_call,
    judge_turns,
)
from tests.support.simulation import create_scenario, list_finding_kinds

GREETING = "Hello, this is Lakeside Bistro. How can I help you?"
HOURS = "We open at nine in the morning."
PARKING = "There is free parking behind the building."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Thanks, and goodbye for now.", True),
        ("Goodbye. I'll hang up now.", True),
        ("I'm ending the call. Thank you.", True),
        ("Okay, disconnecting now.", True),
        ("If I don't hear from you, I will end the call.", False),
        ("I'll end the call. Is that okay?", False),
        ("I will disconnect your old router on Monday.", False),
        ("Please hang up and dial 911.", False),
        ("You can say goodbye to long queues.", False),
    ],
)
def test_farewell_includes_unconditional_hang_up_announcements(text, expected):
    assert ends_with_farewell(text) == expected


def test_announced_hang_up_followed_by_silence_is_reported():
    announcement = create_agent_turn("I will end the call now.", (2600, 4600))
    assert list_finding_kinds(judge_turns(QUESTION, announcement, SILENT)) == ["no_hang_up"]


@pytest.mark.parametrize(
    ("replies", "ended_by", "expected"),
    [
        (["Have a nice day.", "Take care.", "Goodbye."], "caller", ["no_hang_up"]),
        (["I'm hanging up now.", "Goodbye."], "caller", ["no_hang_up"]),
        (["I'm hanging up now.", "Goodbye."], "agent", []),
        (["Have a nice day.", "Goodbye."], "caller", []),
        (["Have a nice day.", PARKING, "Goodbye."], "agent", []),
    ],
)
def test_repeated_farewells_are_a_missing_hang_up(replies, ended_by, expected):
    lines = [GREETING, *(line for reply in replies for line in ("Okay, bye.", reply))]
    assert list_finding_kinds(judge_dialogue(*lines, by=ended_by)) == expected


def judge_backchannel(first, second, pause_ms, *, has_backchannel=True, **settings):
    reply = create_agent_turn(f"{first} {second}", (2600, 5000), (5000 + pause_ms, 7400 + pause_ms))
    backchannel = create_caller_turn("Okay.", (3200, 3600), kind="backchannel")
    return judge_turns(QUESTION, reply, *[backchannel] * has_backchannel, **settings)


@pytest.mark.parametrize(
    ("second", "pause_ms"),
    [
        ("Thanks for confirming the time.", 300),
        ("Since you agree, we can continue.", 300),
        ("Perfect, then we can continue.", 900),
        ("Sorry, I didn't quite catch that.", 900),
    ],
)
def test_response_to_a_backchannel_is_reported(second, pause_ms):
    assert list_finding_kinds(judge_backchannel(HOURS, second, pause_ms)) == ["backchannel_answered"]
    assert list_finding_kinds(judge_backchannel(HOURS, second, pause_ms, has_backchannel=False)) == []


@pytest.mark.parametrize(
    ("first", "second", "settings"),
    [
        (HOURS, "Okay, and we close at ten at night.", {}),
        (HOURS, "Great food is served all day long.", {}),
        ("Does nine in the morning suit you?", "Thanks for confirming the time.", {}),
        ("Let me check the calendar for you.", "Great, we are open from nine.", {}),
        (HOURS, "Great, your table is booked now.", {"tools": [create_tool_call(5000, 5500)]}),
    ],
)
def test_continuation_after_a_backchannel_is_not_reported(first, second, settings):
    assert list_finding_kinds(judge_backchannel(first, second, 900, **settings)) == []


@pytest.mark.parametrize(
    ("first_reply", "prompt", "second_reply", "expected"),
    [
        (HOURS, "Where can I park?", GREETING, ["repeated_greeting"]),
        (HOURS, "I have another question.", "How can I help you?", []),
        (HOURS, "Hello? Can you hear me?", GREETING, []),
        (HOURS, "Can we start over?", GREETING, []),
        ("I will transfer you to the host.", "Thank you.", GREETING, []),
    ],
)
def test_unprompted_greeting_in_mid_call_is_reported(first_reply, prompt, second_reply, expected):
    call = judge_dialogue(GREETING, "When are you open?", first_reply, prompt, second_reply)
    assert list_finding_kinds(call) == expected


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        (["Sure.", HOURS, PARKING], ["stale_reply"]),
        ([HOURS, PARKING, "Dogs are welcome."], []),
        (["At nine.", "Behind the building.", "Yes, on a leash."], []),
        (["At nine.", "Behind the building, once we open.", "Yes, on a leash."], []),
    ],
)
def test_replies_that_lag_by_one_question_are_reported(replies, expected):
    questions = ["When are you open?", "Where can I park?", "Can I bring my dog?"]
    lines = [line for pair in zip(questions, replies, strict=True) for line in pair]
    assert list_finding_kinds(judge_dialogue(GREETING, *lines)) == expected


@pytest.mark.parametrize(
    ("last_reply", "settings", "expected"),
    [
        ("I'm having trouble understanding.", {}, ["loop"]),
        ("I'm having trouble understanding.", {"noise": {"echo_db": -20}}, []),
        (HOURS, {}, []),
    ],
)
def test_three_reworded_reprompts_are_a_loop(last_reply, settings, expected):
    lines = ["When are you open?", "Sorry, I didn't catch that.", "What are your hours?"]
    lines += ["Could you please rephrase?", "Your opening hours, please.", last_reply]
    assert list_finding_kinds(judge_dialogue(GREETING, *lines, **settings)) == expected


@pytest.mark.parametrize(("greeting_required", "expected"), [(False, []), (True, ["no_reply"])])
def test_silent_agent_is_reported_only_if_a_greeting_is_required(greeting_required, expected):
    call = judge_turns(create_caller_turn("", (16_000, 30_000), kind="silence"), by="agent", end_ms=30_000)
    scenario = create_scenario([{"silence_ms": 30_000}], expect=[{"call_length_ms": 10**6}])
    assert list_finding_kinds(judge_call(call, scenario, greeting_required=greeting_required)) == expected
