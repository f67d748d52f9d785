"""The launches behind <opkit/attention.cuh>, for every op that is built on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import Any

import torch
from torch import Tensor

from opkit.core import ceil_div
from opkit.core.custom import Boxes, Call, Gpu, any_view, int32, int64, pointer, real, tensor_map, view
from opkit.errors import InputError
from opkit.kernels.attention.operands import Operands, in_packs
from opkit.kernels.attention.shapes import (
    HOPPER_PASSES,
    HOPPER_PIPELINES,
    PADDING,
    PASSES,
    QUERY_STEP_FLOATS,
    WIDTHS,
    Hopper,
    Kernel,
    Portable,
)
from opkit.kernels.products import tf32_allowed

NONE, PER_KEY, TILES = range(3)  # `Bias` in problem.cuh

# The order is that of `Arguments` in problem.cuh.
PARAMETERS = (
    dict.fromkeys(("q", "k", "v", "out", "grad_out"), view(5))
    | dict.fromkeys(("top", "log_total", "delta", "streamed_values", "bias_1", "bias_2"), view(4, "real"))
    | {"mask": view(4, torch.bool), "result": view(5), "result_2": view(5), "sums": view(5, "real")}
    | dict.fromkeys(("kind_1", "kind_2", "rows", "heads", "queries", "keys", "width", "v_width", "splits"), int32)
    | {"scale": real}
)
# The tensors that each Hopper kernel copies in boxes. Their maps and `_JOBS` come before `PARAMETERS`.
_BOXED = {name: ("grad_out", "q", "k", "v", "bias")[name == "forward" :] for name in HOPPER_PASSES}
_JOBS = {"jobs": int32, "heads_first": int32}
_PACKING = {"bias": any_view(5), "packed": pointer} | dict.fromkeys(("rows", "heads", "held", "streamed"), int32)

_PACKING_THREADS = 256
_CACHED_BIAS_VALUES = 2**22  # with their gradients' sums, these take half of an H100's L2
_BIAS_WAVES = 4  # of blocks over the GPU: more even out the last one, and each costs a partial sum


def kernels(op: str) -> dict[str, Any]:
    found = {f"{op}_pack_bias": _PACKING | {"count": int64}} | {f"{op}_{name}": PARAMETERS for name in PASSES}
    for name, boxed in _BOXED.items():
        found[f"{op}_hopper_{name}"] = {f"{key}_boxes": tensor_map for key in boxed} | _JOBS | PARAMETERS
    return found


def _boxes(hopper: Hopper, name: str, key: str, tensor: Tensor) -> Boxes:
    """32 keys of the bias, a warpgroup's part of a tensor that the pass holds, or one stage of one that it streams."""
    pipeline = hopper.pipeline(name)
    if key == "bias":
        rows, tokens, columns = 1, 32 if name == "key_gradients" else pipeline.block.held, 32
    elif (key in ("k", "v")) == (name == "key_gradients"):
        rows, tokens, columns = pipeline.rows, 64, hopper.panel
    else:
        rows, tokens, columns = pipeline.block.rows, 32, hopper.panel
    if any(stride % 8 for stride in tensor.stride()[:-1]):  # those of axes of the size 1, which a map checks too
        tensor = tensor.as_strided(tensor.shape, [*(stride // 8 * 8 for stride in tensor.stride()[:-1]), 1])
    return Boxes(tensor, (1, rows, 1, tokens, columns), 2 * columns)


@dataclass(frozen=True)
class _Bias:
    name: str
    values: Tensor  # unexpanded
    kind: int


class Attention:
    """One call. `leading` is the shape before the tokens, and `biases` names the optional [*leading, Q, K] inputs.

    A bias that is the same for every query is read per key, unless `in_tiles` names it. With `in_rows`, even a single
    row runs the kernels for rows that share a bias, so that its bits do not depend on how rows are chunked.
    """

    def __init__(
        self,
        op: str,
        gpu: Gpu,
        t: Call,
        leading: Sequence[int],
        biases: Sequence[str],
        in_tiles: Sequence[str] = (),
        mask: Tensor | None = None,
        *,
        in_rows: bool = False,
    ) -> None:
        self._op, self._gpu, self._t = op, gpu, t
        self._queries, self._keys = t.sizes.Q, t.sizes.K
        width = next((width for width in WIDTHS if width >= max(t.sizes.D, t.sizes.E)), 0)
        if not width:
            raise InputError(
                f"{op}: the head widths are {t.sizes.D} for q and k and {t.sizes.E} for v, but the kernels take at "
                f'most {WIDTHS[-1]}; `with opkit.backend("reference"):` runs the formula, which takes any'
            )
        self._operands = operands = Operands(gpu, t, leading)
        self._mask = None if mask is None else operands.per_key(operands.unexpanded(mask), torch.bool)
        given = {name: operands.unexpanded(getattr(t, name)) for name in biases if getattr(t, name) is not None}
        self._biases = [
            _Bias(name, values, TILES if name in in_tiles or values.shape[3] > 1 else PER_KEY)
            for name, values in given.items()
        ]
        self._kinds = [bias.kind for bias in self._biases]

        tiled = [bias.values.shape for bias in self._biases if bias.kind == TILES]
        self._order = operands.order_for(tiled[0]) if tiled else (0, 1, 2)
        rows = self._order[1]
        shared = len(tiled) == 1 and (in_rows or tiled[0][rows] < operands.slices[rows])
        shared = shared and Portable.can_share(gpu.dtype, width)
        tf32 = gpu.dtype == torch.float32 and tf32_allowed()
        self._portable = Portable(gpu.dtype, width, shared, tf32)
        self._hopper = self._fitting_hopper(width, shared)

    def _fitting_hopper(self, width: int, shared: bool) -> Hopper | None:
        gpu, hopper = self._gpu, Hopper(width=width, shared=shared)
        if gpu.limits.arch != 90 or gpu.dtype.itemsize != 2 or (width, shared) not in HOPPER_PIPELINES:
            return None
        if not self._keys or self._kinds.count(TILES) != 1 or not (shared or self._has_narrow_bias()):
            return None
        fits = all(hopper.kernel(name).shared_bytes <= gpu.limits.shared_bytes for name in HOPPER_PASSES)
        return hopper if fits else None

    def _has_narrow_bias(self) -> bool:
        """Whether the one bias of tiles has the op's dtype. Hopper's kernels then read it without packing."""
        return self._biases[self._kinds.index(TILES)].values.dtype == self._gpu.dtype

    @cached_property
    def _narrow_bias(self) -> Tensor:
        """As it is stored, if its rows allow."""
        values = self._biases[self._kinds.index(TILES)].values.expand(-1, -1, -1, self._queries, self._keys)
        if not in_packs(values):
            rows = self._gpu.scratch((*values.shape[:-1], ceil_div(self._keys, 8) * 8), values.dtype)
            values = rows[..., : self._keys].copy_(values)
        return values.expand(*self._operands.slices, -1, -1)

    def _kernel(self, name: str) -> Kernel:
        if self._hopper and name in HOPPER_PASSES:
            return self._hopper.kernel(name)
        return self._portable.kernel(name, self._kinds.count(TILES))

    def _prepared_biases(self, kernel: Kernel) -> dict[str, Tensor]:
        stored = (
            self._narrow_bias if self._hopper and kernel.name in HOPPER_PASSES and self._has_narrow_bias() else None
        )
        prepared = {} if stored is None else {"bias": stored}
        for slot, bias in enumerate(self._biases, 1):
            if bias.kind == PER_KEY:
                prepared[f"bias_{slot}"] = self._operands.per_key(bias.values, self._gpu.real)
            elif stored is None:
                prepared[f"bias_{slot}"] = self._packed(bias.values, kernel).expand(*self._operands.slices, -1)
        return prepared

    def _packed_length(self, held: int, streamed: int) -> int:
        return ceil_div(held, 16) * 16 * ceil_div(streamed, PADDING) * PADDING

    def _packed(self, bias: Tensor, kernel: Kernel) -> Tensor:
        bias = bias.expand(-1, -1, -1, self._queries, self._keys)
        bias = bias.transpose(3, 4) if kernel.name == "key_gradients" else bias
        packed = self._gpu.scratch((*bias.shape[:3], self._packed_length(*bias.shape[3:])), self._gpu.real)
        count = packed.numel() // 4
        geometry = ceil_div(count, _PACKING_THREADS), _PACKING_THREADS
        self._gpu.launch(
            f"{self._op}_pack_bias", *geometry, bias, packed, *bias.shape[1:], count, variant=kernel.variant
        )
        return packed

    def _launch(self, kernel: Kernel, tensors: dict[str, Any], order: Sequence[int] = (), splits: int = 0) -> None:
        order, block = order or self._order, kernel.block
        batches, rows, heads = (self._operands.slices[axis] for axis in order)
        held = self._keys if kernel.name == "key_gradients" else self._queries
        row_blocks = splits * ceil_div(self._keys, kernel.step * block.rows) if splits else ceil_div(rows, block.rows)
        arguments: dict[str, Any] = {
            key: tensor if tensor is None or order == (0, 1, 2) else tensor.permute(*order, *range(3, tensor.dim()))
            for key, tensor in (tensors | {"mask": self._mask}).items()
        }
        arguments |= dict(zip(("kind_1", "kind_2"), (*self._kinds, NONE, NONE), strict=False))
        arguments |= {"rows": rows, "heads": heads, "queries": self._queries, "keys": self._keys, "splits": splits}
        arguments |= {"width": tensors["q"].shape[-1], "v_width": tensors["v"].shape[-1], "scale": self._t.scale}
        name, blocks, leading = kernel.name, batches * heads * row_blocks * ceil_div(held, block.held), []
        if self._hopper and name in _BOXED:  # its blocks stay, and take one job after another
            arguments.setdefault("bias", arguments["k"])  # beside a packed bias, this map is not used
            leading = [*(_boxes(self._hopper, name, key, arguments[key]) for key in _BOXED[name]), blocks]
            leading.append(int(self._takes_heads_first(arguments["k"])))
            name, blocks = f"hopper_{name}", self._staying_blocks(blocks, held, block.held)
        self._gpu.launch(
            f"{self._op}_{name}",
            blocks,
            kernel.threads,
            *leading,
            *map(arguments.get, PARAMETERS),
            shared=kernel.shared_bytes,
            variant=kernel.variant,
        )

    def _takes_heads_first(self, k: Tensor) -> bool:
        """Heads that lie side by side share lines of L2. Taken together, they need room there for all their biases."""
        return k.stride(2) < k.stride(3) and k.shape[2] * self._queries * self._keys <= _CACHED_BIAS_VALUES

    def _staying_blocks(self, jobs: int, held: int, job_tokens: int) -> int:
        """A count with a factor in common with a row's jobs would give all the short last ones to the same blocks."""
        blocks = min(jobs, self._gpu.limits.multiprocessors)
        if blocks < jobs and -held % job_tokens >= 64:
            while gcd(blocks, ceil_div(held, job_tokens)) > 1:
                blocks -= 1
        return blocks

    def _common(self) -> dict[str, Any]:
        statistics = {name: self._operands.viewed(name) for name in ("top", "log_total")}
        return {name: self._operands.input(name) for name in "qkv"} | statistics

    def forward(self) -> None:
        kernel, out = self._kernel("forward"), self._operands.output("out")
        self._launch(kernel, self._common() | self._prepared_biases(kernel) | {"result": out})
        self._operands.finish("out", out)

    def backward(self, deterministic: bool = False) -> None:
        t, gpu, operands = self._t, self._gpu, self._operands
        gradients = [(bias, grad) for bias in self._biases if (grad := getattr(t, f"grad_{bias.name}")) is not None]
        if self._keys == 0:
            for gradient in filter(torch.is_tensor, (t.grad_q, *(grad for _, grad in gradients))):
                gradient.zero_()
            return
        of_tiles = [(bias, grad) for bias, grad in gradients if bias.kind == TILES]
        per_key = [grad for bias, grad in gradients if bias.kind == PER_KEY]
        if per_key:  # only the portable kernels sum these
            self._hopper = None

        tensors = self._common() | {name: operands.input(name) for name in ("out", "grad_out")}
        # Queries first: the partial sums of a bias's gradient are gone before those of k and v are allocated.
        tensors |= self._query_side(tensors, of_tiles, deterministic or torch.are_deterministic_algorithms_enabled())
        results = {"result": operands.output("grad_k"), "result_2": operands.output("grad_v")}
        sums = gpu.scratch((*operands.slices, 1, self._keys), gpu.real) if per_key else None
        if per_key or any(result is not None for result in results.values()):
            kernel = self._kernel("key_gradients")
            self._launch(kernel, tensors | self._prepared_biases(kernel) | results | {"sums": sums})
        operands.finish("grad_k", results["result"])
        operands.finish("grad_v", results["result_2"])
        for gradient in per_key:
            operands.sum_into(gradient, sums)

    def _query_side(
        self, tensors: dict[str, Any], of_tiles: list[tuple[_Bias, Tensor]], deterministic: bool
    ) -> dict[str, Tensor]:
        """Makes the gradients of q and of the biases of tiles, and returns what `key_gradients` needs of them."""
        gpu, operands, kernel = self._gpu, self._operands, self._kernel("query_gradient")
        whole = self._whole_gradient(of_tiles[0][1]) if of_tiles else None
        # Else Hopper's kernel can add a shared bias's gradient with atomics, if that has the packed bias's slices.
        atomic = bool(self._hopper and self._hopper.shared and of_tiles) and whole is None and not deterministic
        atomic = atomic and operands.slices_of(of_tiles[0][1]) == of_tiles[0][0].values.shape[:3]
        of_tiles = of_tiles if whole is None else []
        kept = {}
        if self._hopper:
            length = ceil_div(self._queries, PADDING) * PADDING // 32 * QUERY_STEP_FLOATS
            kept["streamed_values"] = gpu.scratch((*operands.slices, length), gpu.real)
        if not self._hopper or (of_tiles and not atomic):
            kept["delta"] = gpu.scratch(tensors["top"].shape, gpu.real)
        tensors = tensors | kept | self._prepared_biases(kernel)

        results = {"result": operands.output("grad_q"), "result_2": whole}
        if atomic:
            shape = (*operands.slices_of(of_tiles[0][1]), 1, self._packed_length(self._queries, self._keys))
            packed_sums = gpu.scratch(shape, gpu.real, zero=True)
            results["sums"] = packed_sums.expand(*operands.slices, -1, -1)
        self._launch(kernel, tensors | results)
        operands.finish("grad_q", results["result"])
        for _, gradient in of_tiles:
            operands.sum_into(gradient, self._unpacked(packed_sums) if atomic else self._tile_sums(tensors, gradient))
        return kept

    def _whole_gradient(self, gradient: Tensor) -> Tensor | None:
        """A view of a bias's gradient for Hopper's kernel to store, if one warpgroup has all the terms of a value."""
        if not self._hopper or gradient.dtype != self._gpu.dtype or not gradient.is_contiguous():
            return None
        slices, rows = list(self._operands.slices), self._order[1]
        if self._hopper.shared:
            if slices[rows] > self._hopper.pipeline("query_gradient").rows:
                return None
            slices[rows] = 1
        shape = (*slices, self._queries, self._keys)
        if self._operands.slices_of(gradient) != shape[:3] or gradient.numel() != prod(shape):
            return None
        return gradient.view(shape) if in_packs(gradient.view(shape)) else None

    def _unpacked(self, packed: Tensor) -> Tensor:
        """[..., Q, K] from the order of `pack_bias` in problem.cuh."""
        slices, groups = packed.shape[:3], ceil_div(self._queries, 16)
        tiles = packed.view(*slices, groups, -1, 8, 4, 2, 2).permute(0, 1, 2, 3, 7, 5, 4, 6, 8)
        return tiles.reshape(*slices, 16 * groups, -1)[..., : self._queries, : self._keys]

    def _tile_sums(self, tensors: dict[str, Any], gradient: Tensor) -> Tensor:
        """The logits' gradients, partly summed along an axis where `gradient` has the size 1, if it has one."""
        kept, kernel = self._operands.slices_of(gradient), self._kernel("bias_gradient")
        order, sizes, block = self._operands.order_for(kept), list(self._operands.slices), kernel.block
        rows = order[1]
        if kept[rows] == 1:
            tiles = ceil_div(self._queries, block.held) * ceil_div(self._keys, kernel.step * block.rows)
            room = _BIAS_WAVES * self._gpu.limits.multiprocessors * block.blocks
            sizes[rows] = min(max(room // (tiles * prod(sizes) // sizes[rows]), 1), sizes[rows])
        sums = self._gpu.scratch((*sizes, self._queries, self._keys), self._gpu.real)
        if "bias" in tensors:  # Hopper's kernel read it as stored, and this one needs it packed
            tensors = tensors | self._prepared_biases(kernel)
        self._launch(kernel, tensors | {"sums": sums}, order, splits=sizes[rows])
        return sums
