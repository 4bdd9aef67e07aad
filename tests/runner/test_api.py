"""Calls over real sockets. These tests assert on events, and only loosely on timing."""

import asyncio
import json
import socket
import time
from contextlib import closing
from pathlib import Path

import pytest
import soundfile

import rig
from rig.runner.connection import PHONE_NUMBER_COUNT, generate_phone_numbers
from rig.workers.agent_process import find_free_port
from tests.support.servers import TwilioCall, serve_websocket
from tests.support.sounds import FIXTURES, create_silence, synthesize_speech

SUITE_HEADER = """\
agent: {url: "ws://127.0.0.1:1/ws", greeting: none}
end_of_turn_ms: 500
reply_timeout_ms: 3000
"""
QUESTION_TURN = "{say: Where is my order}"


def list_finding_kinds(call):
    """Omit `rig_slipped`, which a busy test machine can cause at any time."""
    return [finding.kind for finding in call.findings if finding.kind != "rig_slipped"]


def format_url(port):
    return f"ws://127.0.0.1:{port}/ws"


def test_call_is_transcribed_judged_and_stored(write_suite):
    calls = []

    def agent(socket):
        calls.append(call := TwilioCall(socket))
        call.wait_for_turn()
        call.send_audio(synthesize_speech())
        call.send_event("mark", mark={"name": "said"})
        while call.receive_message()["event"] != "dtmf":
            pass
        call.send_audio(synthesize_speech("Thank you, the number was seven."))
        while True:
            call.receive_message()

    suite = write_suite(f"""{SUITE_HEADER}
context: {{tenant: acme}}
scenarios:
  - id: order
    to: "+12025550199"
    turns:
      - audio: {FIXTURES}/caller-order.flac
        expect: [{{says: 10 minutes}}, {{says: fifteen minutes}}]
      - dtmf: 7
        expect: {{says: number was 7}}
""")
    with serve_websocket(agent) as port:
        run = rig.run_suite(suite, agent=format_url(port))
    (call,), (agent_side,) = run.calls, calls
    assert [expectation.outcome for expectation in call.expectations] == ["pass", "fail", "pass"]
    assert (list_finding_kinds(call), run.status) == (["says"], "finished")
    assert call.carrier_call_id == agent_side.start["start"]["callSid"]
    assert agent_side.parameters == {
        "tenant": "acme",
        "from_number": call.from_number,
        "to_number": "+12025550199",
    }
    events = [message["event"] for message in agent_side.received]
    assert [event for event in events if event != "media"] == ["mark", "dtmf", "stop"]
    assert events.count("media") * 20 == call.ended.at_ms
    assert soundfile.info(call.audio).channels == 2
    with closing(rig.Store()) as store:
        assert store.load(run.id) == run


def test_each_kind_of_broken_agent_fails_its_own_call_only(write_suite):
    def send_flood(call):
        while True:
            call.send_audio(create_silence(20_000))

    def send_garbage(call):
        while True:
            call.socket.send(b"\x00garbage")

    behaviours = {
        "healthy": (lambda call: call.reply_to_every_turn(synthesize_speech("Right away.")), []),
        "hangs": (lambda call: time.sleep(5), ["no_reply"]),
        "drops": (
            lambda call: call.socket.socket.shutdown(socket.SHUT_RDWR),
            ["protocol_error", "ended_early"],
        ),
        "floods": (send_flood, ["protocol_error", "ended_early"]),
        "garbles": (send_garbage, ["protocol_error", "protocol_error", "ended_early"]),
    }

    def agent(socket):
        call = TwilioCall(socket)
        behaviours[call.parameters["be"]][0](call)

    scenarios = "".join(
        f"  - {{id: {behaviour}, context: {{be: {behaviour}}}, turns: [{QUESTION_TURN}]}}\n"
        for behaviour in behaviours
    )
    suite = write_suite(f"{SUITE_HEADER}expect: {{latency_max_ms: 2900}}\nscenarios:\n{scenarios}")
    synthesize_speech("Right away.")
    with serve_websocket(agent) as port:
        run = asyncio.run(rig.run_suite_async(suite, agent=format_url(port), concurrency=5, transcribe=False))
    for call, (_, expected_kinds) in zip(run.calls, behaviours.values(), strict=True):
        assert set(list_finding_kinds(call)) | {"ended_early"} == {*expected_kinds, "ended_early"}, (
            call.scenario
        )


