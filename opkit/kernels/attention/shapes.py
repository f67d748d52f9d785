"""The attention kernels' variants and their tile shapes, which were tuned on an H100 and an H200."""

import itertools
from dataclasses import dataclass
from functools import cache

import torch

from opkit.core import ceil_div, compute_dtype
from opkit.core.custom import Variant

WIDTHS = (8, 16, 32, 64, 128)
PASSES = ("forward", "query_gradient", "key_gradients", "bias_gradient")
HOPPER_PASSES = PASSES[:3]

PADDING = 64  # a packed bias's rows are a multiple of this long
TOKEN_VALUES = 3  # that a `QueryStep` in hopper_loads.cuh has for each of its 32 queries
QUERY_STEP_FLOATS = 32 * TOKEN_VALUES + 16  # its size: one of those values takes 6 bytes


@dataclass(frozen=True)
class Block:
    groups: int  # of 16 held tokens, for each warp
    warps: int  # along the held tokens
    rows: int  # that share a bias tile; for the bias's gradient, warps along the keys
    blocks: int = 1  # that must fit a multiprocessor, which sets the registers

    @property
    def held(self) -> int:
        return 16 * self.groups * self.warps

    def constants(self, name: str) -> dict[str, int]:
        return {f"{name}_{key}": size for key, size in vars(self).items()}


@dataclass(frozen=True)
class Kernel:
    """How one pass is launched."""

    name: str
    variant: str
    block: Block
    threads: int
    shared_bytes: int
    step: int = 32


@dataclass(frozen=True)
class Portable:
    """The compute_80 kernels. Each fits the 99 KB of shared memory that every such GPU has."""

    dtype: torch.dtype
    width: int
    shared: bool  # the rows have one bias of tiles in common
    tf32: bool

    @staticmethod
    def can_share(dtype: torch.dtype, width: int) -> bool:
        return dtype != torch.float64 and width * dtype.itemsize <= 256

    @property
    def _size(self) -> int:
        return max(self.width * self.dtype.itemsize, 32)

    @property
    def _step(self) -> int:
        return 32 if self._size <= 256 and self.dtype != torch.float64 else 16

    @property
    def _bias_stages(self) -> int:
        return 2 if self._size < 1024 else 1

    def _blocks(self) -> dict[str, Block]:
        # Small blocks win: the warps of a large one wait for the tensor cores, and then for exp, all at once.
        warps, rows = (2, 2) if self.shared else (4, 1)
        if self.dtype.itemsize == 2 and self._size <= 64:
            blocks = [Block(2, warps, rows, count) for count in (4, 3, 3)] + [Block(2, 2, 2, 3)]
        elif self.dtype != torch.float64 and self._size <= 128:
            blocks = [Block(2, warps, rows, count) for count in (3, 2, 2)] + [Block(2, 2, 2, 2)]
        else:
            blocks = [Block(1, 4, rows)] * 3 + [Block(1, 2 if self._size <= 256 else 1, 1)]
        return dict(zip(PASSES, blocks, strict=True))

    def _variant_name(self, name: str) -> str:
        direction = "forward" if name == "forward" else "backward"
        return f"{direction}_d{self.width}{'_shared' * self.shared}{'_tf32' * self.tf32}"

    def variants(self, op: str) -> list[Variant]:
        constants = {"width": self.width, "tf32": self.tf32, "step": self._step, "stages": 2}
        constants |= {"bias_gradient_stages": self._bias_stages}
        for name, block in self._blocks().items():
            constants |= block.constants(name)
        usual = self.width == 32 or (self.dtype == torch.bfloat16 and self.width < 128)
        return [
            Variant(
                self._variant_name(passes[0]),
                constants,
                _symbols(op, passes),
                min_arch=80,
                in_default_build=usual,
                sizes={"D": self.width, "E": self.width},
            )
            for passes in (PASSES[:1], PASSES[1:])
        ]

    @cache  # noqa: B019 (there are few of these, and they live for ever)
    def kernel(self, name: str, tile_biases: int) -> Kernel:
        block, row_bytes = self._blocks()[name], self._size + 16
        if name == "bias_gradient":
            shared = self._bias_stages * 2 * (block.held + self._step * block.rows) * row_bytes
        else:
            biases = tile_biases * block.held * compute_dtype(self.dtype).itemsize
            shared = 2 * self._step * (2 * block.rows * row_bytes + biases)
        return Kernel(name, self._variant_name(name), block, 32 * block.warps * block.rows, shared, self._step)


