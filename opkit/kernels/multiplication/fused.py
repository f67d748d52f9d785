"""The launches of the fused kernels."""

from typing import Any

import torch
from torch import Tensor

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, any_view, float32, int32, pointer, pointers, view
from opkit.kernels.products import unrounded_mm

from .forms import Form
from .problem import DRAW, DROPOUT, PARAMETERS, TILE_TOKENS, Problem

MORE_CHANNELS = 32  # that `store_with_one` adds
# Backward's scratch for the weights' gradients is six times the size of x, so it holds about so many tiles at most,
# and a third as many wide ones.
MOST_SCRATCH_TILES = 4096
SUMS_PITCH = 128 + 8
INPUT_SUMS_BYTES = 4 * 2 * 64 * 128 + 5 * (2 * 2 * 128 + 4) * TILE_TOKENS  # InputSums::Memory

_FOLDED = pointers("weights biases")
_TILES = {**_FOLDED, **dict.fromkeys(("first", "end", "tokens", "side"), int32), "eps": float32}
_X, _MASK = {"x": view(4)}, {"mask": any_view(3)}
KERNELS = {
    "triangle_fold_tiles": {**PARAMETERS, **DRAW, **_FOLDED},
    "triangle_project_in": {**_X, **_MASK, **pointers("a b"), **_TILES},
    "triangle_project_out": {**_X, "t": pointer, "out": view(4), "residual": int32, **DROPOUT, **_TILES},
    "triangle_project_out_backward": (
        {**_X, "t": pointer, "grad_out": view(4), **pointers("grad_t grad_g grad_p normed sums"), **DROPOUT, **_TILES}
    ),
    "triangle_project_in_backward": (
        {**_X, **_MASK, **pointers("grad_a grad_b grad_g_out"), "passed": view(4), "grad_x": view(4)}
        | {**pointers("grad_mask grad_projected normed dense_mask"), **_TILES}
    ),
    "triangle_input_sums": {
        **pointers("grad_a grad_b normed dense_mask sums"),
        **_FOLDED,
        "tiles": int32,
        "side": int32,
    },
}


class Fused(Problem):
    def __init__(self, gpu: Gpu, t: Call, form: Form) -> None:
        super().__init__(gpu, t)
        self.form, self.variant, self.tiles = form, form.name, range(self.all_tokens // TILE_TOKENS)
        weights = gpu.scratch((6 * self.hidden + 2 * self.width) * self.width, self.operand)
        self.folded = weights, gpu.scratch(4 * self.hidden + 2 * self.width, torch.float32)
        self.fold("fold_tiles", *self.folded)

    def _blocks(self, tiles: range, slices: int = 1) -> int:
        """For each slice."""
        return min(len(tiles), max(self.gpu.limits.multiprocessors // slices, 1))

    def _on_tiles(self, name: str, tiles: range, *arguments: Any) -> None:
        block, limits = self.form.block(name), self.gpu.limits
        groups, loaders = block.groups(limits.shared_bytes), self.form.hopper and block.stages > 0
        self.launch(
            name,
            (block.slices, self._blocks(tiles, block.slices)),
            *(self.x, *arguments, *self.folded, tiles.start, tiles.stop, self.tokens, self.side, self.t.eps),
            threads=128 * (groups + loaders),
            shared=block.common_bytes + groups * block.group_bytes,
        )

    def _for_weights(self, tiles: range, outputs: int, inputs: int) -> list[Tensor] | list[None]:
        """Scratch for the gradient of a projection's result, and for its input."""
        if not self.wants_parameters:
            return [None, None]
        return [
            self.gpu.scratch((len(tiles) * TILE_TOKENS, n), self.operand) for n in (outputs, inputs + MORE_CHANNELS)
        ]

    def _tiles_at_once(self) -> int:
        """As many for each warpgroup, so that none idles at the end of a launch."""
        launches = ceil_div(len(self.tiles) * (3 if self.form.wide else 1), MOST_SCRATCH_TILES)
        groups = self.form.block("project_in_backward").most_groups * self.gpu.limits.multiprocessors
        return ceil_div(len(self.tiles), launches * groups) * groups

    def forward(self) -> None:
        self._on_tiles("project_in", self.tiles, self.mask, self.t.a, self.t.b)
        self.multiply()
        self._on_tiles("project_out", self.tiles, self.t.t, self.t.folded("out"), int(self.residual), *self.dropout)

    def backward(self) -> None:
        if self.form.sums and self.wants_parameters:
            self._backward_with_sums()
        else:
            self._backward_through_scratch()

    def _output_backward(self, *for_weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The gradients of t, of g_out's result and of the residual."""
        grad_t, grad_g = self.new_planes(), self.gpu.scratch((self.all_tokens, self.width), self.operand)
        grad_out = self.rows("grad_out")
        results = grad_t, grad_g, *for_weights
        self._on_tiles("project_out_backward", self.tiles, self.t.t, grad_out, *results, *self.dropout)
        return grad_t, grad_g, grad_out if self.residual else None

    def _backward_with_sums(self) -> None:
        scratch, tiles = self.gpu.scratch, self.tiles
        shares = scratch((self._blocks(tiles), 2, self.width, SUMS_PITCH), torch.float32)
        grad_t, *others = self._output_backward(None, None, shares)
        p_sums, g_sums = shares.sum(0)
        factors = self.factor_gradient("a", grad_t), self.factor_gradient("b", grad_t)
        del grad_t, shares

        kept = scratch((self.all_tokens, self.width), self.operand), scratch(self.all_tokens, torch.float32)
        with self.mask_gradient() as grad_mask:
            results = self.grad_x(), grad_mask, None, *kept
            self._on_tiles("project_in_backward", tiles, self.mask, *factors, *others, *results)
        del others
        shares = scratch((self._blocks(tiles, 2), 4 * self.hidden, SUMS_PITCH), torch.float32)
        arguments = *factors, *kept, shares, *self.folded, len(tiles), self.side
        self.launch("input_sums", (2, len(shares)), *arguments, threads=4 * self.hidden, shared=INPUT_SUMS_BYTES)
        self.unfold_parts(shares.sum(0), g_sums, p_sums)

    def _backward_through_scratch(self) -> None:
        grad_p, z = self._for_weights(self.tiles, self.width, self.hidden)
        grad_t, *others = self._output_backward(grad_p, z, None)
        z_sums = None if grad_p is None or z is None else unrounded_mm(grad_p.mT, z)
        del grad_p, z
        inputs = self.mask, self.factor_gradient("a", grad_t), self.factor_gradient("b", grad_t), *others
        del grad_t

        y_sums = None
        grad_x, count = self.grad_x(), self._tiles_at_once()
        with self.mask_gradient() as grad_mask:
            for first in self.tiles[::count]:
                tiles = self.tiles[first : first + count]
                of_all, y = self._for_weights(tiles, 4 * self.hidden + self.width, self.width)
                self._on_tiles("project_in_backward", tiles, *inputs, grad_x, grad_mask, of_all, y, None)
                if of_all is not None and y is not None:
                    sums = unrounded_mm(of_all.mT, y)
                    y_sums = sums if y_sums is None else sums.add_(y_sums)
                del of_all, y
        if y_sums is not None and z_sums is not None:
            self.unfold(y_sums, z_sums)
