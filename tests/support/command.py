"""The installed `rig` command."""

import subprocess
import sys
from pathlib import Path

RIG = Path(sys.executable).with_name("rig")


def run_rig(*arguments, **options):
    return subprocess.run([RIG, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options)