@dataclass(frozen=True)
class Pipeline:
    """One Hopper pass. A warpgroup holds 64 tokens of each of its rows."""

    token_groups: int  # warpgroups along the held tokens
    row_groups: int
    rows: int  # of one warpgroup
    stages: int
    held_buffers: int = 1

    @property
    def block(self) -> Block:
        return Block(1, 4 * self.token_groups, self.row_groups * self.rows)


# By the head width, and whether rows share the bias. Each has those of HOPPER_PASSES.
HOPPER_PIPELINES = {
    (16, True): [Pipeline(2, 2, 3, 4, 2), Pipeline(3, 1, 4, 4), Pipeline(3, 1, 4, 4)],
    (32, True): [Pipeline(2, 2, 2, 4, 2), Pipeline(3, 1, 3, 4), Pipeline(3, 1, 2, 4)],
    (64, True): [Pipeline(3, 1, 2, 4), Pipeline(3, 1, 2, 3), Pipeline(3, 1, 1, 4)],
    (128, True): [Pipeline(2, 1, 2, 3), Pipeline(2, 1, 2, 2), Pipeline(2, 1, 1, 4)],
    (32, False): [Pipeline(2, 1, 1, 8, 2)] * 3,
    (64, False): [Pipeline(2, 1, 1, 6, 2)] * 3,
    (128, False): [Pipeline(2, 1, 1, 4)] * 3,
}


@dataclass(frozen=True)
class Hopper:
    """The compute_90a kernels: 16-bit types, and one bias of tiles."""

    key_bias: int = 0  # ignored: the same kernels serve with and without a bias for each key
    width: int = 32
    shared: bool = True  # the rows have the bias of tiles in common

    def pipeline(self, name: str) -> Pipeline:
        return HOPPER_PIPELINES[self.width, self.shared][HOPPER_PASSES.index(name)]

    @property
    def panel(self) -> int:
        return min(self.width, 64)

    def _variant_name(self, name: str) -> str:
        return f"hopper_{name}_d{self.width}{'_shared' * self.shared}"

    def _shared_bytes(self, name: str) -> int:
        """Enough for `Shared` in hopper_loads.cuh."""
        pipeline, row_bytes = self.pipeline(name), 2 * self.width
        block, held_tensors = pipeline.block, 1 if name == "forward" else 2
        of_row = 2 * 32 * row_bytes + (1024 if name == "key_gradients" else 128)
        stage = ceil_div(block.rows * of_row + 32 * 4 * block.held + 16, 1024) * 1024
        held = held_tensors * block.rows * block.held * row_bytes
        rest = 1024 + 2048 * (name == "forward")  # the tile of ones, and barriers
        return pipeline.held_buffers * held + pipeline.stages * stage + rest

    def variants(self, op: str) -> list[Variant]:
        common = {"hopper": True, "width": self.width, "tf32": False, "step": 32}
        return [
            Variant(
                self._variant_name(name),
                common | vars(self.pipeline(name)) | {"shared_bytes": self._shared_bytes(name)},
                _symbols(op, [f"hopper_{name}"]),
                min_arch=90,
                exact_arch="90a",
                in_default_build=self.width == 32,
                sizes={"D": self.width, "E": self.width, "K": 16},
            )
            for name in HOPPER_PASSES
        ]

    def kernel(self, name: str, keys: int = 0) -> Kernel:
        """It is the same for any number of keys."""
        pipeline = self.pipeline(name)
        threads = 128 * (pipeline.token_groups * pipeline.row_groups + 1)  # one warpgroup loads
        return Kernel(name, self._variant_name(name), pipeline.block, threads, self._shared_bytes(name))


def _symbols(op: str, passes: tuple[str, ...] | list[str]) -> list[str]:
    return [f"{op}_{name}" for name in ("pack_bias", *passes)]


def variants(op: str, dtype: torch.dtype, *, key_biases: bool = True, in_rows: bool = False) -> list[Variant]:
    """With `in_rows`, as for `Attention`, every call has one bias of tiles, and shares it wherever that is possible."""
    forms: list[Portable | Hopper] = [
        Portable(dtype, width, shared, tf32)
        for width, shared, tf32 in itertools.product(WIDTHS, (False, True), {False, dtype == torch.float32})
        if shared == Portable.can_share(dtype, width) or not (shared or in_rows)
    ]
    if dtype.itemsize == 2:
        forms += [Hopper(width=width, shared=shared) for width, shared in HOPPER_PIPELINES if shared or not in_rows]
    return [variant for form in forms for variant in form.variants(op)]
