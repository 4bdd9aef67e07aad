"""Other callers for bench_peers.py. Each sends the rig's three turns to the reference agent.

Each runs on uvloop, dials at the rig's rate and is analysed after its calls end. A websocket peer is scored
on its first reply only, less its median error, because each defines speech onset differently.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from base64 import b64encode
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
import uvloop
from bench_timing import (
    AGENT_CORE,
    ON_AGENT_CORE,
    RIG_CORE,
    VOICES,
    Trial,
    compute_agent_lag_ms,
    run_rig_trial,
)
from stock_webrtc import FIXED_DELAY_MS
from webrtc_agent import round_trip_opus
from websockets.asyncio.client import connect

from rig.audio.clip import Clip
from rig.audio.codecs import MULAW
from rig.diagnostics.doctor import TURNS, MeasurementErrors, normalize_level, write_suite
from rig.diagnostics.ground_truth import FRAME_S, read_ground_truth, save_agent_config
from rig.speech.tts import synthesize
from rig.wire.registry import ENTRY_POINT_GROUP
from rig.workers.agent_process import find_free_port, is_listening
from rig.workers.call_worker import DIAL_GAP_MS

SCRIPTS = Path(__file__).resolve().parent
PAUSES_S = (4.1, 1.3, 4.1)
"""The pause after each turn, for a caller with no turn detection."""
SLOTS = 10


def trim_quiet_edges(pcm):
    loud = np.flatnonzero(np.abs(pcm) > 3000)
    return pcm[loud[0] : loud[-1] + 1]


def synthesize_turns():
    return [trim_quiet_edges(normalize_level(synthesize(turn["say"], VOICES[0]), 8000)) for turn in TURNS]


def build_fixed_frames():
    quiet = (np.zeros(round(seconds * 8000), np.int16) for seconds in PAUSES_S)
    pcm = np.concatenate([part for pair in zip(synthesize_turns(), quiet, strict=True) for part in pair])
    return MULAW.encode_frames(Clip.from_pcm16(pcm.tobytes(), 8000))


class Voicebench:
    """On plain PCM, which is cheaper than Twilio's JSON."""

    wire = "pcm"

    def __init__(self, directory):
        from voicebench.adapters.websocket import WebSocketAdapter
        from voicebench.metrics import analyze
        from voicebench.runner import run
        from voicebench.scenario import parse_scenario

        self.adapter, self.analyze, self.run = WebSocketAdapter, analyze, run
        starts = [
            {"after": "session_start", "delay_ms": 300},
            {"after": "agent_speech_end", "delay_ms": 700},
            {"after": "agent_speech_start", "delay_ms": TURNS[2]["interrupt_after_ms"]},
        ]
        turns = []
        for index, (pcm, start) in enumerate(zip(synthesize_turns(), starts, strict=True)):
            soundfile.write(directory / f"{index}.wav", pcm, 8000)
            turns.append({"audio": {"file": f"{index}.wav"}, "start": start})
        settings = {"name": "known-delay", "sample_rate": 8000, "tail_ms": 1500, "max_duration_ms": 40_000}
        self.scenario = parse_scenario({**settings, "turns": turns}, base_dir=directory)

    async def call(self, url, name):
        return await self.run(self.scenario, self.adapter(f"{url}?call={name}"), realtime=True)

    def latency_ms(self, record):
        return self.analyze(record).turns[0].response_latency_ms


class Streamdouble:
    """It times the first packet from the start of the stream, and the caller's turn has a fixed length."""

    wire = "twilio"

    def __init__(self, directory):
        from streamdouble.protocol import StreamIdentity
        from streamdouble.session import Session, SessionConfig

        frames, config = build_fixed_frames(), SessionConfig(quiet_period_s=0.1)
        self.session = lambda url, name: Session(
            url, frames, config=config, identity=StreamIdentity(call_sid=name)
        )

    async def call(self, url, name):
        return await self.session(url, name).run()

    def latency_ms(self, result):
        return result.time_to_first_audio_s and result.time_to_first_audio_s * 1000


