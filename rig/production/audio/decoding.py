"""Decodes a call's audio files to two channels with the caller first. Also has window and span helpers."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import soxr

from rig.audio.clip import SILENCE_POWER, Samples, Span, downmix_channels, sum_durations_ms
from rig.audio.files import check_rate, find_understated_size_offset, open_stereo_flac
from rig.errors import BadInput
from rig.speech.segmentation import PAUSE_MS

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer


MAX_HOURS = 12
NARROW_RATE, WIDE_RATE = 8000, 16000

# Allowlist of containers: a renamed playlist would make FFmpeg open other files and URLs.
_FORMATS = "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,au,caf,amr,asf,nistsphere,gsm"
_MIN_GAP_S = 0.05
_BLOCK_S = 10


class AudioSource:
    """One audio stream of a file."""

    def __init__(self, path: Path, index: int = 0) -> None:
        self.path, self._index = path, index
        self.is_damaged = False
        """Whether any packet failed to decode."""
        with _open_container(path) as container:
            self.stream_count = len(container.streams.audio)
            if not self.stream_count or not (codec := container.streams.audio[index].cctx):
                raise BadInput(f"{path} holds no audio that can be decoded. Save it as WAV or FLAC.")
            self.rate, self.channel_count = codec.sample_rate, codec.channels
            self._is_float = codec.name.startswith("pcm_f")
        if not self.rate or not self.channel_count:
            raise BadInput(f"{path} holds no audio. Export the recording again.")
        check_rate(path, self.rate)

    def read_blocks(self, rate: int) -> Iterator[Samples]:
        """Yield arrays of shape (samples, channels), resampled to `rate`."""
        resampler = soxr.ResampleStream(self.rate, rate, self.channel_count)
        for block in self._decode_blocks():
            if self._is_float and np.count_nonzero(np.abs(block) > 1) > np.count_nonzero(block) / 3:
                cause = "has float samples far beyond 1, which is full scale"
                raise BadInput(f"{self.path} {cause}. Scale them down, or save it with 16 bits.")
            yield resampler.resample_chunk(np.nan_to_num(block, posinf=0, neginf=0))
        yield resampler.resample_chunk(np.zeros((0, self.channel_count), np.float32), last=True)

    def _decode_blocks(self) -> Iterator[Samples]:
        import av

        as_floats = av.AudioResampler("flt", frame_size=_BLOCK_S * self.rate)
        for frame in self._fill_gaps():
            for block in as_floats.resample(frame):
                yield np.asarray(block.to_ndarray(), np.float32).reshape(-1, self.channel_count)

    def _fill_gaps(self) -> Iterator[AudioFrame | None]:
        """Insert silence for Opus DTX gaps and damaged packets, so that later audio keeps its timestamps."""
        import av

        sample_count = 0
        for frame in self._decode_frames():
            if (frame.rate, frame.layout.nb_channels) != (self.rate, self.channel_count):
                raise BadInput(f"{self.path} changes its rate or channels part way. Save it as WAV or FLAC.")
            frame_offset = round((frame.time or 0) * self.rate)
            if max(frame_offset, sample_count) > MAX_HOURS * 3600 * self.rate:
                raise BadInput(f"{self.path} is longer than {MAX_HOURS} hours. Cut it into its calls.")
            while frame_offset - sample_count > _MIN_GAP_S * self.rate or (
                sample_count and frame_offset - sample_count > frame.samples // 2
            ):
                gap = av.AudioFrame(
                    frame.format, frame.layout, min(frame_offset - sample_count, _BLOCK_S * self.rate)
                )
                gap.rate = self.rate
                for plane in gap.planes:
                    plane.update(bytes(plane.buffer_size))
                sample_count += gap.samples
                yield gap
            frame.pts = None
            sample_count += frame.samples
            yield frame
        yield None

    def _decode_frames(self) -> Iterator[AudioFrame]:
        import av

        with _open_container(self.path) as container:
            for packet in container.demux(container.streams.audio[self._index]):
                try:
                    yield from packet.decode()
                except av.InvalidDataError:
                    self.is_damaged = True


@contextmanager
def _open_container(path: Path) -> Iterator[InputContainer]:
    import av

    try:
        with path.open("rb") as file:
            options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
            if not path.stat().st_size:
                raise BadInput(f"{path} is empty. Export the recording again.")
            if find_understated_size_offset(file):
                options["ignore_length"] = "1"
            with av.open(file, "r", container_options=options) as container:
                yield container
    except av.FFmpegError as error:
        raise BadInput(
            f"cannot read {path} as audio: {error.strerror}. Save it as WAV, FLAC, MP3, Ogg, M4A or WebM."
        ) from error
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from error


WINDOW_MS = 120_000
_MARGIN_MS = 10_000


class Window(NamedTuple):
    core: Span
    """The interval whose results come from this window."""
    padded: Span
    """`core` with a margin of context on each side."""

    def to_core_spans(self, spans: Iterable[Span]) -> list[Span]:
        """Convert window-relative spans to recording time, and clip them to `core`."""
        return clip_spans(shift_spans(spans, self.padded.start_ms), self.core)


def split_windows(duration_ms: int) -> list[Window]:
    count = -(-duration_ms // WINDOW_MS)
    parts = (Span(duration_ms * index // count, duration_ms * (index + 1) // count) for index in range(count))
    return [
        Window(core, Span(max(0, core.start_ms - _MARGIN_MS), core.end_ms + _MARGIN_MS)) for core in parts
    ]


def shift_spans(spans: Iterable[Span], by_ms: int) -> list[Span]:
    return [Span(start_ms + by_ms, end_ms + by_ms) for start_ms, end_ms in spans]


def find_overlapping(spans: Sequence[Span], start_ms: int, end_ms: int) -> Sequence[Span]:
    first = bisect_right(spans, start_ms, key=lambda span: span.end_ms)
    return spans[first : bisect_left(spans, end_ms, key=lambda span: span.start_ms)]


def clip_spans(spans: Sequence[Span], limits: tuple[int, int]) -> list[Span]:
    """Return the spans that overlap `limits`, clipped to it."""
    return [
        Span(max(start, limits[0]), min(end, limits[1])) for start, end in find_overlapping(spans, *limits)
    ]


def compute_coverage(spans: Sequence[Span], covering: Sequence[Span]) -> float:
    return sum(sum_durations_ms(clip_spans(covering, span)) for span in spans) / max(
        1, sum_durations_ms(spans)
    )


def merge_spans(spans: Iterable[Span], gap_ms: int = PAUSE_MS) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start_ms - merged[-1].end_ms <= gap_ms:
            merged[-1] = Span(merged[-1].start_ms, max(merged[-1].end_ms, span.end_ms))
        else:
            merged.append(span)
    return merged


_MIX_CORRELATION = 0.98
"""Above this correlation, two channels are one mono mix, even after lossy coding."""
_LENGTH_TOLERANCE_MS = 500


@dataclass
class ChannelInfo:
    duration_ms: int
    is_mix: bool
    """Both channels contain the same signal."""
    silent: list[bool]
    notes: list[str]


def write_two_channels(paths: Sequence[Path], caller_channel: int, flac: Path) -> ChannelInfo:
    """`paths` is one file with both speakers, or the caller's file and the agent's file."""
    sources = _open_sources(paths, caller_channel)
    rate = NARROW_RATE if max(source.rate for source in sources) <= NARROW_RATE else WIDE_RATE
    lengths = [0, 0]
    if len(sources) == 2:
        blocks = _zip_channels([source.read_blocks(rate) for source in sources], lengths)
    else:
        order = [caller_channel, 1 - caller_channel] if sources[0].channel_count == 2 else [0, 0]
        blocks = (block[:, order] for block in sources[0].read_blocks(rate))
    products, loudest = np.zeros((2, 2)), np.zeros(2)
    with open_stereo_flac(flac, rate) as file:
        for block in filter(len, blocks):
            block = block.clip(-1, 1)
            file.write(block)
            centred = block - block.mean(axis=0, dtype=np.float64)
            products += np.einsum("ni,nj->ij", centred, centred)
            loudest = np.maximum(loudest, centred.var(axis=0))
        duration_ms = file.frames * 1000 // rate
    names = " and ".join(map(str, paths))
    if not duration_ms:
        raise BadInput(f"there is no audio in {names}, only a header. Export the recording again.")
    if loudest.max() <= SILENCE_POWER:
        raise BadInput(f"there is only silence in {names}. Check that the call was recorded.")
    notes = [
        f"part of {source.path.name} is damaged and was left out" for source in sources if source.is_damaged
    ]
    if (difference_ms := abs(lengths[0] - lengths[1]) * 1000 // rate) > _LENGTH_TOLERANCE_MS:
        notes.append(
            f"the two sides differ in length by {difference_ms} ms; they were taken to start together, "
            "and if they did not, every latency is off by that much"
        )
    is_mix = abs(products[0, 1]) > _MIX_CORRELATION * np.sqrt(products[0, 0] * products[1, 1])
    return ChannelInfo(duration_ms, bool(is_mix), (loudest <= SILENCE_POWER).tolist(), notes)


def _open_sources(paths: Sequence[Path], caller_channel: int) -> list[AudioSource]:
    if caller_channel not in (0, 1):
        raise BadInput(f"there is no channel {caller_channel}. The caller's is 0 (left) or 1 (right).")
    sources = [AudioSource(path) for path in paths]
    first = sources[0]
    if len(sources) == 1 and first.stream_count == 2:
        return [AudioSource(first.path, caller_channel), AudioSource(first.path, 1 - caller_channel)]
    if len(sources) == 1 and (count := max(first.stream_count, first.channel_count)) > 2:
        raise BadInput(f"{first.path} has {count} channels. Export only the caller's and the agent's.")
    return sources


def _zip_channels(streams: list[Iterator[Samples]], lengths: list[int]) -> Iterator[Samples]:
    """Pad the shorter stream with silence. `lengths` receives each stream's unpadded sample count."""
    buffers = [np.zeros(0, np.float32) for _ in streams]
    while True:
        for side, stream in enumerate(streams):
            while not len(buffers[side]) and (block := next(stream, None)) is not None:
                buffers[side] = downmix_channels(block)
                lengths[side] += len(block)
        if not (size := min(filter(None, map(len, buffers)), default=0)):
            return
        yield np.column_stack(
            [buffer[:size] if len(buffer) else np.zeros(size, np.float32) for buffer in buffers]
        )
        buffers = [buffer[size:] for buffer in buffers]
