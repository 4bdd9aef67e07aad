"""The decisions of caller policies, from text alone."""

import asyncio
import json
from collections import Counter
from random import Random
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.caller.call_handle import BargeIn, ResponseRequest
from rig.caller.persona import (
    PERSONA_PROFILES,
    build_messages,
    build_system_prompt,
    parse_action,
    sample_interruption,
)
from rig.caller.policy import CallerAction, CallerError, RuleBasedPolicy, find_stop_reason
from rig.record import Turn
from rig.record.call import GeneratedTurn
from rig.record.turn import Edit
from rig.suite.callers import Outcome, Persona, PersonaType
from rig.suite.scenario import Step, build_step
from tests.support.simulation import create_scenario

ACTIONS = ["say", "press", "hang_up"]


def build_dialogue(*lines):
    """`lines` alternate between the caller and the agent."""
    return [
        Turn(speaker="agent" if index % 2 else "caller", text=text, step=index // 2)
        for index, text in enumerate(lines)
    ]


def choose_answer(answers, *lines):
    return asyncio.run(
        RuleBasedPolicy(create_scenario([], answers=answers)).choose_response(
            ResponseRequest(build_dialogue(*lines), 0)
        )
    )


def test_string_persona_gets_default_fields():
    persona = create_scenario([], persona="Order two burgers.").persona
    assert persona == Persona(goal="Order two burgers.", type="cooperative", outcome="success", difficulty=1)


@pytest.mark.parametrize(
    "wrong", [{"type": "sleepy"}, {"outcome": "refund"}, {"difficulty": 0}, {"difficulty": 6}]
)
def test_invalid_persona_fields_are_rejected(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        Persona(goal="Order.", **wrong)


def test_system_prompt_is_complete_and_distinct_per_profile():
    prompts = {
        build_system_prompt(
            Persona(goal="Move it.", type=type_, outcome=outcome, difficulty=level, facts={"order": "A17"}),
            {"store": "Elm Street"},
            "en",
            ACTIONS,
        )
        for type_, outcome, level in PERSONA_PROFILES
    }
    assert len(prompts) == 6 * 4 * 5
    assert all(part in text for text in prompts for part in ("Move it.", "order: A17", "Elm Street", "short"))


def test_first_six_profiles_cover_all_field_values():
    covered = [set(values) for values in zip(*PERSONA_PROFILES[:6], strict=True)]
    assert covered == [set(get_args(PersonaType)), set(get_args(Outcome)), {1, 2, 3, 4, 5}]


def test_persona_history_has_intended_and_distorted_text():
    edit = Edit(kind="sound_alike", was="fries", now="flies")
    turns = [
        Turn(speaker="caller", text="flies", intended="fries", edits=[edit]),
        Turn(speaker="agent", text="Eh?"),
    ]
    _, assistant_message, user_message = build_messages(turns, is_barge_in=False)
    assert json.loads(assistant_message["content"])["text"] == "fries"
    assert "flies" in user_message["content"]


def test_interruption_rate_depends_on_type_and_difficulty():
    def count_actions(**persona):
        return Counter(
            type(sample_interruption(Persona(goal="Go.", **persona), "en", Random(seed)))
            for seed in range(200)
        )

    assert count_actions(type="aggressive", difficulty=1) == {type(None): 200}
    assert (
        0
        < count_actions(type="busy", difficulty=2)[BargeIn]
        < count_actions(type="busy", difficulty=5)[BargeIn]
    )
    assert (
        count_actions(type="cooperative", difficulty=5)[CallerAction]
        > count_actions(type="cooperative", difficulty=5)[BargeIn]
    )


def test_voice_defaults_from_persona_unless_set():
    persona = {"goal": "Go.", "type": "busy", "gender": "female"}
    default_step, overridden_step = (
        build_step(create_scenario([], persona=persona, **overrides), GeneratedTurn(say="Hi."))
        for overrides in ({}, {"voice": "john", "speed": 1})
    )
    assert [(step.voice, step.speed) for step in (default_step, overridden_step)] == [
        ("kristin", 1.15),
        ("john", 1),
    ]


@pytest.mark.parametrize(
    ("answer", "move"),
    [
        (
            '```json\n{"action": "say", "text": "*sighs* Two,\\nplease."}\n```',
            CallerAction(GeneratedTurn(say="Two, please.")),
        ),
        ('<think>{hm}</think>{"action": "press", "text": "1 2 #"}', CallerAction(GeneratedTurn(dtmf="12#"))),
        (
            '{"action": "hang_up", "text": "Bye."}',
            CallerAction(GeneratedTurn(say="Bye.", reply="optional"), "caller_done"),
        ),
        ('{"action": "hang_up", "text": ""}', CallerAction(None, "caller_done")),
        ('{"action": "say", "text": "..."}', None),
        ('{"action": "press", "text": "one"}', None),
        ('{"action": "dance", "text": "Hi."}', None),
        ("As an AI, I cannot.", None),
    ],
)
def test_model_response_is_parsed_to_action(answer, move):
    assert parse_action(answer, ACTIONS) == move


@given(st.sampled_from(ACTIONS), st.text())
def test_any_model_response_gives_valid_turn_or_none(action, text):
    parsed = parse_action(json.dumps({"action": action, "text": text}), ACTIONS)
    if parsed and parsed.turn:
        assert Step.model_validate(parsed.turn.model_dump(exclude_defaults=True)).kind in ("speech", "dtmf")


def test_answers_match_last_sentence_first():
    answers = [{"when": "size", "say": "Large."}, {"when": ["drink", "soda"], "say": "Cola."}, {"say": "Hm."}]
    replies = ("Got the size. Which soda?", "A drink, fine. What size?", "Nice weather.")
    assert [choose_answer(answers, "Hi.", reply).turn.say for reply in replies] == ["Cola.", "Large.", "Hm."]
    assert choose_answer(answers[:2], "Hi.", "Nice weather.") == CallerAction(end_reason="no_answer")


def test_missing_opening_answer_raises_caller_error():
    with pytest.raises(CallerError, match="opens the call"):
        choose_answer([{"when": "size", "say": "Large."}])


def test_answers_with_same_phrase_are_given_in_order():
    answers = [{"when": "else", "say": "Fries."}, {"when": "else", "say": "No.", "hang_up": True}]
    assert choose_answer(answers, "Hi.", "What else?") == CallerAction(GeneratedTurn(say="Fries."))
    assert choose_answer(answers, "Hi.", "What else?", "Fries.", "Anything else?").end_reason == "caller_done"


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (("Hi.", "Sorry?", "A burger.", "Sorry?"), "loop"),
        (("Hi.", "a b c d e f g h i j", "A burger.", "a b c d e f g h i k"), "loop"),
        (("Hi.", "a b c d e f g h i j", "A burger.", "a b c d e f g h k l"), None),
        (("Hi.", "It is A17.", "Could you repeat that?", "It is A17."), None),
        (("Hi.", "One.", "Yes.", "Two.", "Yes.", "Three."), "max_turns"),
    ],
    ids=["one word", "90% alike", "80% alike", "asked for", "turn limit"],
)
def test_loop_or_turn_limit_stops_call(lines, reason):
    scenario = create_scenario([], persona="Go.", max_turns=3)
    assert find_stop_reason(scenario, ResponseRequest(build_dialogue(*lines), 0)) == reason


def test_disabled_loop_check_does_not_stop_call():
    scenario = create_scenario([], persona="Go.", severities={"loop": "off"})
    assert (
        find_stop_reason(scenario, ResponseRequest(build_dialogue("Fries.", "And?", "Cola.", "And?"), 0))
        is None
    )
