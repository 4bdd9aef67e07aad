"""Fills a project with runs to look at, and takes screenshots of the console.

    python scripts/showroom.py fill FOLDER [--days N]
    python scripts/showroom.py shoot FOLDER [PATH...] [--out FOLDER] [--dark] [--phone] [--click SELECTOR]

`rig serve` in that folder shows it. Its calls include voice-2, unrecorded-1, untimed-1 and untimed-2,
real-1 from production and its replay-1. It has the sweep `models` and the load test `ramp`.
"""

import argparse
import os
import re
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.browser import fail_on_page_errors, launch_chromium
from tests.support.command import RIG


@contextmanager
def run_console(directory):
    """Start `rig serve`, and yield its URL, token and process."""
    options = {"cwd": directory, "env": os.environ | {"RIG_HOME": str(directory.absolute() / ".rig")}}
    with subprocess.Popen(
        [RIG, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True, **options
    ) as server:
        try:
            url, token = re.search(r"(http://\S+)/\?token=(\S+)", server.stdout.readline()).groups()
            yield url, token, psutil.Process(server.pid)
        finally:
            server.terminate()


def populate_project(options):
    from rig.store.store import Store
    from tests.support.showroom import Showroom

    options.folder.mkdir(parents=True, exist_ok=True)
    with closing(Store(options.folder / ".rig")) as store:
        showroom = Showroom(store, options.folder.absolute())
        showroom.add_history(options.days, repeats=2)
        showroom.add_comparison_runs()
        showroom.add_example_runs()


def take_screenshots(options):
    options.out.mkdir(parents=True, exist_ok=True)
    size = {"width": 390, "height": 844} if options.phone else {"width": 1360, "height": 860}
    with run_console(options.folder) as (url, token, _), launch_chromium() as browser:
        tab = browser.new_page(base_url=url, viewport=size, color_scheme="dark" if options.dark else "light")
        with fail_on_page_errors(tab):
            tab.goto(f"/docs?token={token}")
            for path in options.paths or ["/", "/runs/last", "/calls/voice-2"]:
                tab.goto(path, wait_until="networkidle")
                if options.click:
                    tab.click(options.click)
                    tab.wait_for_timeout(2000)
                name = re.sub(r"\W+", "-", path).strip("-")[-60:] or "history"
                file = options.out / f"{name}{'-dark' * options.dark}{'-phone' * options.phone}.png"
                tab.screenshot(path=file, full_page=not options.click)
                print(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=("fill", "shoot"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("paths", nargs="*")
    parser.add_argument("--days", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("screenshots"))
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--phone", action="store_true")
    parser.add_argument("--click", help="Click this on each page first.")
    arguments = parser.parse_args()
    {"fill": populate_project, "shoot": take_screenshots}[arguments.job](arguments)
