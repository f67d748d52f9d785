"""Where the sizes allow, forward is one pass over x, and backward one for x and one for the parameters."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, Variant, any_view, float32, int32, pointer, pointers, view
from opkit.kernels.projections import launches
from opkit.kernels.projections.launches import TILE

PTX, FORWARD, BACKWARD = "attention_inputs", "attention_inputs_forward", "attention_inputs_backward"
PARTS = "q", "k", "v", "gate", "pair"
MOST_PAIRS = 32
STREAMED_PIECES = 3
SUMMED_TOKENS = 32  # in a stage of the kernel for the parameters

_WEIGHTS = {f"{part}_weight": any_view(2) for part in PARTS}
_PARAMETERS = {"norm_weight": any_view(1), "norm_bias": any_view(1), **_WEIGHTS}
_PARAMETERS |= {f"{part}_bias": any_view(1) for part in PARTS}
_SIZES = dict.fromkeys(("rows", "hidden", "pairs"), int32)
_PASS = {**_SIZES, **pointers("x q k v gate")}
_FUSED = {
    FORWARD: {**_PASS, "pair": pointer, "eps": float32, **_PARAMETERS},
    "attention_inputs_arrange": {
        "norm_weight": any_view(1),
        **_WEIGHTS,
        "hidden": int32,
        "pairs": int32,
        "weights": pointer,
    },
    BACKWARD: {"weights": pointer, **_PASS, "pair": any_view(2), **pointers("carried grad_x normed_x packed_pair")}
    | {"eps": float32, "streamed": int32},
    "attention_inputs_sums": {**_SIZES, **pointers("normed_x q k v gate packed_pair"), "sums": view(3, "real")},
}
_STAGED = launches.NORM_KERNELS | launches.GRADIENT_KERNELS
KERNELS = _STAGED | _FUSED


@dataclass(frozen=True)
class Form:
    """The warpgroups of each kernel's block, as the registers allow, and the stages that fit in shared memory."""

    forward_groups: int
    backward_groups: int
    sum_groups: int
    sum_stages: int
    stages: int = 0


FORMS = {  # by the width, and whether the GPU is a Hopper
    (64, True): Form(4, 3, 5, 6),
    (128, True): Form(3, 3, 3, 8),
    (256, True): Form(2, 2, 3, 7, 6),
    (64, False): Form(3, 3, 5, 4),
    (128, False): Form(3, 2, 3, 4),
    (256, False): Form(2, 2, 2, 4),
}


def variants(dtype: torch.dtype) -> list[Variant]:
    fused = [launches.tile_variant(dtype, *key, _FUSED, asdict(form)) for key, form in FORMS.items()]
    return launches.staged_variants(dtype, _STAGED) + ([] if dtype == torch.float64 else fused)


def _call(gpu: Gpu, t: Call) -> tuple[launches.NormedLinears, bool]:
    call = launches.NormedLinears(gpu, t, [f"{part}_" for part in PARTS])
    return call, call.suits_tiles(t.sizes.C, t.sizes.H) and t.sizes.P <= MOST_PAIRS


class _Fused:
    def __init__(self, call: launches.NormedLinears) -> None:
        gpu, t, key = call.gpu, call.t, (call.width, call.gpu.limits.arch == 90)
        self._call, self._gpu, self._t = call, gpu, t
        self._form, self._variant = FORMS[key], launches.tile_variant_name(*key)
        self._sizes = call.tokens, t.sizes.H, t.sizes.P
        self._pieces, self._piece_bytes = 4 * t.sizes.H // TILE + (t.sizes.P > 0), 2 * TILE * call.width

    def _launch(self, symbol: str, grid: Any, threads: int, *arguments: Any, shared: int = 0) -> None:
        self._gpu.launch(symbol, grid, threads, *arguments, shared=shared, variant=self._variant)

    def forward(self) -> None:
        call, t, groups = self._call, self._t, self._form.forward_groups
        norm_bytes, with_biases = 8 * call.width, self._piece_bytes + 4 * TILE
        slices = ceil_div(self._pieces, (self._gpu.limits.shared_bytes - norm_bytes) // with_biases)
        self._launch(
            *(FORWARD, call.tile_grid(slices, groups * TILE), 128 * groups, *self._sizes, call.x),
            *(getattr(t, name) for name in (*PARTS, "eps", *_PARAMETERS)),
            shared=norm_bytes + ceil_div(self._pieces, slices) * with_biases,
        )

    def backward(self, carried: torch.Tensor | None) -> None:
        call, gpu, t, groups = self._call, self._gpu, self._t, self._form.backward_groups
        weights = gpu.scratch((self._pieces * TILE, call.width), call.operand)
        self._launch(
            "attention_inputs_arrange", *weights.shape, t.norm_weight, *call.weights, *self._sizes[1:], weights
        )
        grads = [call.matrix(getattr(t, f"grad_{part}")) for part in PARTS[:4]]
        widths, wanted = (call.width, ceil_div(t.sizes.P, 8) * 8), call.wants_parameters()
        normed_x, packed_pair = (gpu.scratch((call.tokens, n), call.operand) if wanted else None for n in widths)
        streamed = self._pieces * self._piece_bytes > gpu.limits.shared_bytes or self._form.stages > 0
        self._launch(
            *(
                BACKWARD,
                call.tile_grid(1, groups * TILE),
                128 * (groups + (self._form.stages > 0 and gpu.limits.arch == 90)),
            ),
            *(weights, *self._sizes, call.x, *grads),
            *(t.grad_pair.reshape(call.tokens, t.sizes.P), call.matrix(carried), call.rows_for("grad_x", gpu.dtype)),
            *(normed_x, packed_pair, t.eps, int(streamed)),
            shared=self._piece_bytes * ((self._form.stages or STREAMED_PIECES) if streamed else self._pieces),
        )
        if wanted:
            call.parameter_gradients(self._sums(normed_x, *grads, packed_pair))

    def _sums(self, *matrices: Any) -> torch.Tensor:
        gpu, width, groups = self._gpu, self._call.width, self._form.sum_groups
        grid = self._call.tile_grid(ceil_div(self._pieces, groups), SUMMED_TOKENS * self._form.sum_stages)
        sums = gpu.scratch((grid[1], self._pieces * TILE, width + launches.SPARE_COLUMNS), gpu.real)
        shared = self._form.sum_stages * SUMMED_TOKENS * (width + groups * TILE) * 2
        self._launch("attention_inputs_sums", grid, 128 * groups, *self._sizes, *matrices, sums, shared=shared)
        return sums


def forward(gpu: Gpu, t: Call) -> None:
    call, fuses = _call(gpu, t)
    if fuses:
        _Fused(call).forward()
    else:
        call.staged_forward([getattr(t, part) for part in PARTS])
    if t.carry:
        t.carried.copy_(t.x)


def backward(gpu: Gpu, t: Call) -> None:
    (call, fuses), carried = _call(gpu, t), t.grad_carried if t.carry else None
    if fuses:
        _Fused(call).backward(carried)
    else:
        call.staged_backward([getattr(t, f"grad_{part}") for part in PARTS], carried)
    call.finish()
