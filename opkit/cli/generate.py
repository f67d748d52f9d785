"""Write the derivative and the kernel that opkit derives for a folder into it, to be tuned by hand."""

import argparse

from opkit.errors import NoKernelError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP", help="an op's folder")


def run(args: argparse.Namespace) -> int:
    from opkit.core.discovery import open_folder
    from opkit.core.generate.missing import write_missing

    folder = open_folder(args.op)
    source = folder.op.source
    if folder.op.family == "custom":
        if source.missing:
            raise NoKernelError(
                f"{folder.path} lacks {' and '.join(source.missing)}, and opkit cannot write a custom op's kernels or "
                "their launches; `opkit new NAME --kind custom` makes an example"
            )
        if not hasattr(source.cpu, "backward"):
            print(f"opkit cannot write a custom op's backward(), and {folder.name} needs none: torch derives it.")
            return 0
    written = write_missing(source)
    for name in written:
        print(f"{'Added the derivative to' if name == 'cpu_kernel.py' else 'Wrote'} {folder.path / name}")
    if written:
        print("These are now yours to edit, and no longer follow a change to forward().")
    else:
        print(f"Nothing is missing from {folder.path}.")
    return 0
