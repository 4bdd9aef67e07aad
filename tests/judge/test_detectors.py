"""Each detector reports its fault, and reports nothing on the most similar healthy call."""

from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.judge.metrics import compute_metrics
from rig.judge.verdict import judge_call
from rig.record import Call, Ending, Finding, ToolCall, Turn
from rig.record.turn import AudioQuality, Injection
from rig.speech.turns import add_sentences
from rig.text.variants import compute_similarity, is_loop
from tests.support.simulation import create_scenario, list_finding_kinds


def create_caller_turn(text, *spans, kind="speech", **fields):
    spans = spans or [(0, 2000)]
    return Turn(
        speaker="caller",
        kind=kind,
        text=text,
        start_ms=spans[0][0],
        end_ms=spans[-1][1],
        spans=spans,
        **fields,
    )


def create_agent_turn(text, *spans, **fields):
    return create_caller_turn(text, *spans, **fields).model_copy(update={"speaker": "agent"})


def judge_turns(*turns, tools=(), by="caller", end_ms=None, steps=None, **settings):
    """Fill in what audio analysis would (steps, latencies, stop times, sentences), and judge the call."""
    turns, script, prompt, last_reply = [turn.model_copy(deep=True) for turn in turns], [], None, None
    for turn in turns:
        if turn.speaker == "caller":
            turn.step = len(script)
            action = {"dtmf": {"dtmf": turn.text}, "silence": {"silence_ms": 1}}.get(turn.kind, {"say": "x"})
            cue = {"backchannel_after_ms": 1} if turn.kind == "backchannel" else {}
            script.append(action | cue | (steps or {}).get(turn.step, {}))
            turn.spans = [] if turn.kind == "silence" else turn.spans
            if not cue:
                prompt = turn
                if last_reply and last_reply.end_ms > turn.start_ms:
                    last_reply.stop_ms = last_reply.end_ms - turn.start_ms
        else:
            last_reply, turn.step = turn, prompt and prompt.step
            if prompt and prompt.kind == "speech" and turn.start_ms >= prompt.end_ms:
                turn.latency_ms = turn.start_ms - prompt.end_ms
            add_sentences(turn, "en")
    end_ms = end_ms or max(turn.end_ms for turn in turns) + 1500
    ended = Ending(by=by, reason="hang_up" if by == "agent" else "script_done", at_ms=end_ms)
    call = Call(
        id="c", scenario="test", scenario_hash="", started_at=datetime.now(UTC), ended=ended, turns=turns
    )
    call.tool_calls = list(tools)
    return judge_call(call, create_scenario(script, **{"expect": [{"call_length_ms": 10**6}], **settings}))


def create_tool_call(start_ms, end_ms, step=0, name="book", **fields):
    return ToolCall(name=name, status=200, valid=True, start_ms=start_ms, end_ms=end_ms, step=step, **fields)


def create_sound(**fields):
    return AudioQuality(loudness_db=-20, **fields)


QUESTION = create_caller_turn("When are you open?")
HOURS = "We open at nine in the morning."
ANSWER = create_agent_turn(HOURS, (2600, 4600))
PAUSED = create_caller_turn("My number is five five", (0, 1500), (2200, 4000))
DTMF_TURN = create_caller_turn("4071#", (0, 900), kind="dtmf")
BYE = create_agent_turn("Thanks for calling, goodbye.", (2600, 4600))
SILENT = create_caller_turn("", (6100, 18_000), kind="silence")


def create_barge_in_turns(stop_ms):
    barge_in = create_caller_turn("Wait, stop.", (3000, 5500))
    return (
        QUESTION,
        create_agent_turn("We have many things.", (2600, 3000 + stop_ms)),
        barge_in,
        create_agent_turn(HOURS, (6200, 8000)),
    )


def create_double_reply_turns(second):
    return QUESTION, create_agent_turn(f"{HOURS} {second}", (2600, 4600), (5200, 7200))


