"""Interactions other than audio: tool requests, Twilio's REST API, TLS and transport plug-ins."""

import json
import os
import re
import ssl
from pathlib import Path

import httpx2
import pytest
import trustme
from twilio.rest import Client

import rig
from rig.workers.agent_process import find_free_port
from tests.support import command
from tests.support.servers import TwilioCall, serve_websocket
from tests.support.sounds import synthesize_speech

SUITE_HEADER = """\
agent: {url: "ws://127.0.0.1:1", greeting: none}
end_of_turn_ms: 400
"""
STUBS = "stubs: {tools: {look_up: {response: {}, latency_ms: 2000}, refund: {response: {}}}}\n"


def list_finding_kinds(call):
    return [finding.kind for finding in call.findings if finding.kind != "rig_slipped"]


def test_the_caller_waits_for_a_tool_and_the_silence_is_measured(write_suite):
    def agent(socket):
        call = TwilioCall(socket)
        if call.parameters["rig_call_id"].endswith("-2"):
            call.wait_for_turn()
            call.send_audio(synthesize_speech("One moment."))
            httpx2.post(f"{call.parameters['rig_tools_url']}/look_up", json={"id": 7}, trust_env=False)
            call.send_audio(synthesize_speech("It is on its way."))
        call.reply_to_every_turn(synthesize_speech("Right away."))

    suite = write_suite(f"""{SUITE_HEADER}{STUBS}
expect: [{{never_calls_tool: refund}}, {{tool_dead_air_ms: 500}}]
scenarios: [{{id: a, repeat: 2, turns: [{{say: Where is my order}}]}}]
""")
    with serve_websocket(agent, max_queue=None) as port:
        toolless, call = rig.run_suite(suite, agent=f"ws://127.0.0.1:{port}", transcribe=False).calls
    (tool,), (reply,) = call.tool_calls, call.agent_turns
    assert (tool.arguments, tool.step, list_finding_kinds(call)) == ({"id": 7}, 0, ["tool_dead_air_ms"])
    assert reply.start_ms - 300 < tool.start_ms < tool.end_ms < reply.end_ms
    assert (call.latencies_ms, len(call.tool_latencies_ms)) == ([], 1)
    assert toolless.expectations[0].outcome == "pass"  # only the later call showed that the stubs are in use


def test_unreached_stubs_give_an_error(write_suite):
    suite = write_suite(
        SUITE_HEADER
        + STUBS
        + "scenarios: [{id: a, turns: [{silence_ms: 1}], expect: {never_calls_tool: refund}}]"
    )
    with serve_websocket(lambda socket: list(socket)) as port:
        result = command.run_rig("run", suite, "--agent", f"ws://127.0.0.1:{port}", "--no-transcribe")
    assert (result.returncode, result.stdout.startswith("No request reached any stub")) == (3, True)


@pytest.mark.parametrize(
    ("update", "reason", "target"),
    [
        ({"status": "completed"}, "hang_up", None),
        ({"twiml": "<Response><Dial>+12025550142</Dial></Response>"}, "transfer", "+12025550142"),
    ],
)
def test_twilio_client_ends_the_call_through_the_rest_stub(write_suite, update, reason, target):
    rest_port, callers = find_free_port(), []

    def agent(socket):
        start = TwilioCall(socket).start["start"]
        client = Client(start["accountSid"], "token")
        client.api.base_url = f"http://127.0.0.1:{rest_port}"
        client.http_client.session.trust_env = False
        callers.append(client.calls(start["callSid"]).fetch().to)
        client.calls(start["callSid"]).update(**update)
        list(socket)

    suite = write_suite(
        f"{SUITE_HEADER}scenarios: [{{id: a, turns: [{{silence_ms: 20000}}], expect: {{transfers: true}}}}]"
    )
    with serve_websocket(agent) as port:
        (call,) = rig.run_suite(
            suite, agent={"url": f"ws://127.0.0.1:{port}", "rest_port": rest_port}, transcribe=False
        ).calls
    assert (call.ended.by, call.ended.reason, call.ended.target, callers) == (
        "agent",
        reason,
        target,
        [call.to_number],
    )
    assert list_finding_kinds(call) == ([] if target else ["transfers"])


