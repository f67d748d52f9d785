"""Turn a unit into a job: the commands that compile it, and the key that its result is stored under."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkit.build.cache import digest
from opkit.build.headers import borrowed_crt, headers_identity, nvrtc_folders
from opkit.build.sources import Snapshot
from opkit.build.target import Target, Version, choose_code, default_compiler
from opkit.build.toolchain import find_compiler
from opkit.build.unit import Unit

Command = tuple[str, ...]

_USUAL_POSED_ARCH = 80


@dataclass(frozen=True)
class Job:
    """The commands run in a folder that holds the snapshot. They compile `main`, and leave "out" + `suffix`."""

    unit: Unit
    snapshot: Snapshot
    main: str
    commands: tuple[Command, ...]
    arch: str
    suffix: str
    key: str
    cuda: Version = (0, 0)  # the compiler's


def plan(unit: Unit, snapshot: Snapshot, target: Target) -> Job:
    flags: Command = ("-std=c++17",)
    if target.compiler == "host":  # the PTX that a GPU would get, with the source lines that reports quote
        target = Target(default_compiler(), target.arch or max(unit.min_arch, _USUAL_POSED_ARCH))
        flags += ("-lineinfo",)
    compiler, main = find_compiler(target.compiler, target.driver), "unit.cu"
    arch, suffix = choose_code(unit, target, compiler.cuda, compiler.archs)
    # A cubin comes with its PTX, from which the kernels' parameters are read.
    outputs = ["out.ptx", "out.cubin"] if suffix == ".cubin" else ["out.ptx"]
    flags += (f"-arch={'sm' if suffix == '.cubin' else 'compute'}_{arch}",)
    commands: list[Command] = []
    identity, folders = compiler.identity, list(compiler.include_dirs)
    if snapshot.has_outside_headers():
        if target.compiler == "nvrtc":
            crt, folders = borrowed_crt(folders), nvrtc_folders(folders)
            identity += headers_identity(*folders, *([crt] if crt else []))
            commands += [("ln", "-s", str(crt), "crt")] if crt else []
        else:
            flags += ("--expt-relaxed-constexpr",)  # for std::min and std::numeric_limits in device code
    if target.compiler == "nvrtc":
        includes = (f"-I{folder}" for folder in folders)
        # Without -default-device NVRTC takes a generic lambda in device code for a host function.
        commands += [(*compiler.command, main, *outputs, "--", *flags, "-default-device", "-I.", *includes)]
    else:
        commands = [(*compiler.command, main, *flags, f"-{out.removeprefix('out.')}", "-o", out) for out in outputs]
    # Paths count, because assertions and the emulator's reports quote them.
    texts = (part for file in snapshot.files for part in (file.path, file.text, repr(file.links)))
    return Job(unit, snapshot, main, tuple(commands), arch, suffix, job_key(identity, commands, *texts), compiler.cuda)


def job_key(compiler: str, commands: Sequence[Command], *texts: str | bytes) -> str:
    return digest(compiler, repr([command[1:] for command in commands]), *texts)
