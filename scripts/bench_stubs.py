"""Measures the accuracy of injected latency and error rate, from a separate client process.

Run: python scripts/bench_stubs.py
"""

import asyncio
import gc
import multiprocessing
import sys
from math import sqrt
from multiprocessing.connection import Connection
from urllib.parse import urlsplit

import uvloop

from rig.clock import now_ms
from rig.stats import compute_percentile, create_rng
from rig.stubs.log import StubCallConfig, ToolLog
from rig.stubs.server import StubService
from rig.suite.stubs import Stubs, Tool

TARGET_MS = 5
ERROR_RATE = 0.2
BODY = '{"items": [{"item": "burger", "quantity": 2}]}'
TOOLS = {
    "slow": Tool(
        parameters={"required": ["items"]}, response={"got": "{{ args.items }}"}, latency_ms=(50, 250)
    ),
    "flaky": Tool(response={}, error_rate=ERROR_RATE),
}

TimedResponse = tuple[int, float]


async def serve_stubs(pipe: Connection, call_count: int) -> None:
    service = StubService(Stubs(tools=TOOLS), find_function={}.__getitem__)
    await service.start()
    for index in range(call_count):
        service.open_call(StubCallConfig(str(index), repeat=index), lambda count: None)
    gc.freeze()
    pipe.send([service.get_tools_url(str(index)) for index in range(call_count)])
    await asyncio.to_thread(pipe.recv)
    pipe.send([service.close_call(str(index)) for index in range(call_count)])
    await service.aclose()


def run_server(pipe: Connection, call_count: int) -> None:
    uvloop.run(serve_stubs(pipe, call_count))


async def send_requests(url: str, request_count: int, pause_s: float) -> list[TimedResponse]:
    """Use a raw socket, because an HTTP library would add latency to the measurement."""
    address, pauses = urlsplit(url), create_rng(0, urlsplit(url).path)
    head = f"POST {address.path} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(BODY)}\r\n\r\n"
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    responses = []
    await asyncio.sleep(0.3)  # for the other calls to connect
    for _ in range(request_count):
        await asyncio.sleep(pauses.uniform(0, 2 * pause_s))
        start_ms = now_ms()
        writer.write((head + BODY).encode())
        reply = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(reply.partition(b"Content-Length: ")[2].split()[0]))
        responses.append((int(reply.split()[1]), now_ms() - start_ms))
    writer.close()
    return responses


def run_benchmark(
    tool: str, call_count: int, request_count: int, pause_s: float
) -> tuple[list[list[TimedResponse]], list[ToolLog]]:
    async def run_clients(urls: list[str]) -> list[list[TimedResponse]]:
        return await asyncio.gather(*(send_requests(f"{url}/{tool}", request_count, pause_s) for url in urls))

    parent_pipe, child_pipe = multiprocessing.Pipe()
    server = multiprocessing.Process(target=run_server, args=(child_pipe, call_count), daemon=True)
    server.start()
    responses = uvloop.run(run_clients(parent_pipe.recv()))
    parent_pipe.send("done")
    logs = parent_pipe.recv()
    server.join()
    return responses, logs


def measure_latency(title: str, call_count: int, request_count: int, pause_s: float) -> bool:
    responses, logs = run_benchmark("slow", call_count, request_count, pause_s)
    errors = [
        abs(elapsed_ms - entry.added_latency_ms)
        for call, log in zip(responses, logs, strict=True)
        for (_, elapsed_ms), entry in zip(call, log.requests, strict=True)
    ]
    percentiles = ", ".join(f"p{rank} {compute_percentile(errors, rank):.1f}" for rank in (50, 95, 99))
    print(f"{title}: {len(errors)} requests, error in ms {percentiles}, max {max(errors):.1f}")
    return compute_percentile(errors, 99) <= TARGET_MS


def measure_error_rate() -> bool:
    responses, _ = run_benchmark("flaky", call_count=50, request_count=100, pause_s=0)
    failed = [status == 500 for call in responses for status, _ in call]
    rate, margin = sum(failed) / len(failed), 1.96 * sqrt(ERROR_RATE * (1 - ERROR_RATE) / len(failed))
    print(f"error rate: {rate:.4f} of {len(failed)} requests; 95% interval {ERROR_RATE} ± {margin:.4f}")
    return abs(rate - ERROR_RATE) <= margin


if __name__ == "__main__":
    gc.disable()
    targets_met = [
        measure_latency("1 call", 1, 40, 0),
        measure_latency("200 calls, a request a second each", 200, 5, 0.85),
        measure_error_rate(),
    ]
    measure_latency("200 calls in the same instant (no target)", 200, 1, 0)
    print(
        f"Target (p99 within {TARGET_MS} ms, rate within its interval): "
        f"{'met' if all(targets_met) else 'MISSED'}"
    )
    sys.exit(not all(targets_met))
