"""The reference agent over SmallWebRTC: `python scripts/webrtc_agent.py DIRECTORY PORT`.

It shares no RTP, codec or timing code with the rig: it uses aiortc's packets and PyAV's Opus. It bypasses
aiortc's tracks, so that it is not the bottleneck, and streams silence between replies as pipecat does.
It reads its configuration from DIRECTORY, and writes `answers.jsonl` there.
"""

import asyncio
import gc
import json
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path

import aioice.ice
import av
import numpy as np
import uvloop
from aiohttp import web
from aiortc import RTCBundlePolicy, RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from aiortc.rtp import RtpPacket
from aiortc.sdp import SessionDescription

from rig.diagnostics.ground_truth import FRAME_S, Responder, load_agent_config

RATE = 16_000
FRAME_SAMPLES = 320
SILENCE = np.zeros(RATE, np.int16)
OPUS_RATE = 48_000
OPUS_DELAY_S = 0.0065
AUDIBLE_AMPLITUDE = 104
"""30 dB below the caller's speech. Opus rings below this level after the last word."""


def split_frames(clip):
    return np.pad(clip, (0, -len(clip) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)


def encode_opus(clip):
    """Use the settings and delay of aiortc's encoder, primed with one second of silence."""
    encoder = av.CodecContext.create("libopus", "w")
    encoder.sample_rate, encoder.layout, encoder.format, encoder.bit_rate = OPUS_RATE, "stereo", "s16", 96_000
    encoder.options = {"application": "voip"}
    audio_frame = av.AudioFrame.from_ndarray(
        np.pad(split_frames(clip).ravel(), (RATE, 0))[None], format="s16", layout="mono"
    )
    audio_frame.sample_rate = RATE
    return [bytes(packet) for packet in (*encoder.encode(audio_frame), *encoder.encode(None))][
        RATE // FRAME_SAMPLES :
    ]


def create_decoder():
    decoder = av.CodecContext.create("libopus", "r")
    decoder.sample_rate, decoder.layout = OPUS_RATE, "mono"
    return decoder


def decode_opus(decoder, payload):
    # The audio has almost no energy above 8 kHz, so decimate without a low-pass filter.
    return decoder.decode(av.Packet(payload))[0].to_ndarray()[0, :: OPUS_RATE // RATE]


def round_trip_opus(clip):
    """Return `clip` after an Opus round trip, which can shift the time at which a soft onset is audible."""
    decoder, packets = create_decoder(), [*encode_opus(SILENCE), *encode_opus(clip)]
    samples = np.concatenate([decode_opus(decoder, packet) for packet in packets])
    return samples[FRAME_SAMPLES * len(encode_opus(SILENCE)) + round(OPUS_DELAY_S * RATE) :][: len(clip)]


class Call:
    def __init__(self, agent, name):
        self.agent, self.name = agent, name
        self.responder = None
        self.decoder = create_decoder()
        self.last_payload = None
        self.peer = RTCPeerConnection(RTCConfiguration([], bundlePolicy=RTCBundlePolicy.MAX_BUNDLE))
        self.peer.on("connectionstatechange", self.on_state_change)

    async def answer_offer(self, offer):
        await self.peer.setRemoteDescription(RTCSessionDescription(offer, "offer"))
        audio = self.peer.getTransceivers()[0]
        audio.direction = "sendrecv"
        self.dtls = audio.sender.transport
        self.dtls._handle_rtp_data = self.receive_packet
        await self.peer.setLocalDescription()
        answer = self.peer.localDescription.sdp
        payload_type = SessionDescription.parse(answer).media[0].fmt[0]
        self.packet = RtpPacket(payload_type=payload_type, ssrc=audio.sender._ssrc)
        return answer

    def on_state_change(self):
        if self.peer.connectionState == "connected":
            self.responder = Responder(self.agent.config, self, next(self.agent.call_indices))
        elif self.responder:
            self.responder.hang_up()
            self.agent.log_call(self.name, self.responder.reply_timings)
            self.responder = None

    async def receive_packet(self, data, arrival_time_ms):
        arrived_s = time.monotonic()
        payload = RtpPacket.parse(data).payload
        if self.responder and payload != self.last_payload:  # only silence repeats
            self.last_payload = payload
            samples = decode_opus(self.decoder, payload)
            self.responder.receive_audio(samples * (np.abs(samples) > AUDIBLE_AMPLITUDE), arrived_s)

    def send_frame(self, frame):
        packet = self.packet
        packet.payload = self.agent.packets[frame.tobytes()]
        packet.sequence_number = (packet.sequence_number + 1) % 2**16
        packet.timestamp += round(OPUS_RATE * FRAME_S)
        with suppress(StopIteration, ConnectionError):
            self.dtls._send_rtp(packet.serialize()).send(None)  # never suspends, so no task is needed

    def clear_audio(self):
        """RTP cannot retract audio, so a reply ends with its last packet, minus the encoder's delay."""
        timing = self.responder.reply_timings[-1]
        timing.cleared_s = timing.due_s + len(timing.sent_s) * FRAME_S - OPUS_DELAY_S


class Agent:
    def __init__(self, directory):
        self.directory, self.config = directory, load_agent_config(directory)
        self.call_indices = count()
        self.packets = {}
        for clip in (*self.config.replies, SILENCE):
            self.packets |= zip(map(bytes, split_frames(clip)), encode_opus(clip), strict=False)

    async def handle_offer(self, request):
        body = await request.json()
        answer = await Call(self, body["request_data"]["call"]).answer_offer(body["sdp"])
        return web.json_response({"sdp": answer, "type": "answer"})

    def log_call(self, call_id, timings):
        with (self.directory / "answers.jsonl").open("a") as file:
            print(json.dumps({"call": call_id, "answers": list(map(asdict, timings))}), file=file)


async def serve_calls(directory, port):
    aioice.ice.get_host_addresses = lambda use_ipv4, use_ipv6: ["127.0.0.1"]
    agent, app = Agent(directory), web.Application()
    app.router.add_post("/api/offer", agent.handle_offer)
    runner = web.AppRunner(app, handle_signals=False)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    gc.disable()  # a GC pause would delay the timestamps
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve_calls(Path(sys.argv[1]), int(sys.argv[2])))
