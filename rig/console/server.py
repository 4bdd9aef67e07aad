"""The console's loopback server: the ASGI application, access control and the retention thread."""

import hmac
import os
import re
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from secrets import token_urlsafe
from threading import Event, Thread
from urllib.parse import quote

import uvicorn
from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rig.console.pages import PAGES
from rig.console.project import Project
from rig.console.web import Page, add_error_handlers
from rig.errors import BadInput, RigError
from rig.production.erasure import apply_retention
from rig.report.formatting import sanitize_text
from rig.report.html.environment import STATIC_DIRECTORY
from rig.store.store import Store
from rig.workers.launch import start_fork_server
from rig.workers.process import lower_priority

_LOOPBACK_HOST = re.compile(r"(?:127\.0\.0\.1|localhost)(?::(\d{1,5}))?", re.IGNORECASE)
_READ_METHODS = ("GET", "HEAD")
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'self' 'nonce-{nonce}'; img-src 'self'; "
    "font-src 'self'; media-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'"
)
_SECURITY_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "strict-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}
_NO_TOKEN_MESSAGE = (
    "This needs the console's token. Open the link that `rig serve` printed, or send it as a bearer token."
)


class AccessControlMiddleware:
    """Checks the host, origin and token of each request, and adds security headers to the response.

    A browser sends a cookie to every port of a host, including the agent's, so the cookie holds only a
    read-only key. A write needs the token itself, which pages keep in their origin's local storage.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self._token = app, token
        self._read_key = hmac.new(token.encode(), b"reading", "sha256").hexdigest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await (
                self.app(scope, receive, send) if scope["type"] == "lifespan" else _close_websocket(send)
            )
        request = Request(scope)
        request.state.nonce = token_urlsafe(16)
        rejection = self._check_access(request)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._add_headers(request, MutableHeaders(scope=message), is_authorized=not rejection)
            await send(message)

        return await (rejection or self.app)(scope, receive, send_with_headers)

    def _check_access(self, request: Request) -> PlainTextResponse | None:
        host = request.headers.get("host", "")
        if not _LOOPBACK_HOST.fullmatch(host):
            return PlainTextResponse("The console answers only as 127.0.0.1 or localhost.", 403)
        if request.headers.get("origin") not in (None, f"http://{host}"):
            return PlainTextResponse("The console answers only its own pages.", 403)
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        may_read = self._has_query_token(request) or _matches_secret(
            request.cookies.get(_get_cookie_name(request)), self._read_key
        )
        if (scheme.lower() == "bearer" and _matches_secret(bearer, self._token)) or (
            may_read and request.method in _READ_METHODS
        ):
            return None
        return PlainTextResponse(_NO_TOKEN_MESSAGE, 401, {"WWW-Authenticate": "Bearer"})

    def _has_query_token(self, request: Request) -> bool:
        return _matches_secret(request.query_params.get("token"), self._token)

    def _add_headers(self, request: Request, headers: MutableHeaders, *, is_authorized: bool) -> None:
        headers.update(
            _SECURITY_HEADERS
            | {"Content-Security-Policy": _CONTENT_SECURITY_POLICY.format(nonce=request.state.nonce)}
        )
        headers["Cache-Control"] = _get_cache_control(request) if is_authorized else "no-store"
        if is_authorized and self._has_query_token(request):
            headers.append(
                "Set-Cookie",
                f"{_get_cookie_name(request)}={self._read_key}; Path=/; HttpOnly; SameSite=Strict",
            )


def _get_cache_control(request: Request) -> str:
    if not request.scope["path"].startswith("/static/"):
        return "no-store"  # an erased recording must not remain in the browser's cache
    return "private, max-age=86400, immutable" if "v" in request.query_params else "no-cache"


def _get_cookie_name(request: Request) -> str:
    """The name includes the port, so that two consoles can be open at once."""
    return f"rig-{request.headers['host'].partition(':')[2]}"


def _matches_secret(candidate: str | None, secret: str) -> bool:
    return hmac.compare_digest((candidate or "").encode(errors="replace"), secret.encode())


async def _close_websocket(send: Send) -> None:
    await send({"type": "websocket.close"})


@contextmanager
def run_retention_thread(store: Store, interval_s: float = 60) -> Iterator[None]:
    """Apply retention periodically, rereading `rig.toml`. Exit waits for an erasure in progress."""
    stopped = Event()

    def apply_periodically() -> None:
        last_error = None
        while not stopped.wait(interval_s):
            try:
                apply_retention(store)
                last_error = None
            except (BadInput, RigError, OSError) as error:
                if str(error) != last_error:
                    print(sanitize_text(f"Old calls could not be forgotten: {error}"), file=sys.stderr)
                last_error = str(error)

    thread = Thread(target=apply_periodically, name="retention")
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def create_app(project: Project, token: str) -> ASGIApp:
    # FastAPI's built-in documentation pages load scripts from a CDN.
    app = FastAPI(
        title="voicerig",
        version=version("voicerig"),
        docs_url=None,
        redoc_url=None,
        openapi_url="/api/openapi.json",
    )
    pages: list[Page] = [import_module(f"rig.console.pages.{name}").page for name in PAGES]
    for page in pages:
        app.include_router(page.html)
        app.include_router(page.api)
    app.state.project, app.state.links = project, [page.link for page in pages if page.link]
    app.mount("/static/shared", StaticFiles(directory=STATIC_DIRECTORY))
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    add_error_handlers(app)
    return AccessControlMiddleware(app, token)


DEFAULT_PORT = 8600
_MIN_TOKEN_LENGTH = 16
_SHUTDOWN_TIMEOUT_S = 2
_SWITCH_INTERVAL_S = 0.001
"""The GIL switch interval. A page waits this long at each database row while a comparison is computed."""


def run_server(port: int | None, on_ready: Callable[[str], None]) -> None:
    """Serve until interrupted, then cancel any run that the console started. `on_ready` receives the URL."""
    token = _take_token()
    with _open_listener(port) as listener, closing(Store()) as store:
        project = Project(Path.cwd(), store)
        server = create_server(project, token)
        start_fork_server()
        lower_priority()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        for signal_number in (signal.SIGTERM, signal.SIGHUP):  # uvicorn re-raises the signal after shutdown
            if signal.getsignal(signal_number) is not signal.SIG_IGN:
                signal.signal(signal_number, server.handle_exit)
        with run_retention_thread(store), closing(project.jobs), suppress(KeyboardInterrupt):
            on_ready(f"http://127.0.0.1:{listener.getsockname()[1]}/?token={quote(token, safe='')}")
            server.run([listener])


def create_server(project: Project, token: str) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(project, token),
        log_level="warning",
        access_log=False,  # the log would contain the token
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
    )
    return uvicorn.Server(config)


def _take_token() -> str:
    """Remove the token from the environment, which an agent's command would inherit."""
    token = os.environ.pop("RIG_CONSOLE_TOKEN", "") or token_urlsafe(24)
    if len(token) < _MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()) or " " in token:
        raise BadInput(f"RIG_CONSOLE_TOKEN needs {_MIN_TOKEN_LENGTH} ASCII characters or more, and no space.")
    return token


def _open_listener(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _open_listener(0)
        cause = os.strerror(error.errno or 0).lower()
        raise BadInput(
            f"cannot listen on port {port}: {cause}. Give another --port, or 0 for any."
        ) from error
