import numpy as np
import pytest
import soundfile

from rig.audio.clip import compute_power_per_ms, measure_level
from rig.audio.codecs import MULAW
from rig.caller.script import ScriptWriter
from rig.errors import BadInput
from rig.speech.analysis import RecognizerConfig, transcribe_clip
from rig.speech.whisper_models import locate_whisper
from rig.suite.agent import Agent
from rig.suite.scenario import Step
from rig.text.matching import contains_phrase


def synthesize_step(**step):
    return ScriptWriter(Agent(url="ws://127.0.0.1"), MULAW).synthesize_clean(Step(**step), "en")[1]


@pytest.mark.parametrize("figure", ["$12.50", "7:30 pm", "555-0142"])
def test_synthesized_number_is_recognized(figure):
    clip = MULAW.decode_frames(synthesize_step(say=f"I think it was {figure}.").frames)
    assert contains_phrase(transcribe_clip(RecognizerConfig(locate_whisper()), clip, "en"), figure, "en")


def test_speech_is_normalized_and_trimmed():
    utterance = synthesize_step(say="Where is my order?")
    clip = MULAW.decode_frames(utterance.frames)
    assert 10 * np.log10(measure_level(compute_power_per_ms(clip))) == pytest.approx(-20, abs=1.5)
    sounding_ms = np.flatnonzero(clip.samples)[[0, -1]] / 8
    assert sounding_ms == pytest.approx([utterance.spans[0].start_ms, utterance.spans[-1].end_ms], abs=1)


def test_pause_at_comma_is_at_most_300_ms():
    first, second = synthesize_step(say="Wait, one more thing.", voice="john").spans
    assert second.start_ms - first.end_ms <= 300


def test_step_voice_and_speed_are_applied():
    usual, fast, other = (
        synthesize_step(say="Where is my order?", **settings)
        for settings in ({}, {"speed": 1.5}, {"voice": "kristin"})
    )
    assert len(fast.frames) < 0.9 * len(usual.frames)
    assert other.frames != usual.frames


def test_silent_clip_is_rejected(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(8000), 8000)
    with pytest.raises(BadInput, match="is silent"):
        synthesize_step(audio=tmp_path / "a.wav")
