"""Forward is one kernel where the sizes allow. Otherwise, and in backward, cuBLAS multiplies the rows in parts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, Variant, any_view, int32, int64, pointer, real, view
from opkit.kernels.products import unrounded_mm

from . import fused
from .precision import operand_dtype

PTX, FORWARD, BACKWARD = "transition", "transition_forward", "transition_hidden_backward"
MOST_HIDDEN_VALUES = 2**25  # that exist at once
THREADS = 256

_SIZES = {"rows": int64, "width": int32}
_X, _BIAS = {"x": view(2), "weight": any_view(1)}, {"bias": any_view(1)}
_ACTIVATED = {"projected": view(2, "real"), **_BIAS, "activations": any_view(2), "gated": int32}
_STAGED = {
    "transition_normalize": {**_SIZES, **_X, **_BIAS, "y": any_view(2), "eps": real},
    "transition_activate": {**_SIZES, **_ACTIVATED},
    "transition_finish": {**_SIZES, "product": pointer, **_BIAS, "residual": view(2), "out": view(2)},
    "transition_activate_backward": {**_SIZES, **_ACTIVATED, "grad_hidden": pointer, "grad_projected": any_view(2)},
    "transition_normalize_backward": (
        {**_SIZES, **_X, "grad_y": pointer, "residual": view(2), "grad_x": view(2), "eps": real}
    ),
}
KERNELS = _STAGED | fused.KERNELS


def variants(dtype: torch.dtype) -> list[Variant]:
    return [Variant("staged", {"fused": False}, list(_STAGED)), *fused.variants(dtype)]


def _in_packs(gpu: Gpu, rows: Tensor, dtype: torch.dtype) -> Tensor:
    fits = rows.dtype == dtype and rows.is_contiguous() and rows.data_ptr() % 16 == 0
    return rows if fits else gpu.scratch(rows.shape, dtype).copy_(rows)


class _Staged:
    """What forward in stages shares with backward. The projections are up's, and then the gate's."""

    def __init__(self, gpu: Gpu, t: Call, operand: torch.dtype) -> None:
        self.gpu, self.t, self.operand, self.gated = gpu, t, operand, int(t.gate_weight is not None)
        self.weights = gpu.scratch(((1 + self.gated) * t.sizes.H, t.sizes.C), operand)
        for part, weight in zip(self.weights.split(t.sizes.H), (t.up_weight, t.gate_weight), strict=False):
            part.copy_(weight)

    def parts(self) -> Iterator[slice]:
        step = MOST_HIDDEN_VALUES // max(self.t.sizes.C, self.t.sizes.H)
        return (slice(first, first + step) for first in range(0, self.t.sizes.batch, step))

    def by_rows(self, name: str, shape: torch.Size, *arguments: Any) -> None:
        """A warp takes a row."""
        self.gpu.launch(f"transition_{name}", ceil_div(shape[0], THREADS // 32), THREADS, *shape, *arguments)

    def normalized(self, x: Tensor) -> Tensor:
        t, y = self.t, self.gpu.scratch(x.shape, self.operand)
        self.by_rows("normalize", x.shape, x, t.norm_weight, t.norm_bias, y, t.eps)
        return y

    def activate(self, name: str, y: Tensor, hidden: Tensor, *others: Tensor) -> None:
        self.by_rows(name, hidden.shape, unrounded_mm(y, self.weights.T), self.t.up_bias, hidden, self.gated, *others)


def forward(gpu: Gpu, t: Call) -> None:
    operand, x, out = operand_dtype(t.autocast, gpu.dtype), t.folded("x"), t.folded("out")
    if form := fused.form_for(gpu, t, operand):
        arguments = _in_packs(gpu, x, gpu.dtype), out, t.eps, int(t.residual)
        return fused.Fused(gpu, t, form, backward=False).launch(FORWARD, *arguments)
    staged, out_weight = _Staged(gpu, t, operand), t.out_weight.to(operand)
    for part in staged.parts():
        rows = x[part]
        hidden = gpu.scratch((len(rows), t.sizes.H), operand)
        staged.activate("activate", staged.normalized(rows), hidden)
        product = unrounded_mm(hidden, out_weight.T)
        staged.by_rows("finish", rows.shape, product, t.out_bias, rows if t.residual else None, out[part])


def backward(gpu: Gpu, t: Call) -> None:
    operand, size = operand_dtype(t.autocast, gpu.dtype), t.sizes.H
    staged, form = _Staged(gpu, t, operand), fused.form_for(gpu, t, operand)
    arranged = form and fused.Fused(gpu, t, form, backward=True)
    x, grad_out, grad_x = map(t.folded, ("x", "grad_out", "grad_x"))
    totals: dict[str, Tensor] = {}

    def wants(*names: str) -> bool:
        return any(getattr(t, f"grad_{name}") is not None for name in names)

    def add(name: str, part: Tensor) -> None:
        if wants(name):
            totals[name] = totals[name].add_(part) if name in totals else part

    for part in staged.parts():
        y, grad = staged.normalized(x[part]), _in_packs(gpu, grad_out[part], operand)
        hidden, grad_projected = (gpu.scratch((len(y), width), operand) for width in (size, len(staged.weights)))
        if arranged:
            arranged.launch(BACKWARD, y, grad, hidden, grad_projected)
        else:
            staged.activate(
                "activate_backward", y, hidden, unrounded_mm(grad, t.out_weight.to(operand)), grad_projected
            )
        if wants("out_weight"):
            add("out_weight", unrounded_mm(grad.T, hidden))
        if wants("up_weight", "gate_weight"):
            both = unrounded_mm(grad_projected.T, y)
            add("up_weight", both[:size])
            add("gate_weight", both[size:])
        if wants("up_bias"):
            add("up_bias", grad_projected[:, :size].sum(0, dtype=gpu.real))
        if wants("x", "norm_weight", "norm_bias"):
            grad_y = unrounded_mm(grad_projected, staged.weights)
            add("norm_bias", grad_y.sum(0))
            ends = grad_out[part] if t.residual else None, None if grad_x is None else grad_x[part]
            staged.by_rows("normalize_backward", y.shape, x[part], t.norm_weight, grad_y, *ends, t.eps)
            add("norm_weight", grad_y.sum(0))
    if wants("out_bias"):
        add("out_bias", grad_out.sum(0, dtype=gpu.real))
    for name, total in totals.items():
        getattr(t, f"grad_{name}").copy_(total)
