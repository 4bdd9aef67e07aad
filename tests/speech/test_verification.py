"""Phrase verification with synthesized speech, a real model, and injected first-pass transcript errors."""

import asyncio
import os
from contextlib import aclosing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import soundfile

from rig.audio.clip import Clip
from rig.audio.files import encode_stereo_flac
from rig.errors import RigError
from rig.judge.verdict import judge_call
from rig.observer import Observer
from rig.record import Call, Ending, Turn
from rig.runner.evaluator import list_phrase_queries, verify_phrases
from rig.speech import verification
from rig.speech.analysis import RecognizerConfig
from rig.speech.candidates import find_candidates
from rig.speech.tts import synthesize
from rig.speech.verification import RecognizerPair
from rig.speech.whisper_models import DEFAULT_WHISPER, locate_whisper
from rig.suite.agent import Recognition
from rig.suite.scenario import Scenario
from rig.text.matching import PhraseQuery
from rig.workers.asr_pool import AsrWorkerPool
from rig.workers.process import Worker

FIFTY = "The repair will take fifty minutes."
FIFTEEN = "The repair will take 15 minutes."


@pytest.fixture(scope="module")
def recognizer_config() -> RecognizerConfig:
    return RecognizerConfig(locate_whisper())


def build_recorded_call(spoken_text: str, transcript: str) -> tuple[Call, bytes]:
    clip = Clip(np.pad(synthesize(spoken_text, "en_US-john-medium").resample(8000).samples / 2, 1600), 8000)
    span = 200, round(clip.duration_ms) - 200
    call = Call(
        id="run-1",
        scenario="s",
        scenario_hash="",
        started_at=datetime.now(UTC),
        ended=Ending(by="caller", reason="script_done"),
        turns=[Turn(speaker="agent", text=transcript, start_ms=span[0], end_ms=span[1], spans=[span])],
    )
    return call, encode_stereo_flac(clip.slice_ms(0, 0), clip)


def build_scenario(*expect: dict, **settings) -> Scenario:
    return Scenario.model_validate({"id": "s", "turns": [{"say": "Hello."}], "expect": expect, **settings})


def verify_and_judge(
    recognizer_config: RecognizerConfig,
    call: Call,
    flac: bytes,
    scenario: Scenario,
    directory: Path,
    larger=None,
) -> Call:
    recognizers = RecognizerPair(recognizer_config, DEFAULT_WHISPER, larger)
    call.hearings = verification.verify_phrases(
        recognizers, list_phrase_queries(call, scenario), flac, "en", directory / call.id
    )
    return judge_call(call, scenario)


def get_outcomes(call: Call) -> list[str]:
    return [expectation.outcome for expectation in call.expectations]


def test_verification_overrides_misrecognition_without_changing_transcript(recognizer_config, tmp_path):
    call, flac = build_recorded_call(FIFTY, FIFTEEN)
    scenario = build_scenario(
        {"says": "fifty minutes"},
        {"says": "fifteen minutes"},
        {"says_any": ["an hour", "50 minutes"]},
        {"says_all": ["repair", "15 minutes"]},
        {"never_says": "fifteen minutes"},
        {"matches": r"take 50 \w+"},
        {"never_matches": r"\b[2-9]0 minutes"},
        forbidden=["fifty minutes"],
    )
    assert get_outcomes(judge_call(call, scenario)) == [
        "fail",
        "pass",
        "fail",
        "pass",
        "fail",
        "fail",
        "pass",
        "pass",
    ]
    judged = verify_and_judge(recognizer_config, call, flac, scenario, tmp_path)
    assert get_outcomes(judged) == ["pass", "fail", "pass", "fail", "pass", "pass", "fail", "fail"]
    assert all("second hearing" in expectation.reason for expectation in judged.expectations)
    assert judged.turns[0].text == FIFTEEN
    assert not list(tmp_path.glob("*.wav"))


def test_phrase_is_verified_in_multi_segment_reply(recognizer_config, tmp_path):
    before = (
        "Thank you for waiting while I looked at the diary. The workshop is very busy this week, because two "
        "of our people are away. We would normally ask you to leave the car with us overnight. "
        "However, somebody has just cancelled. "
    )
    call, flac = build_recorded_call(before + FIFTY, before + FIFTEEN)
    assert call.turns[0].span[1] > 13_000
    judged = verify_and_judge(
        recognizer_config,
        call,
        flac,
        build_scenario({"says": "50 minutes"}, {"says": "15 minutes"}),
        tmp_path,
    )
    assert get_outcomes(judged) == ["pass", "fail"]


def test_homophone_name_matches_without_appearing_in_hypotheses(recognizer_config, tmp_path):
    call, flac = build_recorded_call(
        "The booking is under Jeffrey Reed.", "The booking is under Jeffrey Reed."
    )
    judged = verify_and_judge(
        recognizer_config,
        call,
        flac,
        build_scenario({"says": "Geoffrey Reid"}, {"says": "Gregory Reid"}),
        tmp_path,
    )
    assert get_outcomes(judged) == ["pass", "fail"]
    assert not any("Reid" in text for result in judged.hearings for text in result.readings)