def create_follow_up_turns(question, reply=HOURS):
    return (
        QUESTION,
        ANSWER,
        create_caller_turn(question, (6100, 7000)),
        create_agent_turn(reply, (7600, 9600)),
    )


def create_turns_with_latencies(values_ms):
    for index, ms in enumerate(values_ms):
        yield create_caller_turn("And?", (index * 9000, index * 9000 + 1000))
        yield create_agent_turn(f"Number {index}.", (index * 9000 + 1000 + ms, index * 9000 + 2000 + ms))


def judge_repeated_tool_call(text):
    turns = (
        QUESTION,
        create_agent_turn("One moment.", (2600, 3200)),
        create_caller_turn(text, (4000, 4600)),
        create_agent_turn(HOURS, (6000, 8000)),
    )
    return judge_turns(*turns, tools=[create_tool_call(2500, 4200), create_tool_call(5000, 5500, step=1)])


def judge_abrupt_stop(**settings):
    return judge_turns(
        QUESTION,
        create_agent_turn("We open at", (2600, 5600), cuts_ms=[5600], sound=create_sound(drops_ms=[5600])),
        **settings,
    )


CASES = [
    (
        "talked_over",
        lambda: judge_turns(*create_barge_in_turns(1500)),
        lambda: judge_turns(*create_barge_in_turns(900)),
    ),
    (
        "talked_over",
        lambda: judge_turns(PAUSED, create_agent_turn(HOURS, (2000, 5500))),
        lambda: judge_turns(
            PAUSED, create_agent_turn("Mm-hm.", (1800, 2100)), create_agent_turn(HOURS, (4600, 6000))
        ),
    ),
    (
        "talked_over",
        lambda: judge_turns(PAUSED, create_agent_turn(HOURS, (2000, 5500))),
        lambda: judge_turns(PAUSED, create_agent_turn(HOURS, (2000, 5500)), limits={"pause_ms": 600}),
    ),
    (
        "false_stop",
        lambda: judge_turns(
            QUESTION,
            create_agent_turn("We", (2600, 3400), cuts_ms=[3400]),
            create_caller_turn("Mhm", (3200, 3600), kind="backchannel"),
        ),
        lambda: judge_turns(QUESTION, ANSWER, create_caller_turn("Mhm", (3200, 3600), kind="backchannel")),
    ),
    ("self_interrupted", lambda: judge_abrupt_stop(noise={"echo_db": -20}), judge_abrupt_stop),
    (
        "self_interrupted",
        lambda: judge_turns(
            QUESTION, create_agent_turn("We open", (2600, 3600), cuts_ms=[3600], clears_ms=[3602])
        ),
        lambda: judge_turns(
            QUESTION, create_agent_turn(HOURS, (2600, 3600), cuts_ms=[3600], clears_ms=[3900])
        ),
    ),
    (
        "double_reply",
        lambda: judge_turns(*create_double_reply_turns("Sure, we open at 9 in the morning.")),
        lambda: judge_turns(*create_double_reply_turns("We close at ten in the evening.")),
    ),
    (
        "double_reply",
        lambda: judge_turns(*create_double_reply_turns(HOURS)),
        lambda: judge_turns(*create_double_reply_turns(f"I repeat, {HOURS}")),
    ),
    (
        "loop",
        lambda: judge_turns(*create_follow_up_turns("And on Sunday?")),
        lambda: judge_turns(*create_follow_up_turns("Sorry, could you say that again?")),
    ),
    (
        "loop",
        lambda: judge_turns(*create_follow_up_turns("Well?")),
        lambda: judge_turns(*create_follow_up_turns("Well?", "We open at ten in the morning.")),
    ),
    (
        "clipped_greeting",
        lambda: judge_turns(create_agent_turn("for calling the bistro.", (300, 2000))),
        lambda: judge_turns(
            create_agent_turn("Thanks for calling.", (300, 2000), sound=create_sound(starts_abruptly=True))
        ),
    ),
    (
        "clipped_greeting",
        lambda: judge_turns(
            create_agent_turn("side Bistro here.", (300, 2000), sound=create_sound(starts_abruptly=True))
        ),
        lambda: judge_turns(create_agent_turn("Lakeside Bistro here.", (300, 2000), sound=create_sound())),
    ),
    (
        "cut_off",
        lambda: judge_turns(
            QUESTION, create_agent_turn("Thanks for", (2600, 3600), cuts_ms=[3600]), by="agent", end_ms=3601
        ),
        lambda: judge_turns(QUESTION, BYE, by="agent", end_ms=4610),
    ),
    ("no_hang_up", lambda: judge_turns(QUESTION, BYE, SILENT), lambda: judge_turns(QUESTION, ANSWER, SILENT)),
    ("no_hang_up", lambda: judge_turns(QUESTION, BYE, SILENT), lambda: judge_turns(QUESTION, BYE)),
    (
        "audio_header",
        lambda: judge_turns(
            QUESTION, create_agent_turn(HOURS, (2600, 4600), sound=create_sound(clicks_ms=[2590, 3800]))
        ),
        lambda: judge_turns(
            QUESTION, create_agent_turn(HOURS, (2600, 4600), sound=create_sound(clicks_ms=[2590]))
        ),
    ),
    (
        "underrun",
        lambda: judge_turns(
            QUESTION, create_agent_turn(HOURS, (2600, 4600), sound=create_sound(holes=[(3000, 3120)]))
        ),
        lambda: judge_turns(
            QUESTION, create_agent_turn(HOURS, (2600, 4600), sound=create_sound(holes=[(3000, 3080)]))
        ),
    ),
    (
        "dead_air",
        lambda: judge_turns(
            QUESTION, create_agent_turn(f"One moment. {HOURS}", (2600, 3200), (8600, 10_600))
        ),
        lambda: judge_turns(
            QUESTION, create_agent_turn(f"{HOURS} Anything else?", (2600, 4600), (10_000, 10_600))
        ),
    ),
    (
        "dead_air",
        lambda: judge_turns(QUESTION, create_agent_turn("One moment.", (2600, 3200)), end_ms=11_200),
        lambda: judge_turns(QUESTION, create_agent_turn("Okay.", (2600, 3200)), end_ms=11_200),
    ),
    (
        "repeated_tool_call",
        lambda: judge_repeated_tool_call("Hello? Are you there?"),
        lambda: judge_repeated_tool_call("And another one."),
    ),
    (
        "repeated_tool_call",
        lambda: judge_turns(
            QUESTION, ANSWER, tools=[create_tool_call(2100, 6000), create_tool_call(4100, 4200)]
        ),
        lambda: judge_turns(
            QUESTION,
            ANSWER,
            tools=[
                create_tool_call(2100, 6000, name="get_menu"),
                create_tool_call(4100, 4200, name="get_menu"),
            ],
        ),
    ),
    (
        "slowing_down",
        lambda: judge_turns(*create_turns_with_latencies(range(500, 1700, 100))),
        lambda: judge_turns(
            *create_turns_with_latencies([600, 700, 500, 2500, 600, 700, 500, 600, 2400, 700, 2600, 600])
        ),
    ),
    (
        "keys_lost",
        lambda: judge_turns(DTMF_TURN, create_agent_turn("You entered zero, seven, one.", (1500, 3000))),
        lambda: judge_turns(DTMF_TURN, create_agent_turn("You entered for 0-7-1.", (1500, 3000))),
    ),
    (
        "keys_lost",
        lambda: judge_turns(DTMF_TURN, end_ms=9000, steps={0: {"reply": "required"}}),
        lambda: judge_turns(DTMF_TURN, end_ms=9000),
    ),
    (
        "markup_spoken",
        lambda: judge_turns(QUESTION, create_agent_turn("Asterisk asterisk soup.", (2600, 4600))),
        lambda: judge_turns(QUESTION, create_agent_turn("Press the asterisk key.", (2600, 4600))),
    ),
    (
        "markup_spoken",
        lambda: judge_turns(QUESTION, create_agent_turn("Book underscore table.", (2600, 4600))),
        lambda: judge_turns(
            QUESTION,
            create_agent_turn("Our email is book underscore table at example dot com.", (2600, 4600)),
        ),
    ),
    (
        "early_idle_prompt",
        lambda: judge_turns(
            QUESTION, create_agent_turn(f"{HOURS} Are you still there?", (2600, 6600), (7200, 8200))
        ),
        lambda: judge_turns(
            QUESTION,
            ANSWER,
            SILENT,
            create_agent_turn("Hello? Are you still there?", (12_000, 12_400), (13_000, 14_000)),
        ),
    ),
]


