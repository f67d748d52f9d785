"""Compile ops to PTX. This needs no GPU."""

import argparse
import os
import re
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opkit._first_ops import reference_to
from opkit.build import Artifact, Target, Unit, assemble, build, default_compiler, find_ptxas, write_prebuilt
from opkit.build.toolchain import require_ptxas
from opkit.errors import NoKernelError, ToolchainError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help="an op's name or folder (default: every built-in op)")
    add("--arch", type=_arch, metavar="N", help="such as 90 (default: the GPU present, else each op's lowest)")
    add("--out", type=Path, metavar="DIR", help="also write the PTX and its manifest here")
    add("--compiler", choices=["nvrtc", "nvcc"], help="default: $OPKIT_COMPILER, else nvrtc")
    add("--assemble", action="store_true", help="require ptxas, and assemble cached PTX as well as new")
    add("-j", "--jobs", type=int, metavar="N", help="compilers to run at once (default: one a core)")
    add("-v", "--verbose", action="store_true", help="show each file, and its registers and spills")


def run(args: argparse.Namespace) -> int:
    from opkit.core.discovery import builtin_names, open_folder

    folders = [open_folder(op) for op in dict.fromkeys(args.ops or map(reference_to, builtin_names()))]
    if args.assemble:
        require_ptxas()
    target = _target(args)
    units, status = [], 0
    for folder in folders:
        try:
            units += folder.units(target.arch)
        except NoKernelError as error:  # it stops no other op
            print(f"opkit build: error: {error}", file=sys.stderr)
            status = 1
    if status and not units:
        return status
    artifacts = build(dict.fromkeys(units), target, jobs=args.jobs, progress=_show_progress)
    reports = _assemble([each for each in artifacts if each.fresh or args.assemble or args.verbose], args)
    if args.verbose:
        for artifact in artifacts:
            print(f"{artifact.unit.stem}: {artifact.path}")
            if artifact in reports:
                print(textwrap.indent(reports[artifact], "  "))
    fresh = sum(artifact.fresh for artifact in artifacts)
    archs = ", ".join(sorted({f"compute_{artifact.arch}" for artifact in artifacts}))
    print(f"{fresh} compiled, {len(artifacts) - fresh} up to date, {len(reports)} assembled by ptxas ({archs})")
    if args.out is not None:
        print(f"Wrote {write_prebuilt(artifacts, args.out)}")
    return status


def _arch(text: str) -> int:
    if found := re.fullmatch(r"(?:sm_|compute_)?([1-9]\d{1,2})", text):
        return int(found[1])
    raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability, such as 80 or 90")


def _target(args: argparse.Namespace) -> Target:
    from opkit.backends.cuda import gpu_target

    gpu = gpu_target() if args.arch is None else None
    return Target(
        args.compiler or default_compiler(),
        arch=gpu.arch if gpu else args.arch,
        # What is shipped must be PTX, even where this machine's old driver calls for machine code.
        driver=gpu.driver if gpu and args.out is None else None,
        # A request for particular PTX is not answered with what happens to lie beside the op.
        prebuilt=not (args.out or args.compiler or args.arch),
    )


def _show_progress(done: int, total: int, unit: Unit) -> None:
    print(f"[{done}/{total}] {unit.stem}", flush=True)


def _assemble(artifacts: list[Artifact], args: argparse.Namespace) -> dict[Artifact, str]:
    if find_ptxas() is None:
        return {}
    try:
        with ThreadPoolExecutor(args.jobs or os.cpu_count()) as threads:
            return dict(zip(artifacts, threads.map(assemble, artifacts), strict=True))
    except ToolchainError as error:
        if args.assemble:
            raise
        # A ptxas of another CUDA version says nothing about the PTX.
        print(f"opkit build: warning: not assembled: {error}", file=sys.stderr)
        return {}
