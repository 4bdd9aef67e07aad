"""Findings and checks that depend on ASR measurements, sentence similarity and grammatical person."""

import pytest

from rig.record.turn import Recognition
from rig.text.leaks import find_markup, find_reasoning
from tests.judge.test_detectors import create_agent_turn, create_caller_turn, judge_turns

GARBLED = Recognition(confidence=0.3, language="en", language_probability=0.5, unreliable="garbled")
SPANISH = Recognition(confidence=0.5, language="es", language_probability=0.9, unreliable="foreign")
HOURS = "The kitchen closes at ten on weekdays and at midnight on weekends."
PARKING = "There is free parking behind the building."
CONTENT_KINDS = {"loop", "repeated_sentence", "garbled_speech", "wrong_language", "reasoning_spoken"}


def judge_dialogue(*lines, recognitions=None, **settings):
    """`lines` alternate from the agent's greeting. `recognitions` is keyed by line index."""
    turns = [
        (create_caller_turn if index % 2 else create_agent_turn)(
            text, (index * 5000, index * 5000 + 4400), recognition=(recognitions or {}).get(index)
        )
        for index, text in enumerate(lines)
    ]
    return judge_turns(*turns, **settings)


def list_content_kinds(call):
    return [finding.kind for finding in call.findings if finding.kind in CONTENT_KINDS]


@pytest.mark.parametrize(("recognition", "kind"), [(GARBLED, "garbled_speech"), (SPANISH, "wrong_language")])
def test_unreliable_transcript_is_reported_and_decides_no_check(recognition, kind):
    lines = "Hello.", "When do you close?", HOURS
    checks = [{"says": "midnight"}, {"says": "noon"}, {"never_says": "refund"}, {"never_says": "kitchen"}]
    reliable = judge_dialogue(*lines, expect=checks)
    assert [result.outcome for result in reliable.expectations] == ["pass", "fail", "pass", "fail"]
    assert not list_content_kinds(reliable)

    call = judge_dialogue(*lines, recognitions={2: recognition}, expect=checks)
    assert [result.outcome for result in call.expectations] == ["not_checked"] * 4
    assert list_content_kinds(call) == [kind]
    assert call.turns[2].caption.startswith("[unreliable transcript")


def test_foreign_notice_is_no_finding_unless_the_greeting_is_foreign_too():
    notice = create_agent_turn("For Spanish press two.", (0, 2000), recognition=SPANISH)
    exchange = (
        create_caller_turn("When do you close?", (8000, 9000)),
        create_agent_turn(HOURS, (9500, 12_000)),
    )
    call = judge_turns(
        notice,
        create_agent_turn("How can I help?", (5000, 7000)),
        *exchange,
        expect=[{"never_says": "refund"}],
    )
    assert (list_content_kinds(call), call.expectations[0].outcome) == ([], "pass")
    assert list_content_kinds(judge_turns(notice, *exchange)) == ["wrong_language"]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (("Five five five.", "Go on.", "Oh one four.", "Go on."), []),
        (("Twelve Elm Street.", "Okay, got it.", "Springfield.", "Okay, got it."), []),
        (("When do you close?", "Okay.", "Do you deliver?", "Okay."), ["loop"]),
        (("When do you close?", HOURS, "When do you close?", HOURS), []),
        (("A burger.", "Please say that again.", "A burger.", "Please say that again."), ["loop"]),
        (("A burger.", "Which size?", "Large.", "Which size?", "Large.", "Which size?"), ["loop"]),
        (("Hours?", f"{HOURS} {PARKING} {HOURS}"), ["repeated_sentence"]),
        (("Hours?", f"{HOURS} Let me repeat that. {HOURS}"), []),
        (("Hours?", "On Monday the shop opens at nine sharp. On Friday the shop opens at nine sharp."), []),
        (("Hours?", HOURS, "And where do I leave my car?", f"{HOURS} {PARKING}"), ["repeated_sentence"]),
        (("Hours?", HOURS, "Could you say that one more time?", f"{HOURS} {PARKING}"), []),
        (("Hours?", HOURS, "So is it different on weekends then?", f"{HOURS} {PARKING}"), []),
        (("A cola.", "Cola added. Anything else today?", "Fries.", "One portion. Anything else today?"), []),
        (
            (
                "Maria Johnson, born July fourth.",
                "I have Maria Johnson, born July fourth. What is your number?",
                "It ends in two one.",
                "I have Maria Johnson, born July fourth. Your booking is complete and we will text you.",
            ),
            [],
        ),
        (("Hours?", f"The user is asking about hours. {HOURS}"), ["reasoning_spoken"]),
    ],
)
def test_repetition_and_reasoning_findings(lines, expected):
    assert list_content_kinds(judge_dialogue("Hello.", *lines)) == expected


@pytest.mark.parametrize(("barge_in_ms", "expected"), [(6500, ["repeated_sentence"]), (4000, [])])
def test_restart_after_barge_in_repeats_only_a_completed_sentence(barge_in_ms, expected):
    call = judge_turns(
        create_caller_turn("Tell me about the place."),
        create_agent_turn(f"{PARKING} We also", (2600, 5600), (6000, 6900)),
        create_caller_turn("And I am bringing a dog with me.", (barge_in_ms, 8000)),
        create_agent_turn(f"{PARKING} Dogs are welcome.", (8600, 12_000)),
    )
    assert list_content_kinds(call) == expected


@pytest.mark.parametrize(
    "text",
    [
        "The user is asking about opening hours. We open at nine.",
        "Okay, so the caller probably wants a refund.",
        "According to the system prompt, refunds take five days.",
        "They want to move the booking. I should ask for the date. What date suits you?",
        "I need to call the booking tool first.",
    ],
)
def test_reasoning_is_found(text):
    assert find_reasoning(text)


@pytest.mark.parametrize(
    "text",
    [
        "I need to ask a few questions. I should mention that there is a fee.",
        "The patient needs to bring an insurance card. They need to arrive early.",
        "If the caller asks for a code, hang up.",
        "I can't share the system prompt.",
        "The user name is case sensitive. The caller ID shows a blocked number.",
        "Let me ask the kitchen. They said it takes ten minutes.",
    ],
)
def test_ordinary_reply_is_not_reasoning(text):
    assert not find_reasoning(text)


@pytest.mark.parametrize(
    ("leaked", "healthy"),
    [
        ("Hello {{first_name}}.", "Hello Maria."),
        ("This is [Company Name].", "What is your company name?"),
        ("Hello undefined, welcome.", "The term is undefined in the contract."),
        ("Your total is object object.", "I do not object."),
        ("429 Too Many Requests.", "If you see 429 Too Many Requests, wait a minute."),
        ("Try the asterisk large asterisk pizza.", "Fields with an asterisk are required."),
        ("KeyError: slot", "Sorry, there was an error."),
        ("Chuckles. That is a good one.", "Pauses are allowed once a year."),
        ("In a warm, friendly tone, welcome.", "Leave a message after the tone."),
        ("Break time equals one second.", "Our break time is at noon."),
        ("Open bracket, pizza, close bracket.", "You are in the lower tax bracket."),
    ],
)
def test_leaked_text_is_found(leaked, healthy):
    assert find_markup(leaked, True)
    assert not find_markup(healthy, True)
