"""The launches of the headers in <opkit/projections/>, and the variants that hold them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, Variant, any_view, int32, int64, pointer, pointers, real, view
from opkit.kernels.products import AUTOCASTS, operand_dtype, product, unrounded_mm

FUSED_WIDTHS = 64, 128, 256
TILE = 64  # a warpgroup's tokens, and the channels of a piece of the weights
SPARE_COLUMNS = 8  # after the sums for a weight's gradient. The first is for its bias's.
ROWS = {"rows": int64, "width": int32}
MOST_FUSED_TOKENS = 2**30  # the fused kernels count them in 32 bits

_SLOTS = 5
_LINEAR = {"weight": any_view(2), "grad_weight": any_view(2), "grad_bias": any_view(1)}
GRADIENT_KERNELS = {
    "projections_gradients": {
        **{"sums": view(3, "real"), "totals": view(2, "real"), "splits": int32, "width": int32, "part_rows": int32},
        **{f"{name}_{slot}": kind for slot in range(_SLOTS) for name, kind in _LINEAR.items()},
        **{"norm_weight": any_view(1), "norm_bias": any_view(1), "norm_terms": view(3, "real")},
    }
}
NORM_KERNELS = {
    "projections_normalize": {**ROWS, **pointers("x weight bias y"), "eps": real},
    "projections_normalize_backward": (
        {**ROWS, **pointers("x weight grad_y carried grad_x"), "with_ones": pointer, "pitch": int32, "eps": real}
    ),
}


def autocasts(dtype: torch.dtype) -> range:
    """The values of the scalar `autocast` that differ for an op of this dtype."""
    return range(len(AUTOCASTS) if dtype == torch.float32 else 1)


def staged_variants(dtype: torch.dtype, kernels: Mapping[str, Any]) -> list[Variant]:
    return [
        Variant(f"staged_{autocast}", {"fused": False, "autocast": autocast}, list(kernels))
        for autocast in autocasts(dtype)
    ]


def tile_variant(
    dtype: torch.dtype, width: int, hopper: bool, kernels: Mapping[str, Any], constants: Mapping[str, int]
) -> Variant:
    """For kernels on <opkit/projections/tiles.cuh>. Those of an fp32 op multiply in bf16."""
    return Variant(
        tile_variant_name(width, hopper),
        {"fused": True, "autocast": int(dtype == torch.float32), "width": width, **constants},
        list(kernels),
        min_arch=90 if hopper else 80,
        exact_arch="90a" if hopper else None,
        in_default_build=dtype != torch.float16 and width == 128,
        sizes={"C": width, "H": 2 * TILE},
    )


def tile_variant_name(width: int, hopper: bool) -> str:
    return f"{'hopper' if hopper else 'fused'}_c{width}"


class Launches:
    """One direction of one call of an op that has the scalar `autocast`."""

    def __init__(self, gpu: Gpu, t: Call, tokens: int) -> None:
        self.gpu, self.t, self.tokens = gpu, t, tokens
        self.operand = operand_dtype(t.autocast, gpu.dtype)
        self.autocast = t.autocast if gpu.dtype == torch.float32 else 0
        self._detours: list[tuple[Tensor, Tensor]] = []

    def suits_tiles(self, width: int, hidden: int) -> bool:
        sixteen_bits = self.operand == (torch.float16 if self.gpu.dtype == torch.float16 else torch.bfloat16)
        sizes = width in FUSED_WIDTHS and hidden % TILE == 0 and self.tokens <= MOST_FUSED_TOKENS
        return sixteen_bits and sizes and self.gpu.limits.arch >= 80

    def tile_grid(self, slices: int, tokens_at_once: int) -> tuple[int, int]:
        """One block for each multiprocessor, if there are enough tokens."""
        return slices, min(ceil_div(self.tokens, tokens_at_once), max(self.gpu.limits.multiprocessors // slices, 1))

    def matrix(self, tensor: Any, dtype: torch.dtype | None = None) -> Any:
        """A tensor with a row for each token, or None, as contiguous rows from a multiple of 16 bytes on."""
        if tensor is None:
            return None
        if dtype not in (None, tensor.dtype) or not tensor.is_contiguous() or tensor.data_ptr() % 16:
            tensor = self.gpu.scratch(tensor.shape, dtype or tensor.dtype).copy_(tensor)
        return tensor.view(self.tokens, tensor.shape[-1])

    def rows_for(self, name: str, dtype: torch.dtype) -> Tensor | None:
        """Where a kernel writes a gradient, if it is wanted. `finish` moves it to its own layout and dtype."""
        grad: Tensor | None = getattr(self.t, name)
        if grad is None or (grad.dtype == dtype and grad.is_contiguous()):
            return grad
        self._detours.append((grad, self.gpu.scratch(grad.shape, dtype)))
        return self._detours[-1][1]

    def finish(self) -> None:
        for grad, written in self._detours:
            grad.copy_(written)

    def reals(self, vector: Tensor | None) -> Tensor | None:
        return None if vector is None else vector.to(self.gpu.real).contiguous()

    def staged(self, symbol: str, grid: Any, block: Any, *arguments: Any) -> None:
        self.gpu.launch(symbol, grid, block, *arguments, variant=f"staged_{self.autocast}")

    def by_rows(self, symbol: str, width: int, *arguments: Any) -> None:
        """A kernel on <opkit/projections/rows.cuh>."""
        self.staged(symbol, ceil_div(self.tokens, 8), 256, self.tokens, width, *arguments)

    def add_splits(
        self,
        sums: Tensor,
        totals: Tensor | None,
        linears: Sequence[Sequence[Any]],
        norm: Sequence[Tensor | None] = (None, None, None),
        part_rows: int | None = None,
    ) -> None:
        """<opkit/projections/gradients.cuh>. A Linear is its weight and the gradients of its weight and bias."""
        splits, rows, width = sums.shape
        slots = [tensor for linear in linears for tensor in linear] + [None] * 3 * (_SLOTS - len(linears))
        grid, block = (rows, ceil_div(width, 32)), (32, min(ceil_div(splits, 8), 32))
        self.staged("projections_gradients", grid, block, sums, totals, splits, width, part_rows or rows, *slots, *norm)


class NormedLinears(Launches):
    """A call with x, norm_weight, norm_bias and eps, and a weight and a bias after each of the `prefixes`."""

    def __init__(self, gpu: Gpu, t: Call, prefixes: Sequence[str]) -> None:
        super().__init__(gpu, t, t.sizes.batch)
        self.x, self.width, self._prefixes = self.matrix(t.x), t.sizes.C, prefixes
        self.weights = self._each("{}weight")

    def _each(self, pattern: str) -> list[Any]:
        return [getattr(self.t, pattern.format(prefix)) for prefix in self._prefixes]

    def wants_parameters(self) -> bool:
        grads = *self._each("grad_{}weight"), *self._each("grad_{}bias"), self.t.grad_norm_weight, self.t.grad_norm_bias
        return any(grad is not None for grad in grads)

    def parameter_gradients(self, sums: Tensor) -> None:
        """From [splits, outputs, more than C] sums of grad^T x [the normalised x, 1]."""
        t, width, outputs = self.t, self.width, sum(len(weight) for weight in self.weights)
        of_norm = t.grad_norm_weight, t.grad_norm_bias
        terms = self.gpu.scratch((outputs, 2, width), self.gpu.real) if any(g is not None for g in of_norm) else None
        linears = list(zip(self.weights, self._each("grad_{}weight"), self._each("grad_{}bias"), strict=True))
        norm = t.norm_weight, t.norm_bias, terms
        self.add_splits(sums[:, :outputs, :width], sums[:, :outputs, width], linears, norm, len(self.weights[0]))
        if terms is not None:
            self.add_splits(terms, None, [(None, g if g is None else g[None], None) for g in of_norm], part_rows=1)

    def staged_forward(self, outputs: Sequence[Tensor]) -> None:
        t, y = self.t, self.gpu.scratch(self.x.shape, self.operand)
        norm = self.reals(t.norm_weight), self.reals(t.norm_bias)
        self.by_rows("projections_normalize", self.width, self.x, *norm, y, t.eps)
        for weight, bias, out in zip(self.weights, self._each("{}bias"), map(self.matrix, outputs), strict=True):
            if bias is None:
                product(y, weight.to(y.dtype).T, out)
            else:
                torch.addmm(bias.to(y.dtype), y, weight.to(y.dtype).T, out=out)

    def staged_backward(self, incoming: Sequence[Tensor], carried: Tensor | None = None) -> None:
        t, grads, grad_y, with_ones = self.t, [self.matrix(grad) for grad in incoming], None, None
        if t.grad_x is not None:
            for grad, weight in zip(grads, self.weights, strict=True):
                grad_y = product(grad, weight.to(self.operand), grad_y, add=True)
        pitch = (self.width // SPARE_COLUMNS + 1) * SPARE_COLUMNS  # cuBLAS's fast kernels need whole packs
        if self.wants_parameters():
            with_ones = self.gpu.scratch((self.tokens, pitch), self.operand)
        grad_x = self.rows_for("grad_x", self.gpu.dtype)
        arguments = self.x, self.reals(t.norm_weight), grad_y, self.matrix(carried), grad_x, with_ones, pitch, t.eps
        self.by_rows("projections_normalize_backward", self.width, *arguments)
        del grad_y, arguments
        if with_ones is not None:
            self.parameter_gradients(torch.cat([unrounded_mm(grad.T, with_ones) for grad in grads])[None])
