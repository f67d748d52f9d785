"""Compile op.cu files to PTX, and build the emulator. Takes plain data, and needs neither torch nor a GPU."""

from opkit.build.builder import build
from opkit.build.prebuilt import write_prebuilt
from opkit.build.ptxas import assemble
from opkit.build.runtime import build_host_runtime
from opkit.build.target import Target, default_compiler
from opkit.build.toolchain import Tool, describe_toolchain, find_ptxas
from opkit.build.unit import INCLUDE_DIR, KERNEL_ABI, Artifact, Entry, Param, Unit

__all__ = [
    "INCLUDE_DIR",
    "KERNEL_ABI",
    "Artifact",
    "Entry",
    "Param",
    "Target",
    "Tool",
    "Unit",
    "assemble",
    "build",
    "build_host_runtime",
    "default_compiler",
    "describe_toolchain",
    "find_ptxas",
    "write_prebuilt",
]
