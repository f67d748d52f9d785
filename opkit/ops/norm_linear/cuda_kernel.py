"""Up to 16 outputs at the usual widths are one pass in each direction. Otherwise cuBLAS multiplies."""

from typing import Any

import torch

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, Variant, any_view, float32, int32, int64, pointer, view
from opkit.kernels.products import tf32_allowed
from opkit.kernels.projections import launches

PTX, FORWARD, BACKWARD = "norm_linear", "norm_linear_forward", "norm_linear_backward"
MOST_OUTPUTS, WARPS = 16, 4
BLOCKS = {16: (8, 8), 64: (6, 4), 128: (4, 3), 256: (2, 2)}  # on a multiprocessor, in forward and in backward

_SHARED = {"rows": int64, "outputs": int32, "x": pointer, "norm_weight": any_view(1), "weight": any_view(2)}
_NARROW = {
    FORWARD: {**_SHARED, "eps": float32, "norm_bias": any_view(1), "bias": any_view(1), "out": pointer},
    BACKWARD: {**_SHARED, "eps": float32, "grad_out": any_view(2), "grad_x": pointer, "sums": view(3, "real")},
}
_STAGED = launches.NORM_KERNELS | launches.GRADIENT_KERNELS
KERNELS = _STAGED | _NARROW


def _name(width: int, autocast: int, exact: bool) -> str:
    return f"{'exact' if exact else 'narrow'}_{autocast}_c{width}"


def variants(dtype: torch.dtype) -> list[Variant]:
    kinds = {torch.float64: [], torch.float32: [(0, True), (0, False), (1, False)]}.get(dtype, [(0, False)])
    return launches.staged_variants(dtype, _STAGED) + [
        Variant(
            _name(width, autocast, exact),
            {"fused": True, "autocast": autocast, "exact": exact, "width": width}
            | {"forward_blocks": blocks[0], "backward_blocks": blocks[1]},
            list(_NARROW),
            min_arch=80,
            in_default_build=dtype != torch.float16 and width == 128,
            sizes={"C": width, "P": 11},
        )
        for autocast, exact in kinds
        for width, blocks in BLOCKS.items()
    ]


class _Call(launches.NormedLinears):
    def __init__(self, gpu: Gpu, t: Call) -> None:
        super().__init__(gpu, t, [""])
        dtypes = self.operand in (gpu.dtype, torch.bfloat16) and gpu.dtype != torch.float64
        self.narrow = dtypes and gpu.limits.arch >= 80 and t.sizes.C in BLOCKS and t.sizes.P <= MOST_OUTPUTS

    def blocks(self, backward: bool) -> int:
        most = BLOCKS[self.width][backward] * self.gpu.limits.multiprocessors
        return min(ceil_div(self.tokens, WARPS * 16), most)

    def launch(self, symbol: str, *others: Any) -> None:
        t, exact = self.t, self.operand == torch.float32 and not tf32_allowed()
        arguments = self.tokens, t.sizes.P, self.x, t.norm_weight, t.weight, t.eps, *others
        variant = _name(self.width, self.autocast, exact)
        self.gpu.launch(symbol, self.blocks(symbol == BACKWARD), 32 * WARPS, *arguments, variant=variant)


def forward(gpu: Gpu, t: Call) -> None:
    call = _Call(gpu, t)
    if call.narrow:
        call.launch(FORWARD, t.norm_bias, t.bias, t.out)
    else:
        call.staged_forward([t.out])


def backward(gpu: Gpu, t: Call) -> None:
    call = _Call(gpu, t)
    if call.narrow:
        sums = gpu.scratch((call.blocks(True), t.sizes.P, t.sizes.C + 1), gpu.real) if call.wants_parameters() else None
        call.launch(BACKWARD, t.grad_out.reshape(-1, t.sizes.P), call.rows_for("grad_x", gpu.dtype), sums)
        if sums is not None:
            call.parameter_gradients(sums)
    else:
        call.staged_backward([t.grad_out])
    call.finish()