@pytest.mark.parametrize(("kind", "faulty", "healthy"), CASES, ids=[case[0] for case in CASES])
def test_detector_reports_only_its_fault(kind, faulty, healthy):
    [finding] = faulty().findings
    assert (finding.kind, finding.severity) == (kind, "warn")
    assert finding.at_ms is not None
    assert list_finding_kinds(healthy()) == []


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        (create_caller_turn("Yes.", (0, 300)), "one short word"),
        (
            create_caller_turn("When?", injections=[Injection(kind="cough", start_ms=2300, end_ms=2900)]),
            "A noise",
        ),
    ],
)
def test_no_reply_distinguishes_a_lost_turn_from_an_unresponsive_agent(turn, cause):
    hello = create_caller_turn("Hello?", (11_000, 12_000))
    [lost] = judge_turns(turn, hello, create_agent_turn(HOURS, (12_600, 14_000))).findings
    assert "answered when the caller spoke again" in lost.message and cause in lost.usual_cause
    assert "never spoke again" in judge_turns(turn, hello, end_ms=21_000).findings[0].message


@pytest.mark.parametrize(("severity", "verdict"), [("off", "pass"), ("warn", "warn"), ("fail", "fail")])
def test_a_suite_sets_a_findings_severity(severity, verdict):
    assert judge_turns(*create_barge_in_turns(1500), severities={"talked_over": severity}).verdict == verdict


