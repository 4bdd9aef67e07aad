from functools import cache
from pathlib import Path

import pytest

from rig.errors import BadInput
from rig.judge.verdict import judge_call
from rig.production.calls import DEFAULT_LABELS, build_call, merge_recording
from rig.production.formats import native
from rig.production.runs import load_expectations
from rig.record import Turn
from tests.support import exports
from tests.support.exports import build_native_export, parse_call

HELLO = ("agent", "How can I help?", 0.5, 1.5)
QUESTION = ("caller", "Where is my parcel?", 2, 3)
ANSWER = ("agent", "It comes on Friday.", 3.8, 5)
STUB = "stubs: {tools: {book: {parameters: {required: [day]}, forward: '${NOT_SET}'}}}"


@cache
def get_cached_expectations(suite):
    return load_expectations(Path("suite.yaml") if suite else None, suite)


def judge_export(data, suite=None):
    call = parse_call(data) if isinstance(data, dict | list) else data
    get_cached_expectations(suite).prepare_call(call)
    return judge_call(call, get_cached_expectations(suite).scenario)


def get_findings(data, suite=None):
    return [(finding.kind, finding.severity) for finding in judge_export(data, suite).findings]


def get_outcome(data, expectation):
    return judge_export(data, f"expect: [{expectation}]").expectations[0].outcome


@pytest.mark.parametrize(
    "turns",
    [
        [HELLO, QUESTION, ANSWER, ("caller", "Okay, bye.", 6, 7)],
        [HELLO, QUESTION, ANSWER, ("caller", "Great, thank you so much.", 6, 7)],
        [HELLO, QUESTION, ANSWER, ("caller", "Okay.", 6, 7), ("agent", "Anything else?", 17, 18)],
        [
            HELLO,
            ("caller", "Hold on, let me find it.", 2, 3),
            ("caller", "It is A17.", 15, 16),
            ("agent", "Thanks.", 17, 18),
        ],
        [("agent", "Anything else?", 1, 2), ("caller", "No, that's all.", 3, 4)],
        [("agent", "I will put you through.", 1, 2), ("caller", "I have a question about a bill.", 3, 5)],
        [HELLO, ("caller", "I want to cancel my order.", 2, 19.5)],
        [
            HELLO,
            QUESTION,
            ("agent", "It left on Monday and comes on Friday.", 3.8, 9),
            ("caller", "Uh-huh.", 5, 5.4),
        ],
        [HELLO, QUESTION, ANSWER, ("caller", "wonderful", 6, 7)],
        [HELLO[:2], QUESTION[:2]],
        [HELLO[:2], QUESTION[:2], ("caller", "It is a blue one."), ANSWER[:2]],
        [
            ("agent", "How can I help?", 0),
            ("caller", "Well, " + "it is a long story " * 8, 2),
            ("agent", "I see.", 19),
        ],
    ],
)
def test_healthy_call_has_no_findings(turns):
    assert get_findings(build_native_export(*turns, duration_ms=20_000, ended="caller")) == []


@pytest.mark.parametrize(
    ("turns", "finding"),
    [
        ([HELLO, QUESTION], ("no_reply", "fail")),
        ([("agent", "shall i book it", 1, 2), ("caller", "yes that's all", 3, 4)], ("no_reply", "fail")),
        ([("agent", "Say your number.", 1, 2), ("caller", "4711", 3, 4)], ("no_reply", "fail")),
        ([("agent", "Shall I book it?", 1, 2), ("caller", "Yes.", 3, 3.4)], ("no_reply", "fail")),
        ([HELLO, QUESTION, ("caller", "Hello?", 8, 9), ("agent", "Friday.", 14, 15)], ("no_reply", "fail")),
        ([HELLO[:3], QUESTION[:3], ("agent", "Friday.", 19)], ("no_reply", "fail")),
        ([HELLO[:2], QUESTION[:2], ("caller", "Hello? Are you there?")], ("no_reply", "fail")),
        ([HELLO[:2], QUESTION[:2], ("caller", "Hello?"), ANSWER[:2]], ("no_reply", "warn")),
        ([HELLO, QUESTION, ("agent", "Friday.", 9, 10)], ("dead_air", "warn")),
        (
            [QUESTION, ("agent", "We have many offers.", 3.5, 19), ("caller", "No, stop it.", 6, 7)],
            ("talked_over", "warn"),
        ),
        ([QUESTION[:2], ANSWER[:2], ("caller", "Which one?"), ANSWER[:2]], ("loop", "warn")),
    ],
)
def test_fault_is_detected_on_an_imported_call(turns, finding):
    assert finding in get_findings(build_native_export(*turns, duration_ms=20_000, ended="caller"))


def test_transfer_or_error_ending_suppresses_no_reply():
    assert get_findings(build_native_export(HELLO, QUESTION, duration_ms=20_000, ended="transfer")) == []
    assert get_findings(build_native_export(HELLO, QUESTION, duration_ms=20_000, ended="error")) == [
        ("ended_early", "fail")
    ]


