"""Exceed each input size limit, and check that the input is rejected within a CPU and a memory budget.

    python scripts/bench_limits.py [NAME_FILTER]

One process creates each input, and another reads it with a limited address space. Linux only.
"""

import asyncio
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZipFile

from rig.errors import BadInput

MAX_ADDRESS_SPACE_BYTES = 1_000_000_000
MAX_CPU_S = 10

SUITE = "agent: {url: 'ws://agent.invalid', transport: pcm}\nexpect: [{latency_p95_ms: 1500}]\n"
SCENARIO = SUITE + "scenarios: [{id: a, turns: [{silence_ms: 100}]}]\n"

InputWriter = Callable[[Path], object]


def create_text_writer(build_text: Callable[[], str]) -> InputWriter:
    return lambda path: path.write_text(build_text())


def write_sparse_file(path: Path) -> None:
    with path.open("wb") as file:
        file.truncate(100 * 10**9)


def build_nested_aliases() -> str:
    return "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))


def build_nested_merges() -> str:
    def build_level(n: int) -> str:
        aliases = ", ".join(f"*m{n - 1}-{index}" for index in range(200 if n else 0))
        return "".join(f"m{n}-{index}: &m{n}-{index} {{<<: [{aliases}]}}\n" for index in range(200))

    return "".join(map(build_level, range(5)))


def write_includes(path: Path) -> None:
    for n in range(1000):
        path.with_name(f"{n}.yaml").write_text(f"x-a: [&a [{'a,' * 600}], {'*a,' * 600}]\nscenarios: []")
    path.write_text(SCENARIO + "include: '*.yaml'")


def build_matrix(size: int) -> str:
    values = list(range(size))
    return SCENARIO + f"repeat: 100000\nmatrix: {{seed: {values}, jitter_ms: {values}, reverb_ms: {values}}}"


def create_silence_writer(rate: int, seconds: float, format: str) -> InputWriter:
    def write(path: Path) -> None:
        import numpy as np
        import soundfile

        soundfile.write(path, np.zeros(int(rate * seconds), np.int16), rate, format=format)

    return write


def write_archive(path: Path) -> None:
    with ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1) as zip_file:
        for name in ("run.json", "suite.yaml", "calls.jsonl"):
            zip_file.writestr(name, bytes(50_000_000))


def plan_suite(path: Path) -> None:
    resolve_name("rig.runner.plan:make_plan")(
        resolve_name("rig.suite.loader:load_suite")(path), transcribe=False
    )


def read_export(path: Path) -> None:
    raise next(resolve_name("rig.production.discovery:read_export")(path))


def decode_recording(path: Path) -> None:
    for _ in resolve_name("rig.production.audio.decoding:AudioSource")(path).read_blocks(8000):
        pass


def import_archive(path: Path) -> None:
    resolve_name("rig.store.archive:import_run")(resolve_name("rig.store.store:Store")(path.parent), path)


def parse_tool_request(path: Path) -> None:
    resolve_name("rig.stubs.messages:parse_json")(path.read_bytes())


def feed_endless_sip_message(path: Path) -> None:
    stream = resolve_name("rig.wire.sip.message:StreamFramer")()
    while True:
        list(stream.feed(b"a" * 1400))


