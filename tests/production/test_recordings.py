"""Recordings with known speech boundaries, analyzed with the real VAD."""

import av
import numpy as np
import pytest
import soundfile

from rig.audio.clip import Clip, average_blocks, compute_power_per_ms
from rig.errors import BadInput
from rig.production.audio import decoding
from rig.production.audio.analysis import Recording, analyze_recording
from rig.production.audio.separation import remove_echo
from rig.record import Turn
from rig.speech.analysis import RecognizerConfig
from rig.speech.whisper_models import locate_whisper
from tests.support.sounds import (
    ANSWER,
    LONG,
    RATE,
    SHORT,
    create_background,
    create_silence,
    overlay_clips,
    synthesize_speech,
)

QUESTION = "When will my order be ready?"
GAP_MS = 700


def get_duration_ms(text):
    return round(synthesize_speech(text).duration_ms)


def build_channels(caller, agent, length_ms=9000):
    return np.column_stack(
        [overlay_clips(create_silence(length_ms), *clips).samples for clips in (caller, agent)]
    )


def build_exchange():
    return build_channels(
        [(500, synthesize_speech(QUESTION))],
        [(500 + get_duration_ms(QUESTION) + GAP_MS, synthesize_speech(ANSWER))],
    )


def build_turn(speaker, text, start_ms=None, end_ms=None):
    return Turn(speaker=speaker, text=text, start_ms=start_ms, end_ms=end_ms)


@pytest.fixture
def analyze_audio(tmp_path):
    def analyze_audio(audio, transcript=(), recognizer=None, **recording):
        if isinstance(audio, np.ndarray):
            soundfile.write(path := tmp_path / "call.wav", audio, RATE)
            audio = path
        return analyze_recording(
            Recording(audio, **recording), recognizer, "en", tmp_path / "out.flac", transcript
        )

    return analyze_audio


def assert_one_exchange(analysis, tolerance_ms=3):
    assert [(turn.speaker, turn.step) for turn in analysis.turns] == [("caller", 0), ("agent", 0)]
    assert analysis.turns[1].latency_ms == pytest.approx(GAP_MS, abs=tolerance_ms)
    assert not analysis.findings


def resample_channels(channels, rate):
    return np.column_stack([Clip(side.copy(), RATE).resample(rate).samples for side in channels.T])


@pytest.mark.parametrize(
    ("name", "subtype", "rate"),
    [("a.wav", "ULAW", 8000), ("a.wav", "ALAW", 8000), ("a.wav", "PCM_24", 44100), ("a.mp3", None, 22050)],
)
def test_codecs_and_rates_give_the_same_latency(analyze_audio, tmp_path, name, subtype, rate):
    soundfile.write(tmp_path / name, resample_channels(build_exchange(), rate), rate, subtype)
    assert_one_exchange(analyze_audio(tmp_path / name), tolerance_ms=15)


def test_opus_dtx_gap_preserves_timing(analyze_audio, tmp_path):
    wide = resample_channels(build_exchange(), 48000)
    with av.open(tmp_path / "call.webm", "w") as file:
        stream = file.add_stream("libopus", 48000, layout="stereo")
        stream.cctx.options = {"compression_level": "0"}
        frame = av.AudioFrame.from_ndarray(wide.reshape(1, -1), "flt", "stereo")
        frame.rate, frame.pts = 48000, 0
        for packet in [*stream.encode(frame), *stream.encode(None)]:
            if not 700 < packet.pts / 48 - get_duration_ms(QUESTION) < 1000:
                file.mux(packet)
    assert_one_exchange(analyze_audio(tmp_path / "call.webm"), tolerance_ms=25)


@pytest.mark.parametrize("length", [0, 4000, 2**32 - 100])
def test_wrong_wav_header_length_is_ignored(analyze_audio, tmp_path, length):
    soundfile.write(path := tmp_path / "cut.wav", build_exchange(), RATE)
    wav = bytearray(path.read_bytes())
    wav[4:8], wav[40:44] = (length + 36).to_bytes(4, "little"), length.to_bytes(4, "little")
    path.write_bytes(wav)
    assert analyze_audio(path).duration_ms == 9000


