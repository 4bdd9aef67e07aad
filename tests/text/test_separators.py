import pytest

from rig.text.matching import contains_phrase


@pytest.mark.parametrize(
    ("transcript", "phrase", "expected"),
    [
        ("It is A B dash seven seven three.", "AB-773", True),
        ("It is AB, dash, 773.", "AB-773", True),
        ("It is A-B-Dash 773.", "AB773", True),
        ("It is AB-773.", "A B dash seven seven three", True),
        ("Case twelve slash forty five.", "12/45", True),
        ("X hyphen nine hyphen Q", "X-9-Q", True),
        ("mary dash ann underscore lee at example dot com", "mary-ann_lee@example.com", True),
        ("Use the code summer dash sale.", "SUMMER-SALE", True),
        ("It is A B dash seven seven four.", "AB-773", False),
        ("It is A B dash seven seven three one.", "AB-773", False),
        ("Room twenty dash one.", "21", False),
        ("We use Door Dash delivery.", "door delivery", False),
    ],
)
def test_spoken_separator_matches_its_sign(transcript, phrase, expected):
    assert contains_phrase(transcript, phrase, "en") == expected
