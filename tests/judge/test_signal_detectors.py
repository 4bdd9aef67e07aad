"""Faults injected into synthesized speech are found on a simulated call, and similar healthy audio is not."""

from functools import cache

import numpy as np
import pytest

from rig.audio.clip import Clip
from rig.record.turn import VoiceProfile
from rig.speech.tts import synthesize
from rig.wire.events import Clear
from tests.judge.test_detectors import create_agent_turn, create_caller_turn, create_sound, judge_turns
from tests.support.simulation import Simulation, list_finding_kinds
from tests.support.sounds import (
    ANSWER,
    LONG,
    RATE,
    concatenate_clips,
    create_background,
    create_silence,
    overlay_clips,
    synthesize_speech,
)

TURN = {"say": "When are you open?"}
HOURS = "We are open from nine in the morning until early in the evening."


@cache
def synthesize_reply(text=ANSWER, voice="en_US-kristin-medium"):
    """Return speech at -20 dBFS, with its natural onset and decay."""
    samples = synthesize(text, voice).resample(RATE).samples
    return create_clip(samples * 0.1 / samples.std())


def create_clip(samples):
    return Clip(samples.astype(np.float32), RATE)


def scale_clip(clip, gain_db):
    return create_clip((clip.samples * 10 ** (gain_db / 20)).clip(-1, 1))


def split_in_vowel(clip):
    power = np.convolve(np.square(clip.samples), np.ones(480), "same")
    at_ms = (RATE + int(power[RATE:-RATE].argmax())) * 1000 // RATE
    return clip.slice_ms(0, at_ms), clip.slice_ms(at_ms, clip.duration_ms)


def add_clicks(clip, indices):
    samples = clip.samples.copy()
    samples[indices] += 0.5
    return create_clip(samples)


def add_tone(clip, hz, amplitude, at_ms=0, duration_ms=None):
    times_s = np.arange(int((duration_ms or clip.duration_ms - 1) * RATE / 1000)) / RATE
    return overlay_clips(clip, (at_ms, create_clip(amplitude * np.sin(2 * np.pi * hz * times_s))))


def repeat_buffer(clip, duration_ms, count):
    head, tail = split_in_vowel(clip)
    return concatenate_clips(head, *[tail.slice_ms(0, duration_ms)] * count, tail)


def duplicate_chunk(clip, duration_ms):
    """Play twice the chunk of `duration_ms` whose quieter edge is loudest."""

    def measure_edge_power(ms):
        return min(
            clip.slice_ms(ms, ms + 10).power, clip.slice_ms(ms + duration_ms - 10, ms + duration_ms).power
        )

    start_ms = max(range(500, int(clip.duration_ms) - duration_ms, 10), key=measure_edge_power)
    return concatenate_clips(
        clip.slice_ms(0, start_ms + duration_ms), clip.slice_ms(start_ms, clip.duration_ms)
    )


def drop_frames(clip):
    return create_clip(clip.samples * (np.arange(len(clip.samples)) % 1280 >= 160))


def insert_silences(clip, duration_ms, period_ms=100):
    chunks = (clip.slice_ms(ms, ms + period_ms) for ms in range(0, int(clip.duration_ms), period_ms))
    return concatenate_clips(*(part for chunk in chunks for part in (chunk, create_silence(duration_ms))))


def repeat_fragments(clip, duration_ms):
    """Play the last `duration_ms` of every 500 ms twice."""
    parts = []
    for end_ms in range(500, int(clip.duration_ms) + 500, 500):
        parts += [clip.slice_ms(end_ms - 500, end_ms), clip.slice_ms(end_ms - duration_ms, end_ms)]
    return concatenate_clips(*parts)


def create_drone(duration_s):
    """Return a harmonic sound at -20 dBFS whose pitch drifts, so that no buffer repeats exactly."""
    drift = np.random.default_rng(0).normal(size=duration_s * RATE).cumsum()
    phases = 2 * np.pi * np.cumsum(170 * (1 + 0.1 * drift / np.abs(drift).max())) / RATE
    samples = sum(np.sin(harmonic * phases) / harmonic for harmonic in range(1, 9))
    return create_clip(samples * 0.1 / samples.std())


