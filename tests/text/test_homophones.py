import pytest

from rig.text.matching import contains_phrase_or_homophone


@pytest.mark.parametrize(
    ("transcript", "phrase", "expected"),
    [
        ("Okay, to cheeseburgers.", "2 cheeseburgers", True),
        ("A table 4 two.", "table for", True),
        ("One moment, you're total is $16.", "your total is $16", True),
        ("You're total is $16.50.", "your total is $16", False),
        ("Okay, three cheeseburgers.", "two cheeseburgers", False),
        ("I want to help.", "two", False),
    ],
)
def test_homophone_matches_only_in_a_multiword_phrase(transcript, phrase, expected):
    assert contains_phrase_or_homophone(transcript, phrase, "en") == expected
