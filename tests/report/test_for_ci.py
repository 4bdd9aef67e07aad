"""JUnit XML and Markdown, as third-party parsers read them."""

from datetime import UTC, datetime

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from junitparser import Error, Failure, JUnitXml, Skipped
from markdown_it import MarkdownIt

from rig.judge.scoring import compute_scenario_results
from rig.record import Call, Ending, Finding, Run, Turn, get_worst_verdict
from rig.record.run import Changes
from rig.report.ci import RUN_TEST_CASE_NAME, render_junit_xml, render_markdown_summary
from rig.suite.scenario import Scenario

NOW = datetime(2027, 1, 4, 9, tzinfo=UTC)
SPECIAL_FRAGMENTS = [
    "`",
    "```",
    "~~~",
    "\n",
    "\r",
    "\n\n",
    "\u2028",
    "\x00",
    "\x1b[2J",
    "\ud800",
    "\uffff",
    "]]>",
    "&#64;",
]
SPECIAL_FRAGMENTS += [
    "\\",
    "|",
    " ",
    "\t",
    "<b>",
    "</details>",
    "[a](b)",
    "# ",
    "- ",
    "*",
    "[[ATTACHMENT|a]]",
    "@mark",
]
UNTRUSTED_TEXT = st.lists(st.sampled_from(SPECIAL_FRAGMENTS) | st.characters(), max_size=12).map("".join)


def build_call(scenario, verdict, text="Which drink?"):
    findings = [] if verdict == "pass" else [Finding(kind="says", severity=verdict, message="-")]
    findings = [item.model_copy(update={"message": f"not {text}", "heard": text}) for item in findings]
    return Call(
        id="call",
        scenario="-",
        scenario_hash="",
        started_at=NOW,
        ended=Ending(by="caller", reason="script_done", at_ms=1500),
        turns=[
            Turn(speaker="agent", start_ms=900, end_ms=1400, latency_ms=701).model_copy(update={"text": text})
        ],
        findings=findings,
        verdict=verdict,
    ).model_copy(update={"scenario": scenario})


def build_run(calls, settings=None, **fields):
    scenarios = {name: Scenario(id=name, turns=[], **item) for name, item in (settings or {}).items()}
    results = compute_scenario_results(calls, scenarios)
    run = Run(id="run-2", suite="shop", agent="bot", transport="twilio", seed=7, started_at=NOW, ended_at=NOW)
    verdict = get_worst_verdict(result.verdict for result in results)
    return run.model_copy(
        update={"status": "finished", "calls": calls, "scenarios": results, "verdict": verdict} | fields
    )


def build_run_with_every_verdict(**fields):
    verdicts = {
        "good": ["pass"],
        "warned": ["warn"],
        "ours": ["error"],
        "theirs": ["pass", "error", "fail"],
        "flaky": ["pass", "fail", "pass"],
        "too-flaky": ["pass", "fail", "fail"],
        "known": ["fail"],
        "mended": ["pass"],
    }
    lenient, known = {"repeat": 3, "min_pass": 2}, {"known_failure": "no drinks yet"}
    return build_run(
        [build_call(name, verdict) for name, item in verdicts.items() for verdict in item],
        {"flaky": lenient, "too-flaky": lenient, "known": known, "mended": known},
        **fields,
    )


def read_junit(text):
    (suite,) = JUnitXml.fromstring(text.encode())
    return suite, {case.name: case for case in suite}


def get_tokens_outside_code(markdown):
    """Return the tokens that are outside code spans and code blocks."""
    tokens = MarkdownIt().parse(markdown)
    leaves = [leaf for token in tokens for leaf in token.children or [token]]
    return [(leaf.type, leaf.content) for leaf in leaves if leaf.type not in ("code_inline", "code_block")]


