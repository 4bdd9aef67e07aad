"""Classification of the end of the agent's speech, and `wait_for` matching."""

import pytest

from rig.text.turn_cues import classify_opening_cue, classify_turn_cue, contains_approximate_phrase


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Got it. Which drink?", "question"),
        ("How may I help you today.", "question"),
        ("¿En qué puedo ayudarle?", "question"),
        ("Please provide your date of birth.", "request"),
        ("You're welcome. Have a great day.", "goodbye"),
        ("Which drink? Never mind, it is included.", "statement"),
        ("Please bring your insurance card.", "statement"),
        ("", "statement"),
    ],
)
def test_last_sentence_determines_cue(text, expected):
    assert classify_turn_cue(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Thank you for calling. This call may be monitored.", "notice"),
        ("recorded for quality and training purposes. para español? Open my dose?", "menu"),
        ("Pour le service en français, appuyez sur le deux.", "menu"),
        ("For sales, press 1. For anything else, hold.", "menu"),
        ("This call is recorded. Welcome to the clinic.", "statement"),
        ("This call is recorded, how can I help?", "question"),
        ("Welcome to the clinic. We keep your records safe.", "statement"),
    ],
)
def test_notice_lasts_until_greeting(text, expected):
    assert classify_opening_cue(text) == expected


@pytest.mark.parametrize(
    ("transcript", "phrase", "expected"),
    [
        ("For billing, press two.", "press 2", True),
        ("Thanks for calling Pivit Point orthopedics.", "Pivot Point Orthopedics", True),
        ("For billing questions, press two.", "for billing questions press 3", False),
        ("Please hold.", "please hold for an agent", False),
    ],
)
def test_wait_for_tolerates_spelling_but_not_numbers(transcript, phrase, expected):
    assert contains_approximate_phrase(transcript, phrase, "en") is expected
