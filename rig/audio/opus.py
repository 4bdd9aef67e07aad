"""Opus at 16 kHz mono, through the libopus that PyAV bundles.

PyAV's decoder outputs only 48 kHz and has no packet loss concealment.
"""

import ctypes
from ctypes import c_char_p, c_int, c_void_p
from dataclasses import dataclass
from functools import cache

import numpy as np

from rig.audio.clip import Clip
from rig.audio.codecs import FRAME_MS, Codec
from rig.errors import RigError

RATE = 16_000
DELAY_MS = 6.5
"""The algorithmic delay of a default encoder and decoder pair."""

_FRAME_SAMPLES = RATE * FRAME_MS // 1000
_MAX_PACKET_SAMPLES = RATE * 120 // 1000
_MIN_PACKET_SAMPLES = RATE // 400
_MAX_PACKET_BYTES = 1000
_BITS_PER_S = 32_000
_APPLICATION_VOIP = 2048
_SET_BITRATE = 4002


@dataclass
class Opus(Codec):
    """Compensates for the codec delay: frame n decodes to the nth 20 ms of the clip, as in G.711."""

    rate: int = RATE

    def encode_frames(self, clip: Clip) -> list[bytes]:
        # Padding extends the encoder delay to one full packet, which is then dropped.
        padding_samples = round((FRAME_MS - DELAY_MS) * RATE / 1000)
        pcm = b"".join(
            [
                bytes(2 * padding_samples),
                *self.split_pcm_frames(clip),
                bytes(2 * (_FRAME_SAMPLES - padding_samples)),
            ]
        )
        return _encode_packets(pcm)[1:]

    def decode_frames(self, frames: list[bytes]) -> Clip:
        return Clip.from_pcm16(b"".join(map(OpusDecoder().decode, frames)), RATE)

    def encode_silence(self) -> bytes:
        return _encode_silent_packet()


class OpusDecoder:
    """Decodes the packets of one stream, in order."""

    def __init__(self) -> None:
        self._library = _load_libopus()
        self._state = ctypes.create_string_buffer(self._library.opus_decoder_get_size(1))
        self._pcm = ctypes.create_string_buffer(2 * _MAX_PACKET_SAMPLES)
        self._library.opus_decoder_init(self._state, RATE, 1)

    def decode(self, payload: bytes) -> bytes:
        """Raises ValueError if `payload` is not an Opus packet."""
        return self._decode_packet(payload, _MAX_PACKET_SAMPLES) if payload else b""

    def conceal_loss(self, sample_count: int) -> bytes:
        """Return `sample_count` samples of packet loss concealment."""
        concealed_count = min(sample_count - sample_count % _MIN_PACKET_SAMPLES, _MAX_PACKET_SAMPLES)
        return (self._decode_packet(b"", concealed_count) if concealed_count else b"").ljust(
            2 * sample_count, b"\0"
        )

    def _decode_packet(self, payload: bytes, max_samples: int) -> bytes:
        sample_count = self._library.opus_decode(
            self._state, payload, len(payload), self._pcm, max_samples, 0
        )
        if sample_count < 0:
            raise ValueError("it is not Opus")
        return ctypes.string_at(self._pcm, 2 * sample_count)


def _encode_packets(pcm: bytes) -> list[bytes]:
    library = _load_libopus()
    state = ctypes.create_string_buffer(library.opus_encoder_get_size(1))
    library.opus_encoder_init(state, RATE, 1, _APPLICATION_VOIP)
    library.opus_encoder_ctl(state, _SET_BITRATE, c_int(_BITS_PER_S))
    packet, packets = ctypes.create_string_buffer(_MAX_PACKET_BYTES), []
    for start in range(0, len(pcm), 2 * _FRAME_SAMPLES):
        size = library.opus_encode(
            state, pcm[start : start + 2 * _FRAME_SAMPLES], _FRAME_SAMPLES, packet, _MAX_PACKET_BYTES
        )
        packets.append(ctypes.string_at(packet, size))
    return packets


@cache
def _encode_silent_packet() -> bytes:
    return Opus().encode_frames(Clip(np.zeros(1, np.float32), RATE))[0]


@cache
def _load_libopus() -> ctypes.CDLL:
    import av._core

    # Symbol lookup covers a library's dependencies, whatever file names the wheel gave them.
    library = ctypes.CDLL(av._core.__file__)
    if not hasattr(library, "opus_decode"):
        raise RigError("this build of PyAV has no libopus. Install av from PyPI, or set `agent.codec: pcmu`.")
    library.opus_decoder_init.argtypes = [c_void_p, c_int, c_int]
    library.opus_decode.argtypes = [c_void_p, c_char_p, c_int, c_void_p, c_int, c_int]
    library.opus_encoder_init.argtypes = [c_void_p, c_int, c_int, c_int]
    library.opus_encoder_ctl.argtypes = [c_void_p, c_int]  # the rest are variadic
    library.opus_encode.argtypes = [c_void_p, c_char_p, c_int, c_void_p, c_int]
    return library