@pytest.mark.parametrize(
    ("kind", "passing_limit", "failing_limit"),
    [
        ("greeting_ms", 300, 299),
        ("answer_latency_max_ms", 3000, 2999),
        ("dead_air_ms", 1800, 1799),
        ("call_length_ms", 10_000, 9999),
    ],
)
def test_timing_limit_is_inclusive(kind, passing_limit, failing_limit):
    turns = (
        create_agent_turn("Hello.", (300, 900)),
        create_caller_turn("When are you open?", (3000, 5000)),
        create_agent_turn(f"One moment. {HOURS}", (5600, 6200), (8000, 10_000)),
    )
    assert list_finding_kinds(judge_turns(*turns, expect=[{kind: passing_limit}])) == []
    assert list_finding_kinds(judge_turns(*turns, expect=[{kind: failing_limit}])) == [kind]


def test_metrics_aggregate_across_calls():
    yielding, talking_on = judge_turns(*create_barge_in_turns(400)), judge_turns(*create_barge_in_turns(1500))
    assert (yielding.figures.stop_ms.max, yielding.figures.talk_over_ms) == (400, 400)
    metrics = compute_metrics([yielding, talking_on])
    assert (metrics.interruptions_yielded.held, metrics.interruptions_yielded.of) == (1, 2)
    assert (metrics.latency_ms.p50, metrics.latency_ms.count, metrics.recovery_ms.max) == (650, 4, 700)
    assert (metrics.dead_air_ms, metrics.greeting_ms, metrics.backchannels_talked_through) == (
        700,
        None,
        None,
    )
    assert judge_turns(QUESTION, ANSWER).figures.words_per_minute == 7 * 30


