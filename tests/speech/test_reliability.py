"""Confidence and language identification. English speech on a French call stands in for a foreign reply."""

import math

import numpy as np
import pytest

from rig.audio.clip import Clip
from rig.record.turn import Recognition, Turn
from rig.speech import analysis
from rig.speech.asr import Recognizer
from rig.speech.reliability import accept_bilingual_opening, assess_recognition, recognize_clips
from rig.speech.whisper_models import locate_whisper
from rig.speech.windows import Hypothesis
from tests.speech.test_asr import synthesize_reply
from tests.support.simulation import create_scenario

REPLY = "Your table is booked for seven this evening, and we look forward to seeing you."


@pytest.fixture(scope="module")
def recognizer() -> Recognizer:
    return Recognizer(locate_whisper())


@pytest.mark.parametrize("speakers", [(), ("agent", "agent")], ids=["separate", "packed"])
def test_clean_replies_are_reliable(recognizer, speakers):
    clips = [synthesize_reply(REPLY), synthesize_reply("Is there anything else?")]
    for _, recognition in recognize_clips(recognizer, clips, "en", speakers):
        assert (recognition.language, recognition.unreliable) == ("en", None)
        assert recognition.confidence > 0.6


def test_reply_in_another_language_is_foreign(recognizer):
    [(_, recognition)] = recognize_clips(recognizer, [synthesize_reply(REPLY)], "fr")
    assert (recognition.language, recognition.unreliable, recognition.is_bilingual) == (
        "en",
        "foreign",
        False,
    )


def create_hypothesis(confidence, **probabilities):
    return Hypothesis("Some words.", False, False, False, math.log(confidence), probabilities)


class FakeDecoder:
    def __init__(self, hypotheses_by_language):
        self._hypotheses = hypotheses_by_language

    def decode_segments(self, segments, language, window_s, identifies_language=False):
        return [self._hypotheses[language]]

    def encode_segment(self, segment, window_s):
        return None

    def identify_language(self, states):
        return self._hypotheses["en"].language_probabilities


@pytest.mark.parametrize(
    ("english", "spanish_confidence", "duration_s", "expected"),
    [
        (create_hypothesis(0.3, en=0.55, es=0.1), 0.2, 4, "garbled"),
        (create_hypothesis(0.3, en=0.55, es=0.1), 0.2, 1, None),
        (create_hypothesis(0.3, en=0.99, es=0), 0.2, 4, None),
        (create_hypothesis(0.5, en=0.01, es=0.4), 0.8, 4, "foreign"),
        (create_hypothesis(0.5, en=0.01, es=0.4), 0.2, 4, None),
        (create_hypothesis(0.85, en=0.02, es=0.95), 0.6, 4, None),
    ],
    ids=["scrambled", "too short", "rare names", "translated", "noisy accent", "clear accent"],
)
def test_unreliability_needs_two_measurements(english, spanish_confidence, duration_s, expected):
    segment = Clip(np.sin(np.arange(16_000 * duration_s, dtype=np.float32)), 16_000)
    decoder = FakeDecoder({"en": english, "es": create_hypothesis(spanish_confidence)})
    assert assess_recognition([(segment, english)], "en", decoder).unreliable == expected


def test_bilingual_turn_is_accepted_only_before_the_caller_speaks():
    turns = [
        Turn(speaker=speaker, recognition=Recognition(unreliable="foreign", is_bilingual=True))
        for speaker in ("agent", "caller", "agent")
    ]
    accept_bilingual_opening(turns)
    assert (turns[0].is_unreliable, turns[2].is_unreliable) == (False, True)


def test_turn_language_replaces_the_inherited_voice():
    turns = [{"say": "Hi."}, {"say": "Hola.", "language": "es"}, {"say": "Hello.", "language": "en-GB"}]
    scenario = create_scenario(turns, voice="john")
    assert [step.voice for step in scenario.turns] == ["john", None, "john"]
    assert [step.voice for step in scenario.apply_cell({"voice": "cori"}).turns] == ["cori", None, "cori"]


def test_reply_is_transcribed_in_the_language_of_its_turn():
    class EchoRecognizer:
        def recognize(self, clips, language):
            return [(language, None)] * len(clips)

    def create_turn(speaker, step, **fields):
        span = (step * 1000, step * 1000 + 500)
        return Turn(speaker=speaker, step=step, start_ms=span[0], end_ms=span[1], spans=[span], **fields)

    prompts = [create_turn("caller", 0), create_turn("caller", 1, language="es")]
    replies = [create_turn("agent", 0), create_turn("agent", 1)]
    track = Clip(np.zeros(16_000, np.float32), 8000)
    analysis._transcribe_replies(replies, prompts, track, EchoRecognizer(), "en")
    assert [(reply.text, reply.language) for reply in replies] == [("en", None), ("es", "es")]