def test_call_without_a_transcript_warns():
    assert (
        judge_export(
            exports.build_retell_export(transcript_with_tool_calls=None, transcript_object=None)
        ).verdict
        == "warn"
    )


def test_integer_second_timestamps_give_no_latency():
    def get_latency_ms(start):
        transcript = native.parse_plain_text(f"[0:01 - 0:02] Caller: Hi.\n[{start} - 0:04] Agent: Hello.")
        return (
            build_call(
                transcript, DEFAULT_LABELS, "a", None, parse_call(build_native_export(HELLO)).started_at
            )
            .turns[1]
            .latency_ms
        )

    assert (get_latency_ms("0:03"), get_latency_ms("0:02.9")) == (None, 900)


@pytest.mark.parametrize(
    ("data", "expectation", "expected"),
    [
        (build_native_export(QUESTION, ANSWER), "latency_p95_ms: 700", "fail"),
        (build_native_export(QUESTION, ANSWER), "latency_p95_ms: 900", "pass"),
        (build_native_export(HELLO[:2], QUESTION, ANSWER), "latency_p95_ms: 700", "fail"),
        (exports.build_elevenlabs_export(), "latency_p95_ms: 700", "not_applicable"),
        (exports.build_livekit_export(), "greeting_ms: 700", "not_applicable"),
        (exports.build_retell_export(), "tool_dead_air_ms: 700", "not_applicable"),
        (
            build_native_export(QUESTION, ANSWER, ("caller", "No, wait.", 4.2, 6)),
            "barge_in_stop_ms: 500",
            "fail",
        ),
        (exports.build_vapi_export(), "calls_tool: book", "pass"),
        (exports.build_vapi_export(), "calls_tool: pay", "fail"),
        (exports.build_contact_lens_export(), "calls_tool: pay", "not_checked"),
        (exports.build_contact_lens_export(), "never_calls_tool: pay", "not_checked"),
        (exports.build_vapi_export(), "hangs_up: true", "fail"),
        (exports.build_openai_export(), "hangs_up: false", "not_checked"),
        (exports.build_vapi_export(), "order: [burger]", "not_applicable"),
        (exports.build_vapi_export(), "state: {cart: []}", "not_applicable"),
    ],
)
def test_an_expectation_is_checked_as_far_as_the_export_allows(data, expectation, expected):
    assert get_outcome(data, expectation) == expected


@pytest.mark.parametrize(
    "data", [exports.build_vapi_export(), exports.build_retell_export(), exports.build_openai_export()]
)
def test_a_stubs_schema_is_a_hard_gate_with_or_without_times(data):
    assert get_findings(data, STUB) == [("invalid_tool_call", "fail")]
    assert get_findings(data, STUB.replace("day", "size")) == []


def test_import_suite_ignores_agent_settings_and_locates_errors():
    suite = "agent:\n  url: ${NOT_SET}\n  bearer_token: hunter22\n"
    suite += "scenarios: [{id: a, turns: [{audio: gone.wav}]}]\n"
    assert "hunter22" not in get_cached_expectations(suite).source.stored_text
    assert get_findings(exports.build_vapi_export(), suite + "forbidden:\n  - is booked") == [
        ("forbidden_phrase", "fail")
    ]
    with pytest.raises(BadInput, match=r"suite.yaml:5: .*forbidden"):
        get_cached_expectations(suite + "forbiden: [x]")
    with pytest.raises(BadInput, match=r"suite.yaml:7: "):
        get_cached_expectations(suite + "expect:\n  - says: a\n  - matches: '('")


def test_untimed_tool_call_is_aligned_with_transcribed_turns():
    texts = [("agent", "Hello."), ("caller", "Um."), ("caller", "a table for 2"), ("agent", "It's booked.")]
    turns = [
        Turn(
            speaker=speaker,
            text=text,
            start_ms=index * 2000,
            end_ms=index * 2000 + 900,
            step=[None, 0, 1, 1][index],
        )
        for index, (speaker, text) in enumerate(texts)
    ]
    [tool] = merge_recording(parse_call(exports.build_openai_export()), turns, [], [], 9000).tool_calls
    assert (tool.turns_before, tool.step, tool.start_ms) == (3, 1, None)


def test_included_matcher_is_stored_with_the_import(tmp_path):
    suite, shared = tmp_path / "suite.yaml", tmp_path / "shared.yaml"
    suite.write_text("include: shared.yaml\nexpect: [polite]\n")
    unused = "  other: [{says: '${NOT_SET}'}]\nscenarios: [{id: a, replay: gone.wav}]\n"
    shared.write_text("matchers:\n  polite: [{sayz: thank you}]\n" + unused)
    with pytest.raises(BadInput, match=r"shared\.yaml:2"):
        load_expectations(suite)

    shared.write_text(shared.read_text().replace("sayz", "says"))
    stored_text = load_expectations(suite).source.stored_text
    shared.unlink()
    assert [expectation.says for expectation in load_expectations(suite, stored_text).scenario.expect] == [
        "thank you"
    ]
    load_expectations(suite, "include: shared.yaml\nexpect: [{says: hello}]\n")  # which needs no file
