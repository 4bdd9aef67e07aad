"""Runs one suite on every transport. The demo agent is the remote end wherever pipecat has a transport."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from socket import socket

import pytest

import rig
from rig.demo.orders import GREETING, OrderTaker
from rig.wire.registry import list_transport_names
from rig.workers.agent_process import find_free_port
from tests.support.chat_agent import create_tool_call, serve_chat_agent
from tests.support.conformance import SUITE, check_conformance, check_with_stall_reruns

ROOT = Path(__file__).parents[1]
DEMO_URLS = {
    "twilio": "ws://{}/ws",
    "telnyx": "ws://{}/ws",
    "plivo": "ws://{}/ws",
    "exotel": "ws://{}/ws",
    "vonage": "ws://{}/vonage",
    "pcm": "ws://{}/pcm",
    "pipecat": "ws://{}/ws-client",
    "smallwebrtc": "http://{}/api/offer",
    "sdp": "http://{}/sdp",
}
# The demo agent does not detect in-band DTMF tones, and realtime and chat cannot send DTMF.
TRANSPORTS_WITHOUT_DTMF = ("pcm", "sdp", "realtime", "chat")


@contextmanager
def serve_module(*arguments):
    port = find_free_port()
    command = [sys.executable, "-m", *arguments, str(port)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None
                with socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def generate_demo_chat_reply(messages):
    if len(messages) == 1:
        return " ".join(GREETING)
    reply = OrderTaker().generate_reply(messages[-1]["content"])
    return {"content": reply.text, **(create_tool_call("end_call") if reply.hangs_up else {})}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def run_suite(transport, url):
        only = ["agent-hangs-up", "caller-hangs-up", *["keypad"] * (transport not in TRANSPORTS_WITHOUT_DTMF)]
        agent, home = {"transport": transport, "url": url}, tmp_path_factory.mktemp(transport)
        return rig.run_suite(SUITE, agent=agent, only=only, home=home, concurrency=2)

    with (
        serve_module("rig.demo.agent", "--host", "127.0.0.1", "--port") as demo,
        serve_module("tests.support.realtime_agent") as realtime,
        serve_chat_agent(generate_demo_chat_reply) as (chat, _),
        ThreadPoolExecutor(2) as executor,
    ):
        urls = {name: url.format(demo) for name, url in DEMO_URLS.items()}
        urls |= {"realtime": f"ws://{realtime}/v1/realtime", "chat": chat["url"]}
        jobs = {name: partial(run_suite, name, url) for name, url in urls.items()}
        yield {name: (executor.submit(job), job) for name, job in jobs.items()}
        executor.shutdown(cancel_futures=True)


# SIP is tested against third-party programs, in tests/wire/sip/test_end_to_end.py.
@pytest.mark.parametrize("transport", [name for name in list_transport_names() if name != "sip"])
def test_conformance_suite_passes(runs, transport):
    first_run, rerun = runs[transport]
    check_with_stall_reruns(
        lambda run: check_conformance(run.calls, has_audio=transport != "chat"), first_run.result(), rerun
    )
