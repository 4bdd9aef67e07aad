"""Copies the front-end libraries from npm into the package, so that users need neither Node nor a CDN.

    python scripts/vendor.py

To upgrade one, or to add an icon, change the lists below and run it again.
"""

import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

VENDOR_DIRECTORY = Path(__file__).parents[1] / "rig/report/html/static/vendor"
PACKAGES = {
    "wavesurfer": ("wavesurfer.js@8.1.2", ["dist/wavesurfer.min.js"]),
    "uplot": ("uplot@1.6.32", ["dist/uPlot.iife.min.js", "dist/uPlot.min.css"]),
    "inter": ("@fontsource-variable/inter@6.0.1", ["files/inter-latin-wght-normal.woff2"]),
    "lucide": ("lucide-static@1.94.0", []),
}
ICONS = """
    activity arrow-left arrow-right audio-lines bell braces chart-line check chevron-down chevron-left
    chevron-right circle-help clock copy crosshair download file-text flask-conical gauge git-compare
    grip-vertical history inbox info keyboard list-checks lock maximize-2 minus pause pencil phone play plus
    search settings shield-check square sun-moon thumbs-down thumbs-up trash-2 triangle-alert upload
    wrench x zoom-in zoom-out
"""


def fetch_package(package, directory):
    command = ["npm", "pack", "--silent", "--ignore-scripts", package]
    name = subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stdout.strip()
    return tarfile.open(Path(directory) / name)


def extract_svg_body(svg):
    return " ".join(re.search(r"<svg[^>]*>(.*)</svg>", svg, re.DOTALL)[1].split())


def main():
    shutil.rmtree(VENDOR_DIRECTORY, ignore_errors=True)
    for name, (package, files) in PACKAGES.items():
        (target_directory := VENDOR_DIRECTORY / name).mkdir(parents=True)
        (target_directory / "VERSION").write_text(f"{package}\n")
        with TemporaryDirectory() as directory, fetch_package(package, directory) as archive:
            for file in ("LICENSE", *files):
                (target_directory / Path(file).name).write_bytes(
                    archive.extractfile(f"package/{file}").read()
                )
            if name == "lucide":
                svgs = {
                    icon_name: archive.extractfile(f"package/icons/{icon_name}.svg")
                    for icon_name in ICONS.split()
                }
                icons = {icon_name: extract_svg_body(svg.read().decode()) for icon_name, svg in svgs.items()}
                (target_directory / "icons.json").write_text(json.dumps(icons, indent=0) + "\n")
        print(package)


if __name__ == "__main__":
    main()