def simulate_replies(*replies):
    def agent(call, turn):
        call.send_burst(turn.end_ms + 700, replies[turn.step])

    return list_finding_kinds(Simulation([TURN] * len(replies), agent).run())


@pytest.mark.parametrize(
    ("distort", "expected"),
    [
        (lambda clip: clip, []),
        (lambda clip: create_clip(clip.samples / np.abs(clip.samples).max()), []),
        (lambda clip: overlay_clips(clip, (0, create_background("office", -42, int(clip.duration_ms)))), []),
        (
            lambda clip: add_tone(
                concatenate_clips(clip, create_silence(600)), 1000, 0.1, clip.duration_ms, 500
            ),
            [],
        ),
        (lambda clip: scale_clip(clip, 26), ["clipping"]),
        (lambda clip: scale_clip(scale_clip(clip, 22), -14), ["clipping"]),
        (lambda clip: scale_clip(clip, -24), ["low_volume"]),
        (lambda clip: add_clicks(clip, slice(0, None, 800)), ["crackle"]),
        (
            lambda clip: add_clicks(clip, np.random.default_rng(0).integers(len(clip.samples), size=40)),
            ["crackle"],
        ),
        (lambda clip: repeat_buffer(clip, 20, 40), ["looping_audio"]),
        (lambda clip: repeat_buffer(clip, 200, 5), ["looping_audio"]),
        (lambda clip: duplicate_chunk(clip, 400), ["looping_audio"]),
        (lambda clip: add_tone(clip, 60, 0.04), ["audio_noise"]),
        (lambda clip: add_tone(clip, 1000, 0.2, 1500, 600), ["audio_noise"]),
        (lambda clip: overlay_clips(clip, (1500, create_background("hiss", -14, 300))), ["audio_noise"]),
        (
            lambda clip: overlay_clips(clip, (0, create_background("hiss", -31, int(clip.duration_ms)))),
            ["audio_noise"],
        ),
        (drop_frames, ["underrun"]),
        (lambda clip: insert_silences(clip, 6), ["underrun"]),
        (lambda clip: insert_silences(clip, 6, period_ms=2000), []),
        (lambda clip: repeat_fragments(clip, 40), ["looping_audio"]),
        (lambda clip: repeat_fragments(clip, 150), ["looping_audio"]),
    ],
)
def test_distortion_is_reported_as_one_kind(distort, expected):
    assert simulate_replies(distort(synthesize_reply())) == expected


@pytest.mark.parametrize(("pause_ms", "is_noise"), [(0, True), (1500, False)])
def test_sustained_sound_is_noise_only_if_it_continues_the_speech(pause_ms, is_noise):
    head = split_in_vowel(synthesize_reply())[0] if is_noise else synthesize_reply()
    reply = concatenate_clips(head, create_silence(pause_ms), create_drone(6))
    assert ("audio_noise" in simulate_replies(reply)) == is_noise


@pytest.mark.parametrize("has_sound", [True, False])
def test_missing_reply_reports_non_speech_sound(has_sound):
    def agent(call, turn):
        sound = add_tone(create_silence(2000), 1000, 0.1 * has_sound)
        call.send_burst(turn.end_ms + 700, sound)

    call = Simulation([TURN], agent, reply_timeout_ms=4000).run()
    [message] = [finding.message for finding in call.findings if finding.kind == "no_reply"]
    assert ("2.0 s of sound that is not speech" in message) == has_sound


SPELLED = "W-E-C-L-O-S-E-T-H-E-K-I-T-C-H-E-N at ten."