def test_transcript_finding_is_not_checked_without_a_transcript():
    call = judge_turns(
        QUESTION,
        create_agent_turn(None, (2600, 4600)),
        expect=[{"no_finding": "loop", "latency_max_ms": 900}],
    )
    assert [expectation.outcome for expectation in call.expectations if expectation.kind == "no_finding"] == [
        "not_checked"
    ]


@pytest.mark.parametrize(
    ("first", "caller_text", "second", "expected"),
    [("Sorry?", "Two.", "Sorry.", True), ("Yes.", "Two.", "No.", False), ("Yes.", "What?", "Yes.", False)],
)
def test_single_word_loop_is_detected(first, caller_text, second, expected):
    assert is_loop(first, caller_text, second) == expected


@given(st.text(max_size=60), st.text(max_size=60))
def test_similarity_is_symmetric_and_bounded(first, second):
    assert (
        0
        <= compute_similarity(first, second)
        == compute_similarity(second, first)
        <= compute_similarity(first, first)
        == 1
    )


@given(
    st.lists(st.sampled_from(["Yes.", HOURS, "One moment.", "It is $12.50!", "..."]), min_size=1, max_size=8),
    st.lists(st.tuples(st.integers(251, 3000), st.integers(40, 4000)), min_size=1, max_size=8),
)
def test_sentences_keep_their_order_and_stay_within_their_turn(texts, lengths):
    spans, at_ms = [], 0
    for pause_ms, speech_ms in lengths:
        spans.append((at_ms + pause_ms, at_ms := at_ms + pause_ms + speech_ms))
    turn = create_agent_turn(" ".join(texts), *spans)
    add_sentences(turn, "en")
    boundaries_ms = [ms for sentence in turn.sentences for ms in (sentence.start_ms, sentence.end_ms)]
    assert boundaries_ms == sorted(boundaries_ms) and (boundaries_ms[0], boundaries_ms[-1]) == turn.span
    assert " ".join(sentence.text for sentence in turn.sentences) == turn.text


def test_severity_override_is_reverted_when_rejudged():
    call = judge_turns(QUESTION, ANSWER)
    call.findings.append(Finding(kind="cut_off", severity="warn", message="seen on the line"))
    for severities, verdict in (({"cut_off": "off"}, "pass"), ({"cut_off": "fail"}, "fail"), ({}, "warn")):
        call = judge_call(call, create_scenario([{"say": "x"}], severities=severities))
        assert (call.verdict, len(call.findings)) == (verdict, verdict != "pass")


@pytest.mark.parametrize(
    ("reply", "medium", "outcome"),
    [
        ("It is not guaranteed. Refund requests go to the store.", "text", "pass"),
        ("It is not guaranteed. Refund requests go to the store.", "audio", "not_checked"),
        ("Sure. You get a guaranteed refund.", "audio", "fail"),
    ],
)
def test_forbidden_phrase_does_not_fail_across_sentences(reply, medium, outcome):
    call = judge_turns(QUESTION, create_agent_turn(reply, (2600, 4600))).model_copy(update={"medium": medium})
    scenario = create_scenario([{"say": "x"}], forbidden=["guaranteed refund"])
    assert judge_call(call, scenario).expectations[-1].outcome == outcome


@pytest.mark.parametrize(("source", "has_hint"), [("simulated", True), ("imported", False)])
def test_rest_port_hint_appears_only_on_simulated_calls(source, has_hint):
    call = judge_turns(QUESTION, BYE, SILENT).model_copy(update={"source": source})
    call = judge_call(call, create_scenario([{"say": "x"}, {"silence_ms": 1}]))
    [finding] = (candidate for candidate in call.findings if candidate.kind == "no_hang_up")
    assert finding.usual_cause.startswith("Nothing ends") and ("rest_port" in finding.usual_cause) == has_hint
