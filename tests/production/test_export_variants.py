import json
from datetime import UTC, datetime

import pytest

from rig.production.calls import DEFAULT_LABELS, build_call
from rig.production.discovery import CandidateReader, ImportFiles, read_export
from rig.production.formats import native


@pytest.mark.parametrize(
    "line",
    [
        "[9:30 AM] {}: {}",
        "{} (9:30:04\u202fp.m.): {}",
        "[05/01/2027, 09:30:04] {}: {}",
        "1/5/27, 9:30 PM - {}: {}",
        "2027-01-05T09:30:04.120Z {}: {}",
    ],
)
def test_chat_timestamps_are_stripped_but_spoken_times_remain(line):
    turns = [("agent", "Is 9:30 AM good?"), ("caller", "10:00 AM is better.")]
    transcript = native.parse_plain_text(
        "\n".join(line.format(speaker.title(), text) for speaker, text in turns)
    )
    assert [(turn.speaker, turn.text, turn.start_ms) for turn in transcript.turns] == [
        (*expected, None) for expected in turns
    ]


@pytest.mark.parametrize(("hour", "first_ms"), [("09", 0), ("00", 61_500)])
def test_times_of_day_count_from_the_first_turn(hour, first_ms):
    text = (
        f"[{hour}:01:01.5 - {hour}:01:03] Caller: Are you open?\n[{hour}:01:03.8 - {hour}:01:05] Agent: Yes."
    )
    call = build_call(native.parse_plain_text(text), DEFAULT_LABELS, "a", None, datetime.now(UTC))
    assert (call.turns[0].start_ms, call.turns[1].latency_ms) == (first_ms, 800)
    assert call.origin.starts_at_speech == (first_ms == 0)


def test_twilio_resource_requires_and_identifies_recording(tmp_path):
    resource = {
        "sid": "RE1",
        "call_sid": "CA1",
        "channels": 2,
        "start_time": "Fri, 01 Jan 2027 10:00:00 +0100",
    }
    (tmp_path / "list.json").write_text(json.dumps(resource))
    assert not list(CandidateReader(files := ImportFiles([tmp_path]), DEFAULT_LABELS))
    assert "import its recording with it" in str(files.errors[0])

    (tmp_path / "RE1.wav").write_bytes(b"RIFF")
    [candidate] = CandidateReader(ImportFiles([tmp_path]), DEFAULT_LABELS)
    assert (candidate.call.origin.vendor_id, candidate.audio.path.name) == ("RE1", "RE1.wav")
    assert candidate.call.started_at == datetime(2027, 1, 1, 9, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("speaker;text;start_ms\nagent;Hi;400\ncaller;Yes;1.500", ":3: a time such as 1.500"),
        ("speaker,text,started_at\nagent,Hi,46402", ":2: `started_at` is a spreadsheet's number"),
        ("Agent: " + "a" * 100_001, "over 100,000 characters"),
    ],
    ids=["thousands", "day", "long"],
)
def test_ambiguous_or_oversized_values_are_rejected(write_suite, text, message):
    assert message in str(next(read_export(write_suite(text, "a.txt"))))


@pytest.mark.parametrize(
    "text",
    [
        'speaker, text, start_ms, end_ms\ragent, "€ 9, then", 400.125, 1500.5',
        '{"speaker": "agent", "text": "€ 9, then", "start_ms": 400}\r{"speaker": "caller", "text": "Yes"}',
    ],
)
def test_cr_line_endings_and_spaces_after_commas_are_accepted(write_suite, text):
    turn = next(read_export(write_suite(text.encode(), "a.txt"))).turns[0]
    assert (turn.text, turn.start_ms) == ("€ 9, then", 400)
