"""The launches of fused.cuh. The numbers of warpgroups were tuned on an H100."""

import itertools
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, Limits, Variant, any_view, float32, int32, pointer, pointers, view
from opkit.kernels.products import unrounded_mm

from .problem import PARAMETERS, TILE_TOKENS, Problem

WIDTHS = {"forward": (64, 128, 256), "backward": (64, 128)}
MOST_WEIGHTS = 65536  # that a forward block holds. Of more, each block takes a slice of the outputs.
MOST_GROUPS = {"project_in": 4, "project_out": 3, "project_out_backward": 2, "project_in_backward": 2}
MOST_WIDE_GROUPS = {**MOST_GROUPS, "project_in": 3, "project_out": 2}  # 256 channels take more registers
PASSES = {"forward": ("project_in", "project_out"), "backward": ("project_out_backward", "project_in_backward")}
MORE_CHANNELS = 32  # that `store_with_one` adds
# Backward's scratch for the weights' gradients is six times the size of x, so it holds no more tiles than this.
MOST_SCRATCH_TILES = 4096


_TILES = {**dict.fromkeys(("first", "end", "tokens", "side"), int32), "eps": float32}
_X, _MASK, _FOLDED = {"x": view(4)}, {"mask": any_view(3)}, pointers("weights biases")
KERNELS = {
    "triangle_fold_tiles": {**PARAMETERS, **_FOLDED},
    "triangle_project_in": {**_X, **_MASK, **_FOLDED, **pointers("a b"), **_TILES},
    "triangle_project_out": {**_X, "t": pointer, **_FOLDED, "out": view(4), **_TILES},
    "triangle_project_out_backward": (
        {**_X, "t": pointer, "grad_out": view(4), **_FOLDED, **pointers("grad_t grad_g grad_p normed"), **_TILES}
    ),
    "triangle_project_in_backward": (
        {**_X, **_MASK, **pointers("grad_a grad_b grad_g_out"), **_FOLDED, "grad_x": view(4)}
        | {**pointers("grad_mask grad_projected normed"), **_TILES}
    ),
}