def test_caller_is_written_to_first_channel(analyze_audio, tmp_path):
    assert_one_exchange(analyze_audio(build_exchange()[:, ::-1], caller_channel=1))
    assert np.allclose(soundfile.read(tmp_path / "out.flac")[0], build_exchange(), atol=1e-4)
    soundfile.write(tmp_path / "caller.wav", build_exchange()[: 4 * RATE, 0], RATE)
    soundfile.write(tmp_path / "agent.flac", resample_channels(build_exchange(), 16000)[:, 1], 16000)
    analysis = analyze_audio(tmp_path / "caller.wav", agent_path=tmp_path / "agent.flac")
    assert_one_exchange(analysis)
    assert "differ in length by 5000 ms" in analysis.notes[0]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (b"Agent: hello\n" * 50, "cannot read"),
        (b"ffconcat version 1.0\nfile other.wav\n", "cannot read"),
        (np.zeros((0, 2)), "no audio"),
        (np.zeros((RATE, 2)), "only silence"),
        (np.ones((RATE, 3)), "3 channels"),
        (np.random.default_rng(0).normal(0, 0.01, (RATE, 2)), "no speech"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_recording_is_rejected_with_reason(analyze_audio, tmp_path, content, reason):
    soundfile.write(tmp_path / "other.wav", build_exchange(), RATE)
    if isinstance(content, bytes):
        (tmp_path / "bad.wav").write_bytes(content)
    with pytest.raises(BadInput, match=reason):
        analyze_audio(tmp_path / "bad.wav" if isinstance(content, bytes) else content)
    assert not (tmp_path / "out.flac").exists()


@pytest.mark.parametrize(("delay_ms", "sign"), [(0, 1), (300, 1), (300, "scrambled")])
def test_echo_is_not_detected_as_speech(analyze_audio, delay_ms, sign):
    echo = np.roll(build_exchange()[:, ::-1], delay_ms * RATE // 1000, axis=0) * 0.15
    if sign == "scrambled":  # same envelope, uncorrelated waveform: the echo cannot be subtracted
        sign = np.random.default_rng(0).choice([-1, 1], echo.shape)
    assert_one_exchange(analyze_audio(build_exchange() + echo * sign), tolerance_ms=10)


def test_echo_removal_preserves_silence():
    room = np.pad(np.random.default_rng(0).standard_normal(240) * np.geomspace(0.04, 4e-5, 240), (2000, 0))
    call = build_exchange()
    call += np.column_stack([np.convolve(call[:, side], room)[: len(call)] for side in (1, 0)])
    originals = [Clip(call[:, side].copy(), RATE) for side in (0, 1)]
    for before, after in zip(originals, remove_echo(*originals), strict=True):
        assert after.power < before.power
        assert not average_blocks(compute_power_per_ms(after), 10)[
            average_blocks(compute_power_per_ms(before), 10) == 0
        ].any()


def test_hold_music_is_not_detected_as_reply(analyze_audio):
    call = build_exchange()
    call[:, 1] += overlay_clips(
        create_silence(9000), (500, create_background("music", -26, get_duration_ms(QUESTION) + GAP_MS - 200))
    ).samples
    assert_one_exchange(analysis := analyze_audio(call))
    assert (
        analysis.turns[1].latency_doubt_ms and not analyze_audio(build_exchange()).turns[1].latency_doubt_ms
    )


def test_quiet_decay_is_located_in_noise(analyze_audio):
    call, end = build_exchange(), (500 + get_duration_ms(QUESTION)) * RATE // 1000
    call[end - 1600 : end, 0] *= np.geomspace(1, 0.06, 1600)
    hiss = np.random.default_rng(0).normal(0, 0.018, call.shape)
    clean, noisy = analyze_audio(call).turns[1], analyze_audio(call + hiss).turns[1]
    assert abs(noisy.latency_ms - clean.latency_ms) <= min(30, noisy.latency_doubt_ms)


def test_span_across_windows_is_merged(analyze_audio, monkeypatch):
    monkeypatch.setattr(decoding, "WINDOW_MS", 4500)
    analysis = analyze_audio(build_exchange())
    assert_one_exchange(analysis)
    assert not any(abs(edge - 4500) < 2 for span in analysis.turns[1].spans for edge in span)


def test_barge_in_is_timed_despite_echo_without_playout_events(analyze_audio):
    call = build_channels(
        [(2000, synthesize_speech(QUESTION))], [(300, synthesize_speech(LONG).slice_ms(0, 2100))], 5000
    )
    call[1000 * 8 : 1100 * 8, 1] = 0
    call[:, 0] += np.roll(call[:, 1], 800) * 0.2
    reply, barge_in = analyze_audio(call).turns
    assert (barge_in.kind, reply.stop_ms) == ("speech", pytest.approx(400, abs=15))
    assert reply.sound.holes == reply.clears_ms == []


def test_end_of_recording_is_not_a_cut(analyze_audio):
    reply, _ = analyze_audio(
        build_channels([(2000, synthesize_speech(QUESTION))], [(300, synthesize_speech(LONG))])[: 2700 * 8]
    ).turns
    assert reply.stop_is_doubtful
    assert 2700 not in reply.cuts_ms


@pytest.mark.parametrize("gains", [[1], [1, 0.7], [0, 1]], ids=str)
def test_a_mix_is_split_by_its_transcript(analyze_audio, tmp_path, gains):
    mix = build_exchange().sum(axis=1, keepdims=True) * gains
    analysis = analyze_audio(
        mix, [build_turn("caller", QUESTION, 300, 2300), build_turn("agent", ANSWER, 2500, 8000)]
    )
    assert_one_exchange(analysis)
    assert analysis.is_mix
    assert [turn.text for turn in analysis.turns] == [QUESTION, ANSWER]
    assert not soundfile.read(tmp_path / "out.flac")[0][3 * RATE :, 0].any()


def test_whole_seconds_are_enough_to_split_a_mix(analyze_audio):
    assert_one_exchange(
        analyze_audio(
            build_exchange().sum(axis=1),
            [build_turn("caller", QUESTION, 0), build_turn("agent", ANSWER, 2000)],
        )
    )


@pytest.mark.parametrize(
    ("transcript", "reason"),
    [
        ([], "no transcript"),
        ([build_turn("caller", QUESTION)], "no times"),
        ([build_turn("caller", QUESTION, 60_100, 62_000)], "miss much of its speech"),
    ],
)
def test_unsplittable_mix_is_rejected(analyze_audio, transcript, reason):
    with pytest.raises(BadInput, match=reason):
        analyze_audio(build_exchange().sum(axis=1, keepdims=True) * [1, 1], transcript)


def test_transcript_corrects_swapped_channels(analyze_audio):
    analysis = analyze_audio(
        build_exchange()[:, ::-1],
        [build_turn("caller", QUESTION, 400, 2200), build_turn("agent", ANSWER, 2600, 8000)],
    )
    assert_one_exchange(analysis)
    assert "swapped" in analysis.notes[0]


def test_asr_detects_backchannel_and_transcript_supplies_text(analyze_audio):
    long = synthesize_speech(LONG).slice_ms(0, 4200)
    call = build_channels(
        [(1200, synthesize_speech("Okay.")), (4000, synthesize_speech(QUESTION))],
        [(200, long), (6500, synthesize_speech(SHORT))],
    )
    transcript = [
        build_turn("agent", LONG),
        build_turn("caller", "OK. When will my Order be ready"),
        build_turn("agent", SHORT),
    ]
    long, backchannel, barge_in, short = analyze_audio(
        call, transcript, RecognizerConfig(locate_whisper())
    ).turns
    assert [turn.kind for turn in (backchannel, barge_in)] == ["backchannel", "speech"]
    assert (barge_in.text, short.text, short.step) == ("When will my Order be ready", SHORT, 1)
    assert LONG.startswith(long.text) and "meals" in long.text and "order" not in long.text