@pytest.mark.parametrize(
    ("prompt", "text", "duration_ms", "is_garbled"),
    [
        ("How late can I eat?", SPELLED, 5000, True),
        ("How late can I eat?", "WECLOS ETHEKITCHEN at ten.", 5000, True),
        ("How late can I eat?", "WE CLOSE THE KITCHEN AT TEN.", 2000, False),
        ("Can you spell that?", SPELLED, 5000, False),
        ("This is Alexandra Richardson.", "Hello A-L-E-X-A-N-D-R-A R-I-C-H-A-R-D-S-O-N.", 6000, False),
        ("Which drug?", "Hydrochlorothiazide, H-Y-D-R-O-C-H-L-O-R-O-T-H-I-A-Z-I-D-E.", 7000, False),
        ("Who is my doctor?", "It is N-O-V-A-K.", 3000, False),
    ],
)
def test_spelled_words_are_garbled_unless_intentional(prompt, text, duration_ms, is_garbled):
    call = judge_turns(create_caller_turn(prompt), create_agent_turn(text, (2600, 2600 + duration_ms)))
    assert list_finding_kinds(call) == ["garbled_speech"] * is_garbled


@pytest.mark.parametrize(("gain_db", "expected"), [(-6, []), (-16, ["volume_change"])])
def test_level_is_compared_between_replies(gain_db, expected):
    assert simulate_replies(synthesize_reply(), scale_clip(synthesize_reply(HOURS), gain_db)) == expected


def test_reply_that_stops_in_a_vowel_is_truncated_unless_the_voice_is_always_trimmed():
    head, _ = split_in_vowel(synthesize_reply())
    assert simulate_replies(synthesize_reply(HOURS), head) == ["truncated_reply"]
    assert simulate_replies(synthesize_speech(HOURS), synthesize_speech()) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("We open at nine.", []),
        ("We open in the.", ["truncated_reply"]),
        ("We open at ni-", ["truncated_reply"]),
    ],
)
def test_transcript_corroborates_an_abrupt_end(text, expected):
    reply = create_agent_turn(text, (2600, 4600), sound=create_sound(saturated=0.01, end_drop_db=-5))
    assert list_finding_kinds(judge_turns(create_caller_turn("When?"), reply)) == expected


@pytest.mark.parametrize(("text", "is_truncated"), [("We open in the.", True), ("It is gate A.", False)])
def test_reply_with_a_natural_decay_is_truncated_if_it_ends_with_a_determiner(text, is_truncated):
    reply = create_agent_turn(text, (2600, 4600), sound=create_sound(saturated=0.01))
    call = judge_turns(create_caller_turn("When?"), reply)
    assert list_finding_kinds(call) == ["truncated_reply"] * is_truncated


@pytest.mark.parametrize("gap_ms", [1500, 3000])
@pytest.mark.parametrize("is_inside_phrase", [True, False])
def test_long_gap_is_underrun_only_inside_a_phrase(gap_ms, is_inside_phrase):
    head, tail = (
        split_in_vowel(synthesize_reply()) if is_inside_phrase else map(synthesize_reply, (ANSWER, HOURS))
    )

    def agent(call, turn):
        call.send_burst(turn.end_ms + 700, head)
        call.send_burst(turn.end_ms + 700 + head.duration_ms + gap_ms, tail)

    call = Simulation([TURN], agent, end_of_turn_ms=4000).run()
    assert list_finding_kinds(call) == ["underrun"] * is_inside_phrase


def test_reply_that_resumes_after_the_caller_cut_in_is_an_underrun():
    head = create_sound(saturated=0.01, end_drop_db=-2)
    call = judge_turns(
        create_caller_turn("When are you open?"),
        create_agent_turn("We open at ni-", (2600, 4000), sound=head),
        create_caller_turn("Thank you.", (5000, 6000)),
        create_agent_turn("in the morning.", (6600, 8000), sound=create_sound(starts_abruptly=True)),
    )
    assert list_finding_kinds(call) == ["underrun"]


