"""Answering an outbound agent's SIP calls, and matching each call to a waiting scenario."""

import asyncio
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network

from rig.network import is_loopback
from rig.wire.addresses import get_address_scope
from rig.wire.sip.dialog import ALLOW, Dialog
from rig.wire.sip.message import (
    Address,
    Headers,
    Message,
    extract_uri,
    extract_user,
    format_host_port,
    generate_token,
    parse_url,
)
from rig.wire.sip.session import Session, SipConnection
from rig.wire.sip.sockets import StreamConnection, UdpPort, find_local_address
from rig.wire.sip.transactions import Flow
from rig.wire.transport import Dial, DialFailed, SetupError

_MAX_RING_MS = 60_000


class InboundSession(Session):
    def start_ringing(self, invite: Message) -> None:
        """Send 180 Ringing, and wait for `schedule_answer`."""
        self._invite: Message | None = invite
        self._remote_cseq = invite.cseq
        self.leg.dialog = Dialog.from_invite(invite, self.leg.transactions.tag)
        self._media.add_note(f"The agent's Call-ID was {invite.call_id:.200}.")
        if required_extensions := [
            extension for extension in invite.get_header_tokens("require") if extension != "timer"
        ]:
            self._reject_invite(420, [("Unsupported", ", ".join(required_extensions))])
            self.fail_call(
                SetupError(
                    f"the agent's call requires {', '.join(required_extensions):.80}, which the rig lacks."
                )
            )
            return
        try:
            self._sdp = self._negotiate_sdp(invite, may_hold=False)
        except DialFailed as failure:
            self._reject_invite(488)
            self.fail_call(failure)
            return
        self._respond(invite, 180, self.leg.build_contact_headers())
        self._record_timing("ring_ms")
        unclaimed = SetupError("the agent's call came while no scenario was waiting for it.")
        self.leg.start_timer("answer", _MAX_RING_MS, lambda: self.fail_call(unclaimed))

    def schedule_answer(self, after_ms: float) -> None:
        """Answer `after_ms` after ringing began."""
        if not self.leg.is_ended:
            self.leg.start_timer(
                "answer", self._started_ms + after_ms - self._clock.now_ms(), self._answer_invite
            )

    def hang_up(self) -> None:
        self._reject_invite(480)
        super().hang_up()

    def _answer_invite(self) -> None:
        assert self._invite
        invite, self._invite, self._is_established = self._invite, None, True
        self._record_timing("answer_ms")
        self._media.discard_early_packets()
        self._accept_request(invite, self._sdp)

    def _reject_invite(self, status: int, headers: Headers = ()) -> None:
        if invite := self._invite:
            self._invite = None
            self._respond(invite, status, headers)

    def _on_request(self, request: Message) -> None:
        if request.method == "INVITE" and not request.to_tag:
            self._respond(request, 482)  # a merged request: the same INVITE by another path
            return
        is_cancelling = self._invite and request.method in ("CANCEL", "BYE")
        if is_cancelling and request.from_tag == self.leg.dialog.remote_tag:
            self._respond(request, 200)
            self._reject_invite(487)
            rang_s = (self._clock.now_ms() - self._started_ms) / 1000
            self.fail_call(DialFailed(f"the agent gave up after {rang_s:.1f} s of ringing."))
            return
        if self._is_established and request.method != "ACK" and not self._awaits_sdp_in_ack:
            self._mark_open()  # the ACK was lost or reordered
        super()._on_request(request)

    def _on_ack(self, ack: Message) -> None:
        """Open on the ACK, since the agent may not have received the 200 OK before then."""
        if self._is_established:
            super()._on_ack(ack)
            self._mark_open()


_MAX_UNCLAIMED = 100

InboundConnection = SipConnection[InboundSession]


@dataclass
class _PendingInboundCall:
    """A scenario that is waiting for the agent's call."""

    number: str
    call: asyncio.Future[InboundConnection | DialFailed] = field(default_factory=asyncio.Future)