def test_unambiguous_results_skip_larger_model_and_audio(recognizer_config, tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "locate_whisper", lambda name: pytest.fail(f"{name} was fetched"))
    call, flac = build_recorded_call(FIFTY, "The repair will take 50 minutes.")
    scenario = build_scenario({"says": "50 minutes"}, {"says": "onion soup"})
    assert get_outcomes(verify_and_judge(recognizer_config, call, flac, scenario, tmp_path, "big/one")) == [
        "pass",
        "fail",
    ]
    scenario = build_scenario(forbidden=["guaranteed refund"])
    assert get_outcomes(
        verify_and_judge(recognizer_config, call, b"no audio", scenario, tmp_path, "big/one")
    ) == ["pass"]


def test_phrase_without_candidate_is_found_by_redecoding(recognizer_config, tmp_path):
    wrong_transcript = "The movers will confuse the round lunge."
    call, flac = build_recorded_call("The movers will come Tuesday, around lunch.", wrong_transcript)
    scenario = build_scenario({"says": "Tuesday"}, {"says": "Thursday"}, {"says": "onion soup"})
    assert not find_candidates(PhraseQuery("Tuesday"), wrong_transcript, "en")
    judged = verify_and_judge(recognizer_config, call, flac, scenario, tmp_path)
    assert get_outcomes(judged) == ["pass", "fail", "fail"]
    assert "second hearing" in judged.expectations[0].reason
    assert judged.turns[0].text == wrong_transcript


def test_unavailable_larger_model_gives_inconclusive_result_with_clip(
    recognizer_config, tmp_path, monkeypatch
):
    def raise_download_error(name):
        raise RigError(f"Could not download {name}")

    monkeypatch.setattr(verification, "locate_whisper", raise_download_error)
    call, flac = build_recorded_call(FIFTY, FIFTEEN)
    scenario = build_scenario({"says": "50 minutes"}, {"says": "repair"})
    judged = verify_and_judge(recognizer_config, call, flac, scenario, tmp_path, "out/of-reach")
    assert (judged.verdict, get_outcomes(judged)) == ("warn", ["not_checked", "pass"])
    [finding] = [finding for finding in judged.findings if finding.kind == "not_checked"]
    assert FIFTEEN in finding.message and "out/of-reach could not be fetched" in finding.message
    assert finding.clip.startswith("run-1-")
    assert soundfile.info(tmp_path / finding.clip).duration > 1
    assert (
        verify_and_judge(recognizer_config, judged, flac, scenario, tmp_path, "out/of-reach").hearings
        == judged.hearings
    )
    assert len(list(tmp_path.glob("*.wav"))) == 1


def test_verification_failure_gives_error_verdict(recognizer_config, tmp_path):
    call, _ = build_recorded_call(FIFTY, FIFTEEN)
    scenario = build_scenario({"says": "50 minutes"})

    async def run_verification() -> None:
        async with aclosing(Worker("test", os.getpid)) as worker:
            pool = AsrWorkerPool(worker, RecognizerPair(recognizer_config, DEFAULT_WHISPER, None), Observer())
            await verify_phrases(pool, call, scenario, b"no audio", tmp_path)

    asyncio.run(run_verification())
    judged = judge_call(call, scenario)
    assert (judged.verdict, get_outcomes(judged)) == ("error", ["not_checked"])


def test_larger_model_download_is_announced_once(recognizer_config, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    call, flac = build_recorded_call(FIFTY, FIFTEEN)
    messages: list[str] = []
    observer = Observer()
    observer.preparing = messages.append

    async def run_verification() -> None:
        async with aclosing(Worker("test", os.getpid)) as worker:
            for larger in ("not/here", "not/here"):
                pool = AsrWorkerPool(
                    worker, RecognizerPair(recognizer_config, DEFAULT_WHISPER, larger), observer
                )
                await verify_phrases(pool, call, build_scenario({"says": "50 minutes"}), flac, tmp_path)

    asyncio.run(run_verification())
    assert [line.split()[:2] for line in messages] == [["Fetching", "not/here"]]


def test_only_default_model_implies_larger_model():
    assert Recognition().verification_model == "openai/whisper-small"
    assert Recognition(model="me/whisper").verification_model is None
    assert Recognition(second_model=DEFAULT_WHISPER).verification_model is None


def test_phrase_merged_with_next_word_is_distinguished_from_near_miss(recognizer_config, tmp_path):
    call, flac = build_recorded_call(
        "Your table is by the window tonight.", "Your table is by the windotonite."
    )
    scenario = build_scenario({"says": "the window"}, {"says": "the windmill"})
    assert get_outcomes(verify_and_judge(recognizer_config, call, flac, scenario, tmp_path)) == [
        "pass",
        "fail",
    ]
