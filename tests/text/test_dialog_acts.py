import pytest

from rig.text.dialog_acts import ends_with_filler_phrase


@pytest.mark.parametrize(
    "transcript",
    [
        "One moment.",
        "Sure, let me check that for you.",
        "Hold on while I look that up",
        "Just a sec",
        "Bear with me",
        "I\u2019m pulling up your order now",
        "Checking...",
        "Okay.",
        "Hmm.",
        "Two burgers. One moment, please. Thank you.",
        "one moment please while I check",
        "Let me see if that is available.",
        "Could you hold for a moment?",
        "Give me just a few seconds.",
        "Let me check order A17.",
        "I'll look into that right away.",
        "This will only take a moment.",
        "Please hold.",
    ],
)
def test_trailing_filler_phrase_is_detected(transcript: str) -> None:
    assert ends_with_filler_phrase(transcript, "en-US") is True


@pytest.mark.parametrize(
    "transcript",
    [
        "One moment. Your total is $5.",
        "one moment your total is five dollars",
        "Let me check, it's $5.",
        "let me check your total is $5",
        "Let me know if you need anything else.",
        "Let me check. What's your name?",
        "Your total is $5, okay?",
        "Your order is placed. Okay.",
        "It will be ready in a minute.",
        "Looking forward to it!",
        "I'll see you then.",
        "I'll check and call you tomorrow.",
        "Checking accounts are free.",
        "Checking or savings?",
        "Let me confirm: two burgers.",
        "How long? Two minutes.",
        "Yes.",
        "Thank you.",
        "",
    ],
)
def test_answer_or_question_is_not_a_filler_phrase(transcript: str) -> None:
    assert ends_with_filler_phrase(transcript, "en") is False


@pytest.mark.parametrize(
    ("language", "transcript"),
    [
        ("es", "Un momento, por favor."),
        ("fr", "Un instant, s'il vous plaît."),
        ("de", "Einen Moment bitte, ich schaue nach."),
        ("pt-BR", "Só um momento."),
        ("it", "Un attimo, sto controllando."),
    ],
)
def test_filler_phrase_is_detected_in_other_languages(language: str, transcript: str) -> None:
    assert ends_with_filler_phrase(transcript, language) is True
    assert ends_with_filler_phrase(f"{transcript} 5 euro.", language) is False


def test_unsupported_language_returns_none() -> None:
    assert ends_with_filler_phrase("One moment.", "ja") is None
