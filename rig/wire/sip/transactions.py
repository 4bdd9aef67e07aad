"""SIP transactions (RFC 3261, section 17): retransmission, timeouts and duplicate detection."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf
from typing import Protocol

from rig.wire.sip.message import Address, Headers, Message, Request, generate_token

T1_MS = 500
T2_MS = 4000
TRANSACTION_TIMEOUT_MS = 64 * T1_MS

_MAX_CACHED_RESPONSES = 200

OnResponse = Callable[[Message | None], None]
"""Receives each response, or None if no final response arrived in time."""


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    def now_ms(self) -> float: ...
    def call_later(self, delay_ms: float, callback: Callable[[], None]) -> Timer: ...


@dataclass
class Flow:
    """The path between the rig and the first hop."""

    transport: str
    local: Address
    remote: Address
    send: Callable[[bytes, Address], None]
    """On TCP and TLS, the address argument is ignored."""
    is_closed: bool = False


class _Retransmitter:
    """Retransmits at doubling intervals until it is stopped or the transaction times out."""

    def __init__(
        self,
        clock: Clock,
        send: Callable[[], None],
        max_interval_ms: float | None,
        on_timeout: Callable[[], None],
    ) -> None:
        """If `max_interval_ms` is None, send once."""
        self._clock, self._send, self._max_interval_ms = clock, send, max_interval_ms
        self._deadline = self._retransmit_timer = clock.call_later(
            TRANSACTION_TIMEOUT_MS, lambda: self._handle_timeout(on_timeout)
        )
        self._send_and_reschedule(T1_MS)

    def stop(self) -> None:
        self._deadline.cancel()
        self._retransmit_timer.cancel()

    def _send_and_reschedule(self, interval_ms: float) -> None:
        if max_interval_ms := self._max_interval_ms:
            self._retransmit_timer = self._clock.call_later(
                interval_ms, lambda: self._send_and_reschedule(min(2 * interval_ms, max_interval_ms))
            )
        self._send()

    def _handle_timeout(self, on_timeout: Callable[[], None]) -> None:
        self.stop()
        on_timeout()


@dataclass
class _ClientTransaction:
    request: Request
    to: Address
    on_response: OnResponse
    retransmitter: _Retransmitter
    is_complete: bool = False


class TransactionLayer:
    """The client and server transactions of one call."""

    def __init__(self, flow: Flow, clock: Clock, on_request: Callable[[Message], None]) -> None:
        self.tag = generate_token()
        self._flow, self._clock, self._on_request = flow, clock, on_request
        self._is_unreliable = flow.transport == "UDP"
        self._clients: dict[tuple[str | None, str], _ClientTransaction] = {}
        self._cached_responses: dict[tuple[str | None, int, str], bytes] = {}
        self._unacknowledged: dict[int, _Retransmitter] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._unacknowledged) or not all(client.is_complete for client in self._clients.values())

    def send_once(self, request: Request, destination: Address) -> None:
        self._flow.send(request.encode(self._flow.transport, self._flow.local), destination)

    def send_request(self, request: Request, destination: Address, on_response: OnResponse) -> None:
        """`on_response` gets every 2xx to an INVITE (each needs an ACK), other final responses once."""
        key = request.branch, request.method

        def on_timeout() -> None:
            del self._clients[key]
            on_response(None)

        max_interval_ms = (inf if request.method == "INVITE" else T2_MS) if self._is_unreliable else None
        retransmitter = _Retransmitter(
            self._clock, lambda: self.send_once(request, destination), max_interval_ms, on_timeout
        )
        self._clients[key] = _ClientTransaction(request, destination, on_response, retransmitter)

    def send_response(
        self,
        request: Message,
        status: int,
        headers: Headers = (),
        sdp: str = "",
        on_no_ack: Callable[[], None] = lambda: None,
    ) -> None:
        data = self._cached_responses[_get_transaction_key(request)] = request.build_response(
            status, self.tag, headers, sdp
        )
        if len(self._cached_responses) > _MAX_CACHED_RESPONSES:
            del self._cached_responses[next(iter(self._cached_responses))]

        def transmit_response() -> None:
            self._flow.send(data, request.get_response_address())

        def on_timeout() -> None:
            del self._unacknowledged[request.cseq]
            on_no_ack()

        if request.method != "INVITE" or status < 200 or request.cseq in self._unacknowledged:
            transmit_response()
        else:  # a 2xx is retransmitted on every transport, since a later hop may lose it
            max_interval_ms = T2_MS if self._is_unreliable or status < 300 else None
            self._unacknowledged[request.cseq] = _Retransmitter(
                self._clock, transmit_response, max_interval_ms, on_timeout
            )

    def receive_message(self, message: Message) -> None:
        if message.status:
            if client := self._clients.get((message.via.branch, message.method)):
                self._handle_response(client, message)
        elif message.method == "ACK":
            if retransmitter := self._unacknowledged.pop(message.cseq, None):
                retransmitter.stop()
                self._on_request(message)
        elif cached_response := self._cached_responses.get(_get_transaction_key(message)):
            self._flow.send(cached_response, message.get_response_address())
        else:
            self._on_request(message)

    def stop(self) -> None:
        for retransmitter in (
            *self._unacknowledged.values(),
            *(client.retransmitter for client in self._clients.values()),
        ):
            retransmitter.stop()
        self._clients.clear()
        self._unacknowledged.clear()

    def _handle_response(self, client: _ClientTransaction, response: Message) -> None:
        request, is_duplicate = client.request, client.is_complete
        is_invite, is_final = request.method == "INVITE", response.status >= 200
        if is_invite or is_final:
            client.retransmitter.stop()
        client.is_complete |= is_final
        if is_invite and response.status >= 300:
            self.send_once(
                replace(request, method="ACK", remote=response.get_header("to"), headers=(), sdp=""),
                client.to,
            )
        elif is_final and not is_invite:
            del self._clients[request.branch, request.method]
        if not is_duplicate or response.status // 100 == 2:
            client.on_response(response)


def _get_transaction_key(request: Message) -> tuple[str | None, int, str]:
    return request.via.branch, request.cseq, request.method
