"""End-to-end `rig run` fixtures against baresip, SIPp and Kamailio. All calls run concurrently."""

import json
import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from ruamel.yaml import YAML

from rig.record import Run
from tests.support import sip_peers as peers
from tests.support import sipp_scenarios as steps
from tests.support.command import run_rig
from tests.support.conformance import SUITE
from tests.support.sip_peers import HOST, PASSWORD, USER

HOOK = "def aim(call):\n    call.url = {urls!r}[call.scenario]\n"
ORDER = [("greeting", None, 3.3), ("menu", 1.3, 2.3), ("order", None, 2.8), ("goodbye", None, 0.6)]


def run_suite(directory, suite, *options):
    (directory / "suite.yaml").write_text(json.dumps(suite, indent=1))
    arguments = ("run", directory / "suite.yaml", "--json", directory / "run.json", *options)
    result = run_rig(*arguments, env={**os.environ, "RIG_HOME": str(directory / "home")})
    assert (directory / "run.json").exists(), result.stderr
    calls = Run.model_validate_json((directory / "run.json").read_text()).calls
    return SimpleNamespace(
        calls={call.scenario: call for call in calls}, folder=directory, output=result.stdout
    )


def start_sipp_agents(directory, stack):
    """SIPp does not process audio, so it plays its side of the conversation on a fixed timeline."""
    length_ms = peers.write_recording(directory / "order.ulaw", ORDER)
    peers.write_recording(directory / "greeting.ulaw", [("greeting", None, 30)])
    answer_steps = (
        steps.expect_invite()
        + steps.send_tagged_response("180 Ringing")
        + steps.pause_scenario(300)
        + steps.answer_call()
    )
    scenarios = {
        "agent-hangs-up": steps.play_audio(directory / "order.ulaw")
        + steps.pause_scenario(length_ms)
        + steps.send_bye(),
        "caller-hangs-up": steps.play_audio(directory / "greeting.ulaw") + steps.expect_bye(),
    }
    return {
        f"sipp-{name}": stack.enter_context(peers.run_sipp(directory / f"sipp-{name}", answer_steps + rest))[
            0
        ]
        for name, rest in scenarios.items()
    }


def run_outbound_calls(directory, sounds):
    suite = YAML(typ="safe").load(SUITE)
    scenarios_by_id = {scenario["id"]: scenario for scenario in suite["scenarios"]}
    with ExitStack() as stack:
        proxy = stack.enter_context(peers.run_kamailio(directory / "kamailio"))
        urls = start_sipp_agents(directory, stack)
        for name in scenarios_by_id:
            direct, proxied = (
                stack.enter_context(
                    peers.run_baresip(directory / f"{route}-{name}", sounds, codec, converses=True)
                )
                for route, codec in (("baresip", "PCMU"), ("kamailio", "PCMA"))
            )
            urls[f"baresip-{name}"] = direct.url
            urls[f"kamailio-{name}"] = f"sip:{proxied.port}@{HOST}:{proxy + 1};transport=tls"
        suite["scenarios"] = [scenarios_by_id[name.partition("-")[2]] | {"id": name} for name in urls]
        urls["nobody"] = f"sip:nobody@{HOST}:{proxy}"
        suite["scenarios"].append({"id": "nobody", "turns": []})
        (directory / "hooks.py").write_text(HOOK.format(urls=urls))
        account = {"username": USER, "password": PASSWORD, "ca_file": str(directory / "kamailio/ca.pem")}
        suite["agent"] = {"url": urls["nobody"], "greeting": "required", **account}
        return run_suite(directory, suite | {"before_call": "hooks.py:aim", "concurrency": len(urls)})


def run_inbound_calls(directory):
    """SIPp is the outbound agent. It starts speaking as soon as the call is answered."""
    length_ms = peers.write_recording(
        directory / "message.ulaw", [("greeting", None, 4.5), ("goodbye", None, 0.6)]
    )
    callee = {"to": "To: <sip:[service]@[remote_ip]>", "uri": "sip:[service]@[remote_ip]:[remote_port]"}
    scenario = (
        steps.send_request("INVITE", 1, steps.build_sdp(), **callee)
        + steps.expect_message(180)
        + steps.expect_message(200)
    )
    callee = {"to": callee["to"] + "[peer_tag_param]"}
    scenario += (
        steps.send_request("ACK", 1, **callee)
        + steps.play_audio(directory / "message.ulaw")
        + steps.pause_scenario(length_ms)
    )
    scenario += steps.send_bye(**callee)
    address = f"{HOST}:{peers.find_free_port_block()}"
    dial = shlex.join(
        peers.build_sipp_command(directory / "sipp", scenario, peers.find_free_port_block(), address)
    )
    command = (
        f'if [ "$RIG_CONTEXT" = "{{}}" ]; then exec {dial} -s "$RIG_TO"; fi; echo "$RIG_CONTEXT"; exit 7'
    )
    suite = {
        "agent": {"url": f"sip:{address}", "answer": {"command": command, "ring_ms": 200}},
        "expect": [{"hangs_up": True}],
        "concurrency": 2,
        "scenarios": [
            {"id": "broken-trigger", "context": {"note": "$(touch pwned)"}, "turns": [{"say": "Hello?"}]},
            {"id": "voicemail", "turns": [{"say": "You have reached Sam. Leave a message.", "beep": True}]},
        ],
    }
    return run_suite(directory, suite, "--no-transcribe")


@pytest.fixture(scope="session")
def sip_runs(tmp_path_factory):
    sounds = peers.write_sounds(tmp_path_factory.mktemp("sounds"))
    with ThreadPoolExecutor() as executor:
        placed = executor.submit(run_outbound_calls, tmp_path_factory.mktemp("placed"), sounds)
        taken = executor.submit(run_inbound_calls, tmp_path_factory.mktemp("taken"))
        yield SimpleNamespace(placed=placed, taken=taken)


@pytest.fixture(scope="module", autouse=True)
def early_sip_runs(request):
    """Start the runs early, so that they overlap with this directory's other tests."""
    if any("sip_runs" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("sip_runs")
