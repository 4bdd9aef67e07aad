import os
import signal
from functools import partialmethod
from http.server import ThreadingHTTPServer

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")

# Not in a fixture, because module-scoped fixtures would run before it.
os.environ.pop("RIG_STORE_URL", None)

# With the default poll interval, each test's server would take 0.5 s to shut down.
ThreadingHTTPServer.serve_forever = partialmethod(ThreadingHTTPServer.serve_forever, poll_interval=0.02)

# A shell's background jobs ignore SIGINT, and each `rig` process that a test interrupts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SHARED_SERVER_DIRECTORIES = ("tests/console/", "tests/wire/sip/")
PIPECAT_TEST_FILES = ("tests/cli/test_demo.py", "tests/test_conformance.py")


def pytest_xdist_auto_num_workers(config):
    """Use two workers, since many tests mostly wait. Explicitly named tests are faster with no workers."""
    return 2 if config.args_source == config.ArgsSource.TESTPATHS else 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Distribute tests by file. A pipecat agent needs both cores, so its tests run last, on one worker."""
    items.sort(key=lambda item: item.nodeid.startswith(PIPECAT_TEST_FILES))
    for item in items:
        file = item.nodeid.partition("::")[0]
        group = (
            "pipecat"
            if file in PIPECAT_TEST_FILES
            else next(filter(file.startswith, SHARED_SERVER_DIRECTORIES), file)
        )
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def rig_home(tmp_path, monkeypatch):
    monkeypatch.setenv("RIG_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def write_suite(tmp_path):
    def write(text, name="suite.yaml"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write