def test_hooks_run_around_each_call_and_their_secrets_are_masked(
    write_suite, tmp_path, rig_home, monkeypatch
):
    monkeypatch.setenv("TENANT", "tenant-from-the-environment")
    write_suite(
        """
from pathlib import Path

def log(line):
    with Path(__file__).with_name("order.txt").open("a") as file:
        print(line, file=file)

async def mint(call):
    log(f"before {call.repeat}")
    if call.repeat == 2:
        call.headers["X-Api-Key"] = "minted-by-a-broken-hook"
        raise KeyError(f"no such account for {call.headers}")
    call.headers["Authorization"] = "Bearer minted-by-the-hook"
    return {"n": call.repeat}

def reset(call):
    log(f"after {call.repeat} {call.ended.by}")
""",
        "hooks.py",
    )
    seen = []

    def agent(socket):
        call = TwilioCall(socket)
        seen.append(
            (socket.request.headers["Authorization"], call.parameters["n"], call.parameters["tenant"])
        )
        socket.send(json.dumps(seen[-1]))  # so that a finding quotes these values

    suite = write_suite(f"""{SUITE_HEADER}
before_call: hooks.py:mint
after_call: hooks.py:reset
context: {{tenant: "${{TENANT}}"}}
scenarios: [{{id: a, turns: [{QUESTION_TURN}], expect: {{hangs_up: true}}}}]
""")
    with serve_websocket(agent) as port:
        run = rig.run_suite(suite, agent=format_url(port), repeat=3, transcribe=False)
    assert seen == [("Bearer minted-by-the-hook", n, "tenant-from-the-environment") for n in "01"]
    order = (tmp_path / "order.txt").read_text().splitlines()
    assert order == ["before 0", "after 0 agent", "before 1", "after 1 agent", "before 2", "after 2 rig"]
    assert '"Bearer REDACTED", "0", "${TENANT}"' in run.calls[0].findings[0].message
    assert (run.calls[2].verdict, "no such account" in run.calls[2].findings[0].message) == ("error", True)
    for file in filter(Path.is_file, rig_home.rglob("*")):
        assert b"minted-by" not in file.read_bytes() and b"from-the-env" not in file.read_bytes()


ONE_CALL = (
    f"{SUITE_HEADER}scenarios: [{{id: a, tags: smoke, turns: [{QUESTION_TURN}], expect: {{says: order}}}}]\n"
)


def test_agent_command_is_rejected_if_its_port_is_in_use(write_suite):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        pytest.raises(rig.BadInput, match="already listens"),
    ):
        rig.run_suite(
            write_suite(ONE_CALL), agent={"url": format_url(server.getsockname()[1]), "command": "true"}
        )


def test_agent_crash_at_start_fails_the_call_and_is_logged(write_suite):
    agent = {
        "url": format_url(find_free_port()),
        "command": "echo no key tok-12345; exit 4",
        "auth_token": "tok-12345",
    }
    run = rig.run_suite(write_suite(ONE_CALL), agent=agent, transcribe=False)
    assert (run.verdict, list_finding_kinds(run.calls[0])) == ("fail", ["unreachable"])
    assert "exited with code 4" in run.calls[0].findings[0].message
    assert "as it started" in run.calls[0].findings[0].usual_cause
    assert Path(run.agent_log).read_text() == "no key REDACTED\n"


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"only": ["b"]}, "no scenario 'b'"),
        ({"tags": ["smok"]}, "Did you mean 'smoke'"),
        ({"repeat": 0}, "1 or more"),
        ({"agent": {"command": "no-such-program"}, "transcribe": False}, "could not be run"),
    ],
)
def test_invalid_option_raises_bad_input(write_suite, options, told):
    with pytest.raises(rig.BadInput, match=told):
        rig.run_suite(write_suite(ONE_CALL), **options)


def test_numbers_are_fictional_and_differ_between_calls():
    pairs = [generate_phone_numbers("run", position) for position in range(PHONE_NUMBER_COUNT)]
    assert (
        len({caller for caller, _ in pairs}) == len({dialled for _, dialled in pairs}) == PHONE_NUMBER_COUNT
    )
    assert all(caller != dialled and caller[5:10] == "55501" for caller, dialled in pairs)
