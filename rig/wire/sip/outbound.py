"""Dialling an agent over SIP: connecting to the first hop, sending the INVITE, and classifying errors."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from rig.wire.addresses import get_address_scope, is_port_unbound
from rig.wire.sip.dialog import Dialog
from rig.wire.sip.media import SdpNegotiator
from rig.wire.sip.message import (
    MAX_MESSAGE_BYTES,
    Address,
    Headers,
    Message,
    Request,
    SipUrl,
    extract_uri,
    format_host_port,
    generate_token,
    parse_url,
)
from rig.wire.sip.session import Session, SipConnection
from rig.wire.sip.sockets import OnData, ReconnectingClient, UdpPort, create_udp_socket, find_local_address
from rig.wire.sip.transactions import Flow
from rig.wire.transport import (
    CallRejectedError,
    Dial,
    DialFailed,
    SetupError,
    classify_connection_error,
    get_tls_context,
)

_AGENT_ERROR_STATUSES = {
    (486, 600): ("busy", "The agent has no line free."),
    (404, 410, 484, 604): ("not found", "Check the user or number in `agent.url`."),
    (408, 480, 487): ("no answer", "Is the agent running, and registered?"),
    (603, 607): ("declined", "See the agent's log."),
}
_SETUP_ERROR_STATUSES = {
    (402, 403, 608): ("forbidden", "Check `agent.username`, `agent.password`, and the addresses it allows."),
    (416, 420, 421, 494, 513): ("not understood", "Check `agent.url`, `agent.headers` and the context."),
}


def classify_error_response(response: Message, dial: Dial, negotiator: SdpNegotiator) -> DialFailed:
    status = response.status
    summary = f"the call was answered with {status} {response.reason:.80}".rstrip()
    if status in (401, 407):
        if not dial.password:
            return SetupError(f"forbidden: {summary}. Set `agent.username` and `agent.password`.")
        fix = "Check `agent.username` and `agent.password`. The rig has MD5 and SHA-256 digests."
        return SetupError(f"forbidden: {summary}, and the password did not help. {fix}")
    if status in (415, 488, 606):
        return negotiator.build_codec_error(summary)
    if status < 400:
        redirect_uri = extract_uri(response.get_header("contact")).partition("?")[0]
        return SetupError(f"redirected: {summary}. To call {redirect_uri!r:.100}, put it in `agent.url`.")
    for error_class, meanings in (
        (CallRejectedError, _AGENT_ERROR_STATUSES),
        (SetupError, _SETUP_ERROR_STATUSES),
    ):
        for statuses, (name, fix) in meanings.items():
            if status in statuses:
                return error_class(f"{name}: {summary}. {fix}")
    return CallRejectedError(f"{summary}.")


_KEEPALIVE_MS = 25_000
"""A NAT may expire a mapping after 30 s."""


class OutboundSession(Session):
    def send_invite(self) -> None:
        dial, leg = self._dial, self.leg
        url = parse_url(dial.url)
        url = replace(url, user=url.user or dial.to_number)
        self.has_response = False
        self._ringing_invite: Request | None = None
        self._cancelled: Request | None = None
        self._has_early_media = False
        self._dialogs_by_tag: dict[str, Dialog] = {}

        # A PBX identifies the account by From, so the caller's number goes in P-Asserted-Identity.
        domain = format_host_port(url.host)
        caller = f"<{url.scheme}:{dial.from_number}@{domain}>"
        headers: Headers = [("User-Agent", "voicerig"), ("Accept", "application/sdp")]
        if dial.username:
            headers = [*headers, ("P-Asserted-Identity", caller)]
            caller = f'"{dial.from_number}" <{url.scheme}:{dial.username.partition("@")[0]}@{domain}>'
        overridden_names = {name.lower() for name in dial.headers}
        headers = [
            header
            for header in (*headers, *_build_context_headers(dial.parameters))
            if header[0].lower() not in overridden_names
        ]
        routes = [f"<{_add_loose_routing(dial.proxy)}>"] if dial.proxy else []
        parties = f"{caller};tag={leg.transactions.tag}", f"<{replace(url, parameters='')}>"
        leg.dialog = self._initial_dialog = Dialog(dial.call_id, *parties, str(url), routes)

        leg.start_timer("response", dial.connect_timeout_ms, self._on_response_timeout)
        leg.start_timer("answer", dial.ring_timeout_ms, self._on_ring_timeout)
        offer = self._media.negotiator.create_offer()
        leg.send_request("INVITE", self._on_response, [*headers, *dial.headers.items()], sdp=offer)

    def hang_up(self) -> None:
        super().hang_up()
        if (invite := self._ringing_invite) and invite is not self._cancelled:
            self._cancelled = invite
            cancel = replace(invite, method="CANCEL", headers=(), sdp="")
            self.leg.transactions.send_request(cancel, self._flow.remote, lambda response: None)

    def _on_response(self, invite: Request, response: Message | None) -> None:
        self.has_response = True
        self.leg.cancel_timer("response")
        is_provisional = response is not None and response.status < 200 and not self._dialogs_by_tag
        self._ringing_invite = invite if is_provisional else None
        if not response:
            self._on_response_timeout()
        elif response.status >= 300:
            self.fail_call(classify_error_response(response, self._dial, self._media.negotiator))
        elif response.status >= 200:
            self._on_answer(invite, response)
        elif self.leg.is_ended:
            self.hang_up()  # CANCEL may only be sent after a provisional response
        elif response.status > 100:
            self._on_progress(response)

    def _on_progress(self, response: Message) -> None:
        self._record_timing("ring_ms")
        if not response.sdp:
            return
        try:
            self._media.apply_sdp(response.sdp)
        except DialFailed:
            return  # the final response may come from another fork, with a usable SDP
        self._has_early_media = True
        if self._dial.early_media:
            self.leg.cancel_timer("answer")
            self._mark_open()

    def _on_answer(self, invite: Request, response: Message) -> None:
        is_new = response.to_tag not in self._dialogs_by_tag
        dialog = self._dialogs_by_tag.setdefault(
            response.to_tag, self._initial_dialog.with_response(response)
        )
        self.leg.send_ack(dialog, invite)
        if not is_new:
            return
        if len(self._dialogs_by_tag) > 1:
            self.leg.end_forked_dialog(dialog)
            return
        self.leg.dialog, self._is_established = dialog, True
        if self.leg.is_ended:  # the 2xx crossed the CANCEL
            self._send_bye()
            return
        self.leg.cancel_timer("answer")
        self._record_timing("answer_ms")
        self._note_early_media()
        self._session_timer.apply_headers(response)
        self._schedule_keepalive()
        if response.sdp or not self._has_early_media:
            self._apply_answer(response, may_hold=False)
        self._mark_open()

    def _note_early_media(self) -> None:
        if self._has_early_media and (heard_ms := self._media.first_received_ms) is not None:
            self._record_timing("early_media_ms", heard_ms)
            if not self._is_open:
                self._media.discard_early_packets()
                self._media.add_note(
                    "Audio came before the answer, and was left out. See `agent.early_media`."
                )

    def _schedule_keepalive(self) -> None:
        def send_keepalive() -> None:
            self._flow.send(b"\r\n\r\n", self._flow.remote)
            self._schedule_keepalive()

        self.leg.start_timer("keepalive", _KEEPALIVE_MS, send_keepalive)

    def _on_response_timeout(self) -> None:
        address, waited_s = (
            format_host_port(*self._flow.remote),
            (self._clock.now_ms() - self._started_ms) / 1000,
        )
        fix = "Is the agent running on that port, and on that transport?"
        self.fail_call(
            DialFailed(f"{address} did not respond over {self._flow.transport} in {waited_s:.0f} s. {fix}")
        )

    def _on_ring_timeout(self) -> None:
        limit_s = self._dial.ring_timeout_ms / 1000
        fix = "If it speaks without answering, set `agent.early_media`." if self._has_early_media else ""
        self.fail_call(
            DialFailed(f"no answer: the agent had not picked up after {limit_s:g} s. {fix}".rstrip())
        )


def _build_context_headers(context: dict[str, str]) -> Headers:
    return [(name if name[:2].lower() == "x-" else f"X-{name}", value) for name, value in context.items()]


def _add_loose_routing(proxy: str) -> str:
    url = str(parse_url(proxy))
    return url if ";lr" in url else f"{url};lr"


_POLL_INTERVAL_S = 1
_PING_TIMEOUT_S = 0.2


def get_first_hop(url: str, proxy: str | None) -> SipUrl:
    """A proxy URL with no transport inherits that of `url`, so TLS is never dropped implicitly."""
    agent = parse_url(url)
    hop = parse_url(proxy) if proxy else agent
    return hop if hop.has_explicit_transport else replace(hop, transport=agent.transport)


async def dial_agent(dial: Dial) -> SipConnection[OutboundSession]:
    """Raises DialFailed."""
    if (
        sum(len(f"{name}: {value}".encode()) for name, value in dial.parameters.items())
        > MAX_MESSAGE_BYTES // 2
    ):
        raise SetupError(
            f"`context` and `agent.parameters` exceed {MAX_MESSAGE_BYTES // 2} "
            "bytes, the limit for an INVITE. "
            "Shorten them."
        )
    hop, connection = get_first_hop(dial.url, dial.proxy), None
    unparsed: list[bytes] = []

    def on_data(data: bytes, source: Address) -> None:
        try:
            message = Message(data, source)
        except ValueError:
            unparsed[:] = unparsed or filter(None, [data.strip()])
            return
        if connection:
            connection.receive_message(message)

    try:
        async with asyncio.timeout(dial.connect_timeout_ms / 1000):
            flow, release = await _open_flow(hop, dial, on_data)
        try:
            connection = SipConnection(
                OutboundSession, dial, flow, get_address_scope([flow.remote[0]]), release
            )
        except OSError:
            release()
            raise
    except OSError as error:
        raise classify_connection_error(error, str(replace(hop, explicit_port=hop.port))) from error
    try:
        connection.session.send_invite()
        while not (await asyncio.wait([connection.opened], timeout=_POLL_INTERVAL_S))[0]:
            if failure := _detect_unreachable(flow, unparsed, has_response=connection.session.has_response):
                connection.session.fail_call(failure)
                connection.session.leg.transactions.stop()
        if failure := connection.opened.result():
            raise failure
    except BaseException:
        await connection.close()
        raise
    return connection


async def is_udp_port_open(hop: SipUrl) -> bool:
    """Probe with OPTIONS. Only a socket error returns False, since not every agent responds to OPTIONS."""
    loop = asyncio.get_running_loop()
    try:
        remote = await _resolve_hop(hop)
        with create_udp_socket(remote[0]) as probe, suppress(TimeoutError):
            probe.setblocking(False)
            probe.connect(remote)
            uri = f"sip:{format_host_port(*remote)}"
            ping = Request(
                "OPTIONS", uri, generate_token(), 1, f"<{uri}>;tag={generate_token()}", f"<{uri}>", ()
            )
            probe.send(ping.encode("UDP", probe.getsockname()[:2]))
            await asyncio.wait_for(loop.sock_recv(probe, MAX_MESSAGE_BYTES), _PING_TIMEOUT_S)
    except OSError:
        return False
    return True


async def _resolve_hop(hop: SipUrl) -> Address:
    """Prefer IPv4: UDP cannot fall back to a second address, and fewer agents listen on IPv6."""
    address_infos = await asyncio.get_running_loop().getaddrinfo(hop.host, hop.port, type=socket.SOCK_DGRAM)
    return str(min(address_infos, key=lambda entry: entry[0] != socket.AF_INET)[4][0]), hop.port


async def _open_flow(hop: SipUrl, dial: Dial, on_data: OnData) -> tuple[Flow, Callable[[], None]]:
    if hop.transport == "UDP":
        remote = await _resolve_hop(hop)
        port = UdpPort(find_local_address(remote))
        port.listen(on_data)
        return Flow("UDP", port.address, remote, port.send), port.close
    tls = get_tls_context(dial.ca_file) if hop.transport == "TLS" else None
    client = ReconnectingClient(hop.transport, (hop.host, hop.port), tls, on_data)
    return await client.open(), client.close


def _detect_unreachable(flow: Flow, unparsed: list[bytes], *, has_response: bool) -> DialFailed | None:
    address = format_host_port(*flow.remote)
    if unparsed and not has_response:
        return DialFailed(
            f"{address} did not answer in SIP, but with {unparsed[0]!r:.80}. Check `agent.url`."
        )
    if flow.is_closed:
        return DialFailed(f"{address} closed the connection before answering. If it takes TLS, use sips:.")
    if flow.transport == "UDP" and not has_response and is_port_unbound(*flow.remote):
        return DialFailed(f"nothing listens on UDP at {address}. Is the agent running on that port?")
    return None
