"""Check ops against their formulas, on every backend that is present. This needs no GPU."""

import argparse
import os
from pathlib import Path

from opkit.build.cache import write_atomically
from opkit.errors import UsageError
from opkit.testing import check
from opkit.testing.results import BACKENDS
from opkit.testing.runner import TIME_LIMIT_S


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help="an op's name or folder (default: every built-in op)")
    add("--json", type=Path, metavar="FILE", help="write every result here")
    add("--seed", type=int, default=0, metavar="N", help="chooses the inputs (default: 0)")
    add("--deep", action="store_true", help="try many more inputs")
    add("--backend", action="append", choices=BACKENDS, help="only this backend; may be repeated")
    add("-k", dest="text", metavar="TEXT", help="only the checks whose 'OP BACKEND CHECK' holds TEXT")
    add("-j", "--jobs", type=int, metavar="N", help="workers to run at once (default: one a core, up to 12)")
    add("--time-limit", type=float, default=TIME_LIMIT_S, metavar="S", help="for one case (default: %(default)g s)")


def run(args: argparse.Namespace) -> int:
    if args.json:
        _require_writable(args.json.resolve())
    report = check(
        *args.ops,
        seed=args.seed,
        deep=args.deep,
        backends=args.backend or BACKENDS,
        select=args.text,
        jobs=args.jobs,
        time_limit=args.time_limit,
        progress=lambda op: print(op, flush=True),
    )
    if args.json:
        write_atomically(args.json.resolve(), report.to_json().encode())
    print(f"\n{report}")
    return 0 if report else 1


def _require_writable(path: Path) -> None:
    """Fail now, and not once there are results to lose."""
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: its folder is read-only")
