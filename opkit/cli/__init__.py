"""The `opkit` command.

Each command is a module: its docstring is its help, `configure(parser)` adds its arguments, and `run(args)` returns
the exit status. They import torch inside `run`, so that help and wrong calls are answered at once.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from opkit.cli import bench, build, check, doctor, generate, list_ops, new
from opkit.errors import OpkitError, UsageError

COMMANDS = {
    "new": new,
    "generate": generate,
    "build": build,
    "check": check,
    "list": list_ops,
    "bench": bench,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="opkit", description="Write, build, check and measure PyTorch ops.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        command.configure(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    args = parser.parse_args(argv)
    try:
        status: int = COMMANDS[args.command].run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `opkit list | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        return 1
    except (OpkitError, OSError) as error:
        print(f"opkit {args.command}: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print(f"opkit {args.command}: interrupted", file=sys.stderr)
        return 130
