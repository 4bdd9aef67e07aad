"""Atomic file writes, and private data and scratch directories.

Neither a full disk nor a kill leaves a partial file under its final name. Directories that hold callers' data
are closed to other users, and temporary ones are removed after a crash.
"""

import fcntl
import os
import shutil
import stat
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from uuid import uuid4

_MAX_STEM_BYTES = 200


@contextmanager
def replace_atomically(path: Path, mode: int | None = None) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `path` if the block succeeds.

    A symlink is followed. `mode` defaults to that of the replaced file. The temporary name is hidden and
    keeps the stem and the suffix, so that format detection and `rig forget` still recognize it.
    """
    target = Path(os.path.realpath(path))
    stem = os.fsdecode(os.fsencode(target.stem)[:_MAX_STEM_BYTES])
    temporary_path = target.with_name(f".{stem}.{uuid4().hex[:12]}.part{target.suffix[:16]}")
    if mode is None and target.is_file():
        mode = target.stat().st_mode
    try:
        if mode is not None:
            temporary_path.touch(0o600, exist_ok=False)
        yield temporary_path
        if temporary_path.is_file():
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
        if mode is not None:
            temporary_path.chmod(mode & 0o777)
        temporary_path.replace(target)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path, ignore_errors=True)
        elif temporary_path.exists():
            temporary_path.unlink()


def write_atomically(path: Path, content: bytes, mode: int | None = None) -> None:
    with replace_atomically(path, mode) as temporary_path:
        temporary_path.write_bytes(content)


_GITIGNORE = b"*\n"
_SCRATCH = "scratch"
_SCRATCH_PREFIX = "rig-"
_LOCK = ".lock"
REPLAY_CACHE_DIRECTORY = "replays"
"""Analyzed recordings, within the data directory. It can be deleted at any time."""
_DATA_DIRECTORY_ENTRIES = {"answers", "replays", "reports", "runs", "waiting", "watch", _SCRATCH}


def create_private_directory(path: Path) -> None:
    """Create it with mode 0700, or set that mode if other users have access. Raises OSError.

    A mode that gives access to the group alone is kept, since that is how a team shares the directory.
    """
    path.mkdir(0o700, parents=True, exist_ok=True)
    status = path.stat()
    if status.st_mode & stat.S_IRWXO and status.st_uid == os.geteuid():
        with suppress(OSError):  # some mounted file systems have no modes
            path.chmod(0o700)


def prepare_data_directory(data_directory: Path) -> None:
    """Create RIG_HOME, or restrict one that is the rig's alone. Raises OSError."""
    if not data_directory.exists():
        create_private_directory(data_directory)
        write_atomically(data_directory / ".gitignore", _GITIGNORE)
    elif _is_dedicated_directory(data_directory):
        create_private_directory(data_directory)


def _is_dedicated_directory(data_directory: Path) -> bool:
    """A directory with other uses, such as the project's own or /tmp, must keep its mode."""
    with suppress(OSError):
        if (data_directory / ".gitignore").read_bytes() == _GITIGNORE:
            return True
    return not data_directory.stat().st_mode & stat.S_ISVTX and all(
        path.name in _DATA_DIRECTORY_ENTRIES or path.name.startswith("rig.db")
        for path in data_directory.iterdir()
    )


@contextmanager
def create_scratch_directory(data_directory: Path) -> Iterator[Path]:
    """A private temporary directory for unredacted audio. Raises OSError.

    A watchdog process removes it when this process ends, even by SIGKILL. If the watchdog is killed too,
    `remove_stale_scratch` does.
    """
    parent = data_directory / _SCRATCH
    parent.mkdir(0o700, exist_ok=True)
    with ExitStack() as stack:
        with _lock_directory(parent):
            directory = Path(mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent))
            stack.enter_context(_lock_directory(directory))
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        watchdog = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r line; rm -rf -- "$1"', "rig-scratch", directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        stack.callback(watchdog.communicate, b"\n")
        yield directory


def remove_stale_scratch(data_directory: Path) -> None:
    """Remove the scratch directories whose processes have ended."""
    if not any((parent := data_directory / _SCRATCH).glob(f"{_SCRATCH_PREFIX}*")):
        return
    with suppress(OSError), _lock_directory(parent):
        for directory in parent.glob(f"{_SCRATCH_PREFIX}*"):
            with suppress(OSError), _lock_directory(directory, blocking=False):
                shutil.rmtree(directory)


@contextmanager
def _lock_directory(directory: Path, *, blocking: bool = True) -> Iterator[None]:
    with (directory / _LOCK).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
        yield
