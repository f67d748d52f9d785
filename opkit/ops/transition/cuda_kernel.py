"""Where the sizes allow, only the weights' gradients are left to cuBLAS. Otherwise it does all the products."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, Variant, any_view, int32, int64, pointer, real, view
from opkit.kernels.products import operand_dtype, unrounded_mm
from opkit.kernels.projections.launches import TILE

from . import fused

PTX, FORWARD, BACKWARD = "transition", "transition_forward", "transition_hidden_backward"
MOST_HIDDEN_VALUES = 2**26  # that exist at once
THREADS = 256

_SIZES = {"rows": int64, "width": int32}
_X, _BIAS = {"x": pointer, "weight": any_view(1)}, {"bias": any_view(1)}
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
    return [Variant("staged", {"fused": False, "autocast": 0}, list(_STAGED)), *fused.variants(dtype)]


def _in_packs(gpu: Gpu, rows: Tensor, dtype: torch.dtype) -> Tensor:
    fits = rows.dtype == dtype and rows.is_contiguous() and rows.data_ptr() % 16 == 0
    return rows if fits else gpu.scratch(rows.shape, dtype).copy_(rows)


def _parts(t: Call) -> Iterator[slice]:
    """Of the rows, about equally many each."""
    step = ceil_div(t.sizes.batch, ceil_div(t.sizes.batch, MOST_HIDDEN_VALUES // max(t.sizes.C, t.sizes.H)))
    return (slice(first, first + step) for first in range(0, t.sizes.batch, step))


class _Staged:
    """What forward in stages shares with backward. The projections are up's, and then the gate's."""

    def __init__(self, gpu: Gpu, t: Call, operand: torch.dtype) -> None:
        self.gpu, self.t, self.operand, self.gated = gpu, t, operand, int(t.gate_weight is not None)
        self.weights = gpu.scratch(((1 + self.gated) * t.sizes.H, t.sizes.C), operand)
        for part, weight in zip(self.weights.split(t.sizes.H), (t.up_weight, t.gate_weight), strict=False):
            part.copy_(weight)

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
    for part in _parts(t):
        rows = x[part].contiguous()
        hidden = gpu.scratch((len(rows), t.sizes.H), operand)
        staged.activate("activate", staged.normalized(rows), hidden)
        product = unrounded_mm(hidden, out_weight.T)
        staged.by_rows("finish", rows.shape, product, t.out_bias, rows if t.residual else None, out[part])


class _Totals:
    """The parameters' gradients, summed over the parts."""

    def __init__(self, t: Call) -> None:
        self._t, self.sums = t, dict[str, Tensor]()

    def wants(self, *names: str) -> bool:
        return any(getattr(self._t, f"grad_{name}") is not None for name in names)

    def add(self, name: str, part: Tensor) -> None:
        self.sums[name] = self.sums[name].add_(part) if name in self.sums else part

    def add_products(self, gpu: Gpu, y: Tensor, grad: Tensor, hidden: Tensor, grad_projected: Tensor) -> None:
        if self.wants("out_weight"):
            self.add("out_weight", unrounded_mm(grad.T, hidden))
        if self.wants("up_weight", "gate_weight"):
            self.add("projections", unrounded_mm(grad_projected.T, y))
        if self.wants("up_bias"):
            self.add("biases", grad_projected.sum(0, dtype=gpu.real))

    def store(self, run: int) -> None:
        """The projections are those of `run` channels of up, then of the gate's if there is one, and so on."""
        for joined, names in (("projections", ("up_weight", "gate_weight")), ("biases", ("up_bias",))):
            if joined in self.sums:
                runs = self.sums.pop(joined).unflatten(0, (self._t.sizes.H // run, -1, run))
                self.sums |= zip(names, runs.unbind(1), strict=False)
        for name in filter(self.wants, self.sums):
            getattr(self._t, f"grad_{name}").view(self.sums[name].shape).copy_(self.sums[name])


def _fused_backward(gpu: Gpu, t: Call, form: fused.Form, operand: torch.dtype, totals: _Totals) -> None:
    arranged, (x, grad_out) = fused.Fused(gpu, t, form, backward=True), map(t.folded, ("x", "grad_out"))
    warps = 4 * fused.BACKWARD_GROUPS * min(ceil_div(t.sizes.batch, TILE), gpu.limits.multiprocessors)
    norm_sums = gpu.scratch((warps, 2, t.sizes.C), torch.float32).zero_()
    wanted = t.folded("grad_x")
    grad_x = wanted if wanted is None or wanted.is_contiguous() else gpu.scratch(wanted.shape, gpu.dtype)
    for part in _parts(t):
        rows, grad = _in_packs(gpu, x[part], gpu.dtype), _in_packs(gpu, grad_out[part], operand)
        widths = t.sizes.C, t.sizes.H, (1 + form.gated) * t.sizes.H
        y, hidden, grad_projected = (gpu.scratch((len(rows), width), operand) for width in widths)
        residual = (
            None if not t.residual else grad if operand == gpu.dtype else _in_packs(gpu, grad_out[part], gpu.dtype)
        )
        shared = rows, residual, None if grad_x is None else grad_x[part], norm_sums, grad_projected, t.eps
        arranged.launch(BACKWARD, *shared, grad, y, hidden)
        if form.width > fused.WIDEST_IN_ONE_KERNEL and totals.wants("x", "norm_weight", "norm_bias"):
            arranged.launch("transition_norm_backward", *shared)
        totals.add_products(gpu, y, grad, hidden, grad_projected)
        del y, hidden, grad_projected, shared  # before the next part's are made
    if grad_x is not wanted:
        wanted.copy_(grad_x)
    if totals.wants("norm_weight", "norm_bias"):
        totals.sums["norm_weight"], totals.sums["norm_bias"] = norm_sums.sum(0)


def _staged_backward(gpu: Gpu, t: Call, operand: torch.dtype, totals: _Totals) -> None:
    staged, (x, grad_out, grad_x) = _Staged(gpu, t, operand), map(t.folded, ("x", "grad_out", "grad_x"))
    for part in _parts(t):
        rows = x[part].contiguous()
        y, grad = staged.normalized(rows), _in_packs(gpu, grad_out[part], operand)
        hidden, grad_projected = (gpu.scratch((len(y), width), operand) for width in (t.sizes.H, len(staged.weights)))
        staged.activate("activate_backward", y, hidden, unrounded_mm(grad, t.out_weight.to(operand)), grad_projected)
        totals.add_products(gpu, y, grad, hidden, grad_projected)
        if totals.wants("x", "norm_weight", "norm_bias"):
            grad_y = unrounded_mm(grad_projected, staged.weights)
            totals.add("norm_bias", grad_y.sum(0))
            ends = grad_out[part] if t.residual else None, None if grad_x is None else grad_x[part]
            staged.by_rows("normalize_backward", y.shape, rows, t.norm_weight, grad_y, *ends, t.eps)
            totals.add("norm_weight", grad_y.sum(0))


def backward(gpu: Gpu, t: Call) -> None:
    operand, totals = operand_dtype(t.autocast, gpu.dtype), _Totals(t)
    if form := fused.form_for(gpu, t, operand):
        _fused_backward(gpu, t, form, operand, totals)
    else:
        _staged_backward(gpu, t, operand, totals)
    if totals.wants("out_bias"):
        totals.add("out_bias", t.folded("grad_out").sum(0, dtype=gpu.real))
    totals.store(TILE // 2 if form else t.sizes.H)
