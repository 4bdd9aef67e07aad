"""An established SIP session in either direction, and the connection that binds it to sockets."""

import asyncio
import re
from collections.abc import Callable

from rig.clock import now_ms
from rig.wire.addresses import AddressScope, is_port_unbound
from rig.wire.events import Event, Fault, HangUp, Listener, Transfer
from rig.wire.sip.dialog import ALLOW, Leg, SessionTimer
from rig.wire.sip.media import MediaSession
from rig.wire.sip.message import Address, Message, Request, extract_uri, extract_user
from rig.wire.sip.sockets import LoopClock, bind_media_ports
from rig.wire.sip.transactions import Clock, Flow
from rig.wire.transport import Dial, DialFailed, Line

_NOTIFY_TIMEOUT_MS = 1000
_NUMBER = re.compile(r"\+?[\d().-]+")


class Opened:
    """The session is ready for audio."""


SessionEvent = Opened | DialFailed | HangUp | Transfer | Fault


class Session:
    """Handles in-dialog requests and hang-up. Subclasses set up the call."""

    def __init__(
        self,
        dial: Dial,
        flow: Flow,
        clock: Clock,
        media: MediaSession,
        emit_event: Callable[[SessionEvent], None],
    ):
        self.leg = Leg(dial, flow, clock, media.scope, self._on_request)
        self.ringing: dict[str, float] = {}
        self._dial, self._flow, self._clock, self._media, self._emit_event = (
            dial,
            flow,
            clock,
            media,
            emit_event,
        )
        self._respond = self.leg.transactions.send_response
        self._session_timer = SessionTimer(
            self.leg, media.negotiator, self._apply_answer, self._on_session_lost
        )
        self._started_ms = clock.now_ms()
        self._is_open = self._is_established = self._is_notifying = self._awaits_sdp_in_ack = False
        self._remote_cseq = -1

    def hang_up(self) -> None:
        self.leg.end_leg()
        if self._is_notifying:  # some agents treat a BYE before the final NOTIFY as a failed transfer
            self.leg.start_timer("bye", _NOTIFY_TIMEOUT_MS, self._send_bye)
        else:
            self._send_bye()

    def fail_call(self, failure: DialFailed) -> None:
        if not self.leg.is_ended:
            fault = Fault(str(failure), fatal=True, is_setup=not failure.is_agents_fault)
            self._emit_event(fault if self._is_open else failure)
            self.hang_up()

    def _send_bye(self) -> None:
        if self._is_established:
            self._is_established = False
            self.leg.send_request("BYE")

    def _mark_open(self) -> None:
        if not (self._is_open or self.leg.is_ended):
            self._is_open = True
            self._emit_event(Opened())

    def _record_timing(self, name: str, at_ms: float | None = None) -> None:
        self.ringing.setdefault(name, round((at_ms or self._clock.now_ms()) - self._started_ms, 1))

    def _on_request(self, request: Message) -> None:
        # The agent's tag is unknown until the call is answered.
        matches_remote_tag = self.leg.dialog.remote_tag in (None, request.from_tag)
        is_in_dialog = matches_remote_tag and request.to_tag == self.leg.transactions.tag
        if request.method == "ACK":
            self._on_ack(request)
        elif request.method in ("OPTIONS", "CANCEL") and (
            not request.to_tag or (is_in_dialog and self._is_established)
        ):
            self._respond(request, 200, [ALLOW, ("Accept", "application/sdp")])
        elif request.method == "BYE" and is_in_dialog:
            self._respond(request, 200)
            self._on_bye()
        elif not is_in_dialog or self.leg.is_ended:
            self._respond(request, 481)
        elif request.cseq < self._remote_cseq:
            self._respond(request, 500)
        else:
            self._remote_cseq = request.cseq
            if request.method in ("INVITE", "UPDATE"):
                self._on_renegotiation(request)
            elif request.method == "REFER":
                self._on_refer(request)
            else:
                self._respond(request, 200 if request.method in ("INFO", "NOTIFY") else 405, [ALLOW])

    def _on_ack(self, ack: Message) -> None:
        if self._awaits_sdp_in_ack:
            self._awaits_sdp_in_ack = False
            self._apply_answer(ack, may_hold=self._is_open)

    def _on_bye(self) -> None:
        self._is_established = False
        if not self.leg.is_ended:
            self._emit_event(
                HangUp() if self._is_open else DialFailed("the agent hung up as the call was set up.")
            )
            self.hang_up()

    def _on_session_lost(self) -> None:
        self.fail_call(DialFailed("the agent no longer knew the call when the rig refreshed it"))

    def _on_renegotiation(self, request: Message) -> None:
        if self._session_timer.is_offering and (request.sdp or request.method == "INVITE"):
            self._respond(request, 491)
            return
        try:
            sdp = self._negotiate_sdp(request)
        except DialFailed as failure:
            self._respond(request, 488)
            message = f"the rig refused the agent's {request.method}: {failure}"
            self._emit_event(Fault(message, is_setup=not failure.is_agents_fault))
            return
        self.leg.dialog.update_target(request)
        self._accept_request(request, sdp)

    def _negotiate_sdp(self, request: Message, *, may_hold: bool = True) -> str:
        """Raises DialFailed."""
        if request.sdp:
            return self._media.negotiator.create_answer(self._media.apply_sdp(request.sdp, may_hold=may_hold))
        self._awaits_sdp_in_ack |= request.method == "INVITE"
        return self._media.negotiator.create_offer() if request.method == "INVITE" else ""

    def _accept_request(self, request: Message, sdp: str) -> None:
        headers = [*self.leg.build_contact_headers(), *self._session_timer.apply_headers(request)]
        no_ack_error = DialFailed("the agent never sent the ACK of the rig's 200 OK.")
        self._respond(request, 200, headers, sdp, lambda: self.fail_call(no_ack_error))

    def _apply_answer(self, answer: Message, *, may_hold: bool = True) -> None:
        try:
            self._media.apply_sdp(answer.sdp, may_hold=may_hold)
        except DialFailed as failure:
            self.fail_call(failure)

    def _on_refer(self, refer: Message) -> None:
        """Report the transfer as successful without dialling the target."""
        if not (target := extract_uri(refer.get_header("refer-to")).partition("?")[0]):
            self._respond(refer, 400)
            self._emit_event(Fault("the agent sent a REFER with no Refer-To"))
            return
        declines_subscription = refer.get_header("refer-sub").lower() == "false"
        self._respond(
            refer, 202, [*self.leg.build_contact_headers(), *[("Refer-Sub", "false")] * declines_subscription]
        )
        if not declines_subscription:
            self._send_notify(refer, is_last=False)
        self._emit_event(Transfer(user if _NUMBER.fullmatch(user := extract_user(target)) else target))

    def _send_notify(self, refer: Message, *, is_last: bool) -> None:
        def on_response(request: Request, response: Message | None) -> None:
            if response and response.status < 200:
                return
            self._is_notifying = False
            if response and response.status < 300 and self._is_established and not is_last:
                self._send_notify(refer, is_last=True)
            elif self.leg.is_ended:
                self._send_bye()

        self._is_notifying = True
        state = "terminated;reason=noresource" if is_last else "active;expires=60"
        headers = [("Event", f"refer;id={refer.cseq}"), ("Subscription-State", state)]
        fragment = "SIP/2.0 200 OK\r\n" if is_last else "SIP/2.0 100 Trying\r\n"
        self.leg.send_request("NOTIFY", on_response, headers, fragment=fragment)


