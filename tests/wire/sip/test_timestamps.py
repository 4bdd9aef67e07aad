import asyncio
import socket
import time

from rig.clock import now_ms
from rig.wire.sip.sockets import MediaPort


def measure_delayed_read(before_read=lambda: None):
    """Return the bind time, the send time, the packet timestamp and the read time, in ms."""

    async def send_and_read():
        timestamps_ms, started_ms, port = [], now_ms(), MediaPort("127.0.0.1")
        await asyncio.sleep(0.1)  # the kernel enables timestamping asynchronously
        with socket.socket(type=socket.SOCK_DGRAM) as agent:
            agent.sendto(b"packet", port.address)
        sent_ms = now_ms()
        await asyncio.sleep(0.3)
        before_read()
        port.drain_packets(lambda data, source, at_ms: timestamps_ms.append(at_ms))
        port.close()
        return started_ms, sent_ms, *timestamps_ms, now_ms()

    return asyncio.run(send_and_read())


def test_packet_timestamp_is_arrival_time():
    started_ms, sent_ms, timestamp_ms, _ = measure_delayed_read()
    assert started_ms < timestamp_ms < sent_ms + 250


def test_timestamp_is_clamped_when_the_wall_clock_steps(monkeypatch):
    true_time = time.time
    for step_s in (3600, -3600):
        with monkeypatch.context() as patch:
            started_ms, _, timestamp_ms, read_ms = measure_delayed_read(
                lambda step_s=step_s: patch.setattr(time, "time", lambda: true_time() + step_s)
            )
        assert started_ms <= timestamp_ms <= read_ms
