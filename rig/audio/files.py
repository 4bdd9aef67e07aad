"""Reading users' audio files, and writing recordings."""

import mmap
import os
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile

from rig.audio.clip import Clip, Samples, downmix_channels
from rig.errors import BadInput

MAX_CLIP_S = 600
MIN_RATE, MAX_RATE = 4000, 384_000

_BLOCK_SAMPLES = 2**20
_CHUNK = struct.Struct("<4sI")
_MAX_CHUNKS = 100
_MIN_TRAILING_BYTES = 1024
"""Fewer trailing bytes than this after the data chunk are padding or a short tag."""


@dataclass(frozen=True)
class StoredTrack:
    """One channel of an open file, read on demand because it may not fit in memory."""

    file: soundfile.SoundFile
    channel: int

    @property
    def rate(self) -> int:
        return int(self.file.samplerate)

    def slice_ms(self, start_ms: float, end_ms: float) -> Clip:
        start, end = (
            min(max(0, round(ms * self.rate / 1000)), self.file.frames) for ms in (start_ms, end_ms)
        )
        if end <= start:
            return Clip(np.zeros(0, np.float32), self.rate)
        self.file.seek(start)
        return Clip(self.file.read(end - start, "float32", always_2d=True)[:, self.channel].copy(), self.rate)


def read_mono(path: Path) -> Clip:
    """Read a WAV, FLAC, MP3 or Ogg file of any bit depth, downmixed to mono."""
    try:
        with _open_with_corrected_size(path) as stream, soundfile.SoundFile(stream) as file:
            check_rate(path, rate := file.samplerate)
            if file.frames == sys.maxsize:
                raise BadInput(f"{path} was streamed, and its header gives no duration. Save it as WAV.")
            if file.frames > MAX_CLIP_S * rate:
                raise BadInput(f"{path} is longer than {MAX_CLIP_S // 60} minutes. Trim it to one turn.")
            blocks = list(_read_downmixed_blocks(file))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}. Paths are relative to the suite.") from error
    except soundfile.LibsndfileError as error:
        raise BadInput(
            f"cannot read {path}: {error.error_string} Save it as WAV, FLAC, MP3 or Ogg."
        ) from error
    if not blocks:
        raise BadInput(f"{path} contains no audio. Record it again.")
    mixed = np.concatenate(blocks)
    return Clip(mixed / max(1.0, float(np.abs(mixed).max())), rate)


def check_rate(path: Path, rate: int) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        rates = f"{MIN_RATE:,} to {MAX_RATE:,} Hz"
        raise BadInput(f"{path} has an unsupported sample rate of {rate:,} Hz. Save it at {rates}.")


def find_understated_size_offset(wav: BinaryIO) -> int | None:
    """Return the byte offset of a WAV file's data size field if it understates the audio, else None.

    A recorder that streams or crashes never updates that field.
    """
    descriptor, offset = wav.fileno(), 12
    size = os.fstat(descriptor).st_size
    for _ in range(_MAX_CHUNKS if os.pread(descriptor, 4, 0) == b"RIFF" else 0):
        if offset + _CHUNK.size + _MIN_TRAILING_BYTES > size:
            break
        name, length = _CHUNK.unpack(os.pread(descriptor, _CHUNK.size, offset))
        end = offset + _CHUNK.size + length + length % 2
        if name == b"data":
            remaining_bytes = size - end
            is_short = remaining_bytes > _MIN_TRAILING_BYTES and not _is_tag(
                os.pread(descriptor, _CHUNK.size, end), remaining_bytes
            )
            return offset + 4 if is_short else None
        offset = end
    return None


def _is_tag(header: bytes, remaining_bytes: int) -> bool:
    name, length = _CHUNK.unpack(header)
    return bool(name.startswith(b"ID3") or (re.fullmatch(rb"[\w ]{4}", name) and length <= remaining_bytes))


@contextmanager
def _open_with_corrected_size(path: Path) -> Iterator[BinaryIO | mmap.mmap]:
    with path.open("rb") as file:
        if not (size := path.stat().st_size):
            raise BadInput(f"{path} is empty. Record it again.")
        if (offset := find_understated_size_offset(file)) is None:
            yield file
        else:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as copy:
                struct.pack_into("<I", copy, offset, min(size - offset - 4, 2**32 - 1) & ~1)
                yield copy


def _read_downmixed_blocks(file: soundfile.SoundFile) -> Iterator[Samples]:
    """Downmix block by block, so that memory use does not grow with the channel count."""
    # soundfile seeks after each block, which can change a lossy decoder's output.
    frames = file.frames if file.format in ("MP3", "OGG") else _BLOCK_SAMPLES // file.channels
    while len(block := file.read(frames, dtype="float32", always_2d=True)):
        yield downmix_channels(np.nan_to_num(block, posinf=0, neginf=0).clip(-(2**31), 2**31))


def open_stereo_flac(path: Path, rate: int) -> soundfile.SoundFile:
    """Open a stereo FLAC file for incremental writing."""
    return soundfile.SoundFile(path, "w", rate, 2, "PCM_16", format="FLAC")


def encode_stereo_flac(first: Clip, second: Clip) -> bytes:
    rate = max(first.rate, second.rate)
    tracks = [np.frombuffer(clip.resample(rate).to_pcm16(), "<i2") for clip in (first, second)]
    channels = np.zeros((max(1, *map(len, tracks)), 2), np.int16)
    for index, track in enumerate(tracks):
        channels[: len(track), index] = track
    flac = BytesIO()
    soundfile.write(flac, channels, rate, format="FLAC", subtype="PCM_16")
    return flac.getvalue()
