"""HTTP requests to an agent, with time and size limits, no automatic redirects and no environment proxy."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rig.wire.transport import (
    Dial,
    DialFailed,
    classify_connection_error,
    classify_http_status,
    get_tls_context,
)

MAX_BODY_BYTES = 1_000_000


@dataclass(frozen=True)
class HttpResponse:
    body: bytes
    redirect: str | None
    location: str | None = None
    """The `Location` header of a successful response."""


async def send_request(
    dial: Dial, description: str, method: str, url: str, headers: Mapping[str, str], **body: Any
) -> HttpResponse:
    """`description` names the request in error messages, as in "the webhook". Raises DialFailed."""
    import httpx2

    try:
        async with (
            asyncio.timeout(dial.connect_timeout_ms / 1000),
            httpx2.AsyncClient(verify=get_tls_context(dial.ca_file), trust_env=False, timeout=None) as client,
            client.stream(
                method, url, headers={"Accept-Encoding": "identity", **headers}, **body
            ) as response,
        ):
            if response.has_redirect_location:
                return HttpResponse(b"", response.headers["location"])
            if not response.is_success:
                failure = classify_http_status(response.status_code, description)
                failure.status = response.status_code
                raise failure
            received = bytearray()
            async for chunk in response.aiter_bytes():
                received += chunk
                if len(received) > MAX_BODY_BYTES:
                    raise DialFailed(f"{description} sent more than {MAX_BODY_BYTES // 10**6} MB.")
            return HttpResponse(bytes(received), None, response.headers.get("location"))
    except TimeoutError as error:
        fix = "Check the agent, or raise `agent.connect_timeout_ms`."
        raise DialFailed(
            f"{description} did not answer within {dial.connect_timeout_ms} ms. {fix}"
        ) from error
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        raise classify_connection_error(error, url) from error
