"""A transport built on stock aiortc, so that only the media path differs in bench_peers.py.

For a fair comparison it uses the rig's pacer and pause trimming, gets audio already at 48 kHz, and has its
fixed delays subtracted from its measurements.
"""

import asyncio
from contextlib import suppress
from fractions import Fraction

import aioice.ice
import av
from aiortc import (
    MediaStreamTrack,
    RTCBundlePolicy,
    RTCConfiguration,
    RTCPeerConnection,
    RTCSessionDescription,
)
from aiortc.mediastreams import MediaStreamError

from rig.audio.codecs import Pcm16
from rig.clock import now_ms
from rig.wire.dialect import from_json, to_json
from rig.wire.events import Audio
from rig.wire.rtp import PauseTrimmer
from rig.wire.transport import Line
from rig.wire.webrtc.transports import SmallWebRtc, post_signalling

FIXED_DELAY_MS = 80 + 2 * 6.5
"""Four packets of jitter buffer, plus the Opus encoder delay in each direction."""
OPUS_RATE, PLAYOUT_RATE = 48_000, 16_000


class CallerTrack(MediaStreamTrack):
    kind = "audio"

    def __init__(self):
        super().__init__()
        self.frames, self.samples = asyncio.Queue(), 0

    async def recv(self):
        pcm = await self.frames.get()
        frame = av.AudioFrame(format="s16", layout="mono", samples=len(pcm) // 2)
        frame.planes[0].update(pcm)
        frame.sample_rate, frame.pts, frame.time_base = OPUS_RATE, self.samples, Fraction(1, OPUS_RATE)
        self.samples += frame.samples
        return frame


class StockConnection(Line):
    def __init__(self):
        self.peer = RTCPeerConnection(RTCConfiguration([], bundlePolicy=RTCBundlePolicy.MAX_BUNDLE))
        self.caller_track = CallerTrack()
        self.peer.addTrack(self.caller_track)
        self.peer.createDataChannel("chat")

    async def open(self, dial):
        await self.peer.setLocalDescription()
        body = {"sdp": self.peer.localDescription.sdp, "type": "offer", "request_data": dial.parameters}
        reply = await post_signalling(dial, "the offer", "application/json", to_json(body))
        await self.peer.setRemoteDescription(RTCSessionDescription(from_json(reply.text)["sdp"], "answer"))
        async with asyncio.timeout(dial.connect_timeout_ms / 1000):
            while self.peer.connectionState != "connected":
                await asyncio.sleep(0.01)

    def start(self, listener):
        self.receive_task = asyncio.create_task(self.receive_audio(listener))

    async def receive_audio(self, listener):
        track, pause_trimmer = self.peer.getReceivers()[0].track, PauseTrimmer()
        resampler = av.AudioResampler("s16", "mono", PLAYOUT_RATE)
        with suppress(MediaStreamError):
            while True:
                frame, at_ms = await track.recv(), now_ms()
                for resampled in resampler.resample(frame):
                    audio = Audio(bytes(resampled.planes[0])[: 2 * resampled.samples], PLAYOUT_RATE)
                    if pause_trimmer.admit_audio(audio, at_ms):
                        listener(audio, at_ms)

    def send_audio(self, frame):
        self.caller_track.frames.put_nowait(frame)

    async def close(self):
        self.receive_task.cancel()
        await self.peer.close()


class Stock(SmallWebRtc):
    def codec(self, dial):
        return Pcm16(OPUS_RATE)

    def warm_up(self, dial):
        SmallWebRtc().warm_up(dial)
        aioice.ice.get_host_addresses = lambda use_ipv4, use_ipv6: ["127.0.0.1"]

    async def connect(self, dial):
        connection = StockConnection()
        await connection.open(dial)
        return connection