async def send_endless_response(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Send an endless HTTP body to a webhook request, or an endless message to a websocket."""
    from websockets.utils import accept_key

    request = (await reader.readuntil(b"\r\n\r\n")).decode()
    if key := request.partition("Sec-WebSocket-Key: ")[2].partition("\r")[0]:
        upgrade = f"Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: {accept_key(key)}"
        writer.write(f"HTTP/1.1 101 OK\r\n{upgrade}\r\n\r\n".encode() + b"\x02\0")
    else:
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    with suppress(ConnectionError, asyncio.CancelledError):
        while True:
            writer.write(b"\0\x7e\xff\xff" + bytes(0xFFFF))
            await writer.drain()


def create_response_reader(scheme: str) -> Callable[[Path], None]:
    async def read_response() -> None:
        from rig.wire.http import send_request
        from rig.wire.transport import Dial
        from rig.wire.websocket import WebSocket

        server = await asyncio.start_server(send_endless_response, "127.0.0.1", 0)
        dial = Dial(f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}/")
        if scheme == "http":
            await send_request(dial, "the webhook", "GET", dial.url, {})
        endings: asyncio.Queue[object] = asyncio.Queue()
        (await WebSocket.open(dial, {})).listen(lambda _, ending, __: ending and endings.put_nowait(ending))
        raise BadInput(str(await endings.get()))

    return lambda _: asyncio.run(read_response())


LOAD, SETTINGS = "rig.suite.loader:load_suite", "rig.config:read_settings"
CLIP, LINT = "rig.audio.files:read_mono", "rig.lint.linter:lint_prompt"

CASES: dict[str, tuple[InputWriter, str | Callable[[Path], None], str]] = {
    "a suite of 100 GB": (write_sparse_file, LOAD, "over 10 MB"),
    "YAML a million deep": (create_text_writer(lambda: "[" * 10**6), LOAD, "40 deep"),
    "YAML with 4 million values": (
        create_text_writer(lambda: "[" + "a," * 4_000_000 + "]"),
        LOAD,
        "500,000 values",
    ),
    "aliases for 9^30 values": (create_text_writer(build_nested_aliases), LOAD, "500,000 values"),
    "aliases for 100 GB of text": (
        create_text_writer(lambda: f"[&a {'a' * 10**6}{', *a' * 10**5}]"),
        LOAD,
        "characters",
    ),
    "200^4 merges": (create_text_writer(build_nested_merges), LOAD, "500,000 values"),
    "includes with 360 million values": (write_includes, LOAD, "2,000,000 values"),
    "a matrix of 10^9 cells": (create_text_writer(lambda: build_matrix(1000)), LOAD, "limit is 10,000"),
    "a run of 800 million calls": (
        create_text_writer(lambda: build_matrix(20)),
        plan_suite,
        "over 1,000,000 calls",
    ),
    "a call of a year": (create_text_writer(lambda: SCENARIO + "max_call_ms: 31536000000"), LOAD, "3600000"),
    "a rig.toml of 100 GB": (write_sparse_file, SETTINGS, "over 0.2 MB"),
    "a rig.toml with 15,000 mistakes": (
        create_text_writer(lambda: "".join(f"a{n} = 1\n" for n in range(15_000))),
        SETTINGS,
        "no setting",
    ),
    "a prompt of 100 GB": (write_sparse_file, "rig.text.files:read_prose", "over 10 MB"),
    "9 MB to lint": (create_text_writer(lambda: "Be kind. " * 10**6), LINT, "250,000 characters"),
    "25,000 sentences to lint": (create_text_writer(lambda: "Be kind. " * 25_000), LINT, "5,000 sentences"),
    "reports of 100 GB": (write_sparse_file, "rig.cases.reports:read_reports", "over 20 MB"),
    "an export of 100 GB": (write_sparse_file, read_export, "over 200 MB"),
    "JSON a million deep": (create_text_writer(lambda: "[" * 10**6 + "]" * 10**6), read_export, "depth"),
    "a transcript of 2 million turns": (
        create_text_writer(lambda: "Agent: Hello.\n" * 2_000_000),
        read_export,
        "20,000 turns",
    ),
    "a CSV call of a million turns": (
        create_text_writer(lambda: "speaker,text\n" + "agent,Hi\n" * 10**6),
        read_export,
        "20,000",
    ),
    "a turn of 50 MB": (
        create_text_writer(lambda: "Agent: " + "Hello. " * 7_000_000),
        read_export,
        "100,000 characters",
    ),
    "a clip of an hour": (create_silence_writer(8000, 3600, "FLAC"), CLIP, "10 minutes"),
    "a recording at 500 MHz": (
        create_silence_writer(500_000_000, 0.001, "WAV"),
        decode_recording,
        "384,000 Hz",
    ),
    "an archive that unpacks 200-fold": (write_archive, import_archive, "50 times"),
    "a tool request 1,000 deep": (
        create_text_writer(lambda: "[" * 1000 + "]" * 1000),
        parse_tool_request,
        "32 deep",
    ),
    "a SIP message with no end": (Path.touch, feed_endless_sip_message, "65000 bytes"),
    "a websocket message with no end": (Path.touch, create_response_reader("ws"), "8000000 bytes"),
    "a webhook's answer with no end": (Path.touch, create_response_reader("http"), "1 MB"),
}


def check_rejection(name: str, path: Path) -> int:
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES, MAX_ADDRESS_SPACE_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (3 * MAX_CPU_S, 3 * MAX_CPU_S))
    _, read, expected_message = CASES[name]
    try:
        (resolve_name(read) if isinstance(read, str) else read)(path)
        message = "it was accepted"
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
    cpu_s, peak_mb = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    is_rejected = expected_message in message and cpu_s < MAX_CPU_S
    print(
        f"{name:36}{cpu_s:5.1f} s{peak_mb:6.0f} MB  {'refused' if is_rejected else f'FAILED {message:.300}'}"
    )
    return int(not is_rejected)


def main(name_filter: str = "") -> int:
    failure_count = 0
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each reserves address space
    for name in (name for name in CASES if name_filter in name):
        with TemporaryDirectory() as directory:
            steps = [
                [sys.executable, __file__, step, name, f"{directory}/input"] for step in ("make", "read")
            ]
            failure_count += any(subprocess.run(step, env=environment).returncode for step in steps)
    print(f"{failure_count} failed")
    return int(failure_count > 0)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["make", name, path]:
            CASES[name][0](Path(path))
        case ["read", name, path]:
            sys.exit(check_rejection(name, Path(path)))
        case words:
            sys.exit(main(*words))
