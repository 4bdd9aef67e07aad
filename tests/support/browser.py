"""Real Chromium on a real console. One browser and one server serve a whole session.

`console` gives a test an empty project of its own, `page` a tab that is signed in to it, and `client` an
HTTP client with the token. A script error, or a breach of the content security policy, fails the test.
A test with a `page` cannot call `asyncio.run`, nor so `run_suite`: do that in an earlier fixture.
"""

import asyncio
import socket
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.programs import require_program

TOKEN = "a-token-for-the-tests"
TIMEOUT_MS = 90_000


@contextmanager
def launch_chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=TIMEOUT_MS)
    path = require_program("chromium", "chromium-browser", "google-chrome")
    flags = ["--mute-audio", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path, args=flags)) as browser,
    ):
        yield browser


@contextmanager
def fail_on_page_errors(tab):
    """Fail on any script error or console error. HTTP 4xx responses are left for the test to check."""
    errors = []
    tab.set_default_timeout(TIMEOUT_MS)
    tab.on("pageerror", lambda error: errors.append(error.stack or error.message))
    tab.on(
        "console",
        lambda message: (
            message.type == "error" and "status of 4" not in message.text and errors.append(message.text)
        ),
    )
    with closing(tab):
        yield tab
    assert not errors


def wait_until(condition):
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {TIMEOUT_MS} ms"
        time.sleep(0.05)
    return result


@dataclass
class ConsoleHandle:
    url: str
    state: object

    @property
    def project(self):
        return self.state.project

    @property
    def store(self):
        return self.project.store

    @property
    def directory(self):
        return self.project.root

    @contextmanager
    def use_project(self, directory: Path):
        from rig.console.project import Project
        from rig.store.store import Store

        directory.mkdir(exist_ok=True)
        with closing(Store(directory / ".rig")) as store:
            self.state.project = Project(directory, store)
            with closing(self.project.jobs):
                yield self


@pytest.fixture(scope="session")
def console_server():
    from rig.console.server import create_server

    server = create_server(None, TOKEN)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield ConsoleHandle(url, server.config.app.app.state)
        server.should_exit = True
        thread.join()


@pytest.fixture
def console(console_server, tmp_path):
    with console_server.use_project(tmp_path / "project") as console:
        yield console


@pytest.fixture
def client(console):
    import httpx2

    options = {
        "headers": {"Authorization": f"Bearer {TOKEN}"},
        "timeout": TIMEOUT_MS / 1000,
        "trust_env": False,
    }
    with httpx2.Client(
        base_url=console.url, verify=False, **options
    ) as client:  # plain HTTP: load no certificates
        yield client


@pytest.fixture(scope="session")
def browser_context(console_server):
    """Also yields the event loop that Playwright leaves running in this thread, hidden from other tests."""
    with launch_chromium() as browser:
        context = browser.new_context(base_url=console_server.url, viewport={"width": 1280, "height": 900})
        context.add_init_script(f"location.host && localStorage.setItem('rig-token', '{TOKEN}')")
        context.request.get(f"/static/icon.svg?token={TOKEN}")
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)
        yield context, loop
        asyncio._set_running_loop(loop)


@pytest.fixture
def page(browser_context, console):
    context, loop = browser_context
    asyncio._set_running_loop(loop)
    try:
        with fail_on_page_errors(context.new_page()) as page:
            yield page
    finally:
        asyncio._set_running_loop(None)
