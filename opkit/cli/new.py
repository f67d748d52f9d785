"""Make an op folder from a template."""

import argparse
import shlex
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the op's name, a Python identifier")
    parser.add_argument("--dir", type=Path, default=Path(), help="make DIR/NAME (default: the current folder)")
    parser.add_argument("--kind", default="elementwise", help="the op's family (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    from opkit.core.discovery import builtin_names
    from opkit.core.folder.scaffold import new_op

    folder = new_op(args.name, args.dir, args.kind)
    # A bare name could be taken for a built-in op's.
    path = str(args.dir / folder.name) if args.dir != Path() else f"./{folder.name}"
    print(f"Made {path}, a working op. Put your maths in cpu_kernel.py and op.cu, and its signature in mod.py.")
    print(f"  build it:  opkit build {shlex.quote(path)}")
    print(f"  check it:  opkit check {shlex.quote(path)}")
    print(f"  call it:   {args.name} = opkit.load({path!r})")
    if args.name in builtin_names():
        print(f"Always give commands its path: `opkit check {args.name}` would check the built-in op of that name.")
    return 0
