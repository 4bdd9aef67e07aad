import re
from pathlib import Path

import numpy as np
import pytest
from faster_whisper.feature_extractor import FeatureExtractor

from rig.audio.clip import Clip
from rig.errors import BadInput, RigError
from rig.speech import asr, whisper_decoder
from rig.speech.asr import Recognizer, check_language
from rig.speech.tts import synthesize
from rig.speech.whisper_models import locate_whisper
from rig.speech.windows import compute_log_mel

JOHN, KRISTIN = "en_US-john-medium", "en_US-kristin-medium"


@pytest.fixture(scope="module")
def recognizer() -> Recognizer:
    return Recognizer(locate_whisper())


def synthesize_reply(text: str, voice: str = JOHN) -> Clip:
    return Clip(np.pad(synthesize(text, voice).resample(8000).samples / 2, 1600), 8000)


def normalize_words(text: str | None) -> str:
    assert text is not None
    return " ".join(re.findall(r"[a-z']+", text.lower()))


def decode_first_pass(recognizer: Recognizer, clip: Clip, window_s: int) -> whisper_decoder.Hypothesis:
    return next(recognizer._decoder.decode_segments([clip.resample(16000)], "en", window_s))


def test_transcript_is_independent_of_batch(recognizer: Recognizer) -> None:
    texts = ["Yes.", "Is there anything else I can do for you?", "Thank you for calling. Have a good day."]
    clips = [synthesize_reply(text, voice) for text, voice in zip(texts, (JOHN, KRISTIN, JOHN), strict=True)]
    alone = [recognizer.transcribe([clip], "en-US")[0] for clip in clips]
    assert list(map(normalize_words, alone)) == list(map(normalize_words, texts))
    assert recognizer.transcribe(clips[::-1], "en") == alone[::-1]


def test_silence_gives_empty_transcript(recognizer: Recognizer) -> None:
    clips = [Clip(np.zeros(length, np.float32), 8000) for length in (0, 1, 16000)]
    assert recognizer.transcribe(clips, "en") == ["", "", ""]
    assert recognizer.transcribe([], "en") == []


def test_truncated_reply_is_not_completed(recognizer: Recognizer) -> None:
    clip = synthesize_reply("Please stay on the line while I look for your reservation.")
    [text] = recognizer.transcribe([clip.slice_ms(0, 0.55 * clip.duration_ms)], "en")
    assert normalize_words(text).startswith("please stay on the line")
    assert "reservation" not in normalize_words(text)


def test_long_reply_with_long_pause_loses_no_words(recognizer: Recognizer) -> None:
    days = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
    tracks = [synthesize_reply(f"On {day} the office is open in the morning.").samples for day in days]
    tracks.insert(6, np.zeros(40 * 8000, np.float32))
    [text] = recognizer.transcribe([Clip(np.concatenate(tracks), 8000)], "en")
    assert re.findall(r"\w+day", normalize_words(text)) == days
    assert normalize_words(text).endswith("in the morning")


def test_omitted_repetition_is_restored(recognizer: Recognizer) -> None:
    clip = synthesize_reply("Are you there? " * 4)
    first_pass = decode_first_pass(recognizer, clip, 10)
    assert first_pass.has_omission
    assert normalize_words(first_pass.text).count("are you there") < 4
    assert normalize_words(recognizer.transcribe([clip], "en")[0]) == normalize_words("Are you there? " * 4)


def test_short_omitted_repetition_is_restored(recognizer: Recognizer) -> None:
    clip = synthesize_reply("Let me check. " * 2)
    assert decode_first_pass(recognizer, clip, 10).has_omission
    assert normalize_words(recognizer.transcribe([clip], "en")[0]) == "let me check let me check"


def test_recognized_repetition_is_preserved(recognizer: Recognizer) -> None:
    text = "Your call is important to us. " * 2
    assert normalize_words(recognizer.transcribe([synthesize_reply(text)], "en")[0]) == normalize_words(text)


def test_decoder_loop_is_removed_from_transcript(
    recognizer: Recognizer, monkeypatch: pytest.MonkeyPatch
) -> None:
    # Which sentence loops depends on the CPU's rounding, so any one is sufficient.
    texts = ["Thank you for calling.", "Could you spell that for me, please?"]
    clips = [synthesize_reply(text) for text in texts]
    assert not any(decode_first_pass(recognizer, clip, 10).is_suspect for clip in clips)
    monkeypatch.setattr(asr, "SHORT_WINDOWS_S", (5,))  # short enough to make Whisper loop
    assert any(decode_first_pass(recognizer, clip, 5).is_runaway for clip in clips)
    assert list(map(normalize_words, recognizer.transcribe(clips, "en"))) == list(map(normalize_words, texts))


def test_reaching_token_limit_gives_none(recognizer: Recognizer, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(whisper_decoder, "MAX_TOKENS", 4)
    assert recognizer.transcribe([synthesize_reply("Is there anything else I can do for you?")], "en") == [
        None
    ]


def test_unsupported_language_is_rejected(recognizer: Recognizer) -> None:
    check_language("pt_BR")
    with pytest.raises(BadInput, match="cannot recognize"):
        check_language("ku")
    with pytest.raises(BadInput, match="does not know"):
        recognizer.transcribe([], "yue")  # only large-v3 and later have it


def test_model_load_failure_raises_rig_error(tmp_path: Path) -> None:
    with pytest.raises(RigError, match="Could not load"):
        Recognizer(tmp_path)


@pytest.mark.parametrize("bands", [80, 128])
def test_log_mel_matches_faster_whisper(bands: int) -> None:
    samples = synthesize_reply("Yes.").resample(16000).samples
    expected = FeatureExtractor(feature_size=bands)(np.pad(samples, (0, 48000)))[:, :300]
    np.testing.assert_allclose(compute_log_mel(samples, bands, 3), expected, atol=1e-3)