_CRASH_CHECK_INTERVAL_MS = 500
_CRASH_SILENT_CHECK_COUNT = 8
"""Covers the fourth transmission of a BYE. A count, not a duration, so that scheduling lag adds nothing."""
_CLOSE_TIMEOUT_MS = 2000
_LINGER_S = 8
"""The agent retransmits its last request if the response was lost."""


class SipConnection[Kind: Session](Line):
    def __init__(
        self,
        session_class: type[Kind],
        dial: Dial,
        flow: Flow,
        scope: AddressScope,
        release: Callable[[], None],
    ):
        """`release` closes the signalling flow. Raises OSError."""
        self._ports = rtp, _ = bind_media_ports(flow.local[0])
        self._rtp = rtp
        self._release = release
        self.media = media = MediaSession(rtp.address, dial.codec, scope, flow.remote[0], rtp.send)
        self.session = session_class(dial, flow, LoopClock(), media, self._on_session_event)
        self.ringing = self.session.ringing
        self.opened: asyncio.Future[DialFailed | None] = asyncio.Future()
        self._listener: Listener | None = None
        self._pending_events: list[Event] = []
        self._silent_check_count = 0
        self._checked_ms = now_ms()
        self._last_received_ms: float | None = None
        self._bound_remote_port: Address | None = None
        rtp.start_reading(media.receive_packet)

    def receive_message(self, message: Message) -> None:
        if message.call_id == self.session.leg.dialog.call_id:
            self.catch_up()  # the message may end the call, or move its media
            self.session.leg.transactions.receive_message(message)

    def start(self, listener: Listener) -> None:
        self._listener = listener
        self.media.start(listener, now_ms())
        self._rtp.stop_reading()
        while self._pending_events:
            listener(self._pending_events.pop(0), now_ms())

    def send_audio(self, frame: bytes) -> None:
        self.media.send_frame(frame)

    def catch_up(self) -> None:
        if not self._listener:
            return
        media, at_ms = self.media, now_ms()
        self._rtp.drain_packets(media.receive_packet)
        media.advance_time(at_ms)
        if self._last_received_ms is None and media.last_received_ms and media.remote:
            self._last_received_ms = media.last_received_ms
            # A forwarded port appears unbound throughout the call, so it cannot indicate a crash.
            self._bound_remote_port = None if is_port_unbound(*media.remote) else media.remote
        if at_ms - self._checked_ms >= _CRASH_CHECK_INTERVAL_MS:
            self._checked_ms = at_ms
            self._check_for_crash()

    def press(self, key: str) -> None:
        self.media.send_dtmf(key)

    def hindsight(self) -> Fault | None:
        return self.media.detect_one_way_audio()

    async def close(self) -> None:
        self._listener, self.notes = None, self.media.notes
        self.media.stop()
        self.session.hang_up()
        deadline_ms = now_ms() + _CLOSE_TIMEOUT_MS
        try:
            while self.session.leg.transactions.is_waiting and now_ms() < deadline_ms:
                await asyncio.sleep(0.02)
        finally:
            self.schedule_release()

    def schedule_release(self) -> None:
        asyncio.get_running_loop().call_later(_LINGER_S, self._release_resources)

    def _release_resources(self) -> None:
        self.session.leg.end_leg()
        self.session.leg.transactions.stop()
        for port in self._ports:
            port.close()
        self._release()
        # Break reference cycles, since the GC does not run while other calls are live.
        for part in (self.session, self.media):
            vars(part).clear()
        del self._release

    def _on_session_event(self, event: SessionEvent) -> None:
        if isinstance(event, Opened | DialFailed):
            if not self.opened.done():
                self.opened.set_result(event if isinstance(event, DialFailed) else None)
        elif self._listener:
            self._listener(event, now_ms())
        else:
            self._pending_events.append(event)

    def _check_for_crash(self) -> None:
        """Also requires a closed port, since an agent need not send RTP between replies."""
        media = self.media
        is_silent, self._last_received_ms = (
            media.last_received_ms == self._last_received_ms,
            media.last_received_ms,
        )
        self._silent_check_count = self._silent_check_count + 1 if is_silent and not media.is_held else 0
        is_suspect = (
            self._silent_check_count >= _CRASH_SILENT_CHECK_COUNT and self._bound_remote_port == media.remote
        )
        if is_suspect and self._bound_remote_port and is_port_unbound(*self._bound_remote_port):
            self._on_session_event(
                Fault("the agent's media port closed with no BYE, as in a crash", fatal=True)
            )
