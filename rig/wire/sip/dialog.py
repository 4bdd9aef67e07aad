"""SIP dialogs (RFC 3261, section 12), authenticated in-dialog requests, and session timers (RFC 4028)."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from ipaddress import ip_address

from aiosipua.headers import parse_uri

from rig.wire.addresses import AddressScope
from rig.wire.sip.media import SdpNegotiator
from rig.wire.sip.message import Address, DigestAuth, Headers, Message, Request, extract_uri, format_host_port
from rig.wire.sip.transactions import Clock, Flow, Timer, TransactionLayer
from rig.wire.transport import Dial


@dataclass
class Dialog:
    call_id: str
    local: str
    remote: str
    target: str
    routes: list[str] = field(default_factory=list)
    remote_tag: str | None = None
    """None until the remote party has answered."""
    cseq: int = 0

    @staticmethod
    def from_invite(invite: Message, tag: str) -> Dialog:
        target = extract_uri(invite.get_header("contact") or invite.get_header("from"))
        local, routes = f"{invite.get_header('to')};tag={tag}", invite.get_header_values("record-route")
        return Dialog(invite.call_id, local, invite.get_header("from"), target, routes, invite.from_tag)

    def with_response(self, response: Message) -> Dialog:
        routes = response.get_header_values("record-route")[::-1]
        dialog = replace(self, remote=response.get_header("to"), routes=routes, remote_tag=response.to_tag)
        dialog.update_target(response)
        return dialog

    def update_target(self, message: Message) -> None:
        self.target = extract_uri(message.get_header("contact")) or self.target

    def build_request(self, method: str, headers: Headers = (), cseq: int | None = None) -> Request:
        """Pass `cseq` only to build the ACK of the INVITE with that sequence number."""
        self.cseq += cseq is None
        parties = self.local, self.remote
        return Request(method, self.target, self.call_id, cseq or self.cseq, *parties, self.routes, headers)

    def get_next_hop(self, flow: Flow, scope: AddressScope) -> Address:
        """Return the route's address if it is plain UDP and `scope` allows it, else the first hop."""
        if self.remote_tag is None or flow.transport != "UDP":
            return flow.remote
        uri = parse_uri(extract_uri(self.routes[0]) if self.routes else self.target)
        host, port = uri.host.strip("[]"), uri.port or 5060
        is_plain = uri.scheme == "sip" and (uri.params.get("transport") or "udp").lower() == "udp"
        is_usable = is_plain and (":" in host) == (":" in flow.remote[0]) and 0 < port < 2**16
        return (host, port) if is_usable and scope.allows(host) else flow.remote


ALLOW = ("Allow", "INVITE, ACK, CANCEL, BYE, OPTIONS, UPDATE, REFER, NOTIFY, INFO")

_MAX_CHALLENGES = 4

OnRequestResponse = Callable[[Request, Message | None], None]
"""Receives the last attempt of a request, and its response or None on timeout."""


