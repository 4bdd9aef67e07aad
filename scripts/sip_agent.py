"""The reference agent over SIP: `python scripts/sip_agent.py DIRECTORY PORT`.

It shares no SIP, RTP, codec or timing code with the rig. It streams silence between replies, as a PBX does,
and uses kernel receive timestamps, so that its own load does not affect the ground truth. It reads its
configuration from DIRECTORY, and writes `answers.jsonl` and `agent.json` there. Linux only.
"""

import asyncio
import gc
import json
import re
import socket
import struct
import sys
import time
from dataclasses import asdict
from itertools import count
from pathlib import Path

import numpy as np
import uvloop

from rig.diagnostics.ground_truth import FRAME_S, FROM_MULAW, Responder, load_agent_config, to_mulaw

HOST = "127.0.0.1"
FRAME_SAMPLES = 160
SILENCE = np.zeros(8000, np.int16)
SILENT_PAYLOAD = b"\xff" * FRAME_SAMPLES
SO_TIMESTAMPNS = 35
COPIED_HEADERS = re.compile(r"^(?:Via|From|To|Call-ID|CSeq):.*\r\n", re.MULTILINE)


def bind_udp_socket(port=0):
    udp_socket = socket.socket(type=socket.SOCK_DGRAM)
    udp_socket.setblocking(False)
    udp_socket.bind((HOST, port))
    return udp_socket


class Streamer(Responder):
    """Mixes in no background noise, which at 300 calls would make the agent the bottleneck."""

    def _stream_frame(self):
        if self._is_ended:
            return
        speech, self._unsent_samples = (
            self._unsent_samples[:FRAME_SAMPLES],
            self._unsent_samples[FRAME_SAMPLES:],
        )
        self._output.send_frame(
            to_mulaw(speech).tobytes().ljust(FRAME_SAMPLES, b"\xff") if len(speech) else SILENT_PAYLOAD
        )
        sent_s = time.monotonic()
        self._stream_start_s = self._stream_start_s or sent_s
        due_s = self._stream_start_s + self._frames_sent * FRAME_S
        if len(speech):
            timing = self.reply_timings[-1]
            timing.due_s = timing.due_s or due_s
            timing.sent_s.append(sent_s)
        self._frames_sent += 1
        self._loop.call_later(due_s + FRAME_S - sent_s, self._stream_frame)


class Call:
    def __init__(self, agent, invite):
        self.agent, self.responder, self.sent_count = agent, None, 0
        self.socket = bind_udp_socket()
        self.socket.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self.caller = HOST, int(re.search(r"m=audio (\d+)", invite)[1])
        self.sdp = f"v=0\r\no=- 1 1 IN IP4 {HOST}\r\ns=-\r\nc=IN IP4 {HOST}\r\nt=0 0\r\n"
        self.sdp += f"m=audio {self.socket.getsockname()[1]} RTP/AVP 0\r\n"

    def start_media(self):
        if not self.responder:
            self.responder = Streamer(self.agent.config, self, next(self.agent.call_indices))
            asyncio.get_running_loop().add_reader(self.socket.fileno(), self.receive_packet)

    def stop_media(self):
        self.start_media()  # its ACK may have been lost
        self.responder.hang_up()
        asyncio.get_running_loop().remove_reader(self.socket.fileno())
        self.socket.close()

    def receive_packet(self):
        packet, [(_, _, timestamp)], _, _ = self.socket.recvmsg(2048, 64)
        if (payload := packet[12:]) != SILENT_PAYLOAD:
            seconds, nanoseconds = struct.unpack("qq", timestamp)
            waited_s = (time.time_ns() - seconds * 10**9 - nanoseconds) / 1e9
            arrived_s = time.monotonic() - waited_s
            self.responder.receive_audio(FROM_MULAW.take(np.frombuffer(payload, np.uint8)), arrived_s)

    def send_frame(self, payload):
        self.sent_count += 1
        header = struct.pack("!BBHII", 0x80, 0, self.sent_count % 2**16, self.sent_count * FRAME_SAMPLES, 1)
        self.socket.sendto(header + payload, self.caller)

    def clear_audio(self):
        """RTP cannot retract audio, so a reply ends with its last packet."""
        timing = self.responder.reply_timings[-1]
        timing.cleared_s = timing.due_s + len(timing.sent_s) * FRAME_S


class Agent:
    def __init__(self, directory, port):
        self.directory, self.config = directory, load_agent_config(directory)
        self.socket, self.call_indices, self.calls = bind_udp_socket(port), count(), {}
        self.lateness_ms = np.zeros(1000, int)

    def receive_request(self):
        data, source = self.socket.recvfrom(65_535)
        text = data.decode()
        if not (match := re.search(r"^Call-ID: (\S+)", text, re.MULTILINE)):
            return
        method, call_id, body = text.partition(" ")[0], match[1], ""
        if method == "ACK":
            self.calls[call_id].start_media()
            return
        copied = "".join(COPIED_HEADERS.findall(text))
        if method == "INVITE":
            self.calls[call_id] = self.calls.get(call_id) or Call(self, text)
            body = self.calls[call_id].sdp
            copied = re.sub(r"^To:[^\r]*", r"\g<0>;tag=agent", copied, flags=re.MULTILINE)
            copied += f"Contact: <sip:{HOST}:{self.socket.getsockname()[1]}>\r\n"
            copied += "Content-Type: application/sdp\r\n"
        reply = f"SIP/2.0 200 OK\r\n{copied}Content-Length: {len(body)}\r\n\r\n{body}"
        self.socket.sendto(reply.encode(), source)
        if method == "BYE" and (call := self.calls.pop(call_id, None)):
            call.stop_media()
            self.log_call(call_id, call.responder.reply_timings)

    def log_call(self, call_id, timings):
        with (self.directory / "answers.jsonl").open("a") as file:
            print(json.dumps({"call": call_id, "answers": list(map(asdict, timings))}), file=file)
        late_p99_ms = int(np.searchsorted(self.lateness_ms.cumsum(), 0.99 * self.lateness_ms.sum()))
        (self.directory / "agent.json").write_text(json.dumps({"late_p99_ms": late_p99_ms}))


async def serve_calls(directory, port):
    agent = Agent(directory, port)
    asyncio.get_running_loop().add_reader(agent.socket.fileno(), agent.receive_request)
    gc.disable()  # a GC pause would delay packets
    while True:
        due_s = time.monotonic() + 0.005
        await asyncio.sleep(0.005)
        agent.lateness_ms[min(999, max(0, round((time.monotonic() - due_s) * 1000)))] += 1


if __name__ == "__main__":
    uvloop.run(serve_calls(Path(sys.argv[1]), int(sys.argv[2])))