@pytest.mark.parametrize(
    ("stale_ms", "delay_ms", "is_stale"), [(0, 0, False), (40, 0, False), (150, 0, True), (150, None, True)]
)
def test_audio_after_clear_is_stale_at_once_or_before_the_next_reply(stale_ms, delay_ms, is_stale):
    head, tail = split_in_vowel(synthesize_reply(LONG))

    def agent(call, turn):
        if not turn.step:
            call.send_burst(turn.end_ms + 700, concatenate_clips(head, tail))
            return
        clear_ms, reply_ms = turn.start_ms + 200, turn.end_ms + 700
        call.schedule_event(clear_ms, Clear())
        if stale_ms:
            call.send_burst(reply_ms if delay_ms is None else clear_ms + delay_ms, tail.slice_ms(0, stale_ms))
        call.send_burst(reply_ms + stale_ms, concatenate_clips(create_silence(40), synthesize_reply(HOURS)))

    call = Simulation([TURN, {"say": "Wait, stop there please.", "interrupt_after_ms": 1000}], agent).run()
    assert list_finding_kinds(call) == ["stale_audio"] * is_stale


@pytest.mark.parametrize(
    ("voice", "expected"), [("en_US-kristin-medium", []), ("en_US-john-medium", ["voice_change"])]
)
def test_voices_are_compared_without_a_transcript(voice, expected):
    assert (
        simulate_replies(synthesize_reply(), synthesize_reply(LONG, voice), synthesize_reply(HOURS))
        == expected
    )


@pytest.mark.parametrize(
    ("first_text", "expected"),
    [
        ("We open at nine.", ["voice_change"]),
        ("I will transfer you to billing.", []),
        ("This call may be recorded.", []),
        (None, []),
    ],
)
def test_new_voice_is_expected_after_a_notice_or_transfer(first_text, expected):
    voices = VoiceProfile(pitch_hz=200), VoiceProfile(pitch_hz=110, distances=[(2600, 2.0)])
    call = judge_turns(
        create_caller_turn("When are you open?"),
        create_agent_turn(first_text, (2600, 4600), sound=create_sound(voice=voices[0])),
        create_caller_turn("And my bill?", (5000, 6000)),
        create_agent_turn("It is paid in full.", (6600, 8600), sound=create_sound(voice=voices[1])),
    )
    assert list_finding_kinds(call) == expected


@pytest.mark.parametrize(
    ("text", "duration_ms", "expected"),
    [
        (ANSWER, 4500, []),
        (ANSWER, 2200, ["speaking_rate_change"]),
        (ANSWER, 9000, ["speaking_rate_change"]),
        ("Your reference number is 5 5 0 1 4 2, and it is valid today.", 9000, []),
    ],
)
def test_speaking_rate_is_compared_except_in_dictation(text, duration_ms, expected):
    call = judge_turns(
        create_caller_turn("When are you open?"),
        create_agent_turn(HOURS, (2600, 6100), sound=create_sound()),
        create_caller_turn("And my order?", (7000, 8000)),
        create_agent_turn(text, (8600, 8600 + duration_ms), sound=create_sound()),
    )
    assert list_finding_kinds(call) == expected


@pytest.mark.parametrize(
    ("first_text", "prompt_ms", "prompt", "next_text", "is_stalled"),
    [
        ("We have three rooms.", 21_000, "Hello?", "The largest one faces the garden.", True),
        ("We have three rooms.", 21_000, None, "The largest one faces the garden.", True),
        ("We have three rooms.", 6000, "Hello?", "The largest one faces the garden.", False),
        ("We have three rooms.", 21_000, "Which is best?", "The largest one faces the garden.", False),
        ("We have three rooms.", 21_000, "Hello?", "I am still here with you.", False),
        ("We have three rooms.", 21_000, None, "Is there anything else today?", False),
        ("Which room would you like?", 21_000, "Hello?", "The largest one faces the garden.", False),
    ],
)
def test_answer_that_continues_after_a_long_silence_is_stalled(
    first_text, prompt_ms, prompt, next_text, is_stalled
):
    call = judge_turns(
        create_caller_turn("What rooms do you have?"),
        create_agent_turn(first_text, (2600, 4000)),
        create_caller_turn(prompt, (prompt_ms, prompt_ms + 600), kind="speech" if prompt else "silence"),
        create_agent_turn(next_text, (prompt_ms + 1200, prompt_ms + 3200)),
    )
    assert list_finding_kinds(call) == ["stalled_reply"] * is_stalled