def test_junit_case_has_scenario_verdict():
    suite, cases = read_junit(render_junit_xml(build_run_with_every_verdict()))
    assert {name: [type(item) for item in case.result] for name, case in cases.items()} == {
        "good": [],
        "warned": [],
        "ours": [Error],
        "theirs": [Failure],
        "flaky": [],
        "too-flaky": [Failure],
        "known": [Skipped],
        "mended": [],
    }
    assert (suite.tests, suite.failures, suite.errors, suite.skipped) == (8, 2, 1, 1)
    assert (cases["theirs"].classname, cases["theirs"].time) == ("shop", 4.5)
    assert cases["theirs"].result[0].message == "says: not Which drink?"
    assert "latency 701 ms" in cases["theirs"].result[0].text
    assert "2 of 3 passed" in cases["flaky"].system_out and "Remove" in cases["mended"].system_out
    assert cases["good"].system_out is None and "not Which drink?" in cases["warned"].system_out


@pytest.mark.parametrize(
    ("run", "error_message", "expected_text"),
    [
        (
            build_run([build_call("a", "pass")], status="interrupted", verdict="error"),
            None,
            "interrupted after 1 call",
        ),
        (build_run([build_call("a", "pass")]), "the disk is full", "the disk is full"),
        (None, "suite.yaml:2: no such setting", "no such setting"),
    ],
)
def test_unfinished_command_is_never_reported_as_pass(run, error_message, expected_text):
    suite, cases = read_junit(render_junit_xml(run, error_message))
    assert (suite.errors, expected_text in cases[RUN_TEST_CASE_NAME].result[0].text) == (1, True)
    title, *_ = lines = render_markdown_summary(run, error_message).splitlines()
    assert "passed" not in title and "✅" not in title and any(expected_text in line for line in lines)


def test_a_scenario_that_an_interrupted_run_never_reached_is_skipped():
    run = build_run([build_call("a", "pass")], status="interrupted", planned={"a": 1, "b": 1})
    _, cases = read_junit(render_junit_xml(run))
    assert (cases["a"].is_passed, cases["b"].is_skipped) == (True, True)


def test_summary_lists_failures_then_changes_then_metrics():
    text = render_markdown_summary(build_run_with_every_verdict(changes=Changes(began_to_fail=["theirs"])))
    order = [
        "8 scenarios in 14 calls: 2 failed, 1 hit",
        "### ❌ `theirs`",
        "heard      Which drink?",
        "`ours`",
    ]
    order += [
        "`known`",
        "Since the run before",
        "- Began to fail: `theirs`",
        "p50 701 ms",
        "Passed: `good`\n",
    ]
    assert sorted(order, key=text.index) == order and "New" not in text


@settings(max_examples=25)
@example("`" * 300 + "\n" + "`" * 300 + "\n\n@mark <img src=x> [[[ATTACHMENT|a]]")
@given(UNTRUSTED_TEXT)
def test_untrusted_text_is_not_interpreted_as_markup(untrusted):
    def build_run_with(words):
        calls = [build_call(f"a{words}", "fail", words), build_call(f"b{words}", "pass")]
        return build_run(
            calls, suite=words, agent=f"c{words}", notes=[f"d{words}"], changes=Changes(new=[words])
        )

    def render_tokens(words):
        return get_tokens_outside_code(render_markdown_summary(build_run_with(words)))

    assert render_tokens(untrusted) == render_tokens("plain")
    xml = render_junit_xml(build_run_with(untrusted))
    assert read_junit(xml)[0].failures == 1 and "[[ATTACHMENT" not in xml


def test_large_summary_is_truncated_to_comment_limit():
    long = "🍔 " * 400
    run = build_run([build_call(f"{number}{long}", "fail", long) for number in range(2000)])
    run.changes = Changes(new=[item.id for item in run.scenarios])
    text = render_markdown_summary(run)
    shown = text.count("❌") - 1
    assert len(text.encode()) < 65_536 and shown > 5
    assert f"…and {2000 - shown:,} more" in text and "p50 701 ms" in text
