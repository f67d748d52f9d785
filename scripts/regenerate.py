"""Regenerate the element-wise and row-wise built-ins from their `forward` alone, and check them.

    python scripts/regenerate.py FOLDER [OP ...] [--backend NAME] [-k TEXT] [--jobs N]

FOLDER must be new. It gets a copy of each op with no derivative, native function or kernel, which saves its inputs.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from opkit.suite.regenerated import op_names, stripped


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("ops", nargs="*", help="default: all that can be traced")
    parser.add_argument("--backend", action="append", help="as for opkit check")
    parser.add_argument("-k", dest="select", help="as for opkit check")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists already")
    if unknown := set(options.ops) - set(op_names()):
        parser.error(f"not element-wise or row-wise built-ins that can be traced: {', '.join(sorted(unknown))}")
    command = ["check", *(str(stripped(name, options.folder)) for name in options.ops or op_names())]
    command += [f"--backend={backend}" for backend in options.backend or ()]
    command += [f"{flag}{value}" for flag, value in (("-k", options.select), ("-j", options.jobs)) if value]
    return subprocess.run([sys.executable, "-m", "opkit", *command], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