class InboundCallListener:
    """Stays bound for the life of the process, since a call can arrive between two scenarios."""

    def __init__(self, dial: Dial) -> None:
        """Raises OSError."""
        url = parse_url(dial.url)
        self.dial = dial
        self._port = UdpPort("127.0.0.1" if url.host == "localhost" else url.host, url.port)
        self._port.listen(self._on_datagram)
        self._pending_calls: dict[str, _PendingInboundCall] = {}
        self._calls: dict[str, InboundConnection] = {}
        self._unclaimed: dict[InboundConnection, set[str]] = {}
        self._past_numbers: set[str] = set()
        self._rejected_host: str | None = None

    async def listen_on_tcp(self) -> None:
        family = socket.AF_INET6 if ":" in self._port.address[0] else socket.AF_INET
        try:
            listener = socket.create_server(self._port.address, family=family, backlog=1024)
        except OSError:
            self._port.close()
            raise
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: StreamConnection("TCP", self._on_data), sock=listener)

    def reserve_call(self, dial: Dial) -> None:
        self.dial = dial
        if dial.call_id not in self._pending_calls:
            self._pending_calls[dial.call_id] = _PendingInboundCall(dial.to_number.lstrip("+"))
            for call, numbers in list(self._unclaimed.items()):
                self._assign_call(call, numbers)

    def fail_call(self, call_id: str, failure: DialFailed) -> None:
        if (pending := self._pending_calls.get(call_id)) and not pending.call.done():
            pending.call.set_result(failure)

    async def answer_call(self, dial: Dial) -> InboundConnection:
        """Raises DialFailed."""
        assert dial.answer
        self.reserve_call(dial)
        pending = self._pending_calls[dial.call_id]
        try:
            await asyncio.wait([pending.call], timeout=dial.answer["wait_ms"] / 1000)
            self.fail_call(dial.call_id, self._build_timeout_error(dial.answer["wait_ms"]))
            if isinstance(call := pending.call.result(), DialFailed):
                raise call
        finally:
            self._past_numbers.add(self._pending_calls.pop(dial.call_id).number)
        try:
            call.session.schedule_answer(dial.answer["ring_ms"])
            if failure := await call.opened:
                raise failure
        except BaseException:
            await call.close()
            raise
        return call

    def _build_timeout_error(self, wait_ms: int) -> DialFailed:
        summary = f"no call came to {format_host_port(*self._port.address)} in {wait_ms / 1000:g} s"
        if self._rejected_host:
            fix = "If that is the agent, add it to `agent.answer.allow`."
            return SetupError(f"{summary}, but one from {self._rejected_host} was ignored. {fix}")
        return DialFailed(f"{summary}. Does the agent dial that address?")

    def _on_datagram(self, data: bytes, source: Address) -> None:
        self._on_data(data, Flow("UDP", self._port.address, source, self._port.send))

    def _on_data(self, data: bytes, flow: Flow) -> None:
        try:
            message = Message(data, flow.remote)
        except ValueError:
            return
        is_new_call = message.method == "INVITE" and not (message.status or message.to_tag)
        if call := self._calls.get(message.call_id):
            call.receive_message(message)
        elif not self._is_allowed_host(flow.remote[0]):
            self._rejected_host = flow.remote[0] if is_new_call else self._rejected_host
        elif is_new_call:
            self._on_invite(message, flow)
        elif not message.status and message.method != "ACK":
            # Some agents dial only after their trunk has answered OPTIONS or accepted a REGISTER.
            is_ping_or_register = message.method in ("OPTIONS", "REGISTER") and not message.to_tag
            binding_headers = [
                (name, value) for name in ("Contact", "Expires") for value in message.get_header_values(name)
            ]
            headers = binding_headers if message.method == "REGISTER" else [ALLOW]
            flow.send(
                message.build_response(200 if is_ping_or_register else 481, generate_token(), headers),
                message.get_response_address(),
            )

    def _is_allowed_host(self, host: str) -> bool:
        assert self.dial.answer
        networks = (ip_network(cidr, strict=False) for cidr in self.dial.answer["allow"])
        return is_loopback(host, is_peer=True) or any(ip_address(host) in network for network in networks)

    def _on_invite(self, invite: Message, flow: Flow) -> None:
        def release() -> None:
            self._calls.pop(invite.call_id, None)

        call = None
        if len(self._unclaimed) < _MAX_UNCLAIMED:
            with suppress(OSError):
                if ip_address(flow.local[0]).is_unspecified:
                    flow.local = find_local_address(flow.remote), flow.local[1]
                call = SipConnection(
                    InboundSession, self.dial, flow, get_address_scope([flow.remote[0]]), release
                )
        if not call:
            flow.send(invite.build_response(486, generate_token()), invite.get_response_address())
            return
        self._calls[invite.call_id] = call
        call.session.start_ringing(invite)
        numbers = {
            extract_user(uri).lstrip("+") for uri in (invite.uri, extract_uri(invite.get_header("to")))
        }
        self._unclaimed[call] = numbers
        self._assign_call(call, numbers)
        call.opened.add_done_callback(lambda _: self._discard_unclaimed(call))

    def _assign_call(self, call: InboundConnection, numbers: set[str]) -> None:
        """Assign `call` to the scenario whose number was dialled.

        If no current or finished scenario has that number, assign it to the first waiting scenario.
        """
        waiting = [pending for pending in self._pending_calls.values() if not pending.call.done()]
        known_numbers = self._past_numbers | {pending.number for pending in self._pending_calls.values()}
        pending = next((candidate for candidate in waiting if candidate.number in numbers), None)
        if not pending and waiting and known_numbers.isdisjoint(numbers):
            pending = waiting[0]
            if len(waiting) > 1:
                call.media.add_note(
                    "The agent dialled no scenario's number, so the first that waited took it."
                )
        if pending:
            del self._unclaimed[call]
            pending.call.set_result(call)

    def _discard_unclaimed(self, call: InboundConnection) -> None:
        if self._unclaimed.pop(call, None) is not None:
            call.schedule_release()


_listeners: dict[tuple[asyncio.AbstractEventLoop, str, int], InboundCallListener] = {}


async def get_listener(dial: Dial) -> InboundCallListener:
    """Raises DialFailed."""
    url = parse_url(dial.url)
    if (key := (asyncio.get_running_loop(), url.host, url.port)) not in _listeners:
        try:
            listener = _listeners[key] = InboundCallListener(dial)
            await listener.listen_on_tcp()
        except OSError as error:
            _listeners.pop(key, None)
            fix = "Put an address of this machine and a free port in `agent.url`."
            address = format_host_port(url.host, url.port)
            raise SetupError(f"the rig cannot listen on {address}: {error.strerror}. {fix}") from error
    return _listeners[key]


async def reserve_inbound_call(dial: Dial) -> None:
    """Register a pending call before the agent is triggered to dial."""
    (await get_listener(dial)).reserve_call(dial)


async def fail_inbound_call(dial: Dial, reason: str) -> None:
    """Fail the pending call with `reason`. Does nothing once the call has arrived."""
    (await get_listener(dial)).fail_call(dial.call_id, SetupError(reason))
