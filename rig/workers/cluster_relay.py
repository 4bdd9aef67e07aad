"""Runs in a Dask worker: starts a call worker process, and relays bytes to and from it.

Calls do not run in the Dask worker itself, whose other tasks would cause scheduling lag.
"""

import asyncio
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version

from rig.workers.call_pool import initialize_call_worker
from rig.workers.process import EXIT_TIMEOUT_S, spawn_worker
from rig.workers.rpc import MAX_READ_BYTES

_LEASE_S = 60
"""A process is ended, with its calls, if its runner has not polled for this long."""
_POLL_TIMEOUT_S = 2


@dataclass
class _Relay:
    process: subprocess.Popen[bytes]
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    lease: asyncio.Timeout | None = None


_relays: dict[str, _Relay] = {}
_lease_tasks: set[asyncio.Task[None]] = set()


def get_identity() -> tuple[str, str]:
    return version("voicerig"), socket.gethostname()


async def start_relay(relay_id: str) -> None:
    process, connection = spawn_worker(initialize_call_worker)
    _relays[relay_id] = _Relay(process, *await asyncio.open_connection(sock=connection, limit=MAX_READ_BYTES))
    _lease_tasks.add(task := asyncio.create_task(_stop_on_lease_expiry(relay_id)))
    task.add_done_callback(_lease_tasks.discard)
    await asyncio.sleep(0)  # lets the task create the lease


async def send_bytes(relay_id: str, data: bytes) -> None:
    _relays[relay_id].writer.write(data)
    await _relays[relay_id].writer.drain()


async def receive_bytes(relay_id: str) -> bytes | None:
    """Renew the lease. Return b"" if the process has exited, or None after _POLL_TIMEOUT_S without data."""
    _set_lease(relay_id, _LEASE_S)
    with suppress(TimeoutError):
        return await asyncio.wait_for(_relays[relay_id].reader.read(MAX_READ_BYTES), _POLL_TIMEOUT_S)
    return None


async def stop_relay(relay_id: str) -> None:
    _set_lease(relay_id, 0)


def _set_lease(relay_id: str, duration_s: float) -> None:
    if (relay := _relays.get(relay_id)) and relay.lease and not relay.lease.expired():
        relay.lease.reschedule(asyncio.get_running_loop().time() + duration_s)


async def _stop_on_lease_expiry(relay_id: str) -> None:
    relay = _relays[relay_id]
    with suppress(TimeoutError):
        async with asyncio.timeout(_LEASE_S) as relay.lease:
            await asyncio.Future()
    del _relays[relay_id]
    relay.writer.close()
    with suppress(subprocess.TimeoutExpired):
        await asyncio.to_thread(relay.process.wait, EXIT_TIMEOUT_S)
    relay.process.kill()
    await asyncio.to_thread(relay.process.wait)
