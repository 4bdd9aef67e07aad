import numpy as np
import pytest
import soundfile

from rig.audio.files import read_mono
from rig.errors import BadInput
from rig.production.audio.decoding import AudioSource


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.wav", "PCM_16", 8000, 1),
        ("a.wav", "PCM_U8", 11025, 1),
        ("a.wav", "PCM_24", 96000, 6),
        ("a.wav", "FLOAT", 44100, 2),
        ("a.wav", "ULAW", 8000, 1),
        ("café order.flac", "PCM_24", 22050, 2),
        ("a.mp3", None, 44100, 2),
        ("a.ogg", "VORBIS", 32000, 1),
        ("a.ogg", "OPUS", 48000, 2),
    ],
)
def test_supported_formats_decode_to_same_audio(tmp_path, name, subtype, rate, channels):
    tone = 0.3 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    soundfile.write(tmp_path / name, np.tile(tone[:, None], channels), rate, subtype=subtype)
    clip = read_mono(tmp_path / name).resample(8000)
    assert clip.duration_ms == pytest.approx(1000, abs=1)
    assert np.abs(np.fft.rfft(clip.samples, 8000)).argmax() == 440
    assert clip.samples.std() == pytest.approx(0.3 / 2**0.5, rel=0.05)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b"", "is empty"), (b"text", "Save it as")]
)
def test_unreadable_file_error_names_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        read_mono(tmp_path / "a.wav")


def read_with_importer(path):
    return np.concatenate(list(AudioSource(path).read_blocks(8000)))[:, 0]


BOTH_READERS = pytest.mark.parametrize("read", [lambda path: read_mono(path).samples, read_with_importer])
TONE = 0.3 * np.sin(np.arange(8000) / 3)


@BOTH_READERS
@pytest.mark.parametrize("subtype", ["PCM_24", "ALAW", "FLOAT"])
@pytest.mark.parametrize("length", [0, 2400, 2**32 - 1])
def test_wrong_wav_data_size_loses_no_audio(tmp_path, read, subtype, length):
    soundfile.write(path := tmp_path / "a.wav", TONE, 8000, subtype)
    head, name, rest = path.read_bytes().partition(b"data")
    path.write_bytes(head + name + length.to_bytes(4, "little") + rest[4:])
    assert read(path) == pytest.approx(TONE, abs=0.01)


@BOTH_READERS
@pytest.mark.parametrize("tag", [b"ID3\3\0\0\0\0", b"id3 " + (4000).to_bytes(4, "little")])
def test_trailing_tag_is_not_decoded_as_audio(tmp_path, read, tag):
    soundfile.write(path := tmp_path / "a.wav", TONE, 8000)
    path.write_bytes(path.read_bytes() + tag + b"a" * 4000)
    assert len(read(path)) == len(TONE)


@BOTH_READERS
def test_out_of_range_sample_rate_is_rejected(tmp_path, read):
    soundfile.write(path := tmp_path / "a.wav", TONE, 500_000_000)
    with pytest.raises(BadInput, match="500,000,000 Hz"):
        read(path)


def test_integer_scaled_floats_are_not_clipped(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", TONE * 32768, 8000, "FLOAT")
    assert read_mono(path).samples == pytest.approx(TONE / 0.3, abs=0.01)
    with pytest.raises(BadInput, match="full scale"):
        read_with_importer(path)


@pytest.mark.parametrize(
    ("gains", "expected_gain"),
    [((1, -1), 1), ((-1, 1), -1), ((1, -0.8), 0.9), ((1, 1), 1), ((0, 1), 0.5), ((0, 1, -1), 2 / 3)],
)
def test_inverted_channel_does_not_cancel_in_the_downmix(tmp_path, gains, expected_gain):
    soundfile.write(path := tmp_path / "a.wav", np.outer(TONE, gains), 8000, "FLOAT")
    assert read_mono(path).samples == pytest.approx(TONE * expected_gain, abs=1e-4)
