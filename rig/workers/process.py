"""Local worker processes: starting and restarting them, their CPU budget and their scheduling priority."""

import asyncio
import gc
import logging
import os
import resource
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

from rig.workers.rpc import WorkerClient, get_job_name, serve_jobs

log = logging.getLogger(__name__)

HIGH_CONCURRENCY = 20
"""From this many concurrent calls, other processes on the same core cause scheduling lag in a call worker."""
EXIT_TIMEOUT_S = 3
_BACKGROUND_NICENESS = 10
_MAX_OPEN_FILES = 10_240
# Without huge pages, a growing call capture causes a page fault about every 250 ms.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def count_usable_cores() -> int:
    """Count the cores within this process's CPU affinity and its container's quota."""
    import loky

    return int(loky.cpu_count())


def count_spare_cores(call_worker_count: int) -> int:
    """Count the cores for low-priority work.

    Under a CPU quota, priority does not protect the call workers: exhausting the quota throttles them too.
    """
    core_count = count_usable_cores()
    has_quota = sys.platform == "linux" and core_count < len(os.sched_getaffinity(0))
    return max(1, core_count - call_worker_count) if has_quota else core_count


def lower_priority(
    idle_only: bool = False, process_id: int | None = None, increment: int = _BACKGROUND_NICENESS
) -> None:
    """Permanently lower the priority of a process, by default this one. `idle_only` selects SCHED_IDLE."""
    process_id = process_id or os.getpid()
    niceness = os.getpriority(os.PRIO_PROCESS, 0) + increment
    # On Linux, priority is per thread.
    thread_ids = [int(path.name) for path in Path(f"/proc/{process_id}/task").glob("*")]
    for thread_id in thread_ids or [process_id]:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, thread_id, niceness)
            if idle_only and sys.platform == "linux":
                os.sched_setscheduler(thread_id, os.SCHED_IDLE, os.sched_param(0))


class Worker(WorkerClient):
    """A process on this machine. It starts immediately, and restarts at the next job if it has exited."""

    def __init__(self, name: str, initializer: Callable[[], object]) -> None:
        """`name` appears in error messages. `initializer` runs in the process before its first job."""
        super().__init__()
        self._name, self._initializer = name, initializer
        self._is_idle_only: bool | None = None
        """None while the process has normal priority."""
        self._process, self._socket = spawn_worker(initializer)
        log.info("Started the %s worker (pid %d)", name, self._process.pid)

    def lower_priority(self, *, idle_only: bool) -> None:
        self._is_idle_only = idle_only
        lower_priority(idle_only, self._process.pid)

    async def aclose(self) -> None:
        try:
            if self._serve_task:
                self._channel.close()
                await self._serve_task
                with suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(self._process.wait, EXIT_TIMEOUT_S)
        finally:
            self._socket.close()
            self._process.kill()
            self._process.wait()

    def _restart_process(self) -> None:
        self._process.kill()
        exit_code = self._process.wait()
        log.warning(
            "Restarting the %s worker: pid %d exited with code %d", self._name, self._process.pid, exit_code
        )
        self._process, self._socket = spawn_worker(self._initializer)
        if self._is_idle_only is not None:
            self.lower_priority(idle_only=self._is_idle_only)

    def _describe_disconnect(self) -> str:
        return f"the {self._name} worker (pid {self._process.pid}) exited. Check available memory."


def spawn_worker(initializer: Callable[[], object]) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start a process that serves jobs on the returned socket, and exits when that socket closes."""
    parent_socket, child_socket = socket.socketpair()
    with child_socket:
        process = subprocess.Popen(
            # -P stops a user's file in the working directory from shadowing a module.
            [sys.executable, "-P", "-m", __name__, str(child_socket.fileno()), get_job_name(initializer)],
            env={**_ENVIRONMENT, **os.environ},
            pass_fds=[child_socket.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            process_group=0,  # the runner handles Ctrl-C
        )
    return process, parent_socket


def main(socket_descriptor: str, initializer_name: str) -> None:
    import uvloop

    gc.disable()  # imports leave little garbage, and collection would take a tenth of their time
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(_MAX_OPEN_FILES, hard_limit % 2**64), hard_limit))
    resolve_name(initializer_name)()
    gc.freeze()  # otherwise each full collection traverses every module while calls wait
    gc.enable()
    uvloop.run(serve_jobs(socket.socket(fileno=int(socket_descriptor))))
    os._exit(0)  # skips the slow unloading of the models


if __name__ == "__main__":
    main(*sys.argv[1:])
