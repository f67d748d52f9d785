"""Where the sizes allow, each direction is one pass. Otherwise cuBLAS multiplies, with small kernels around it."""

from typing import Any

import torch
from torch import Tensor

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, Variant, any_view, int32, int64, pointer, pointers, real, view
from opkit.kernels.products import product, unrounded_mm
from opkit.kernels.projections import launches
from opkit.kernels.projections.launches import FUSED_WIDTHS, ROWS, TILE

PTX, FORWARD, BACKWARD = "gated_linear", "gated_linear_forward", "gated_linear_backward"
GROUPS = {64: (4, 3), 128: (3, 2), 256: (2, 2)}  # a block's warpgroups in each direction, as the registers allow

_DROPOUT = {"bits": pointer, "inner": int64, "span": int64, "scale": real}
_PASS = {"weight": any_view(2), "rows": int32, "hidden": int32, **_DROPOUT, **pointers("gate values")}
_FUSED = {
    FORWARD: {**_PASS, "bias": any_view(1), **pointers("residual out")},
    BACKWARD: {**_PASS, **pointers("grad_out grad_gate grad_values"), "sums": view(3, "real")},
}
_STAGED = launches.GRADIENT_KERNELS | {
    "gated_linear_draw": {**ROWS, "key": pointer, "p": real, "bits": pointer},
    "gated_linear_gate": {**ROWS, **pointers("gate values gated")},
    "gated_linear_gate_backward": {**ROWS, **pointers("gate values of_gated grad_gate grad_values")},
    "gated_linear_finish": {**ROWS, **_DROPOUT, **pointers("product bias residual out")},
    "gated_linear_finish_backward": {**ROWS, **_DROPOUT, **pointers("grad_out grad")},
}
KERNELS = _STAGED | _FUSED


def variants(dtype: torch.dtype) -> list[Variant]:
    fused = [
        launches.tile_variant(dtype, width, hopper, _FUSED, {"forward_groups": groups[0], "backward_groups": groups[1]})
        for width, groups in GROUPS.items()
        for hopper in (True, False)
    ]
    return launches.staged_variants(dtype, _STAGED) + ([] if dtype == torch.float64 else fused)


class _Call(launches.Launches):
    def __init__(self, gpu: Gpu, t: Call) -> None:
        super().__init__(gpu, t, t.sizes.batch * t.sizes.S * t.sizes.I)
        self.width, self.hidden = int(t.sizes.C), int(t.sizes.H)
        self.factors = self.matrix(t.gate, self.operand), self.matrix(t.values, self.operand)
        self.bits = None if t.noise is None else self._drawn()
        self.dropout = self.bits, t.sizes.I, t.sizes.S * t.sizes.I, 1.0 if t.noise is None else t.scale
        # The output channels whose weights a block of the fused forward can hold.
        self.slices = [n for n in FUSED_WIDTHS if n <= self.width and self._forward_bytes(n) <= gpu.limits.shared_bytes]
        self.fuses = self.suits_tiles(self.width, self.hidden) and bool(self.slices)

    def _drawn(self) -> Tensor:
        t, rows = self.t, self.t.sizes.batch * self.t.sizes.I
        bits = self.gpu.scratch((rows, ceil_div(self.width, 8)), torch.uint8)
        self.staged("gated_linear_draw", ceil_div(bits.numel(), 128), 128, rows, self.width, t.noise, t.p, bits)
        return bits

    def _forward_bytes(self, width: int) -> int:
        return width * (2 * self.hidden + 4)

    def _pass(self, symbol: str, width: int, grid: Any, groups: int, shared: int, *others: Any) -> None:
        arguments = self.t.weight, self.tokens, self.hidden, *self.dropout, *self.factors, *others
        variant = launches.tile_variant_name(width, self.gpu.limits.arch == 90)
        self.gpu.launch(symbol, grid, 128 * groups, *arguments, shared=shared, variant=variant)

    def fused_forward(self, residual: Tensor | None) -> None:
        width = self.slices[-1]
        groups = GROUPS[width][0]
        grid = self.tile_grid(self.width // width, groups * TILE)
        self._pass(FORWARD, width, grid, groups, self._forward_bytes(width), self.t.bias, residual, self.t.out)

    def staged_forward(self, residual: Tensor | None) -> None:
        t, gated = self.t, self.gpu.scratch((self.tokens, self.hidden), self.operand)
        self.by_rows("gated_linear_gate", self.hidden, *self.factors, gated)
        weight = t.weight.to(self.operand).T
        if self.bits is None and t.bias is None and residual is None and self.operand == t.out.dtype:
            product(gated, weight, self.matrix(t.out))
        else:
            gated = product(gated, weight)
            self.by_rows("gated_linear_finish", self.width, *self.dropout, gated, self.reals(t.bias), residual, t.out)

    def fused_backward(self, grad_out: Tensor, *grads: Tensor | None) -> None:
        t, width, hidden = self.t, self.width, self.hidden
        weights_bytes, group_bytes = 2 * TILE * width, 2 * TILE * (width + TILE)
        groups = min(GROUPS[width][1], (self.gpu.limits.shared_bytes - weights_bytes) // group_bytes)
        grid, sums = self.tile_grid(hidden // TILE, groups * TILE), None
        if t.grad_weight is not None or t.grad_bias is not None:
            sums = self.gpu.scratch((grid[1] * groups, width, hidden + launches.SPARE_COLUMNS), self.gpu.real)
        self._pass(BACKWARD, width, grid, groups, weights_bytes + groups * group_bytes, grad_out, *grads, sums)
        if sums is not None:
            self.add_splits(sums[..., :hidden], sums[..., hidden], [(None, t.grad_weight, t.grad_bias)])

    def staged_backward(self, grad_out: Tensor, *grads: Tensor | None) -> None:
        t, grad = self.t, grad_out
        if self.bits is not None or self.operand != grad.dtype:
            grad = self.gpu.scratch(grad_out.shape, self.operand)
            self.by_rows("gated_linear_finish_backward", self.width, *self.dropout, grad_out, grad)
        gated = product(grad, t.weight.to(self.operand))
        self.by_rows("gated_linear_gate_backward", self.hidden, *self.factors, gated, *grads)
        if t.grad_weight is not None:
            t.grad_weight.copy_(unrounded_mm(grad.T, gated))
        if t.grad_bias is not None:
            t.grad_bias.copy_(grad.sum(0, dtype=self.gpu.real))


def forward(gpu: Gpu, t: Call) -> None:
    call = _Call(gpu, t)
    (call.fused_forward if call.fuses else call.staged_forward)(call.matrix(t.residual))


def backward(gpu: Gpu, t: Call) -> None:
    call = _Call(gpu, t)
    grads = (call.rows_for(name, call.operand) for name in ("grad_gate", "grad_values"))
    (call.fused_backward if call.fuses else call.staged_backward)(call.matrix(t.grad_out), *grads)
    call.finish()
    if t.grad_residual is not None:  # autograd never asks for it
        t.grad_residual.copy_(t.grad_out)
