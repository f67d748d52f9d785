"""List the built-in ops, and those of installed packages."""

import argparse
import sys

from opkit.errors import OpkitError


def configure(parser: argparse.ArgumentParser) -> None:
    """This command takes no arguments."""


def run(args: argparse.Namespace) -> int:
    from opkit.core.discovery import builtin_names, open_builtin, open_packaged
    from opkit.core.folder.packages import installed_ops

    installed, errors = installed_ops()
    ops = [*((name, None) for name in builtin_names()), *((op.full_name, op) for op in installed)]
    width = max((len(name) for name, _ in ops), default=0)
    status = int(bool(errors))
    for name, packaged in ops:
        try:
            folder = open_packaged(packaged) if packaged else open_builtin(name)
        except OpkitError as error:  # a folder that is half written must not hide the others
            print(f"{name:{width}}  error: {error}", file=sys.stderr)
            status = 1
        else:
            print(f"{name:{width}}  {folder.op.family:11}  {folder.summary}")
    for problem in errors:
        print(f"opkit list: error: {problem}", file=sys.stderr)
    return status
