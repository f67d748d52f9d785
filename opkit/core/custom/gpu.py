"""The `gpu` that a custom op's cuda_kernel.py launches on: a real one, or the emulator."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opkit.backends.device import Device, Dim3, Launcher
from opkit.backends.replay import address, issue
from opkit.core.custom.kernels import Kernels, Variant, entry_name
from opkit.core.custom.parameters import Encoder, tensor_map
from opkit.core.declare.dtypes import compute_dtype
from opkit.core.kernel import abi
from opkit.core.kernel.planner import Planner
from opkit.core.recent import Recent
from opkit.errors import LaunchError, OldGpuError

Extent = int | tuple[int, ...]


class Gpu:
    """Launches one op's kernels on one device, for one dtype and one combination of `one_of` options."""

    def __init__(
        self,
        planner: Planner,
        kernels: Kernels,
        device: Device,
        place: torch.device,
        dtype: torch.dtype,
        options: tuple[Any, ...],
    ) -> None:
        self.limits = device.limits
        self.emulated = device.emulated
        self.dtype, self.real = dtype, compute_dtype(dtype)
        self._planner, self._kernels, self._device, self._place, self._options = (
            planner,
            kernels,
            device,
            place,
            options,
        )
        self._bound: Recent[tuple[Launcher, list[Encoder]]] = Recent()

    def scratch(self, shape: int | Sequence[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
        """Contiguous working memory from torch's allocator, so streams and graph capture are safe."""
        shape = (shape,) if isinstance(shape, int) else shape
        return (torch.zeros if zero else torch.empty)(shape, dtype=dtype, device=self._place)

    def launch(
        self, symbol: str, grid: Extent, block: Extent, *args: Any, shared: int = 0, variant: str | None = None
    ) -> None:
        """Queue a kernel on torch's current stream, with `shared` bytes of dynamic shared memory.

        `variant` is needed where several hold the kernel. Nothing runs if the grid is empty.
        """
        key = symbol, grid, block, shared, variant
        try:
            launcher, encoders = self._bound[key]
        except (KeyError, TypeError):  # what cannot be hashed is refused by _bind
            launcher, encoders = self._bound.keep(key, self._bind(*key))
        if len(args) != len(encoders):
            names = ", ".join(self._kernels.parameters[symbol])
            raise LaunchError(f"{self._where(symbol)}: it takes ({names}), but {len(args)} arguments were given")
        values: list[Any] = []
        for encode, arg in zip(encoders, args):  # noqa: B905 (the keyword costs as much as an argument)
            values += encode(arg)
        issue(launcher, *values)

    def _where(self, symbol: str) -> str:
        return f"{self._planner.declaration.name}: cannot launch {symbol}"

    def _bind(
        self, symbol: str, grid: Extent, block: Extent, shared: int, variant: str | None
    ) -> tuple[Launcher, list[Encoder]]:
        where, declared = self._where(symbol), self._kernels.parameters
        if not isinstance(symbol, str) or symbol not in declared:
            raise LaunchError(f"{where}: KERNELS declares only {', '.join(declared)}")
        if not isinstance(shared, int):
            raise LaunchError(f"{where}: shared must be a whole number of bytes, not {shared!r}")
        codes = [parameter.codes(self.dtype) for parameter in declared[symbol].values()]
        aligns = [parameter.param(name, self.dtype).align for name, parameter in declared[symbol].items()]
        launcher = self._device.launcher(
            self._planner.unit(self.dtype, self._options, self._variant(symbol, variant).name),
            entry_name(symbol, self.dtype),
            abi.packer_for(list(zip(codes, aligns, strict=True))),
            _three(grid, f"{where}: the grid"),
            _three(block, f"{where}: the block"),
            shared,
        )
        encoders = []
        for name, parameter in declared[symbol].items():
            encode = parameter.encoder(f"{where}: {name}", self.dtype, self._place)
            maps = parameter is tensor_map and 0 not in _three(grid, where)
            encoders.append(partial(self._unmapped, where, encode) if maps else encode)
        return partial(_with_maps, launcher) if tensor_map in declared[symbol].values() else launcher, encoders

    def _unmapped(self, where: str, encode: Encoder, value: Any) -> Sequence[Any]:
        """A mapper and an address. They meet only at the launch, since each replay has its own address."""
        (boxes,) = encode(value)
        try:
            return ([self._device.mapper(*boxes), address(boxes.tensor)],)
        except LaunchError as error:
            raise LaunchError(f"{where}: {error}") from None

    def _variant(self, symbol: str, name: str | None) -> Variant:
        where, arch = self._where(symbol), self.limits.arch
        holders = [variant for variant in self._kernels.variants(self.dtype).values() if variant.holds(symbol)]
        chosen = [variant for variant in holders if name in (None, variant.name)]
        if len(chosen) != 1:
            names = [variant.name for variant in holders]
            raise LaunchError(f"{where}: variant={name!r}, but for {self.dtype} it must be one of {names}")
        (variant,) = chosen
        if not variant.runs_on(arch):
            needed = variant.exact_arch or f"{variant.min_arch} or later"
            kind = LaunchError if any(holder.runs_on(arch) for holder in holders) else OldGpuError
            raise kind(
                f"{where}: it needs compute_{needed}, and this device is compute_{arch}; "
                '`with opkit.backend("reference"):` runs the formula instead'
            )
        return variant


def _with_maps(launcher: Launcher, *values: Any) -> None:
    launcher(*[each[0](each[1]) if type(each) is list else each for each in values])


def _three(extent: Extent, what: str) -> Dim3:
    sizes = extent if isinstance(extent, tuple) else (extent,)
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, int) for size in sizes):
        raise LaunchError(f"{what} must be an integer or a tuple of up to three, not {extent!r}")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z
