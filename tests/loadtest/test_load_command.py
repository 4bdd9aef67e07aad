"""`rig load` against an agent on a real socket."""

import json
import signal
import subprocess
import time
from contextlib import closing
from http import HTTPStatus
from itertools import count

from rig.api.rerun import plan_rerun
from rig.experiments.reevaluation import judge_run
from rig.loadtest.api import run_load
from rig.report.ci import render_markdown_summary
from rig.store.store import Store
from tests.support import command
from tests.support.chat_agent import serve_chat_agent
from tests.support.servers import TwilioCall, serve_websocket
from tests.support.sounds import synthesize_speech

SUITE = """\
agent: {url: "ws://127.0.0.1:1", greeting: none}
end_of_turn_ms: 300
scenarios: [{id: a, turns: [{say: Hello, expect: {says: right away}}]}]
load: {calls: 5, ramp_s: 0, hold_s: 3600, transcribe: 0.0001, keep_audio: 0.0001}
"""


def has_enough_calls(store):
    calls = [call for run_id in store.run_ids() for call in store.load(run_id).calls]
    return len(calls) >= 4 and any("429" in finding.message for call in calls for finding in call.findings)


def test_an_interrupted_load_test_keeps_its_samples_and_failures(write_suite, tmp_path):
    reply, call_indexes = synthesize_speech("Right away, I will look into that."), count()

    def reject_third_call(socket, _):
        return socket.respond(HTTPStatus.TOO_MANY_REQUESTS, "") if next(call_indexes) == 2 else None

    def serve_call(socket):
        TwilioCall(socket).reply_to_every_turn(reply)

    server = serve_websocket(serve_call, process_request=reject_third_call, max_queue=None)
    with server as port, closing(Store()) as store:
        arguments = (
            "load",
            write_suite(SUITE),
            "--agent",
            f"ws://127.0.0.1:{port}",
            "--json",
            tmp_path / "r.json",
        )
        with subprocess.Popen([command.RIG, *arguments], stdout=subprocess.PIPE, text=True) as process:
            while process.poll() is None and not has_enough_calls(store):
                time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=300)[0]
    result = json.loads((tmp_path / "r.json").read_text())
    calls, load = result["calls"], result["load"]
    assert (process.returncode, result["status"], result["verdict"]) == (
        130,
        "interrupted",
        "fail",
    )
    assert load["calls"] == len(calls) >= 4 and load["failures"]["unreachable"] >= 1
    assert "over the limit of failure_rate" in output
    assert "HTTP 429" in output and "p95 ms" in output and load["conclusion"][:30] in output

    timed = [call for call in calls if call["timed_only"] and call["turns"]]
    assert [call["id"] for call in calls if not call["timed_only"]] in ([f"{result['id']}-1"], [])
    assert timed and all(call["expectations"][0]["outcome"] == "not_checked" for call in timed)
    assert not [finding for call in timed for finding in call["findings"] if "checked" in finding["kind"]]
    assert all(bool(call["audio"]) == (call["verdict"] in ("fail", "error")) for call in timed)
    assert load["transcribed"] == sum(bool(call["turns"]) and not call["timed_only"] for call in calls)

    stored = Store().load(result["id"])
    assert (stored.is_gated, stored.load.model_dump(mode="json")) == (False, load)

    plan, _ = plan_rerun(stored.id, None, {}, None, None)
    assert (len(plan.calls), plan.concurrency) == (len(calls), 1)

    def judge_again(load):
        suite = write_suite(SUITE.replace("calls: 5", load), "today.yaml")
        return judge_run(stored.id, suite=suite)

    rejudged = judge_again("latency_p50_ms: 60000")
    assert (rejudged.verdict, rejudged.load.calls, rejudged.load.latency_ms) == (
        "fail",
        len(calls),
        stored.load.latency_ms,
    )
    assert [limit.kind for limit in rejudged.load.limits] == ["latency_p50_ms", "failure_rate"]
    assert "over the limit of 0%" in render_markdown_summary(rejudged)
    assert judge_again("failure_rate: 1").verdict == "error"  # it was stopped, so it cannot pass


def test_a_chat_that_is_judged_again_claims_no_levels(write_suite):
    with serve_chat_agent(lambda messages: "Right away.") as (agent, _):
        run = run_load(write_suite(SUITE), agent=agent, hold_s=1)
    rejudged = judge_run(run.id).load
    assert run.load.levels and not rejudged.levels and run.id in rejudged.conclusion
    assert (rejudged.calls, rejudged.most_live) == (run.load.calls, run.load.most_live)