class BareSender:
    """A lower bound: websockets, one timer and prepared messages. It timestamps replies without parsing."""

    wire = "twilio"

    def __init__(self, directory):
        payloads = (b64encode(frame).decode() for frame in build_fixed_frames())
        self.messages = [
            json.dumps({"event": "media", "media": {"payload": payload}}) for payload in payloads
        ]
        self.slots, self.ticking = [{} for _ in range(SLOTS)], None

    async def send_frames(self):
        began_s = time.monotonic()
        for tick in count():
            await asyncio.sleep(began_s + tick * FRAME_S / SLOTS - time.monotonic())
            slot = self.slots[tick % SLOTS]
            for socket, messages in list(slot.items()):
                if message := next(messages, None):
                    await socket.send(message)
                else:
                    del slot[socket]

    async def call(self, url, name):
        async def stamp():
            return [time.monotonic() async for _ in socket]

        self.ticking = self.ticking or asyncio.create_task(self.send_frames())
        async with connect(url, compression=None, proxy=None) as socket:
            start = {"event": "start", "streamSid": f"MZ{name:0>32}", "start": {"callSid": name}}
            await socket.send(json.dumps(start))
            stamping, began_s = asyncio.create_task(stamp()), time.monotonic()
            slot = self.slots[int(name) % SLOTS]
            slot[socket] = iter(self.messages)
            await asyncio.sleep(len(self.messages) * FRAME_S)
            slot.pop(socket, None)
        return [at_s - began_s for at_s in await stamping]

    def latency_ms(self, stamps_s):
        """The bare sender does not measure latency."""


async def make_calls(peer, url, calls):
    """Return the calls' results, and the CPU milliseconds per call-second."""

    async def call(index):
        await asyncio.sleep(index * DIAL_GAP_MS / 1000)
        began_s = time.monotonic()
        return await peer.call(url, str(index)), time.monotonic() - began_s

    async with asyncio.timeout(60):
        while not await is_listening(url):
            await asyncio.sleep(0.1)
    began_cpu_s = time.process_time()
    results, lengths_s = zip(*await asyncio.gather(*map(call, range(calls))), strict=True)
    return results, (time.process_time() - began_cpu_s) * 1000 / sum(lengths_s)


def run_peer_trial(peer_class, agent_config, calls):
    with TemporaryDirectory() as scratch:
        directory, port = Path(scratch), find_free_port()
        save_agent_config(agent_config, directory)
        peer = peer_class(directory)
        command = [
            *ON_AGENT_CORE,
            sys.executable,
            "-m",
            "rig.diagnostics.reference_agent",
            directory,
            str(port),
        ]
        with subprocess.Popen(command) as agent:
            os.sched_setaffinity(0, {RIG_CORE})
            try:
                results, cpu_ms = uvloop.run(make_calls(peer, f"ws://127.0.0.1:{port}/{peer.wire}", calls))
                time.sleep(0.5)  # lets the agent log the last call
            finally:
                agent.kill()
                os.sched_setaffinity(0, {AGENT_CORE})
        truths = read_ground_truth(directory, agent_config, is_mulaw=peer.wire == "twilio")
        late_ms = compute_agent_lag_ms(directory, agent_config)
    errors_ms = [
        ms - truth.latencies_ms[0]
        for index, ms in enumerate(map(peer.latency_ms, results))
        if ms and (truth := truths.get(str(index))) and truth.latencies_ms
    ]
    bias_ms = np.median(errors_ms or [0])
    errors = MeasurementErrors(
        [ms - bias_ms for ms in errors_ms], [], calls - len(errors_ms) if errors_ms else 0
    )
    return Trial(calls, errors, cpu_ms, late_ms)


def install_stock(directory):
    """Register the stock aiortc caller as a transport, through an entry point as a user's package would."""
    package = directory / "stock-0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: stock\nVersion: 0\n")
    (package / "entry_points.txt").write_text(f"[{ENTRY_POINT_GROUP}]\nstock = stock_webrtc:Stock\n")
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (directory, SCRIPTS, SCRIPTS.parent)))


def run_webrtc_trial(transport, agent_config, legs):
    with TemporaryDirectory() as scratch:
        directory, port = Path(scratch), find_free_port()
        install_stock(directory)
        command = [*ON_AGENT_CORE, sys.executable, SCRIPTS / "webrtc_agent.py", directory, port]
        agent = {
            "transport": transport,
            "url": f"http://127.0.0.1:{port}/api/offer",
            "greeting": "none",
            "command": list(map(str, command)),
        }
        suite = write_suite(directory, agent_config, transport, agent=agent, repeat=legs, concurrency=legs)
        trial = run_rig_trial(
            directory, suite, replace(agent_config, replies=list(map(round_trip_opus, agent_config.replies)))
        )
    if transport == "stock":
        for errors_ms in (trial.errors.latency_ms, trial.errors.stop_ms):
            errors_ms[:] = [ms - FIXED_DELAY_MS for ms in errors_ms]
    return trial