class Leg:
    """The local end of a dialog: its transactions, credentials and named timers."""

    dialog: Dialog

    def __init__(
        self, dial: Dial, flow: Flow, clock: Clock, scope: AddressScope, on_request: Callable[[Message], None]
    ) -> None:
        self.transactions = TransactionLayer(flow, clock, on_request)
        self.is_ended = False
        self._flow, self._clock, self._scope = flow, clock, scope
        self._scheme = "sips" if dial.url.lower().startswith("sips:") else "sip"
        self._digest = DigestAuth(dial.username, dial.password)
        self._contact = flow.local
        self._timers: dict[str, Timer] = {}

    def build_contact_headers(self) -> Headers:
        transport = self._flow.transport.lower()
        transport_parameter = (
            "" if transport == "udp" or self._scheme == "sips" else f";transport={transport}"
        )
        contact = f"<{self._scheme}:rig@{format_host_port(*self._contact)}{transport_parameter}>"
        return [("Contact", contact), ALLOW, ("Supported", "timer")]

    def send_request(
        self,
        method: str,
        on_response: OnRequestResponse = lambda request, response: None,
        headers: Headers = (),
        *,
        sdp: str = "",
        fragment: str = "",
    ) -> None:
        def build_request() -> Request:
            contact_headers = () if method == "BYE" else self.build_contact_headers()
            credentials = self._digest.build_headers(method, self.dialog.target)
            request = self.dialog.build_request(method, [*contact_headers, *headers, *credentials])
            return replace(request, sdp=sdp, fragment=fragment)

        self._send_with_auth_retry(build_request, on_response, set(), _MAX_CHALLENGES)

    def send_ack(self, dialog: Dialog, invite: Request) -> None:
        credentials = [header for header in invite.headers if header[0].endswith("Authorization")]
        ack = replace(dialog.build_request("ACK", credentials, invite.cseq), branch=f"{invite.branch}.ack")
        self.transactions.send_once(ack, dialog.get_next_hop(self._flow, self._scope))

    def end_forked_dialog(self, dialog: Dialog) -> None:
        """Send BYE to an additional user agent that answered a forked INVITE."""
        destination = dialog.get_next_hop(self._flow, self._scope)
        self.transactions.send_request(dialog.build_request("BYE"), destination, lambda response: None)

    def start_timer(self, name: str, delay_ms: float, callback: Callable[[], None]) -> None:
        self.cancel_timer(name)
        self._timers[name] = self._clock.call_later(delay_ms, callback)

    def cancel_timer(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()

    def end_leg(self) -> None:
        self.is_ended = True
        for name in list(self._timers):
            self.cancel_timer(name)

    def _send_with_auth_retry(
        self,
        build_request: Callable[[], Request],
        on_result: OnRequestResponse,
        tried: set[tuple[str, str]],
        retries_left: int,
    ) -> None:
        def on_response(response: Message | None) -> None:
            may_retry = retries_left and not (request.method == "INVITE" and self.is_ended)
            if response and response.status in (401, 407) and may_retry:
                self._update_contact(response)
                if self._digest.store_challenges(response, tried):
                    return self._send_with_auth_retry(build_request, on_result, tried, retries_left - 1)
            return on_result(request, response)

        request = build_request()
        self.transactions.send_request(
            request, self.dialog.get_next_hop(self._flow, self._scope), on_response
        )

    def _update_contact(self, response: Message) -> None:
        """Behind NAT, use the address that the remote party observed (`received`, `rport`) as Contact."""
        with suppress(ValueError):
            self._contact = str(ip_address(response.via.received or "")), int(response.via.rport or "")


_GLARE_WAIT_MS = 3000
_MIN_REFRESH_DELAY_MS = 1000
_SESSION_EXPIRES = re.compile(r"(\d{1,6})(?:.*refresher\s*=\s*(uac|uas))?")


class SessionTimer:
    """Never requests a session timer, but honours one that the remote party sets."""

    def __init__(
        self,
        leg: Leg,
        description: SdpNegotiator,
        on_sdp: Callable[[Message], None],
        on_lost: Callable[[], None],
    ) -> None:
        self.is_offering = False
        self._leg, self._description, self._on_sdp, self._on_lost = leg, description, on_sdp, on_lost
        self._supports_update = False

    def apply_headers(self, message: Message) -> Headers:
        """Apply the timer in an INVITE, an UPDATE or their 2xx. Returns headers for the local 2xx."""
        self._supports_update |= "update" in message.get_header_tokens("allow")
        self._leg.cancel_timer("refresh")
        if not (timer := _SESSION_EXPIRES.match(message.get_header("session-expires").lower())):
            return []
        has_timers, local_role = (
            "timer" in message.get_header_tokens("supported"),
            "uac" if message.status else "uas",
        )
        seconds, refresher = int(timer[1]), timer[2] or ("uac" if has_timers else local_role)
        if refresher == local_role:
            self._schedule_refresh(max(seconds * 1000 / 2, _MIN_REFRESH_DELAY_MS), seconds)
        return [("Session-Expires", f"{seconds};refresher={refresher}"), *[("Require", "timer")] * has_timers]

    def _schedule_refresh(self, delay_ms: float, interval_s: int) -> None:
        if not self._leg.is_ended:
            self._leg.start_timer("refresh", delay_ms, lambda: self._send_refresh(interval_s))

    def _send_refresh(self, interval_s: int) -> None:
        def on_response(request: Request, response: Message | None) -> None:
            if (status := response.status if response else 408) < 200:
                return
            was_offering, self.is_offering = self.is_offering, False
            if response and status < 300:
                self.apply_headers(response)
                if request.method == "INVITE":
                    self._leg.send_ack(self._leg.dialog, request)
                if was_offering and response.sdp:
                    self._on_sdp(response)
            elif status == 491:
                self._schedule_refresh(_GLARE_WAIT_MS, interval_s)
            elif status in (408, 481):
                self._on_lost()

        self.is_offering = not self._supports_update
        method, sdp = ("INVITE", self._description.create_offer()) if self.is_offering else ("UPDATE", "")
        self._leg.send_request(
            method, on_response, [("Session-Expires", f"{interval_s};refresher=uac")], sdp=sdp
        )
