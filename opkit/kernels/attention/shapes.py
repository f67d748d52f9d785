"""The attention kernels' variants and their tile shapes, which were tuned on an H100."""

import itertools
from dataclasses import dataclass
from functools import cache

import torch

from opkit.core import ceil_div, compute_dtype
from opkit.core.custom import Variant

WIDTHS = (8, 16, 32, 64, 128)
PASSES = ("forward", "query_gradient", "key_gradients", "bias_gradient")

PADDING = 64  # a packed bias's rows are a multiple of this long
TOKEN_VALUES = 3  # `token_values` in hopper_stream.cuh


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
    """One Hopper pass. Its block's warps each hold all of the block's rows."""

    block: Block
    parts: int  # of 32 streamed tokens, in a stage
    stages: int


HOPPER_PIPELINES = {
    "forward": Pipeline(Block(1, 8, 3, 2), 1, 2),
    "query_gradient": Pipeline(Block(1, 4, 3, 3), 2, 2),
    "key_gradients": Pipeline(Block(1, 4, 2, 3), 2, 2),
}


@dataclass(frozen=True)
class Hopper:
    """The compute_90a kernels: 16-bit types, the width 32, and one bias of tiles that the rows share."""

    key_bias: int  # 1 or 2 if that bias is one per key, else 0

    def _variant_name(self, name: str) -> str:
        return f"hopper_{name}{f'_key{self.key_bias}' * bool(self.key_bias)}"

    def variants(self, op: str) -> list[Variant]:
        common = {"hopper": True, "width": 32, "tf32": False, "step": 32, "key_bias": self.key_bias}
        for name, pipeline in HOPPER_PIPELINES.items():
            common |= pipeline.block.constants(name)
        return [
            Variant(
                self._variant_name(name),
                common | {"parts": pipeline.parts, "stages": pipeline.stages},
                _symbols(op, [name]),
                min_arch=90,
                exact_arch="90a",
                sizes={"D": 32, "E": 32},
            )
            for name, pipeline in HOPPER_PIPELINES.items()
        ]

    def kernel(self, name: str, keys: int) -> Kernel:
        pipeline = HOPPER_PIPELINES[name]
        block, streamed = pipeline.block, 32 * pipeline.parts * pipeline.stages
        of_row = 64 * (block.held * (1 if name == "forward" else 2) + 2 * streamed)
        if name == "key_gradients":
            of_row += 4 * TOKEN_VALUES * streamed
        else:  # a float or a bit for each key
            of_row += ceil_div(keys, PADDING) * PADDING * (32 if self.key_bias else 1) // 8
        return Kernel(name, self._variant_name(name), block, 32 * block.warps, block.rows * of_row)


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
        forms += map(Hopper, range(3 if key_biases else 1))
    return [variant for form in forms for variant in form.variants(op)]
