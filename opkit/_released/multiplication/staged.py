"""The launches of staged.cuh, with cuBLAS's projections between them."""

from typing import Any

import torch
from torch import Tensor

from opkit.core.custom import Call, Gpu, Variant, any_view, int32, pointer, real, view
from opkit.kernels.multiplication.precision import padded
from opkit.kernels.products import product, unrounded_mm

from .problem import PARAMETERS, TILE_TOKENS, WARPS, Problem

_ROWS = dict.fromkeys(("tokens", "side", "width"), int32)
_COLUMNS = dict.fromkeys(("tokens", "side", "hidden"), int32)
_FOLDED = {"of_y": pointer, "y_pitch": int32, "of_z": pointer, "z_pitch": int32, "width": int32, "hidden": int32}
_NORMED = {"normed": pointer, "pitch": int32}
_GATED = {"projected": pointer, "mask": any_view(3), "planes": pointer}
KERNELS = {
    "triangle_fold_rows": {**PARAMETERS, **_FOLDED},
    "triangle_normalize_rows": {"x": view(4), **_NORMED, "eps": real, **_ROWS},
    "triangle_normalize_rows_backward": {"x": view(4), **_NORMED, "grad_x": view(4), "eps": real, **_ROWS},
    "triangle_gate_rows": {"p": pointer, "g": pointer, "out": view(4), **_ROWS},
    "triangle_gate_rows_backward": {"p": pointer, "g": pointer, "grad_out": view(4), **_ROWS},
    "triangle_gate_columns": {**_GATED, **_COLUMNS},
    "triangle_gate_columns_backward": {**_GATED, "grad_mask": pointer, **_COLUMNS},
    "triangle_normalize_columns": {"t": pointer, **_NORMED, "eps": real, **_COLUMNS},
    "triangle_normalize_columns_backward": {"t": pointer, "grad": pointer, "grad_t": pointer, "eps": real, **_COLUMNS},
}


def _variant_name(narrow: bool) -> str:
    return "staged_narrow" if narrow else "staged"


def variants(dtype: torch.dtype) -> list[Variant]:
    return [
        Variant(_variant_name(narrow), {"fused": False, "narrow": narrow}, [*KERNELS, "triangle_unfold"])
        for narrow in (False, True)
        if not (narrow and dtype == torch.float64)
    ]


class Staged(Problem):
    def __init__(self, gpu: Gpu, t: Call) -> None:
        super().__init__(gpu, t)
        self.variant = _variant_name(self.narrow)
        self.y_pitch, self.z_pitch = padded(self.width + 1), padded(self.hidden + 1)
        of_y = gpu.scratch((4 * self.hidden + self.width, self.y_pitch), self.operand, zero=True)
        self.p_out = gpu.scratch((self.width, self.z_pitch), self.operand, zero=True)
        self.fold("fold_rows", of_y, self.y_pitch, self.p_out, self.z_pitch, self.width, self.hidden)
        of_a, of_b, self.g_out = of_y.split_with_sizes([2 * self.hidden, 2 * self.hidden, self.width])
        self.of_factor = {"a": of_a, "b": of_b}
        self.y = gpu.scratch((self.all_tokens, self.y_pitch), self.operand)
        self._on_rows("normalize_rows", self.x, self.y, self.y_pitch, t.eps)

    def _on_rows(self, name: str, *arguments: Any) -> None:
        self.launch(name, self.all_tokens // WARPS, *arguments, self.tokens, self.side, self.width)

    def _on_columns(self, name: str, *arguments: Any) -> None:
        self.launch(name, self.all_tokens // TILE_TOKENS, *arguments, self.tokens, self.side, self.hidden)

    def _normalized_t(self) -> Tensor:
        z = self.gpu.scratch((self.z_pitch, self.all_tokens), self.operand)
        self._on_columns("normalize_columns", self.t.t, z, self.z_pitch, self.t.eps)
        return z.mT

    def forward(self) -> None:
        for name, weights in self.of_factor.items():
            self._on_columns("gate_columns", product(weights, self.y.mT), self.mask, self.planes(name))
        self.multiply()
        p = product(self._normalized_t(), self.p_out.mT)
        self._on_rows("gate_rows", p, product(self.y, self.g_out.mT), self.t.folded("out"))

    def backward(self) -> None:
        sums: list[Tensor] = []  # of p_out, g_out, a and b

        def keep(gradients: Tensor, normed: Tensor) -> None:
            if self.wants_parameters:
                sums.append(unrounded_mm(gradients, normed))

        z = self._normalized_t()
        grad_p, grad_g = product(z, self.p_out.mT), product(self.y, self.g_out.mT)
        self._on_rows("gate_rows_backward", grad_p, grad_g, self.rows("grad_out"))
        keep(grad_p.mT, z)
        keep(grad_g.mT, self.y)
        del z
        grad_y, grad_t = product(grad_g, self.g_out), self.new_planes()
        del grad_g
        self._on_columns("normalize_columns_backward", self.t.t, product(self.p_out.mT, grad_p.mT), grad_t, self.t.eps)
        del grad_p
        with self.mask_gradient() as grad_mask:
            for name, weights in self.of_factor.items():
                both = product(weights, self.y.mT)
                self._on_columns(
                    "gate_columns_backward", both, self.mask, self.factor_gradient(name, grad_t), grad_mask
                )
                product(both.mT, weights, grad_y, add=True)
                keep(both, self.y)
                del both
        if (grad_x := self.grad_x()) is not None:
            self._on_rows("normalize_rows_backward", self.x, grad_y, self.y_pitch, grad_x, self.t.eps)
        if sums:
            self.unfold(torch.cat([*sums[2:], sums[1]]), sums[0])
