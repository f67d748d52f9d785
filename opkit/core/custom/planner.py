"""Runs cuda_kernel.py's `forward(gpu, t)` and `backward(gpu, t)`, with all that a layout decides worked out ahead."""

import warnings
from typing import Any

import torch

from opkit.backends.device import Device
from opkit.backends.torch_private import without_autocast
from opkit.backends.torch_versions import tf32_allowed
from opkit.build.unit import Unit
from opkit.core.custom.call import Call, collected
from opkit.core.custom.counting import CountingCall, require_found
from opkit.core.custom.gpu import Gpu
from opkit.core.custom.kernels import Kernels
from opkit.core.custom.rule import Resolved
from opkit.core.declare.declaration import Declaration, Plan, Scalars, Tensors
from opkit.core.declare.dtypes import dtype_names
from opkit.core.declare.layout import ALIGNMENT, Layout, strides_like
from opkit.core.kernel.planner import Planner, zeros_plan
from opkit.errors import InputTypeError, NoKernelError, UsageError


class CustomPlanner(Planner):
    runs_authors_code = True

    def __init__(self, declaration: Declaration) -> None:
        super().__init__(declaration)
        source, has_kernel = declaration.source, declaration.has_backward and not declaration.delegate
        directions = ["forward", "backward"] if has_kernel else ["forward"]
        self._kernels = Kernels(source, [] if "cuda_kernel.py" in source.missing else directions)
        self._gpus: dict[object, Gpu] = {}

    def require_kernels(self) -> Kernels:
        """Every build and every plan starts here, so none gets past a folder that has no kernel."""
        op = self.declaration
        if missing := op.source.missing:
            raise NoKernelError(
                f"{op.name} has no kernel yet: {op.source.folder} lacks {' and '.join(missing)}. For now, "
                'use CPU tensors without the emulator, or run the formula `with opkit.backend("reference"):`'
            )
        return self._kernels

    def settings(self) -> tuple[Any, ...]:
        return tf32_allowed(), torch.are_deterministic_algorithms_enabled()

    def make_unit(self, *variant: Any) -> Unit:
        dtype, options, name = variant
        return self.require_kernels().unit(dtype, self.declaration.choices, options, name)

    def units(self) -> list[Unit]:
        return [
            self.unit(dtype, options, name)
            for dtype in self.declaration.dtypes
            for options in self.declaration.option_combinations()
            for name, variant in self.require_kernels().variants(dtype).items()
            if variant.in_default_build
        ]

    def plan(self, direction: str, device: Device, frame: Resolved, reads: Tensors, scalars: Scalars) -> Plan:
        op, backward, layouts = self.declaration, direction == "BACKWARD", frame.layouts(reads)
        gpu, names = self._gpu(device, frame, scalars), list(frame.results)[: len(layouts) - len(op.mutates)]
        no_outputs = backward and all(0 in frame.sizes.shape_of(op.specs[name]) for name in op.incoming)
        if not frame.uncounted and (no_outputs or all(layout is None or 0 in layout.shape for layout in layouts)):
            return zeros_plan(layouts)

        function, where = getattr(op.source.cuda, direction.lower()), f"{op.source.cuda.__file__}: {direction.lower()}"
        named = dict(zip(op.backward_reads if backward else op.tensors, reads, strict=False))
        read_names, copies = list(named), _misplaced(op, named)
        targets = {name: layout for name, layout in zip(names, layouts, strict=False) if layout}
        constant = {name: None for name in names if name not in targets} | {"sizes": frame.sizes}
        unused = [name for name in op.incoming if backward and named[name] is None]
        # With the stride 0 along each axis that is broadcast, a kernel can index these as it does any other.
        expanded = {
            name: frame.sizes.shape_of(spec)
            for name, spec in op.tensors.items()
            if spec.broadcasts and named.get(name) is not None
        }

        keys = [name for name, t in named.items() if t is not None and op.specs[name].random]
        in_place = list(op.written.values())

        def run(reads: Tensors, scalars: Scalars) -> list[Any]:
            op.runtime_scalars(scalars, gpu.real)
            if not op.deterministic and torch.are_deterministic_algorithms_enabled():
                _refuse_determinism(op.name)
            values = dict(zip((*op.scalars, *read_names), (*scalars, *reads), strict=False), **constant)
            for name in unused:
                values[name] = frame.stored(name, None)
            for name, layout in copies.items():
                values[name] = layout.empty().copy_(values[name])
            for name, shape in expanded.items():
                values[name] = values[name].expand(shape)
            for name in keys:
                values[name] = values[name][(0,) * values[name].dim()] if values[name].numel() else None
            if frame.uncounted:
                call: Call = CountingCall(values, frame, reads, where)
            else:
                call = Call(values, targets, op.specs, op.mutates)
            with without_autocast():  # it would change the dtype of a torch product between two launches
                function(gpu, call)
            if isinstance(call, CountingCall):
                require_found(call)
            return [*collected(call, names, reads, where), *(reads[position] for position in in_place)]

        return run

    def _gpu(self, device: Device, frame: Resolved, scalars: Scalars) -> Gpu:
        op, kernels = self.declaration, self.require_kernels()
        if frame.dtype not in op.dtypes:
            raise InputTypeError(
                f"{op.name}: there is no kernel for {frame.dtype}; use {dtype_names(op.dtypes)}, "
                'or run the formula `with opkit.backend("reference"):`'
            )
        key = device, frame.device, frame.dtype, op.chosen_options(scalars)
        if key not in self._gpus:
            self._gpus[key] = Gpu(self, kernels, *key)
        return self._gpus[key]


def _refuse_determinism(name: str) -> None:
    """As torch's own ops do when they have no deterministic form."""
    message = f"{name} is declared with deterministic=False, but torch.use_deterministic_algorithms is on"
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise UsageError(f"{message}. Turn that off for this op, or give it warn_only=True")
    warnings.warn(message, stacklevel=2)


def _misplaced(op: Declaration, reads: dict[str, Any]) -> dict[str, Layout]:
    """The saved results that no longer lie as forward made them. A hook on saved tensors may return any layout."""
    misplaced = {}
    for name, spec in op.results.items():
        if (tensor := reads.get(name)) is not None:
            # Where its model was not saved, nothing says in which order the axes lay.
            strides = strides_like(tensor.shape, reads.get(spec.like, tensor) if spec.like else None)
            layout = Layout(tensor.shape, strides, tensor.dtype, tensor.device)
            if tensor.data_ptr() % ALIGNMENT or not layout.lies_as(tensor.stride()):
                misplaced[name] = layout
    return misplaced
