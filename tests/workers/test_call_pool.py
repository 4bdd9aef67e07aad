"""Calls distributed among call workers, on this machine and on a Dask cluster."""

import asyncio
import json
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import psutil
import pytest
import soundfile

import rig
from rig.clock import now_ms
from rig.workers import call_pool
from rig.workers.agent_process import find_free_port
from rig.workers.call_worker import CallWorker, Heartbeat
from rig.workers.process import HIGH_CONCURRENCY
from tests.support.servers import TwilioCall, serve_websocket

SUITE = """\
agent: {url: "ws://127.0.0.1:1", greeting: none}
stubs: {tools: {look_up: {response: {}}}}
expect: [{calls_tool: look_up}, {hangs_up: true}]
scenarios: [{id: a, turns: [{silence_ms: 300000}]}]
"""
DASK = Path(sys.executable).with_name("dask")


def list_call_workers():
    children = psutil.Process().children()
    return [
        child for child in children if child.status() != "zombie" and "call_worker" in child.cmdline()[-1]
    ]


def call_stub(call):
    call.receive_message()
    url, call_id = call.parameters["rig_tools_url"], call.parameters["rig_call_id"]
    httpx2.post(f"{url}/look_up", json={"for": call_id}, trust_env=False, timeout=300)


def has_only_own_request(call):
    return [tool.arguments for tool in call.tool_calls] == [{"for": call.id}]


def test_stub_and_rest_events_reach_each_calls_worker(write_suite, monkeypatch):
    monkeypatch.setattr(call_pool, "_CALLS_PER_WORKER", 2)
    monkeypatch.setattr(call_pool, "count_usable_cores", lambda: 8)
    rest_port, connection_counts = find_free_port(), []
    all_are_live = threading.Barrier(
        4, lambda: connection_counts.extend(len(process.net_connections()) for process in list_call_workers())
    )

    def agent(socket):
        call_stub(call := TwilioCall(socket))
        all_are_live.wait(300)
        url = (
            f"http://127.0.0.1:{rest_port}/2010-04-01/Accounts/AC/Calls/{call.start['start']['callSid']}.json"
        )
        httpx2.post(url, data={"Status": "completed"}, trust_env=False, timeout=300)
        list(socket)

    with serve_websocket(agent, max_queue=None) as port:
        agent = {"url": f"ws://127.0.0.1:{port}", "rest_port": rest_port}
        run = rig.run_suite(write_suite(SUITE), agent=agent, repeat=4, concurrency=50, transcribe=False)
    assert len(connection_counts) == 2 and all(connection_counts) and sum(connection_counts) == 4
    assert all(has_only_own_request(call) and call.ended.reason == "hang_up" for call in run.calls)


def test_lagging_worker_has_no_capacity_at_high_concurrency():
    async def iterate_capacities():
        worker = CallWorker(None)
        for slot_count, is_lagging in (
            (HIGH_CONCURRENCY, False),
            (HIGH_CONCURRENCY, True),
            (HIGH_CONCURRENCY - 1, True),
        ):
            worker.slots = dict.fromkeys(range(slot_count))
            await worker._handle_heartbeat(Heartbeat(now_ms(), is_overloaded=False, is_lagging=is_lagging))
            yield worker.has_capacity

    async def collect_capacities():
        return [has_capacity async for has_capacity in iterate_capacities()]

    assert asyncio.run(collect_capacities()) == [True, False, True]


@contextmanager
def start_dask(directory, *arguments):
    """`directory` does not contain the suite's files, as on another machine."""
    directory.mkdir(exist_ok=True)
    command = [DASK, *map(str, arguments), "--host", "127.0.0.1", "--no-dashboard"]
    command += ["--dashboard-address", "127.0.0.1:0"]
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def test_killed_cluster_worker_fails_only_its_own_call(write_suite, tmp_path):
    from distributed import Client

    address, suite = f"tcp://127.0.0.1:{find_free_port()}", write_suite(f"retries: 0\n{SUITE}")
    both_are_live, seen = threading.Barrier(2, lambda: workers[0].kill()), []

    def agent(socket):
        call_stub(call := TwilioCall(socket))
        seen.append(call.parameters["rig_call_id"])
        if seen[-1].endswith(("-1", "-2")):
            both_are_live.wait(300)
            while workers[0].poll() is None:
                call.receive_message()

    with ExitStack() as stack:
        stack.enter_context(start_dask(tmp_path / "far", "scheduler", "--port", address.rpartition(":")[2]))
        worker = "worker", address, "--no-nanny", "--nthreads", 1, "--local-directory", "."
        workers = [stack.enter_context(start_dask(tmp_path / "far", *worker)) for _ in range(2)]
        port = stack.enter_context(serve_websocket(agent, max_queue=None))
        client = stack.enter_context(Client(address, timeout=300, set_as_default=False))
        client.wait_for_workers(2, timeout=300)
        options = {"agent": f"ws://127.0.0.1:{port}", "cluster": address, "transcribe": False}
        run = rig.run_suite(suite, repeat=4, concurrency=2, **options)

        client.run(exec, "import sys; sys.modules['rig.workers.cluster_relay'] = None")
        with pytest.raises(rig.BadInput, match=r"cannot load the rig.*pip install"):
            rig.run_suite(suite, **options)

    assert sorted(seen) == [call.id for call in run.calls] and len(seen) == 4
    (lost,) = [call for call in run.calls if call.ended.by == "rig"]
    assert lost.verdict == "error" and "was lost" in json.dumps(lost.model_dump(mode="json"))
    for call in run.calls:
        assert has_only_own_request(call)
        assert call is lost or (call.ended.reason == "hang_up" and soundfile.info(call.audio).channels == 2)
        assert call is lost or call.tool_calls[0].start_ms is not None


def test_cluster_without_dask_reports_the_install_command(write_suite, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(rig.BadInput, match=r"voicerig\[cluster\]"):
        rig.run_suite(write_suite(SUITE), cluster="tcp://127.0.0.1:1", transcribe=False)