@dataclass(frozen=True)
class Form:
    direction: str
    width: int
    hidden: int
    hopper: bool

    @property
    def name(self) -> str:
        return f"{'hopper' if self.hopper else 'fused'}_{self.direction}_c{self.width}_d{self.hidden}"

    def variant(self, dtype: torch.dtype) -> Variant:
        kernels = ["fold_tiles", *PASSES[self.direction], *["unfold"] * (self.direction == "backward")]
        return Variant(
            self.name,
            {"fused": True, "narrow": True, "forward": self.direction == "forward"}
            | {"width": self.width, "hidden": self.hidden}
            | {"in_slices": self.slices("project_in"), "out_slices": self.slices("project_out")}
            | self._most_groups,
            [f"triangle_{name}" for name in kernels],
            min_arch=90 if self.hopper else 80,
            exact_arch="90a" if self.hopper else None,
            in_default_build=dtype == torch.bfloat16 and self.width <= self.hidden == 128,
            sizes={"C": self.width, "D": self.hidden},
        )

    @property
    def _most_groups(self) -> dict[str, int]:
        return MOST_WIDE_GROUPS if max(self.width, self.hidden) > 128 else MOST_GROUPS

    def _held(self, name: str) -> tuple[int, int, int]:
        """What `Shared` in fused.cuh holds: the weights of all slices, the biases, and a warpgroup's channels."""
        width, hidden, written = self.width, self.hidden, 64
        return {
            "project_in": (4 * hidden * width, 4 * hidden, written),
            "project_out": (width * (width + hidden), 2 * width, hidden),
            "project_out_backward": (width * (width + hidden), 2 * width, hidden + written),
            "project_in_backward": ((4 * hidden + width) * width, 4 * hidden, 2 * hidden),
        }[name]

    def slices(self, name: str) -> int:
        return ceil_div(self._held(name)[0], MOST_WEIGHTS) if name in PASSES["forward"] else 1

    def block(self, name: str, limits: Limits) -> tuple[int, int]:
        """The warpgroups that fit, and their block's shared memory."""
        weights, biases, staged_channels = self._held(name)
        common, each = 2 * weights // self.slices(name) + 4 * biases, 2 * TILE_TOKENS * staged_channels
        groups = min(self._most_groups[name], (limits.shared_bytes - common) // each)
        return groups, common + groups * each


@cache
def form_for(direction: str, width: int, hidden: int, limits: Limits) -> Form | None:
    """None where the staged kernels must serve. One warpgroup alone would leave a multiprocessor idle."""
    if width not in WIDTHS[direction] or hidden not in WIDTHS[direction] or limits.arch < 80:
        return None
    form = Form(direction, width, hidden, hopper=limits.arch == 90)
    return form if all(form.block(name, limits)[0] >= 2 for name in PASSES[direction]) else None


def variants(dtype: torch.dtype) -> list[Variant]:
    forms = [
        Form(direction, *fields)
        for direction, widths in WIDTHS.items()
        for fields in itertools.product(widths, widths, (False, True))
    ]
    return [] if dtype == torch.float64 else [form.variant(dtype) for form in forms]


class Fused(Problem):
    def __init__(self, gpu: Gpu, t: Call, form: Form) -> None:
        super().__init__(gpu, t)
        self.form, self.variant, self.tiles = form, form.name, range(self.all_tokens // TILE_TOKENS)
        weights = gpu.scratch((5 * self.hidden + self.width) * self.width, self.operand)
        self.folded = weights, gpu.scratch(4 * self.hidden + 2 * self.width, torch.float32)
        self.fold("fold_tiles", *self.folded)

    def _on_tiles(self, name: str, tiles: range, *arguments: Any) -> None:
        groups, shared = self.form.block(name, self.gpu.limits)
        slices = self.form.slices(name)
        grid = slices, min(len(tiles), max(self.gpu.limits.multiprocessors // slices, 1))
        place = tiles.start, tiles.stop, self.tokens, self.side
        self.launch(name, grid, self.x, *arguments, *place, self.t.eps, threads=128 * groups, shared=shared)

    def _for_weights(self, tiles: range, outputs: int, inputs: int) -> list[Tensor] | list[None]:
        """Scratch for the gradient of a projection's result, and for its input."""
        if not self.wants_parameters:
            return [None, None]
        return [
            self.gpu.scratch((len(tiles) * TILE_TOKENS, n), self.operand) for n in (outputs, inputs + MORE_CHANNELS)
        ]

    def forward(self) -> None:
        self._on_tiles("project_in", self.tiles, self.mask, *self.folded, self.t.a, self.t.b)
        self.multiply()
        self._on_tiles("project_out", self.tiles, self.t.t, *self.folded, self.t.folded("out"))

    def backward(self) -> None:
        grad_t, grad_g = self.new_planes(), self.gpu.scratch((self.all_tokens, self.width), self.operand)
        grad_p, z = self._for_weights(self.tiles, self.width, self.hidden)
        reads = self.t.t, self.rows("grad_out"), *self.folded
        self._on_tiles("project_out_backward", self.tiles, *reads, grad_t, grad_g, grad_p, z)
        z_sums = None if grad_p is None or z is None else unrounded_mm(grad_p.mT, z)
        del reads, grad_p, z
        gradients = self.factor_gradient("a", grad_t), self.factor_gradient("b", grad_t), grad_g
        del grad_t

        y_sums = None
        grad_x, count = self.grad_x(), ceil_div(len(self.tiles), ceil_div(len(self.tiles), MOST_SCRATCH_TILES))
        with self.mask_gradient() as grad_mask:
            for first in self.tiles[::count]:
                tiles = self.tiles[first : first + count]
                of_all, y = self._for_weights(tiles, 4 * self.hidden + self.width, self.width)
                inputs = self.mask, *gradients, *self.folded
                self._on_tiles("project_in_backward", tiles, *inputs, grad_x, grad_mask, of_all, y)
                if of_all is not None and y is not None:
                    sums = unrounded_mm(of_all.mT, y)
                    y_sums = sums if y_sums is None else sums.add_(y_sums)
                del of_all, y
        if y_sums is not None and z_sums is not None:
            self.unfold(y_sums, z_sums)
