"""A checkup row passes on positive evidence, and is untested on the most similar call without it."""

import pytest

from rig.diagnostics.checkup import SUITE
from rig.diagnostics.report_card import build_report_card
from rig.judge.detectors import BUILT_IN
from rig.record import Finding, Run
from rig.record.turn import Injection
from rig.suite.loader import load_suite
from tests.judge.test_detectors import (
    ANSWER,
    HOURS,
    QUESTION,
    create_agent_turn,
    create_caller_turn,
    create_sound,
    judge_turns,
)

CHECKUP_SUITE = load_suite(SUITE).suite
KEYS = create_caller_turn("4071#", (0, 900), kind="dtmf")
BACKCHANNEL = create_caller_turn("Uh-huh.", (3400, 3800), kind="backchannel")
PAUSED = create_caller_turn(
    "It is four five.",
    (0, 800),
    (1200, 2000),
    injections=[Injection(kind="pause", start_ms=800, end_ms=1200)],
)


def build_rows(scenario, *turns, finding_kinds=()):
    findings = [Finding(kind=kind, severity="warn", message=kind) for kind in finding_kinds]
    call = judge_turns(*turns).model_copy(update={"scenario": scenario, "findings": findings})
    run = Run(
        id="r", suite="s", agent="a", transport="twilio", seed=0, started_at=call.started_at, calls=[call]
    )
    return list(build_report_card(run, CHECKUP_SUITE, {}))


@pytest.mark.parametrize(
    ("scenario", "prompts", "evidence", "no_evidence"),
    [
        (
            "keypad",
            [KEYS],
            ("You entered four zero seven one.", (1500, 3500)),
            ("Still there?", (4000, 5000)),
        ),
        ("keypad", [KEYS], ("That is 4, 0, 7, 1.", (1500, 3500)), (None, (1500, 3500))),
        ("answers", [QUESTION], (HOURS, (2600, 4600)), (HOURS, (1000, 4600))),
        ("echo", [QUESTION], (HOURS, (2600, 5600)), ("Yes.", (2600, 3000))),
        ("pause", [PAUSED], (HOURS, (2600, 4600)), (HOURS, (1000, 4600))),
        ("cough", [QUESTION, BACKCHANNEL], (HOURS, (2600, 6000)), (HOURS, (2600, 3700), (5500, 8000))),
    ],
)
def test_row_passes_only_on_evidence(scenario, prompts, evidence, no_evidence):
    grades = [
        build_rows(scenario, *prompts, create_agent_turn(*reply))[0].grade
        for reply in (evidence, no_evidence)
    ]
    assert grades == ["pass", "untested"]


def test_one_call_is_no_evidence_of_concurrency():
    assert build_rows("two-at-once", QUESTION, ANSWER)[0].grade == "untested"


@pytest.mark.parametrize(("sound", "grade"), [(create_sound(), "pass"), (None, "untested")])
def test_audio_row_needs_measured_speech(sound, grade):
    assert (
        build_rows("answers", QUESTION, create_agent_turn(HOURS, (2600, 5600), sound=sound))[-1].grade
        == grade
    )


@pytest.mark.parametrize("kind", [name for name, kind in BUILT_IN.items() if kind.is_audio_fault])
def test_audio_row_counts_each_audio_finding_kind(kind):
    reply = create_agent_turn(HOURS, (2600, 5600), sound=create_sound())
    rows = build_rows("answers", QUESTION, reply, finding_kinds=[kind])
    assert [row.grade for row in rows if row.title == "Sends clean audio"] == ["warn"]


def test_stale_audio_also_counts_against_its_scenario():
    rows = build_rows("answers", QUESTION, ANSWER, finding_kinds=["stale_audio", "clipping"])
    assert {row.id: row.grade for row in rows} == dict.fromkeys(
        ("answers", "stale_audio", "clipping"), "warn"
    )