@pytest.mark.parametrize("is_trusted", [True, False])
def test_private_ca_is_trusted_only_with_ca_file(write_suite, tmp_path, is_trusted):
    authority, tls, tokens = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), []
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    suite = write_suite(
        f"{SUITE_HEADER}scenarios: [{{id: a, turns: [{{silence_ms: 20000}}], expect: {{hangs_up: true}}}}]"
    )

    def answer(socket):
        tokens.append(socket.request.headers["Authorization"])
        TwilioCall(socket).send_event("clear")

    with serve_websocket(answer, ssl=tls) as port:
        agent = {
            "url": f"wss://127.0.0.1:{port}",
            "bearer_token": "token-1",
            **({"ca_file": "ca.pem"} if is_trusted else {}),
        }
        (call,) = rig.run_suite(suite, agent=agent, transcribe=False).calls
    assert (list_finding_kinds(call), tokens) == (([], ["Bearer token-1"]) if is_trusted else (["setup"], []))


def test_documented_transport_plugin_works(write_suite, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/transports.md").read_text()
    code = re.search(r"```python\n(# acme_wire.py.*?)```", manual, re.DOTALL)[1]
    write_suite(code, "acme_wire.py")
    (info := tmp_path / "acme_wire-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme-wire\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[voicerig.transports]\nacme = acme_wire:Acme\n")
    opened = []

    def agent(socket):
        opened.append(json.loads(socket.recv()))
        socket.send(synthesize_speech("Welcome to the shop.", 16000).to_pcm16())
        list(socket)

    with serve_websocket(agent) as port:
        suite = write_suite(f"""
agent: {{transport: acme, url: "ws://127.0.0.1:{port}", options: {{region: eu}}}}
scenarios: [{{id: a, end_of_turn_ms: 400, turns: [], expect: {{says: welcome}}}}]""")
        path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
        result = command.run_rig("run", suite, env=os.environ | {"PYTHONPATH": path})
    assert (result.returncode, opened[0]["region"]) == (0, "eu"), result.stderr
    assert len(code.splitlines()) < 40


def test_a_realtime_models_tools_are_run_in_band_and_it_can_hang_up(write_suite):
    outputs = []

    def model(socket):
        def send(kind, **fields):
            socket.send(json.dumps({"type": kind, "event_id": "e", **fields}))

        def call_tool(name):
            item = {"type": "function_call", "id": name, "call_id": name, "name": name, "arguments": "{}"}
            send("response.created", response={"id": name})
            send(
                "response.output_item.done",
                response_id=name,
                output_index=0,
                item=item | {"status": "completed"},
            )
            send("response.done", response={"id": name, "status": "completed", "output": [item]})

        send("session.created", session={"type": "realtime"})
        outputs.append([tool["name"] for tool in json.loads(socket.recv())["session"]["tools"]])
        send("session.updated", session={"type": "realtime"})
        call_tool("refund")
        for message in map(json.loads, socket):
            if message["type"] == "conversation.item.create":
                outputs.append(message["item"]["output"])
                call_tool("end_call")

    scenario = "{id: a, turns: [{silence_ms: 20000}], expect: [{calls_tool: refund}, {hangs_up: true}]}"
    with serve_websocket(model) as port:
        agent = {"transport": "realtime", "url": f"ws://127.0.0.1:{port}"}
        run = rig.run_suite(
            write_suite(f"{SUITE_HEADER}{STUBS}scenarios: [{scenario}]"), agent=agent, transcribe=False
        )
    assert (list_finding_kinds(run.calls[0]), outputs) == ([], [["end_call", "look_up", "refund"], "{}"])
