"""A language model's HTTP endpoint: the restricted transport for all requests, and error translation."""

import asyncio
import ssl
from collections.abc import Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import urlsplit

import orjson

if TYPE_CHECKING:
    import httpx2

MAX_RESPONSE_BYTES = 4_000_000
PLACEHOLDER_MODEL = "default"
"""Single-model servers ignore the model name, but some require the field."""
_MAX_DETAIL_CHARS = 300
_MIN_SECRET_CHARS = 8

FailureKind = Literal["status", "connection", "timeout", "garbage", "token_cap", "context"]


class ModelError(Exception):
    """The message is a predicate with no subject or full stop: "answered HTTP 404: no such model"."""

    def __init__(self, message: str, kind: FailureKind, status: int | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.kind, self.status)


@dataclass(frozen=True)
class Endpoint:
    url: str
    """A base URL such as http://host/v1, or the full URL ending in /chat/completions."""
    model: str | None
    headers: Mapping[str, str] = field(repr=False)
    """Includes the API key, if there is one."""
    tls: ssl.SSLContext
    timeout_s: float
    """Per attempt, from connecting to the last byte of the response."""

    def build_client_options(self, path: str) -> dict[str, Any]:
        """Return options for either SDK. The transport sets the URL and headers, so `api_key` is not sent."""
        return {
            "api_key": "unused",
            "base_url": "http://unused.invalid",
            "timeout": None,
            "http_client": _create_http_client(self, path),
        }

    @contextmanager
    def translate_errors(self, library: ModuleType) -> Iterator[None]:
        """Translate the exceptions of `openai` or `anthropic`, which share their names, to ModelError."""
        try:
            yield
        except library.APIStatusError as error:
            status = error.status_code
            redirect_detail = "a redirect, which is not followed"
            detail = (
                redirect_detail
                if 300 <= status < 400
                else self._sanitize_detail(_extract_error_detail(error.response.content))
            )
            raise ModelError(f"answered HTTP {status}: {detail}".rstrip(": "), "status", status) from error
        except library.APITimeoutError as error:
            raise ModelError(f"did not answer within {self.timeout_s:g} s", "timeout") from error
        except library.APIConnectionError as error:
            if isinstance(error.__cause__, ModelError):
                raise error.__cause__ from None
            reason = self._sanitize_detail(str(error.__cause__ or "")) or "the connection was lost"
            raise ModelError(f"could not be reached: {reason}", "connection") from error

    def create_malformed_error(self, expected: str, body: bytes) -> ModelError:
        detail = self._sanitize_detail(_extract_error_detail(body)) or "an empty reply"
        return ModelError(f"did not send {expected}, but: {detail}", "garbage")

    def mask_credentials(self, text: str) -> str:
        """Mask any credential from `headers` that the server echoed in `text`."""
        for name, value in self.headers.items():
            if any(word in name.lower() for word in ("auth", "key", "token", "secret", "cookie")):
                for secret in (word for word in value.split() if len(word) >= _MIN_SECRET_CHARS):
                    text = text.replace(secret, "***")
        return text

    def _sanitize_detail(self, text: str) -> str:
        return " ".join(self.mask_credentials(text).split())[:_MAX_DETAIL_CHARS].rstrip(".")


def _extract_error_detail(body: bytes) -> str:
    try:
        parsed = orjson.loads(body)
    except ValueError:
        parsed = None
    match parsed:
        case (
            {"error": {"message": str(detail)} | str(detail)}
            | [{"error": {"message": str(detail)}}]
            | {"message": str(detail)}
            | {"detail": str(detail)}
        ):
            return detail
    return body.decode(errors="replace")


def _create_http_client(endpoint: Endpoint, path: str) -> httpx2.AsyncClient:
    """Return a client that sends only `endpoint.headers`, and limits a response's duration and size.

    The SDKs otherwise add headers from OPENAI_* and ANTHROPIC_* variables, for any server.
    """
    import httpx2  # slow to import, and unused by a run that has no language model

    limits = httpx2.Limits(max_connections=None)
    network = httpx2.AsyncHTTPTransport(verify=endpoint.tls, trust_env=False, limits=limits)

    class RestrictedTransport(httpx2.AsyncBaseTransport):
        async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
            try:
                async with asyncio.timeout(endpoint.timeout_s):
                    return await _send_request(network, _build_request(endpoint, path, request.content))
            except TimeoutError as error:
                raise httpx2.ReadTimeout("timed out") from error

        async def aclose(self) -> None:
            await network.aclose()

    return httpx2.AsyncClient(transport=RestrictedTransport(), trust_env=False, follow_redirects=False)


def _build_request(endpoint: Endpoint, path: str, body: bytes) -> httpx2.Request:
    import httpx2

    headers = httpx2.Headers({"Content-Type": "application/json", "User-Agent": "voicerig"})
    try:
        headers.update(endpoint.headers)
        url = urlsplit(endpoint.url)
        base = url.path.rstrip("/").removesuffix(path)
        if path.startswith("/v1/"):  # Anthropic's base URL is written with and without /v1
            base = base.removesuffix("/v1")
        full_url = url._replace(path=base + path).geturl()
        request = httpx2.Request("POST", full_url, headers=headers, content=body)
    except (ValueError, httpx2.InvalidURL) as error:
        raise ModelError("has a URL or a header that cannot be sent", "connection") from error
    if request.url.userinfo and "Authorization" not in headers:
        return next(httpx2.BasicAuth(request.url.username, request.url.password).auth_flow(request))
    return request


async def _send_request(network: httpx2.AsyncHTTPTransport, request: httpx2.Request) -> httpx2.Response:
    import httpx2

    body = bytearray()
    async with aclosing(await network.handle_async_request(request)) as response:
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > MAX_RESPONSE_BYTES:
                raise ModelError(f"sent more than {MAX_RESPONSE_BYTES // 10**6} MB", "garbage")
    retry_headers = {name: value for name, value in response.headers.items() if "retry" in name}
    return httpx2.Response(response.status_code, headers=retry_headers, content=bytes(body))
