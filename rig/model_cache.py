"""The on-disk cache of models and synthesized speech, and downloads from the Hugging Face hub.

The hub client is imported only on a cache miss.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import platformdirs

from rig.errors import RigError
from rig.files import replace_atomically

SPEECH_DIRECTORY = "speech"
_CLOCK_TOLERANCE_S = 2
"""Some file systems round modification times down."""


def get_cache_directory() -> Path:
    return Path(os.environ.get("RIG_CACHE") or platformdirs.user_cache_dir("voicerig")).expanduser()


def get_or_create_entry(entry: str, create: Callable[[Path], object]) -> Path:
    """Return the path of a cached file or directory. On a miss, `create` writes it to a temporary path.

    Creation is atomic, and a file lock ensures that only one thread or process performs it.
    """
    path = get_cache_directory() / entry
    if path.exists():
        return path

    from filelock import FileLock

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                with replace_atomically(path) as temporary_path:
                    create(temporary_path)
    except OSError as error:
        raise RigError(
            f"Could not write {path}: {error}. Free disk space, or set RIG_CACHE to a writable directory."
        ) from error
    return path


def remove_cached_speech(since: datetime) -> None:
    """Remove the speech that was synthesized at or after `since`. Raises OSError.

    An entry is named by a hash of its text after noise, its voice and its speed, so the entries of one
    caller cannot be listed. The others are synthesized again when they are next needed.
    """
    for path in (get_cache_directory() / SPEECH_DIRECTORY).rglob("*.wav"):
        with suppress(FileNotFoundError):
            if path.stat().st_mtime >= since.timestamp() - _CLOCK_TOLERANCE_S:
                path.unlink()


# The hub client reads this variable once, on first import.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

MAX_TIMEOUT_S = 600


@contextmanager
def translate_download_errors(description: str) -> Iterator[None]:
    from huggingface_hub import constants

    # These come from the environment and override the client's arguments. A very large value overflows
    # the timeout of select().
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_S)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_S)
    try:
        yield
    except Exception as error:  # the client's errors and those of its HTTP libraries share no base
        cause = " ".join(str(error).split()) or type(error).__name__
        raise RigError(
            f"Could not download {description}: {cause:.300}\n"
            "Check the name, and that this machine reaches huggingface.co (HF_ENDPOINT names a mirror). "
            "Or copy the RIG_CACHE directory from a machine that has it, or give the path of a local model."
        ) from error


def download_file(repo: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    with translate_download_errors(f"{name} from {repo}"):
        return Path(hf_hub_download(repo, name))


def download_files(repo: str, patterns: list[str]) -> Path:
    """Return a directory with the files of `repo` that match `patterns`."""
    from huggingface_hub import snapshot_download

    with translate_download_errors(repo):
        return Path(snapshot_download(repo, allow_patterns=patterns))
