"""What the fused and the staged launches share: the operands, the triangle products and the parameters' gradients."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, any_view, int32, view
from opkit.kernels.multiplication.precision import PRECISIONS, is_narrow, operand_dtype
from opkit.kernels.products import product, with_tf32

TILE_TOKENS = 64
THREADS, WARPS = 256, 8

_RANKS = {"norm_in": 1, "p_in": 2, "g_in": 2, "norm_out": 1, "p_out": 2, "g_out": 2}
PARAMETERS = {
    f"{name}_{part}": any_view(rank if part == "weight" else 1)
    for name, rank in _RANKS.items()
    for part in ("weight", "bias")
}
_GRADIENTS = {f"grad_{name}": kind for name, kind in PARAMETERS.items()}
_SUMS = dict.fromkeys(("y_sums", "z_sums"), view(2, "real"))
KERNELS = {"triangle_unfold": {**PARAMETERS, **_GRADIENTS, **_SUMS, "width": int32, "hidden": int32}}


class Problem:
    """One call. A subclass names its `variant`."""

    variant: str

    def __init__(self, gpu: Gpu, t: Call) -> None:
        self.gpu, self.t, sizes = gpu, t, t.sizes
        self.width, self.hidden, self.tokens, self.side = sizes.C, sizes.D, sizes.N, sizes.P
        self.all_tokens = sizes.batch * sizes.P**2
        self.narrow, self.operand = is_narrow(t.precision, gpu.dtype), operand_dtype(t.precision, gpu.dtype)
        self.x, self.mask = self.rows("x"), t.folded("mask")
        self.parameters = [getattr(t, name) for name in PARAMETERS]

    def launch(
        self, name: str, grid: int | tuple[int, int], *arguments: Any, threads: int = THREADS, shared: int = 0
    ) -> None:
        self.gpu.launch(f"triangle_{name}", grid, threads, *arguments, shared=shared, variant=self.variant)

    def fold(self, kernel: str, *arguments: Any) -> None:
        self.launch(kernel, 4 * self.hidden + 2 * self.width, *self.parameters, *arguments, threads=128)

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
        return any(getattr(self.t, name) is not None for name in _GRADIENTS)

    def unfold(self, y_sums: Tensor, z_sums: Tensor) -> None:
        """From the folded weights' gradients: of the projections of y, and of z, the normalised t."""
        gradients = [getattr(self.t, name) for name in _GRADIENTS]
        widths, threads = (self.width, self.hidden), min(32 * ceil_div(len(y_sums), 32), 1024)
        self.launch("unfold", sum(widths), *self.parameters, *gradients, y_sums, z_sums, *widths, threads=threads)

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
