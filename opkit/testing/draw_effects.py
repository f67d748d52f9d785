"""Fits a drawn case to what an op has fixed about its tensors. The families draw as if each were a plain float."""

import math
from dataclasses import replace

import torch

from opkit.core.declare.declaration import Declaration
from opkit.core.declare.domains import Integers
from opkit.core.declare.dtypes import FLOATS
from opkit.core.declare.layout import broadcast_shape
from opkit.core.declare.random import KEYS
from opkit.core.declare.tensors import TensorSpec, allowed_dtypes
from opkit.testing.cases import Case, Drawn

_SOME_INTEGERS = 1000  # more than a 16-bit float holds exactly


def conformed(op: Declaration, case: Case) -> Case:
    specs = list(op.tensors.values())
    dtypes = [(bool(t.shape), t.dtype) for t, spec in zip(case.tensors, specs, strict=True) if t and spec.dtype is None]
    deciding = [dtype for has_axes, dtype in dtypes if has_axes or not any(each for each, _ in dtypes)]
    is_double = torch.float64 in (deciding if op.family == "elementwise" else [dtype for _, dtype in dtypes[:1]])
    own = torch.float64 if is_double else torch.float32
    tensors = [drawn and _conformed(op, spec, drawn, own) for drawn, spec in zip(case.tensors, specs, strict=True)]
    for position in op.written.values():
        drawn = tensors[position]
        assert drawn is not None
        whole = broadcast_shape([t.shape for t in tensors if t]) if op.family == "elementwise" else None
        layout = "contiguous" if drawn.layout == "expanded" else drawn.layout
        tensors[position] = replace(drawn, shape=drawn.shape if whole is None else whole, layout=layout)
        if tensors[position] != drawn:  # its shape may have changed the op's dtype
            return conformed(op, replace(case, tensors=tuple(tensors)))
    constant = [i for i, spec in enumerate(op.outputs.values()) if not spec.differentiable]
    return replace(case, tensors=tuple(tensors), unused_outputs=tuple(sorted({*case.unused_outputs, *constant})))


def _conformed(op: Declaration, spec: TensorSpec, drawn: Drawn, own: torch.dtype) -> Drawn:
    if spec.random:
        return Drawn(drawn.shape, torch.int64, "key", low=0, high=KEYS / 2)
    if spec.constant or op.mutates:
        drawn = replace(drawn, requires_grad=False)
    if spec.is_number:
        return replace(drawn, shape=(), dtype=own if drawn.dtype.itemsize < 4 else drawn.dtype)
    if spec.dtype is None or op.family == "custom" or (op.family == "rowwise" and spec.is_index):
        return drawn
    (dtype,) = allowed_dtypes(spec.dtype, own)
    if dtype.is_floating_point:
        # A check of fp64 gradients cannot use one whose dtype is fixed at less.
        precise = dtype in FLOATS and (dtype == torch.float64 or own != torch.float64)
        return replace(drawn, dtype=dtype, requires_grad=drawn.requires_grad and precise)
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    bounds = spec.values if isinstance(spec.values, Integers) else Integers(-_SOME_INTEGERS, _SOME_INTEGERS)
    low, high = max(low, bounds.low), min(high, bounds.high)
    planted = tuple(math.floor(value) for value in drawn.planted if low <= value <= high)
    return Drawn(drawn.shape, dtype, drawn.layout, planted, low=low, high=high)
