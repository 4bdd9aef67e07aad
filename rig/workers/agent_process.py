"""Runs `agent.command`, logs its masked output, and stops its whole process group."""

import asyncio
import os
import signal
import socket
import subprocess
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from rig.errors import BadInput
from rig.suite.agent import Agent
from rig.text.formatting import truncate_text
from rig.wire.sip.message import is_sip, parse_url
from rig.wire.transport import parse_agent_origin

MAX_LOG_BYTES = 100_000_000
_STOP_TIMEOUT_S = 5
_SHELL_EXEC_FAILURE_CODES = (126, 127)


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def get_ready_url(agent: Agent) -> str | None:
    """Return where `command` will listen, if known. With `answer`, `url` is the rig's own address."""
    return agent.ready_url or (None if agent.answer and is_sip(agent.url) else agent.url)


async def is_listening(url: str) -> bool:
    if is_sip(url) and (sip := parse_url(url)).transport == "UDP":
        from rig.wire.sip.outbound import is_udp_port_open

        return await is_udp_port_open(sip)
    origin = parse_agent_origin(url)
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(origin.host, origin.port), 1)
    except OSError:
        return False
    writer.close()
    return True


class AgentProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._last_lines: deque[str] = deque(maxlen=3)
        self._start_failure: str | None = None
        self._is_output_closed = False

    @property
    def failure(self) -> str | None:
        """Why the agent cannot be called. An exit alone is not enough: a launcher's children may serve."""
        code = self._process.returncode
        has_exited = code is not None and (self._is_output_closed or self._start_failure)
        cause = f"exited with code {code}" if has_exited else self._start_failure
        return cause and f"agent.command {cause}. Its last output: {self.last_output}"

    @property
    def last_output(self) -> str:
        return " | ".join(self._last_lines) or "none"

    async def log_output(self, log_path: Path, mask: Callable[[str], str]) -> None:
        assert self._process.stdout
        buffer = b""
        log_path.parent.mkdir(parents=True, exist_ok=True)
        with log_path.open("ab", buffering=0) as file:
            while True:
                chunk = await self._process.stdout.read(2**16)
                buffer += chunk
                # Complete lines only, so that no secret is split across chunks and left unmasked.
                complete_length = buffer.rfind(b"\n") + 1 if chunk and len(buffer) < 2**20 else len(buffer)
                text, buffer = (
                    mask(buffer[:complete_length].decode(errors="replace")),
                    buffer[complete_length:],
                )
                self._last_lines += [
                    truncate_text(line.strip(), 300) for line in text.splitlines()[-3:] if line.strip()
                ]
                if file.tell() < MAX_LOG_BYTES:
                    file.write(text.encode())
                if not chunk:
                    self._is_output_closed = True
                    return

    async def wait_for_port(self, agent: Agent) -> None:
        if not (url := get_ready_url(agent)):
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(agent.start_timeout_ms / 1000):
                while not self.failure:
                    if await is_listening(url):
                        return
                    await asyncio.sleep(0.05)
        if self._process.returncode in _SHELL_EXEC_FAILURE_CODES:
            raise BadInput(
                f"agent.command could not be run: {self.last_output}. It runs in the suite's directory."
            )
        self._start_failure = f"did not open {parse_agent_origin(url)} in {agent.start_timeout_ms} ms"

    async def wait_for_exit(self) -> int:
        """Wait for the command itself. Its children may keep running, with its output open."""
        while self._process.returncode is None:
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.05)  # lets its final output be read
        return self._process.returncode

    def send_signal(self, signal_number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal_number)


@asynccontextmanager
async def start_agent(
    agent: Agent, directory: Path, log_path: Path, mask: Callable[[str], str]
) -> AsyncIterator[AgentProcess]:
    assert agent.command
    async with start_command(agent.command, agent.env, directory, log_path, mask) as process:
        await process.wait_for_port(agent)
        yield process


@asynccontextmanager
async def start_command(
    command_line: str | list[str],
    env: dict[str, str],
    directory: Path,
    log_path: Path,
    mask: Callable[[str], str],
) -> AsyncIterator[AgentProcess]:
    command = [command_line] if isinstance(command_line, str) else ['exec "$@"', "sh", *command_line]
    process = await asyncio.create_subprocess_exec(
        *("sh", "-c", *command),
        cwd=directory,
        env={"PYTHONUNBUFFERED": "1", **os.environ, **env},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    )
    # The watchdog's stdin closes when the rig exits for any reason, and it then kills the agent.
    watchdog = subprocess.Popen(
        ["sh", "-c", f"read _; kill -s KILL -- -{process.pid} 2>/dev/null"],
        stdin=subprocess.PIPE,
        process_group=0,
    )
    agent_process = AgentProcess(process)
    output_task = asyncio.create_task(agent_process.log_output(log_path, mask))
    with watchdog:
        try:
            yield agent_process
        finally:
            agent_process.send_signal(signal.SIGTERM)
            await asyncio.wait([output_task], timeout=_STOP_TIMEOUT_S)
            agent_process.send_signal(signal.SIGKILL)
            output_task.cancel()
            await asyncio.wait([output_task, asyncio.ensure_future(process.wait())], timeout=1)
