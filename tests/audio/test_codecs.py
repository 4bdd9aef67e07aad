import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.audio.clip import Clip
from rig.audio.codecs import G711, MULAW, Pcm16
from rig.audio.tones import generate_dtmf_tones
from rig.diagnostics.ground_truth import FROM_MULAW


def test_mulaw_decoding_matches_g711_table():
    assert np.array_equal(np.frombuffer(MULAW.decode(bytes(range(256))), "<i2"), FROM_MULAW)
    assert MULAW.encode_silence() == b"\xff" * 160


@pytest.mark.parametrize("law", ["ULAW", "ALAW"])
@given(samples=st.lists(st.integers(-32768, 32767), min_size=1))
def test_g711_round_trip_error_is_within_quantization_step(law, samples):
    codec, before = G711(law), np.array(samples)
    after = np.frombuffer(codec.decode(codec.encode(before.astype("<i2").tobytes())), "<i2")
    assert (np.abs(after - before) <= np.abs(before) / 16 + 16).all()


@given(st.integers(1, 3000), st.sampled_from([8000, 16000, 22050, 48000]))
def test_pcm_framing_pads_last_frame_and_preserves_samples(length, rate):
    clip = Clip(np.full(length, 0.25, np.float32), rate)
    frames = Pcm16(rate).encode_frames(clip)
    assert {len(frame) for frame in frames} == {rate // 25}
    assert np.array_equal(np.trim_zeros(Pcm16(rate).decode_frames(frames).samples), clip.samples)


@pytest.mark.parametrize(("key", "hz"), [("1", {697, 1209}), ("0", {941, 1336}), ("#", {941, 1477})])
def test_dtmf_digit_has_its_two_frequencies(key, hz):
    spectrum = np.abs(np.fft.rfft(generate_dtmf_tones(key, 8000).samples, 8000))
    assert {int(spectrum[:1000].argmax()), 1000 + int(spectrum[1000:].argmax())} == hz
