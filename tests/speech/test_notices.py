"""Separation of notices from the greeting, and the metrics that depend on it."""

from datetime import UTC, datetime

import pytest

from rig.judge.metrics import compute_metrics
from rig.record import Call, Ending, Turn
from rig.record.turn import Recognition
from rig.report.formatting import build_metric_rows
from rig.speech.live_transcript import compute_end_of_turn_probability
from rig.speech.notices import split_opening
from tests.support.sounds import concatenate_clips, create_silence, synthesize_speech

NOTICE, MENU, GREETING = "This call may be recorded.", "Para español?", "Hello, how can I help?"
FOREIGN = "Invented words?"


def split_sentences_into_turns(*sentences):
    """Each sentence is (start_ms, text), and lasts 1 s."""
    texts = dict(sentences)

    def transcribe(turns):
        for turn in turns:
            turn.text = " ".join(texts[start_ms] for start_ms, _ in turn.spans)
            turn.recognition = Recognition(unreliable="foreign" if turn.text == FOREIGN else None)

    spans = [(start_ms, start_ms + 1000) for start_ms in texts]
    opening = Turn(speaker="agent", start_ms=spans[0][0], end_ms=spans[-1][1], spans=spans)
    transcribe([opening])
    return split_opening(opening, transcribe)


@pytest.mark.parametrize(
    ("sentences", "expected"),
    [
        ([(0, NOTICE), (3000, MENU), (7000, GREETING)], [(0, True), (3000, True), (7000, False)]),
        ([(0, MENU), (1300, "Open my dose."), (2700, GREETING)], [(0, True), (2700, False)]),
        ([(0, FOREIGN), (3000, GREETING)], [(0, True), (3000, False)]),
        ([(0, FOREIGN), (3000, FOREIGN)], [(0, False)]),
        ([(0, "Welcome."), (1300, NOTICE), (5000, "Acme Dental.")], [(0, True), (5000, False)]),
        ([(0, "Welcome."), (1300, NOTICE), (2600, GREETING)], [(0, False)]),
        ([(0, "Acme Dental."), (3500, GREETING)], [(0, False)]),
        ([(0, NOTICE), (3000, "For sales, press 1.")], [(0, False)]),
        ([(0, GREETING), (3000, NOTICE), (6000, "Are you there?")], [(0, False)]),
    ],
)
def test_opening_is_split_only_if_greeting_follows_notice(sentences, expected):
    assert [(turn.start_ms, turn.is_notice) for turn in split_sentences_into_turns(*sentences)] == expected


@pytest.mark.parametrize(
    ("first_text", "expected"),
    [(NOTICE, {"first audio": "200", "greeting": "4000"}), ("Acme Dental.", {"greeting": "200"})],
)
def test_first_audio_and_greeting_are_reported_separately(first_text, expected):
    call = Call(
        id="test",
        scenario="test",
        scenario_hash="",
        started_at=datetime.now(UTC),
        ended=Ending(by="caller", reason="script_done"),
        turns=split_sentences_into_turns((200, first_text), (4000, GREETING)),
    )
    assert {label: text.split()[0] for label, text in build_metric_rows(compute_metrics([call]))} == expected


def test_complete_request_is_more_probably_end_of_turn_than_fragment():
    complete, fragment = (
        compute_end_of_turn_probability(concatenate_clips(synthesize_speech(text), create_silence(200)))
        for text in (
            "Please tell me the name and the address that are on the account.",
            "Please tell me the name of the",
        )
    )
    assert complete > 0.5 > fragment
