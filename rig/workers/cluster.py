"""Call workers on a Dask cluster. All traffic goes through the scheduler, so the runner opens no port."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING
from uuid import uuid4

from rig.errors import BadInput, RigError
from rig.network import is_loopback
from rig.wire.transport import parse_agent_origin
from rig.workers import cluster_relay
from rig.workers.rpc import MAX_READ_BYTES, WorkerClient

if TYPE_CHECKING:
    from distributed import Client

_CONNECT_TIMEOUT_S, _RESPONSE_TIMEOUT_S, _STOP_TIMEOUT_S = 10, 30, 2
_INSTALL_COMMAND = "pip install 'voicerig[cluster]'"


@asynccontextmanager
async def connect_cluster(address: str, agent_url: str) -> AsyncIterator[Cluster]:
    """Raises BadInput, or RigError if the scheduler does not respond."""
    try:
        from distributed import Client
        from distributed.comm.addressing import get_address_host_port
    except ImportError:
        raise BadInput(f"--cluster needs Dask, here and on the workers: {_INSTALL_COMMAND}") from None
    try:
        get_address_host_port(address)  # a Client that fails on an invalid address emits warnings
        client = await Client(  # type: ignore[no-untyped-call]
            address, asynchronous=True, set_as_default=False, timeout=_CONNECT_TIMEOUT_S
        )
    except (ValueError, TypeError) as error:
        raise BadInput(
            f"--cluster {address!r} is not a scheduler address ({error}). Write tcp://host:8786."
        ) from None
    except (OSError, RuntimeError) as error:
        raise RigError(f"no Dask scheduler answers at {address}: {error}. Check the address.") from None
    cluster = Cluster(client, agent_url)
    try:
        await cluster.discover_workers()
        if not cluster.worker_count:
            raise BadInput(f"the scheduler at {address} has no workers. Start some: dask worker {address}")
        yield cluster
    finally:
        await asyncio.gather(*(worker.aclose() for worker in cluster.remote_workers))
        await client.close()


class Cluster:
    def __init__(self, client: Client, agent_url: str) -> None:
        self.remote_workers: list[RemoteWorker] = []
        self._client, self._agent_origin = client, parse_agent_origin(agent_url)
        self._thread_counts: dict[str, int] = {}
        """By Dask worker address."""
        self._start_lock = asyncio.Lock()

    @property
    def worker_count(self) -> int:
        return len(self._thread_counts)

    @property
    def thread_count(self) -> int:
        """Each Dask thread counts as one core, and so as capacity for one call worker."""
        return sum(self._thread_counts.values())

    async def discover_workers(self) -> None:
        """Refresh the list of Dask workers. Raises BadInput if a new one cannot make this run's calls."""
        try:
            request = self._client.nthreads()  # type: ignore[no-untyped-call]
            thread_counts: dict[str, int] = await asyncio.wait_for(request, _RESPONSE_TIMEOUT_S)
            identities = {}
            if new_addresses := [address for address in thread_counts if address not in self._thread_counts]:
                identities = await self._client.run(
                    cluster_relay.get_identity, workers=new_addresses, on_error="return"
                )
        except Exception as error:  # Dask's exceptions have no common base class
            raise RigError(f"the connection to the cluster's scheduler was lost: {error!r}") from None
        for address, identity in identities.items():
            if isinstance(identity, OSError):
                del thread_counts[address]
            else:
                self._validate_worker(address, identity)
        self._thread_counts = thread_counts

    async def start_worker(self) -> WorkerClient:
        """Start a call worker on the least loaded Dask worker that has a free thread."""
        async with self._start_lock:
            if any(worker.is_lost for worker in self.remote_workers):
                await self.discover_workers()
            in_use = [worker.address for worker in self.remote_workers if not worker.is_lost]
            available = [
                address for address, count in self._thread_counts.items() if in_use.count(address) < count
            ]
            if not available:
                raise RigError("the cluster has no Dask worker with a free thread. Start more workers.")
            self.remote_workers.append(worker := RemoteWorker(self._client, min(available, key=in_use.count)))
        return worker

    def _validate_worker(self, address: str, identity: tuple[str, str] | Exception) -> None:
        local_version, local_hostname = cluster_relay.get_identity()
        fix = f"Install it there: pip install 'voicerig[cluster]=={local_version}'"
        if isinstance(identity, Exception):
            raise BadInput(f"the worker {address} cannot load the rig ({identity!r:.200}). {fix}")
        version, hostname = identity
        if version != local_version:
            raise BadInput(f"the worker {address} has voicerig {version}, and not {local_version}. {fix}")
        if hostname != local_hostname and is_loopback(host := self._agent_origin.host):
            raise BadInput(
                f"the worker {address} is on another machine, where {host} is not your agent. "
                "Give --agent a URL that the workers can reach."
            )


class RemoteWorker(WorkerClient):
    def __init__(self, client: Client, address: str) -> None:
        super().__init__()
        self.address = address
        self._client, self._relay_id = client, uuid4().hex
        self._socket, self._relay_socket = socket.socketpair()
        self._relay_task = asyncio.create_task(self._relay_bytes())

    @property
    def is_lost(self) -> bool:
        return self._relay_task.done()

    async def aclose(self) -> None:
        self._relay_task.cancel()
        await asyncio.wait([self._relay_task, *filter(None, [self._serve_task])])
        self._socket.close()
        with suppress(Exception):  # the process then ends when its lease expires
            await asyncio.wait_for(self._run_remotely(cluster_relay.stop_relay), _STOP_TIMEOUT_S)

    def _restart_process(self) -> None:
        raise RigError(self._describe_disconnect())

    def _describe_disconnect(self) -> str:
        return f"the cluster's worker {self.address} was lost, and this call with it."

    async def _relay_bytes(self) -> None:
        """Close the socket on any exit, which fails every running job."""
        loop = asyncio.get_running_loop()

        async def forward_requests() -> None:
            while data := await loop.sock_recv(self._relay_socket, MAX_READ_BYTES):
                await self._run_remotely(cluster_relay.send_bytes, data)

        with self._relay_socket, suppress(Exception):
            self._relay_socket.setblocking(False)
            await self._run_remotely(cluster_relay.start_relay)
            async with asyncio.TaskGroup() as tasks:
                forward_task = tasks.create_task(forward_requests())
                while (data := await self._run_remotely(cluster_relay.receive_bytes)) != b"":
                    await loop.sock_sendall(self._relay_socket, data or b"")
                forward_task.cancel()

    async def _run_remotely[*Args, R](
        self, function: Callable[[str, *Args], Awaitable[R]], *args: *Args
    ) -> R:
        request = self._client.run(function, self._relay_id, *args, workers=[self.address])
        results: dict[str, R] = await asyncio.wait_for(request, _RESPONSE_TIMEOUT_S)
        return results[self.address]
