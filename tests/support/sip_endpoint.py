"""One end of a SIP call on a fake clock. It has no socket, and only records what is sent."""

import heapq
from itertools import count
from types import SimpleNamespace

from rig.wire.addresses import AddressScope
from rig.wire.sip.media import MediaSession
from rig.wire.sip.message import Message
from rig.wire.sip.outbound import OutboundSession
from rig.wire.sip.transactions import Flow
from rig.wire.transport import Dial

HOST = "127.0.0.1"
RIG, AGENT, AGENT_MEDIA = (HOST, 5070), (HOST, 5060), (HOST, 4000)
CONTACT = ("Contact", f"<sip:agent@{HOST}>")


def build_sdp(formats="0 101", *lines, host=HOST, port=4000, profile="RTP/AVP"):
    head = ["v=0", f"o=- 1 1 IN IP4 {host}", "s=-", f"c=IN IP4 {host}", "t=0 0"]
    media = [f"m=audio {port} {profile} {formats}", "a=rtpmap:101 telephone-event/8000", *lines]
    return "\r\n".join([*head, *media, ""])


class FakeClock:
    def __init__(self):
        self.ms, self._timers, self._order = 1000.0, [], count()

    def now_ms(self):
        return self.ms

    def call_later(self, delay_ms, callback):
        heapq.heappush(self._timers, entry := [self.ms + max(delay_ms, 0), next(self._order), callback])
        return SimpleNamespace(cancel=lambda: entry.__setitem__(2, lambda: None))

    def advance(self, ms):
        until_ms = self.ms + ms
        while self._timers and self._timers[0][0] <= until_ms:
            self.ms, _, action = heapq.heappop(self._timers)
            action()
        self.ms = until_ms


class SipEndpoint:
    def __init__(
        self,
        kind=OutboundSession,
        transport="UDP",
        reach=AddressScope.LOOPBACK,
        clock=None,
        ends=(RIG, AGENT),
        **dial,
    ):
        self.clock = clock or FakeClock()
        self.sent, self.packets, self.events, self.media_events = [], [], [], []
        self.on_send = lambda data: None
        numbers = {"call_id": "c1", "from_number": "+12025550100", "to_number": "+12025550199"}
        self.dial = Dial(**{"url": f"sip:agent@{HOST}"} | numbers | dial)
        self.flow = Flow(transport, *ends, self._record_message)
        local = HOST, ends[0][1] + 1000
        self.media = MediaSession(
            local, self.dial.codec, reach, ends[1][0], lambda *sent: self.packets.append(sent)
        )
        self.session = kind(self.dial, self.flow, self.clock, self.media, self.events.append)
        self._cseq = count(1)

    def _record_message(self, data, destination):
        if data.strip():
            message = Message(data, self.flow.local)
            message.data, message.to, message.at_ms = data, destination, self.clock.ms - 1000
            self.sent.append(message)
            self.on_send(data)

    def get_sent(self, method_or_status):
        """Return the sent requests with this method, or the sent responses with this status."""
        return [message for message in self.sent if (message.status or message.method) == method_or_status]

    def get_last_sent(self, method_or_status):
        return self.get_sent(method_or_status)[-1]

    def receive_data(self, data):
        self.session.leg.transactions.receive_message(Message(data, self.flow.remote))

    def receive_response(self, status, *headers, to="INVITE", sdp="", tag="agent"):
        data = (
            self.get_last_sent(to)
            .build_response(200, tag, [*headers, CONTACT], sdp)
            .replace(b"200 OK", b"%d Because" % status)
        )
        self.receive_data(data)
        return data

    def receive_request(self, method, *headers, sdp="", cseq=None, to_tag=None, branch=None):
        """Deliver an in-dialog request from the agent."""
        cseq = cseq or next(self._cseq)
        to_tag = self.session.leg.transactions.tag if to_tag is None else to_tag
        lines = [
            f"{method} sip:rig@{HOST} SIP/2.0",
            f"v: SIP/2.0/UDP {HOST};rport;branch=z9hG4bK{branch or cseq}",
            f"f: <sip:agent@{HOST}>\r\n ;tag=agent",
            f"t: <sip:rig@{HOST}>" + f";tag={to_tag}" * bool(to_tag),
            *("i: c1", f"CSeq: {cseq} {method}", "c: application/sdp", f"l: {len(sdp)}"),
            *(": ".join(header) for header in (*headers, CONTACT)),
        ]
        data = "\r\n".join([*lines, "", sdp]).encode()
        if method == "INVITE" and not (to_tag or self.sent):
            self.session.start_ringing(Message(data, self.flow.remote))
        else:
            self.receive_data(data)
        return data

    def start_media(self):
        self.media.start(lambda event, at_ms: self.media_events.append(event), self.clock.ms)

    def send_frames(self, *frames):
        for frame in frames:
            self.clock.advance(20)
            self.media.send_frame(frame)
            self.media.advance_time(self.clock.ms)


def create_dialling_endpoint(**settings):
    endpoint = SipEndpoint(**settings)
    endpoint.session.send_invite()
    return endpoint


def create_answered_endpoint(*headers, answer=None, **settings):
    endpoint = create_dialling_endpoint(**settings)
    endpoint.receive_response(200, *headers, sdp=answer or build_sdp())
    endpoint.events.clear()
    endpoint.start_media()
    return endpoint
