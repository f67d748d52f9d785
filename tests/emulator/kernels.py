"""Bare kernels, launched straight on a Device."""

import re
from pathlib import Path
from struct import Struct

import torch

from opkit.backends.emulator import emulator
from opkit.backends.replay import address
from opkit.build import Entry, Param, Unit

KERNEL = re.compile(r"KERNEL (?:__\w+__\(.*?\) )?(\w+)\((.*?)\)")
SCALARS = {"int": ("i", "int", 4), "float": ("f", "float", 4), "double": ("d", "float", 8)}


class Kernels:
    """An op.cu whose kernels start with KERNEL, and take pointers, ints, floats and doubles."""

    def __init__(self, folder: Path, text: str, exact_arch=None):
        source = folder / "op.cu"
        source.write_text(text)
        entries, self.packers = [], {}
        for symbol, params in KERNEL.findall(text):
            types = [("Q", "int", 8) if "*" in p else SCALARS[p.split()[0]] for p in params.split(",") if p]
            entries.append(Entry(symbol, tuple(Param("p", kind, size, size) for _, kind, size in types)))
            self.packers[symbol] = Struct("".join(code for code, _, _ in types))
        prelude = '#define KERNEL extern "C" __global__ void\n'
        self.unit = Unit("bare", "bare", "", source, prelude, tuple(entries), exact_arch=exact_arch)
        self.arch = exact_arch and int(exact_arch[:-1])

    def launcher(self, symbol, grid=1, block=32, shared=0, checked=False, device=None):
        grid, block = ((size, 1, 1) if isinstance(size, int) else size for size in (grid, block))
        device = device or emulator(self.arch, checked)
        return device.launcher(self.unit, symbol, self.packers[symbol], grid, block, shared)

    def run(self, symbol, *values, **options):
        """Launch, and return the first argument, which is the output."""
        self.launcher(symbol, **options)(*(address(v) if isinstance(v, torch.Tensor) else v for v in values))
        return values[0] if values else None

    def ints(self, symbol, count, *values, **options):
        return self.run(symbol, torch.zeros(count, dtype=torch.int32), *values, **options).tolist()

    def line_of(self, mark):
        """The pattern for the place of the one line that ends in the comment `mark`."""
        (number,) = (i + 1 for i, line in enumerate(self.unit.source.read_text().split("\n")) if line.endswith(mark))
        return rf"op\.cu:{number}\b"
