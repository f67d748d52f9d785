"""What the fused and the staged launches share: the operands, the triangle products and the parameters' gradients."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, any_view, int32, int64, pointer, real, view
from opkit.kernels.products import product, with_tf32

from .precision import PRECISIONS, is_narrow, operand_dtype

TILE_TOKENS = 64
THREADS, WARPS = 256, 8

_RANKS = {"norm_in": 1, "p_in": 2, "g_in": 2, "norm_out": 1, "p_out": 2, "g_out": 2, "b_p": 2, "b_g": 2}
PARAMETERS = {
    f"{name}_{part}": any_view(rank if part == "weight" else 1)
    for name, rank in _RANKS.items()
    for part in ("weight", "bias")
}
_GRADIENTS = {f"grad_{name}": kind for name, kind in PARAMETERS.items()}
DRAW = {"key": pointer, "chance": real, "kept": pointer, "kept_rows": int64}
DROPOUT = {"kept": pointer, "scale": real, "by_row": int32}
_SUMS = dict.fromkeys(("in_sums", "g_sums", "p_sums"), view(2, "real"))
KERNELS = {"triangle_unfold": {**PARAMETERS, **_GRADIENTS, **_SUMS, "width": int32, "hidden": int32}}


class Problem:
    """One call. A subclass names its `variant`. An op may lack b's own parameters, the residual and dropout."""

    variant: str

    def __init__(self, gpu: Gpu, t: Call) -> None:
        self.gpu, self.t, sizes = gpu, t, t.sizes
        self.width, self.hidden, self.tokens, self.side = sizes.C, sizes.D, sizes.N, sizes.P
        self.all_tokens = sizes.batch * sizes.P**2
        self.narrow, self.operand = is_narrow(t.precision, gpu.dtype), operand_dtype(t.precision, gpu.dtype)
        self.x, self.mask = self.rows("x"), t.folded("mask")
        self.parameters = [getattr(t, name, None) for name in PARAMETERS]
        self.residual: bool = getattr(t, "residual", False)
        self.draw: tuple[Any, ...] = None, 0.0, None, 0
        self.dropout: tuple[Any, ...] = None, 1.0, 0
        if (key := getattr(t, "noise", None)) is not None:
            kept = gpu.scratch((sizes.batch * sizes.N, ceil_div(sizes.C, 32)), torch.int32)
            self.draw, self.dropout = (key, t.chance, kept, len(kept)), (kept, t.scale, int(t.by_row))

    def launch(
        self, name: str, grid: int | tuple[int, int], *arguments: Any, threads: int = THREADS, shared: int = 0
    ) -> None:
        self.gpu.launch(f"triangle_{name}", grid, threads, *arguments, shared=shared, variant=self.variant)

    def fold(self, kernel: str, *arguments: Any) -> None:
        """It also draws dropout's choices."""
        self.launch(kernel, 4 * self.hidden + 2 * self.width, *self.parameters, *self.draw, *arguments, threads=128)

    def _can_pack(self, rows: Tensor) -> bool:
        aligned = not any(place % 16 for place in (rows.data_ptr(), *(s * rows.itemsize for s in rows.stride()[:3])))
        return rows.stride(3) == 1 and (aligned or self.width % 8 != 0)

    def rows(self, name: str) -> Tensor:
        """A tensor [batch, N, N, C] to read. It is copied only if a token's channels cannot be read in packs."""
        rows: Tensor = self.t.folded(name)
        return rows if self._can_pack(rows) else self.gpu.scratch(rows.shape, rows.dtype).copy_(rows)

    def grad_x(self) -> Tensor | None:
        if (rows := self.t.folded("grad_x")) is not None and not self._can_pack(rows):
            rows = self.gpu.scratch(rows.shape, rows.dtype)
            self.t.grad_x = rows.view(self.t.x.shape)
        return rows  # type: ignore[no-any-return]

    def planes(self, name: str) -> Tensor:
        """a, b or t, as one batch of matrices."""
        planes: Tensor = getattr(self.t, name).view(-1, self.side, self.side)
        return planes

    def new_planes(self) -> Tensor:
        return self.gpu.scratch(self.planes("t").shape, self.t.t.dtype)

    def multiply(self) -> None:
        a, b = self.planes("a"), self.planes("b")
        product(*((a.mT, b) if self.t.incoming else (a, b.mT)), out=self.planes("t"))

    def factor_gradient(self, name: str, grad_t: Tensor) -> Tensor:
        other = self.planes("b" if name == "a" else "a")
        if self.t.incoming:
            return product(other, grad_t.mT if name == "a" else grad_t)
        return product(grad_t if name == "a" else grad_t.mT, other)

    @property
    def wants_parameters(self) -> bool:
        return any(gradient is not None and gradient.numel() for gradient in self._gradients())

    def _gradients(self) -> list[Tensor | None]:
        return [getattr(self.t, name, None) for name in _GRADIENTS]

    def unfold(self, y_sums: Tensor, z_sums: Tensor) -> None:
        """From the folded weights' gradients: of the projections of y, and of z, the normalised t."""
        self.unfold_parts(y_sums[: 4 * self.hidden], y_sums[4 * self.hidden :], z_sums)

    def unfold_parts(self, *sums: Tensor) -> None:
        """The same from those of p_in and g_in, of g_out, and of p_out."""
        widths, threads = (self.width, self.hidden), min(32 * ceil_div(4 * self.hidden + self.width, 32), 1024)
        self.launch("unfold", sum(widths), *self.parameters, *self._gradients(), *sums, *widths, threads=threads)

    @contextmanager
    def mask_gradient(self) -> Iterator[Tensor | None]:
        """Zeros for every token, which then become the mask's gradient."""
        if self.t.grad_mask is None:
            yield None
            return
        padded = self.gpu.scratch((*self.t.sizes.leading, self.side, self.side), self.gpu.real, zero=True)
        yield padded
        self.t.grad_mask.copy_(padded[..., : self.tokens, : self.tokens].sum_to_size(self.t.grad_mask.shape))


def product_precision(precision: int) -> AbstractContextManager[None]:
    return with_tf32({"ieee": False, "tf32": True}.get(PRECISIONS[precision] or ""))
