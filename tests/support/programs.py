"""External programs that tests start. A missing one skips the test, or fails it in CI."""

import os
import shutil
from pathlib import Path

import pytest

DEBIAN_PACKAGES = {
    "baresip": "baresip-core",
    "cc": "build-essential",
    "chromium": "chromium",
    "initdb": "postgresql",
    "kamailio": "kamailio kamailio-tls-modules",
    "sipp": "sip-tester",
    "tshark": "tshark",
}


def skip_outside_ci(reason):
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require_program(name, *alternative_names):
    """Return the program's path. Debian installs servers outside a user's PATH."""
    directories = [*os.get_exec_path(), "/usr/sbin", *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    for candidate in (name, *alternative_names):
        if path := shutil.which(candidate, path=os.pathsep.join(directories)):
            return path
    skip_outside_ci(f"{name} is not installed. On Debian: apt-get install {DEBIAN_PACKAGES[name]}")
    return None
