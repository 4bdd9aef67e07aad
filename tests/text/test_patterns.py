import pytest

from rig.errors import BadInput
from rig.text.matching import search_pattern, validate_pattern


@pytest.mark.parametrize(
    ("pattern", "transcript", "expected"),
    [
        (r"order [a-z]\d+", "Your Order A17 is ready", "Order A17"),
        (r"\$\d+\.\d\d", "That's $12.50.", "$12.50"),
        (r"twelve dollars \w+", "That's $12.50.", "twelve dollars fifty"),
        ("can't", "I can\u2019t", "can't"),
        ("cafe\u0301", "CAFÉ", "CAFÉ"),
        ("wait\u2026", "waiting", None),
        ("refund", "No such thing \ud800", None),
        ("(a+)+b", "a" * 50_000, None),
    ],
    ids=range(8),
)
def test_search_tries_the_written_and_the_spoken_form(
    pattern: str, transcript: str, expected: str | None
) -> None:
    assert search_pattern(pattern, transcript, "en") == expected


@pytest.mark.parametrize(
    ("pattern", "expected_message"),
    [("(a", "missing \\).*backslash"), ("a(?!b)", "lookahead"), (r"(a)\1", "backreferences"), ("", "empty")],
)
def test_invalid_pattern_raises_a_hint_without_writing_to_stderr(
    pattern: str, expected_message: str, capfd: pytest.CaptureFixture[str]
) -> None:
    with pytest.raises(BadInput, match=expected_message):
        validate_pattern(pattern)
    assert capfd.readouterr().err == ""
