"""Run the test suite on an installed wheel instead of the checkout. It needs pip and the test extra, and no network.

The wheel goes into a scratch folder, beside a copy of the tests and of what they read. pytest runs there, so give
files that it should write as absolute paths.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("docs", "examples", "scripts", "tests", ".ci")
IN_PARALLEL = ("--numprocesses=logical", "--maxprocesses=8", "--dist=loadgroup")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("pytest_arguments", nargs=argparse.REMAINDER, help="-n0 runs in one process")
    args = parser.parse_args()
    if not args.wheel.is_file():
        parser.error(f"{args.wheel} does not exist; `make dist` builds a wheel")
    with tempfile.TemporaryDirectory(prefix="opkit-wheel-") as scratch:
        place = Path(scratch).resolve()
        pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
        if status := subprocess.call([*pip, "install", "--no-index", "--no-deps", "--target", place, args.wheel]):
            return status
        for folder in FOLDERS:
            shutil.copytree(ROOT / folder, place / folder, ignore=shutil.ignore_patterns("__pycache__"))
        for file in filter(Path.is_file, ROOT.iterdir()):
            shutil.copy(file, place)
        inherited = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        paths = [str(path) for path in (place, *inherited) if path != ROOT]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OPKIT_INSTALLED_IN": str(place)}
        pytest = [sys.executable, "-m", "pytest", "-p", "scripts.require_installed", *IN_PARALLEL]
        return subprocess.call([*pytest, *args.pytest_arguments], cwd=place, env=environment)


if __name__ == "__main__":
    sys.exit(main())
