"""A seed determines the caller's audio and the stubs' faults, across processes."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import soundfile

from rig.model_cache import get_cache_directory
from tests.support.command import run_rig
from tests.support.servers import TwilioCall, serve_websocket

SUITE_HEADER = """\
agent: {url: "ws://127.0.0.1:1", greeting: none}
noise: {text: 0.6, background: street, packet_loss: 0.05, reverb_ms: 200}
stubs: {tools: {look_up: {response: {}, error_rate: 0.5, latency_ms: [0, 30]}}}
expect: {calls_tool: look_up}
reply_timeout_ms: 200
scenarios:
"""
SCENARIOS = [
    "  - {id: a, turns: [{say: I would like large fries, reply: optional}]}\n",
    "  - {id: b, turns: [{say: Where has my order got to, reply: optional}]}\n",
]


def call_tool_repeatedly(socket):
    call = TwilioCall(socket)
    with suppress(httpx2.HTTPError):
        for _ in range(6):
            CLIENT.post(f"{call.parameters['rig_tools_url']}/look_up", json={})
    for _ in socket:
        pass


CLIENT = httpx2.Client(trust_env=False)


def record_stimuli(suite, port, *options, **environment):
    result = run_rig(
        "run",
        suite,
        "--agent",
        f"ws://127.0.0.1:{port}",
        "--no-transcribe",
        "--json",
        "-",
        *options,
        env=os.environ | environment,
    )
    stimuli = {}
    for call in json.loads(result.stdout)["calls"]:
        (turn,), (audio, _) = call["turns"], soundfile.read(call["audio"], dtype="int16")
        faults = [(tool["fault"], tool["added_latency_ms"]) for tool in call["tool_calls"]]
        stimuli[call["scenario"], call["repeat"]] = (
            audio[turn["start_ms"] * 8 : turn["end_ms"] * 8, 0].tobytes(),
            faults,
        )
    return stimuli


def test_a_seed_fixes_the_audio_and_the_faults(write_suite, tmp_path):
    suite, reordered = (
        write_suite(SUITE_HEADER + "".join(SCENARIOS)),
        write_suite(SUITE_HEADER + "".join(SCENARIOS[::-1]), "b.yaml"),
    )
    with serve_websocket(call_tool_repeatedly) as port:
        concurrent = record_stimuli(suite, port, "--repeat", 25, "--concurrency", 50)
        (tmp_path / "cache").mkdir()
        (tmp_path / "cache/voices").symlink_to(get_cache_directory() / "voices")
        with ThreadPoolExecutor() as executor:
            reseeding = executor.submit(record_stimuli, suite, port, "--seed", 1, "--concurrency", 2)
            sequential = record_stimuli(reordered, port, RIG_CACHE=str(tmp_path / "cache"))
        reseeded = reseeding.result()
    assert len({audio for audio, _ in concurrent.values()}) == 50
    for key, (audio, faults) in sequential.items():
        assert (audio, len(faults)) == (concurrent[key][0], 6)
        assert faults[: len(concurrent[key][1])] == concurrent[key][1] != []
        assert audio != reseeded[key][0] and faults != reseeded[key][1]
