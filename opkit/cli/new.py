"""Make an op folder from a template, or from a function."""

import argparse
import shlex
from pathlib import Path

from opkit._first_ops import FIRST_OPS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the op's name, a Python identifier")
    parser.add_argument("--dir", type=Path, default=Path(), help="make DIR/NAME (default: the current folder)")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--kind", default="elementwise", help="the op's family (default: %(default)s)")
    start.add_argument("--from", dest="function", metavar="FILE.py:FUNCTION", help="run FILE, and use this formula")


def run(args: argparse.Namespace) -> int:
    from opkit.core.folder.scaffold import new_op
    from opkit.core.generate.functions import find_function, fixed_arguments, new_op_from, usual_kinds

    if args.function is None:
        folder = new_op(args.name, args.dir, args.kind)
        advice = "Put your maths in cpu_kernel.py and op.cu, and its signature in mod.py."
    else:
        fused = find_function(args.function)
        folder = new_op_from(fused, args.name, args.dir)
        advice = "Put the ranges of its arguments in mod.py."
        if fixed := fixed_arguments(fused, usual_kinds(fused)):
            advice += f" It takes only {' and '.join(f'{name}={value!r}' for name, value in fixed.items())}."
    # A bare name could be taken for a built-in op's.
    path = str(args.dir / folder.name) if args.dir != Path() else f"./{folder.name}"
    print(f"Made {path}, a working op. {advice}")
    print(f"  build it:  opkit build {shlex.quote(path)}")
    print(f"  check it:  opkit check {shlex.quote(path)}")
    print(f"  call it:   {args.name} = opkit.load({path!r})")
    if args.name in FIRST_OPS:
        print(f"Always give commands its path: `opkit check {args.name}` would check the built-in op of that name.")
    return 0
