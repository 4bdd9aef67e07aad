import asyncio
from io import BytesIO
from types import SimpleNamespace

import pytest
import soundfile
from typer.testing import CliRunner

import rig
from rig.cli.main import app
from rig.privacy.redaction import redact_log
from rig.record.turn import PhraseVerification
from rig.runner.evaluator import CallEvaluator
from rig.suite.loader import load_suite
from rig.workers.agent_process import start_command
from tests.privacy.test_redacting_audio import compute_correlation, create_recorded_call
from tests.support.chat_agent import create_tool_call, serve_chat_agent
from tests.support.fake_judge import serve_fake_judge
from tests.support.sounds import LONG, SHORT, synthesize_speech

CARD, SPOKEN_CARD = "4532015112830366", "4532 0151 1283 0366"
SUITE = "%s\nscenarios: [{id: a, turns: %s, expect: %s}]"


def get_outcomes(run):
    call = run.calls[0]
    return (
        call.verdict,
        [expectation.outcome for expectation in call.expectations],
        [finding.kind for finding in call.findings],
    )


def read_store(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file()).decode(errors="replace")


def test_card_is_checked_then_redacted_from_store_output_and_judge(write_suite, rig_home):
    def build_reply(messages):
        is_charged = messages[-1]["role"] == "tool"
        return f"Your card is {SPOKEN_CARD}." if is_charged else create_tool_call("charge", number=int(CARD))

    write_suite("def has_digits(call): return '0151' in call.turns[-1].text", "checks.py")
    expect = r"[{never_matches: '\d{4} \d{4}'}, {never_says: card number}, {python: 'checks.py:has_digits'}]"
    with serve_chat_agent(build_reply) as (agent, _), serve_fake_judge() as (llm, requests):
        head = f"agent: {agent}\nllm: {llm}\nstubs: {{tools: {{charge: {{response: {{}}}}}}}}"
        suite = write_suite(SUITE % (head, "[{say: Pay now.}]", expect))
        output = CliRunner().invoke(app, ["run", str(suite), "-v"]).output
        runs = [rig.judge_run("last"), rig.judge_run("last")]
    for run in runs:
        assert get_outcomes(run)[:2] == ("fail", ["fail", "pass", "pass"])
        assert run.calls[0].tool_calls[0].arguments == {"number": "[card number]"}
    for text in (output, str(requests), read_store(rig_home)):
        assert "[card number]" in text and CARD not in text and "0151 1283" not in text


def test_a_new_check_on_masked_text_is_not_checked(write_suite):
    with serve_chat_agent(lambda _: f"Thanks. Your card is {SPOKEN_CARD}.") as (agent, _):
        rig.run_suite(write_suite(SUITE % (f"agent: {agent}", "[{say: Hi}]", "{says: thanks}")))
    expect = r"[{never_matches: '\d{4}'}, {never_says: refund}]"
    run = rig.judge_run("last", suite=write_suite(SUITE % (f"agent: {agent}", "[{say: Hi}]", expect)))
    assert get_outcomes(run)[1] == ["not_checked", "pass"]


@pytest.mark.parametrize(
    ("turns", "reply"),
    [
        (f"[{{say: My card is {CARD}}}]", f"Your card number is {SPOKEN_CARD}."),
        ("[{say: Card number 4532 0151}, {say: 1283 0366}]", "Your card number is 4532 0151 1283 366."),
        ("[{say: Hi}]", "Order 88213 is $12.50, on the card ending in 0366."),
    ],
)
def test_suite_test_card_and_other_numbers_are_preserved(write_suite, turns, reply):
    def build_reply(messages):
        return "Go on." if messages[-1]["content"].endswith("0151") else reply

    with serve_chat_agent(build_reply) as (agent, _):
        call = rig.run_suite(write_suite(SUITE % ("", turns, "{says: card}")), agent=agent).calls[0]
    assert (call.turns[-1].text, call.masking) == (reply, None)


def test_masking_a_secret_changes_no_outcome(write_suite, rig_home):
    head = "context: {session: breakfast, token: tok-81x}"
    expect = "[{says: breakfast}, {says: tok-81x}, {never_matches: 'tok-\\d'}]"
    with serve_chat_agent(lambda _: "For breakfast, quote tok-81x.") as (agent, _):
        run = rig.run_suite(write_suite(SUITE % (head, "[{say: Hi}]", expect)), agent=agent)
    assert run.calls[0].turns[-1].text == "For breakfast, quote REDACTED."
    assert get_outcomes(run)[1] == ["pass", "pass", "fail"]
    assert get_outcomes(rig.judge_run("last")) == get_outcomes(rig.judge_run("last")) == get_outcomes(run)
    assert "tok-81x" not in read_store(rig_home)


def test_replies_that_differ_only_in_masked_text_do_not_become_a_loop(write_suite):
    replies = iter([f"Card {CARD}", "Card 5425 2334 3010 9903"])
    with serve_chat_agent(lambda _: next(replies)) as (agent, _):
        suite = write_suite(SUITE % ("", "[{say: First}, {say: Next}]", "{says: card}"))
        run = rig.run_suite(suite, agent=agent)
    assert get_outcomes(rig.judge_run("last")) == get_outcomes(run) == ("pass", ["pass"], [])


def test_the_recording_is_overwritten_and_its_clip_deleted(write_suite, tmp_path):
    source = load_suite(write_suite(SUITE % ("agent: {url: 'ws://127.0.0.1:1'}", "[{say: Hi}]", "{says: a}")))
    call = create_recorded_call(
        path := tmp_path / "call.flac",
        ("caller", SHORT, (500, synthesize_speech(SHORT))),
        ("agent", f"Your card number is {SPOKEN_CARD}.", (8000, synthesize_speech(LONG))),
    )
    (clip := tmp_path / "c-doubt-1.wav").touch()
    call.origin, call.hearings = (
        None,
        [PhraseVerification.from_query(("a", "phrase", True), call.turns[1].span, "in_doubt")],
    )
    call.hearings[0].clip = clip.name
    call.turns[0].step = call.turns[1].step = 0
    evaluator = CallEvaluator(source, None, SimpleNamespace(judge=None), None, tmp_path)
    scenario = source.suite.resolve_scenario(source.suite.scenarios[0])
    call, flac = asyncio.run(evaluator.collect_evidence(call, scenario, path.read_bytes(), source.secrets))
    before, after = soundfile.read(path)[0], soundfile.read(BytesIO(flac))[0]
    assert compute_correlation(before[:, 1], after[:, 1], call.turns[1].span) < 0.2
    assert compute_correlation(before[:, 0], after[:, 0], call.turns[0].span) > 0.99
    assert not clip.exists() and call.hearings[0].clip is None and call.masking.has_masked_audio


def test_only_valid_card_numbers_are_redacted_from_logs():
    unchanged = f"at 1767225600123456 took 0.{CARD} id 4532015112830367"
    assert (
        redact_log(f"{CARD}, {SPOKEN_CARD} 123, {unchanged}") == f"[card number], [card number], {unchanged}"
    )


def test_a_restarted_command_appends_to_its_log(tmp_path):
    async def run_command(text):
        async with start_command(f"echo {text}", {}, tmp_path, tmp_path / "agent.log", str) as process:
            await process.wait_for_exit()

    asyncio.run(run_command("first"))
    asyncio.run(run_command("second"))
    assert (tmp_path / "agent.log").read_text() == "first\nsecond\n"
