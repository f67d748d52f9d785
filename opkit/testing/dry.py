"""What a case would launch and cost, found without compiling or running a kernel."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from struct import Struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkit.backends.device import Device, Dim3, Launcher, Mapper
from opkit.backends.emulator import emulator
from opkit.backends.replay import recording_after
from opkit.backends.selection import Backend
from opkit.backends.selection import backend as use_backend
from opkit.backends.torch_private import EagerMode
from opkit.build import Unit
from opkit.core.declare.gradients import Saving
from opkit.core.op import Op
from opkit.errors import InputError, LaunchError
from opkit.testing.cases import Case
from opkit.testing.draw_effects import conformed
from opkit.testing.trial import SETTINGS, Trial, in_dtype, torch_settings

_MOST_INPUT_ELEMENTS = 2**23
_MOST_MADE_ELEMENTS = 2**25
_MOST_LAUNCHES = 1000  # Python that launches until a kernel says "done" would never end


class Launch(NamedTuple):
    variant: str
    symbol: str
    blocks: int
    threads: int  # in all


@dataclass
class DryRun:
    launches: list[Launch] = field(default_factory=list)
    refusal: LaunchError | None = None  # of a launch that no such GPU would take
    impossible: bool = False  # the case is too large to try, or the op does not accept it


class _TooMuchError(Exception):
    pass


class _Meter(EagerMode):
    """Counts the elements that torch makes, up to `most`. New tensors hold zeros, since no kernel will fill them."""

    def __init__(self, most: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.elements, self._most = 0, most

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not func.is_view:
            self.elements += result.numel()
            if self.elements > self._most:
                raise _TooMuchError
            if "empty" in func.overloadpacket.__name__:
                result.zero_()
        return result


class _DryDevice(Device):
    """Has a posed GPU's limits, and only notes each launch."""

    emulated = True

    def __init__(self, arch: int | None) -> None:
        self.limits, self.run = emulator(arch).limits, DryRun()

    def launcher(self, unit: Unit, symbol: str, packer: Struct, grid: Dim3, block: Dim3, shared: int = 0) -> Launcher:
        try:
            return super().launcher(unit, symbol, packer, grid, block, shared)
        except LaunchError as error:
            self.run.refusal = error
            raise

    def _mapper(self, tensor: Tensor, box: Sequence[int], swizzle: int) -> Mapper:
        return lambda address: bytes(128)

    def _launcher(self, unit: Unit, symbol: str, packer: Struct, grid: Dim3, block: Dim3, shared: int) -> Launcher:
        def launch(*values: object) -> None:
            self.run.launches.append(Launch(unit.variant, symbol, math.prod(grid), math.prod(grid + block)))
            if len(self.run.launches) > _MOST_LAUNCHES:
                raise _TooMuchError

        return launch


_device = cache(_DryDevice)


class _DryBackend(Backend):
    def kernel_device(self, op: str, place: torch.device) -> Device:
        return _device(self.arch)


@cache
def _backend(arch: int | None) -> Backend:
    return _DryBackend("dry", emulates=True, arch=arch)


def dry_run(op: Op, case: Case, backend: str) -> DryRun:
    """Both passes. Where the op's Python reads what a kernel wrote, this is a guess: it reads zeros."""
    if any(drawn and math.prod(drawn.shape) > _MOST_INPUT_ELEMENTS for drawn in case.tensors):
        return DryRun(impossible=True)
    arch, case = SETTINGS[backend].arch, conformed(op.declaration, case)
    zeros = [torch.zeros(drawn.shape, dtype=drawn.dtype) if drawn else None for drawn in case.tensors]
    tensors = Trial(op, case, backend).tensors if op.fix_up else case.place(zeros, "cpu")
    wanted, dry = op.declaration.wanted(tensors), _backend(arch)
    run = _device(arch).run = DryRun()
    # Any other error may come of the zeros. If it is real, the real run reports it.
    with suppress(Exception), torch.no_grad(), use_backend("reference"), recording_after(None), torch_settings(case):
        try:
            with _Meter(_MOST_MADE_ELEMENTS):
                results = op.runner.forward(dry, tensors, case.scalars)
                grads = [
                    torch.zeros_like(out) if spec.differentiable else None
                    for out, spec in zip(results, op.declaration.outputs.values(), strict=False)
                ]
                if wanted and not op.declaration.delegate and any(grad is not None for grad in grads):
                    reads = *grads, *Saving(op.declaration, tensors, wanted).pick(tensors, results)
                    op.runner.backward(dry, reads, wanted, case.scalars)
        except (_TooMuchError, InputError):
            run.impossible = True
    return run


def formula_work(trial: Trial, most: int) -> int | None:
    """The elements that the formula's forward makes, or None if they are over `most`. A kernel does about as much."""
    with suppress(Exception), torch.no_grad(), _Meter(most) as meter:  # an error is the real run's to report
        trial.outputs(trial.op.formula, in_dtype(trial.tensors, torch.float32))
    return meter.elements if meter.elements <= most else None
