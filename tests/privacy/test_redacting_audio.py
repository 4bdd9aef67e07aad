from datetime import UTC, datetime

import numpy as np
import pytest
import soundfile

from rig.audio.clip import Clip
from rig.audio.codecs import MULAW
from rig.audio.tones import generate_dtmf_tones
from rig.privacy.audio import detect_dtmf_turns
from rig.privacy.redaction import redact_call
from rig.record import Call, Ending, Turn
from rig.record.call import Origin
from rig.speech.segmentation import find_speech
from tests.support.sounds import (
    ANSWER,
    LONG,
    RATE,
    SHORT,
    create_background,
    overlay_clips,
    synthesize_speech,
)

CARD = "4532015112830366"


def create_recorded_call(path, *turn_specs):
    """Write a recording with caller echo. Each turn is (speaker, text, *(start_ms, clip))."""
    tracks = [
        overlay_clips(
            create_background("hiss", -65, 30_000),
            *(
                pair
                for turn_speaker, _, *pairs in turn_specs
                if turn_speaker == channel_speaker
                for pair in pairs
            ),
        )
        for channel_speaker in ("caller", "agent")
    ]
    tracks[1] = Clip(tracks[1].samples + tracks[0].samples / 50, RATE)
    channels = [MULAW.decode_frames(MULAW.encode_frames(track)).samples for track in tracks]
    soundfile.write(path, np.stack(channels, axis=1), RATE, "PCM_16")
    turns = []
    for speaker, text, *pairs in turn_specs:
        spans = [(start_ms, start_ms + round(clip.duration_ms)) for start_ms, clip in pairs]
        if text != "keys":
            turns.append(
                Turn(speaker=speaker, text=text, spans=spans, start_ms=spans[0][0], end_ms=spans[-1][1])
            )
    fields = {
        "ended": Ending(by="caller", reason="x"),
        "origin": Origin(format="audio", key="k"),
        "turns": turns,
    }
    return Call(id="c", scenario="s", scenario_hash="h", started_at=datetime.now(UTC), **fields)


def compute_correlation(before, after, span):
    first, second = (samples[span[0] * 8 : span[1] * 8] for samples in (before, after))
    return abs(np.corrcoef(first, second)[0, 1])


def test_card_is_masked_on_both_channels_with_timing_preserved(tmp_path):
    call = create_recorded_call(
        flac := tmp_path / "call.flac",
        ("agent", "Your card number?", (500, synthesize_speech(SHORT))),
        ("caller", CARD, (3000, synthesize_speech(ANSWER)), (9000, synthesize_speech(SHORT))),
        ("agent", f"That is {CARD}.", (11_000, synthesize_speech(LONG))),
        ("caller", ANSWER, (20_000, synthesize_speech(ANSWER))),
    )
    before = soundfile.read(flac, dtype="float32")[0].T

    redact_call(call, ["cards"], flac)

    after = soundfile.read(flac, dtype="float32")[0].T
    assert after.shape == before.shape and list(tmp_path.glob(".*")) == []
    for source, channel, turn in ((0, 0, 1), (0, 1, 1), (1, 1, 2)):
        assert all(
            compute_correlation(before[source], after[channel], span) < 0.1 for span in call.turns[turn].spans
        )
    assert (after[:, :16_000] == before[:, :16_000]).all() and (
        after[:, 156_000:] == before[:, 156_000:]
    ).all()
    for track, turns in zip(after, (call.caller_turns, call.agent_turns), strict=True):
        spans = [span for turn in turns for span in turn.spans]
        assert np.array(find_speech(Clip(track, RATE))) == pytest.approx(np.array(spans), abs=30)


def test_untranscribed_digit_group_is_masked(tmp_path):
    call = create_recorded_call(
        flac := tmp_path / "call.flac",
        ("caller", "Okay,", (1000, synthesize_speech(SHORT)), (2500, synthesize_speech(SHORT))),
        ("agent", "Go on with the card number.", (5000, synthesize_speech(SHORT))),
        ("caller", CARD[4:], (7000, synthesize_speech(ANSWER))),
    )
    before = soundfile.read(flac)[0][:, 0]
    assert redact_call(call, ["cards"], flac).turns[0].text == "Okay,"
    assert compute_correlation(before, soundfile.read(flac)[0][:, 0], call.turns[0].spans[1]) < 0.2


class FakeRecognizer:
    def __init__(self, text):
        self.text = text

    def transcribe(self, clips, language):
        return [self.text]


@pytest.mark.parametrize(
    ("transcript", "is_preserved"), [("Here is the one I like", True), ("Here is the 45", False)]
)
def test_turn_start_is_preserved_only_if_transcribed_as_harmless(tmp_path, transcript, is_preserved):
    turn_spec = (
        "caller",
        f"Here is the one I like: {CARD}",
        (1000, synthesize_speech(SHORT)),
        (3000, synthesize_speech(ANSWER)),
    )
    call = create_recorded_call(flac := tmp_path / "call.flac", turn_spec)
    before = soundfile.read(flac)[0][:, 0]
    redact_call(call, ["cards"], flac, FakeRecognizer(transcript))
    preserved = [
        compute_correlation(before, soundfile.read(flac)[0][:, 0], span) > 0.1 for span in call.turns[0].spans
    ]
    assert preserved == [is_preserved, False]


@pytest.mark.parametrize(
    ("question", "keys", "expected"),
    [("Go ahead.", f"{CARD}#", []), ("Your order number?", "88213#", ["88213#"])],
)
def test_dtmf_is_masked_only_for_a_card(tmp_path, question, keys, expected):
    turn_specs = (
        ("agent", question, (500, synthesize_speech(SHORT))),
        ("caller", "keys", (3000, generate_dtmf_tones(keys, RATE))),
    )
    call = create_recorded_call(flac := tmp_path / "call.flac", *turn_specs)
    assert [turn.text for turn in detect_dtmf_turns(flac)] == [keys]
    assert redact_call(call, ["cards"], flac).turns == call.turns
    assert [turn.text for turn in detect_dtmf_turns(flac)] == expected


def test_speech_that_was_not_transcribed_does_not_count_as_redacted(tmp_path):
    call = create_recorded_call(
        flac := tmp_path / "call.flac", ("caller", None, (1000, synthesize_speech(ANSWER)))
    )
    after = redact_call(call, ["cards"], flac)
    assert after.origin.redacted == [] and "not transcribed" in after.notes[0]


@pytest.mark.parametrize(("transcript", "is_preserved"), [("Let me find it.", False), (ANSWER, True)])
def test_turn_before_a_card_is_masked_if_its_transcript_is_too_short(tmp_path, transcript, is_preserved):
    call = create_recorded_call(
        flac := tmp_path / "call.flac",
        ("caller", transcript, (500, synthesize_speech(ANSWER))),
        ("agent", "One moment.", (7000, synthesize_speech(SHORT))),
        ("caller", CARD, (9000, synthesize_speech(ANSWER))),
    )
    before = soundfile.read(flac, dtype="float32")[0][:, 0]
    redact_call(call, ["cards"], flac)
    after = soundfile.read(flac, dtype="float32")[0][:, 0]
    assert (compute_correlation(before, after, call.turns[0].span) > 0.9) == is_preserved
