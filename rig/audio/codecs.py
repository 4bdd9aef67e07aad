"""The codec interface, with G.711 and 16-bit linear PCM."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from typing import Literal

import numpy as np
import soundfile
from numpy.typing import NDArray

from rig.audio.clip import Clip

FRAME_MS = 20


class LostFrame(bytes):
    """A silent frame that marks simulated packet loss. A packet transport may skip it."""


class Codec(ABC):
    rate: int

    @abstractmethod
    def encode_frames(self, clip: Clip) -> list[bytes]:
        """Encode `clip` as one payload per 20 ms, padding the last with silence."""

    @abstractmethod
    def decode_frames(self, frames: list[bytes]) -> Clip:
        """Decode `frames` as the remote peer would."""

    def encode_silence(self) -> bytes:
        return self.encode_frames(Clip(np.zeros(1, np.float32), self.rate))[0]

    def split_pcm_frames(self, clip: Clip) -> list[bytes]:
        frame_bytes = self.rate * FRAME_MS // 1000 * 2
        pcm = clip.resample(self.rate).to_pcm16()
        return [
            pcm[start : start + frame_bytes].ljust(frame_bytes, b"\0")
            for start in range(0, len(pcm), frame_bytes)
        ]


class SampleCodec(Codec):
    """Encodes each sample independently, so a payload may have any length."""

    @abstractmethod
    def encode(self, pcm: bytes) -> bytes: ...

    @abstractmethod
    def decode(self, payload: bytes) -> bytes: ...

    def encode_frames(self, clip: Clip) -> list[bytes]:
        return [self.encode(frame) for frame in self.split_pcm_frames(clip)]

    def decode_frames(self, frames: list[bytes]) -> Clip:
        return Clip.from_pcm16(self.decode(b"".join(frames)), self.rate)


@dataclass
class Pcm16(SampleCodec):
    rate: int

    def encode(self, pcm: bytes) -> bytes:
        return pcm

    def decode(self, payload: bytes) -> bytes:
        return payload


@dataclass
class G711(SampleCodec):
    law: Literal["ULAW", "ALAW"]
    rate: int = 8000

    def encode(self, pcm: bytes) -> bytes:
        return _build_encoding_table(self.law).take(np.frombuffer(pcm, "<u2")).tobytes()

    def decode(self, payload: bytes) -> bytes:
        low, high = _build_decoding_tables(self.law)
        pcm = bytearray(2 * len(payload))
        pcm[::2], pcm[1::2] = payload.translate(low), payload.translate(high)
        return bytes(pcm)


MULAW = G711("ULAW")


# Lookup tables are built once with libsndfile, and are fast enough to apply to every frame.
@cache
def _build_encoding_table(law: str) -> NDArray[np.uint8]:
    all_samples = np.arange(1 << 16, dtype=np.uint16).view(np.int16).clip(min=-32767)
    encoded = BytesIO()
    soundfile.write(encoded, all_samples, 8000, format="RAW", subtype=law)
    return np.frombuffer(encoded.getvalue(), np.uint8)


@cache
def _build_decoding_tables(law: str) -> tuple[bytes, bytes]:
    """Return the low-byte and high-byte translation tables, indexed by G.711 code."""
    all_codes = BytesIO(bytes(range(256)))
    table, _ = soundfile.read(
        all_codes, dtype="int16", format="RAW", subtype=law, samplerate=8000, channels=1
    )
    pcm = table.astype("<i2").tobytes()
    return pcm[::2], pcm[1::2]
