import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from rig.errors import BadInput
from rig.speech.tts import synthesize
from rig.speech.voices import locate_voice

JOHN, KRISTIN = "en_US-john-medium", "en_US-kristin-medium"


def test_audio_is_independent_of_process_order_cores_and_cache(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    texts = ["Two colas, please.", "No. Make it three.", "Yes."]
    model = str(locate_voice(JOHN))
    script = f"""
import os, sys
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from rig.speech.tts import synthesize
for text in {texts!r}:
    sys.stdout.buffer.write(synthesize(text, {model!r}).to_pcm16())
"""
    env = os.environ | {"RIG_CACHE": str(tmp_path / "other")}
    subprocess_result = subprocess.run(
        [sys.executable, "-c", script], env=env, check=True, capture_output=True
    )

    monkeypatch.setenv("RIG_CACHE", str(tmp_path / "here"))
    with ThreadPoolExecutor(3) as pool:
        backwards = list(pool.map(lambda text: synthesize(text, model).to_pcm16(), reversed(texts)))
    assert b"".join(reversed(backwards)) == subprocess_result.stdout
    assert b"".join(synthesize(text, model).to_pcm16() for text in texts) == subprocess_result.stdout


def test_voice_and_speed_change_audio() -> None:
    text = "I would like to move my pickup."
    usual = synthesize(text, JOHN)
    assert synthesize(text, KRISTIN).to_pcm16() != usual.to_pcm16()
    assert synthesize(text, JOHN, speed=1.5).duration_ms < 0.9 * usual.duration_ms


def test_sentences_have_a_short_pause_between_them() -> None:
    clip = synthesize("No. Make it three.", JOHN)
    longest_quiet_ms = np.diff(np.flatnonzero(np.abs(clip.samples) > 0.01)).max() * 1000 / clip.rate
    assert 250 <= longest_quiet_ms <= 300


@pytest.mark.parametrize("text", ["", " ", "..."])
def test_text_without_words_is_rejected(text: str) -> None:
    with pytest.raises(BadInput, match="nothing to say"):
        synthesize(text, JOHN)


@pytest.mark.parametrize("speed", [0, -1, float("nan")])
def test_invalid_speed_is_rejected(speed: float) -> None:
    with pytest.raises(BadInput, match="speed"):
        synthesize("Yes.", JOHN, speed)


def test_unknown_voice_error_suggests_closest_match() -> None:
    with pytest.raises(BadInput, match=f"mean '{KRISTIN}'"):
        synthesize("Yes.", "en_US-kristen-medium")


def test_invalid_voice_file_is_rejected(tmp_path: Path) -> None:
    for name in ("mine.onnx", "mine.onnx.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(BadInput, match="not a piper voice"):
        synthesize("Yes.", str(tmp_path / "mine.onnx"))
