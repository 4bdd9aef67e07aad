"""A stock aiortc agent on loopback, in the test's own event loop, and a caller for it."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from fractions import Fraction

import av
import numpy as np
from aiortc import (
    MediaStreamTrack,
    RTCBundlePolicy,
    RTCConfiguration,
    RTCPeerConnection,
    RTCSessionDescription,
)
from aiortc.mediastreams import MediaStreamError

from rig.audio.clip import Clip
from rig.wire.events import Audio
from rig.wire.transport import Dial
from tests.support.servers import serve_http as http_server

AGENT_HZ, CALLER_HZ = 440, 700


def generate_tone(hz, rate, ms):
    return Clip((0.3 * np.sin(2 * np.pi * hz * np.arange(rate * ms // 1000) / rate)).astype(np.float32), rate)


def measure_pitch_hz(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


async def wait_until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)


class _Greeting(MediaStreamTrack):
    kind = "audio"
    frames_sent = 0

    async def recv(self):
        await asyncio.sleep(0.005 if self.frames_sent < 25 else 3600)
        start = self.frames_sent * 960
        samples = np.frombuffer(generate_tone(AGENT_HZ, 48_000, 500).to_pcm16(), np.int16)[
            start : start + 960
        ]
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.sample_rate, frame.pts, frame.time_base = 48_000, start, Fraction(1, 48_000)
        self.frames_sent += 1
        return frame


class Agent:
    """Sends 500 ms of a tone, then no more audio."""

    def __init__(self, edit_offer=str, edit_answer=str, location="/calls/1"):
        self.edit_offer, self.edit_answer, self.location = edit_offer, edit_answer, location
        self.requests, self.messages, self.received_frames = [], [], []
        self.channel = None
        self._loop = asyncio.get_running_loop()
        self.peer = RTCPeerConnection(RTCConfiguration([], bundlePolicy=RTCBundlePolicy.MAX_BUNDLE))
        self.peer.on("datachannel", self._on_data_channel)
        self.peer.on("track", self._on_track)

    @property
    def ice(self):
        return self.peer.getTransceivers()[0].sender.transport.transport._connection

    def handle_request(self, request):
        self.requests.append(request)
        if request.command == "DELETE":
            return 200, ""
        if request.path.endswith("/start"):
            return 200, json.dumps({"sessionId": "s 1"})
        is_json = request.headers["Content-Type"] == "application/json"
        self.offer = json.loads(request.body)["sdp"] if is_json else request.body
        answer = self.edit_answer(
            asyncio.run_coroutine_threadsafe(self._create_answer(), self._loop).result()
        )
        return (200, json.dumps({"sdp": answer})) if is_json else (201, answer, {"Location": self.location})

    async def _create_answer(self):
        await self.peer.setRemoteDescription(RTCSessionDescription(self.edit_offer(self.offer), "offer"))
        self.peer.addTrack(_Greeting())
        await self.peer.setLocalDescription()
        return self.peer.localDescription.sdp

    def _on_data_channel(self, channel):
        self.channel = channel
        channel.on("message", lambda message: self.messages.append(json.loads(message)))

    async def _on_track(self, track):
        with suppress(MediaStreamError):
            while True:
                self.received_frames.append(await track.recv())


@asynccontextmanager
async def serve_http(respond):
    server = http_server(respond)
    try:
        yield f"http://127.0.0.1:{server.__enter__()}"
    finally:
        await asyncio.to_thread(server.__exit__, None, None, None)


class Events(list):
    def __call__(self, event, at_ms):
        self.append(event)

    @property
    def pcm(self):
        return b"".join(event.pcm for event in self if isinstance(event, Audio))

    async def wait_for_close_event(self):
        await wait_until(lambda: self and not isinstance(self[-1], Audio))
        return next(event for event in self if not isinstance(event, Audio))


@asynccontextmanager
async def connect_call(transport, agent, path="/offer", **settings):
    async with serve_http(agent.handle_request) as origin:
        try:
            route = await transport.route(Dial(origin + path, **settings))
            connection, events = await transport.connect(route.dial), Events()
            try:
                connection.start(events)
                yield connection, events
            finally:
                await connection.close()
        finally:
            await agent.peer.close()
