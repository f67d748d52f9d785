"""The fused kernels' variants: how each shares a block's memory out, and which serves a call. Tuned on an H100."""

import itertools
from dataclasses import dataclass
from functools import cache

import torch

from opkit.core import ceil_div
from opkit.core.custom import Limits, Variant

from .problem import TILE_TOKENS

WIDTHS = 64, 128, 256
PASSES = {"forward": ("project_in", "project_out"), "backward": ("project_in_backward", "project_out_backward")}
# Hopper's kernels use wgmma. The others are for as much shared memory as it has, or for a consumer GPU's.
ROOM = {"hopper": 227 * 1024, "fused": 227 * 1024, "compact": 99 * 1024}
MOST_GROUPS = {"project_in": 4, "project_out": 3, "project_out_backward": 2, "project_in_backward": 2}
MOST_WIDE_GROUPS = {**MOST_GROUPS, "project_in": 3, "project_out": 2}  # rows of 512 bytes take more registers
STAGES = 4
_BARRIERS = 1024  # of a stream, with the gap up to the first tile


@dataclass(frozen=True)
class Block:
    """One kernel's. It holds a slice of its weights, or if it has `stages` streams them through so many buffers."""

    most_groups: int
    slices: int
    stages: int
    common_bytes: int
    group_bytes: int

    def groups(self, room: int) -> int:
        """The warpgroups that fit."""
        fitting = (room - self.common_bytes - _BARRIERS * (self.stages > 0)) // max(self.group_bytes, 1)
        return min(self.most_groups, fitting)

    def fits(self, room: int) -> bool:
        """One warpgroup alone would leave a multiprocessor idle, and a stream counts on all."""
        return self.groups(room) >= (self.most_groups if self.stages else 2)


@dataclass(frozen=True)
class Form:
    direction: str
    width: int
    hidden: int
    kind: str  # a key of ROOM
    tf32: bool = False

    @property
    def name(self) -> str:
        return f"{self.kind}{'_tf32' * self.tf32}_{self.direction}_c{self.width}_d{self.hidden}"

    @property
    def hopper(self) -> bool:
        return self.kind == "hopper"

    @property
    def _itemsize(self) -> int:
        return 4 if self.tf32 else 2

    @property
    def wide(self) -> bool:
        return max(self.width, self.hidden) * self._itemsize > 256

    @property
    def sums(self) -> bool:
        """Whether the kernels sum the weights' gradients, in place of cuBLAS. Wider ones would not fit in registers."""
        return self.hopper and self.direction == "backward" and self.width == self.hidden == 128

    def _needs(self, name: str, streamed: bool) -> tuple[int, int, int]:
        """As the passes in the headers say: all weights, the biases, and a warpgroup's staged channels."""
        width, hidden, written = self.width, self.hidden, 64
        return {
            "project_in": (4 * hidden * width, 4 * hidden, written),
            "project_out": (width * (width + hidden), 2 * width, hidden),
            "project_out_backward": (width * (width + hidden), 2 * width, 5 * width if self.sums else hidden + written),
            "project_in_backward": (
                (4 * hidden + width) * width,
                4 * hidden,
                2 * (64 if streamed else hidden) + width * self.wide,
            ),
        }[name]

    def _block(self, name: str, slices: int = 1, stages: int = 0) -> Block:
        weights, biases, staged = self._needs(name, stages > 0)
        weights = stages * 64 * self.width if stages else weights // slices
        common = weights * self._itemsize + 4 * (biases // slices if name == "project_in" else biases)
        groups = (MOST_WIDE_GROUPS if self.wide else MOST_GROUPS)[name]
        if stages or (self.hopper and name == "project_out" and self.width > 64):
            groups = 2  # a third would cost the others registers that they need
        return Block(groups, slices, stages, common, 0 if self.tf32 else 2 * TILE_TOKENS * staged)

    def block(self, name: str) -> Block:
        room = ROOM[self.kind]
        if self.direction == "forward":
            if self.hopper and self.width == self.hidden == 256:  # each of four slices would repeat the norms
                return self._block(name, stages=STAGES)
            most = 1 << room.bit_length() - 1
            return self._block(name, slices=ceil_div(self._needs(name, False)[0] * self._itemsize, most))
        blocks = [self._block(name, stages=stages) for stages in (0, STAGES, STAGES - 1)]
        return next((block for block in blocks if block.fits(room)), blocks[-1])

    def fits(self, room: int) -> bool:
        return all(self.block(name).fits(room) for name in PASSES[self.direction])

    @property
    def exists(self) -> bool:
        if self.kind == "compact":
            roomy = Form(self.direction, self.width, self.hidden, "fused", self.tf32)
            if max(self.width, self.hidden) > 128 or roomy.fits(ROOM["compact"]):
                return False
        if self.tf32:
            return self.direction == "forward" and max(self.width, self.hidden) <= 128
        return self.direction == "forward" or not self.wide or (self.hopper and self.width == self.hidden)

    def variant(self, dtype: torch.dtype) -> Variant:
        forward = self.direction == "forward"
        constants = {"fused": True, "narrow": not self.tf32, "forward": forward, "hopper": self.hopper}
        plans = {"width": self.width, "hidden": self.hidden, "sums": self.sums}
        for side, name in zip(("in", "out"), PASSES[self.direction], strict=True):
            block = self.block(name)
            plans |= {f"{side}_groups": block.most_groups, f"{side}_slices": block.slices}
            plans[f"{side}_stages"] = block.stages
        kernels = "fold_tiles", *PASSES[self.direction], *["unfold"] * (not forward), *["input_sums"] * self.sums
        return Variant(
            self.name,
            {**constants, **plans},
            [f"triangle_{name}" for name in kernels],
            min_arch=90 if self.hopper else 80,
            exact_arch="90a" if self.hopper else None,
            in_default_build=dtype == torch.bfloat16 and self.width <= self.hidden == 128,
            sizes={"C": self.width, "D": self.hidden},
        )


@cache
def form_for(direction: str, width: int, hidden: int, limits: Limits, tf32: bool = False) -> Form | None:
    """None where the staged kernels must serve."""
    if width not in WIDTHS or hidden not in WIDTHS or limits.arch < 80:
        return None
    kinds = ["hopper"] if limits.arch == 90 else ["fused", "compact"]
    forms = [Form(direction, width, hidden, kind, tf32) for kind in kinds]
    return next((form for form in forms if form.exists and form.fits(limits.shared_bytes)), None)


def variants(dtype: torch.dtype) -> list[Variant]:
    precisions = {torch.float64: [], torch.float32: [False, True]}.get(dtype, [False])
    forms = itertools.starmap(Form, itertools.product(PASSES, WIDTHS, WIDTHS, ROOM, precisions))
    return [form.variant(dtype) for form in forms if form.exists]
