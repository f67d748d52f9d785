"""Check ops against their formulas, on every backend that is present. This needs no GPU."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any

from opkit.build.cache import write_atomically
from opkit.errors import UsageError
from opkit.testing import check, mutate
from opkit.testing.mutation import MUTANTS
from opkit.testing.results import ARCHS, BACKENDS
from opkit.testing.runner import TIME_LIMIT_S


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help="an op's name or folder (default: every built-in op)")
    add("--json", type=Path, metavar="FILE", help="write every result here")
    add("--seed", type=int, default=0, metavar="N", help="chooses the inputs (default: 0)")
    add("--deep", action="store_true", help="try many more inputs")
    add("--backend", action="append", choices=BACKENDS, help="only this backend; may be repeated")
    add("--arch", action="append", type=int, choices=ARCHS, help="the emulator poses as this GPU; may be repeated")
    add("-k", dest="text", metavar="TEXT", help="only the checks whose 'OP BACKEND CHECK' holds TEXT")
    add("-j", "--jobs", type=int, metavar="N", help="workers to run at once (default: one a core, up to 12)")
    add("--time-limit", type=float, default=TIME_LIMIT_S, metavar="S", help="for one case (default: %(default)g s)")
    add("--mutate", action="store_true", help="make small changes to op.cu, and list those that no check notices")
    add("--mutants", type=int, metavar="N", help=f"the most changes that --mutate tries in an op (default: {MUTANTS})")


def run(args: argparse.Namespace) -> int:
    if args.json:
        _require_writable(args.json.resolve())
    if args.mutants is not None and not args.mutate:
        raise UsageError("--mutants needs --mutate")
    command: Any = partial(mutate, mutants=MUTANTS if args.mutants is None else args.mutants) if args.mutate else check
    report = command(
        *args.ops,
        seed=args.seed,
        deep=args.deep,
        backends=args.backend or BACKENDS,
        arch=args.arch,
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
