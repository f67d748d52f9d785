"""Where the sizes allow, forward is one pass over x, and backward one for x and one for the parameters."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, Variant, any_view, float32, int32, pointers, view
from opkit.kernels.projections import launches
from opkit.kernels.projections.launches import TILE

PTX, FORWARD, BACKWARD = "attention_inputs", "attention_inputs_forward", "attention_inputs_backward"
PARTS = "q", "k", "v", "gate", "pair"
MOST_PAIRS = 32
STREAMED_PIECES = 3
SUMMED_TOKENS = 32  # in a stage of the kernel for the parameters

_PARAMETERS = {
    f"{part}_{name}": any_view(rank if part != "norm" else 1)
    for part in ("norm", *PARTS)
    for name, rank in (("weight", 2), ("bias", 1))
}
_SIZES = dict.fromkeys(("rows", "hidden", "pairs"), int32)
_PASS = {**_SIZES, **pointers("x q k v gate")}
_FUSED = {
    "attention_inputs_arrange": {**_PARAMETERS, "hidden": int32, "pairs": int32, **pointers("weights vectors")}
    | {"folded": int32},
    FORWARD: {**pointers("weights vectors"), **_PASS, **pointers("pair"), "eps": float32},
    BACKWARD: {**pointers("weights"), **_PASS, "pair": any_view(2), **pointers("carried grad_x normed_x packed_pair")}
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
    def __init__(self, call: launches.NormedLinears, backward: bool) -> None:
        gpu, t, key = call.gpu, call.t, (call.width, call.gpu.limits.arch == 90)
        self._call, self._gpu, self._t = call, gpu, t
        self._form, self._variant = FORMS[key], launches.tile_variant_name(*key)
        self._sizes = call.tokens, t.sizes.H, t.sizes.P
        self._pieces, self._piece_bytes = 4 * t.sizes.H // TILE + (t.sizes.P > 0), 2 * TILE * call.width
        rows = self._pieces * TILE
        self._arranged = gpu.scratch(rows * call.width, call.operand), gpu.scratch(2 * call.width + rows, gpu.real)
        arguments = *(getattr(t, name) for name in _PARAMETERS), *self._sizes[1:], *self._arranged, int(backward)
        gpu.launch("attention_inputs_arrange", rows, call.width, *arguments, variant=self._variant)

    def _pass(self, symbol: str, slices: int, groups: int, held: int, *others: Any) -> None:
        grid, shared = self._call.tile_grid(slices, groups * TILE), held * self._piece_bytes
        arguments = *self._arranged[: 1 + (symbol == FORWARD)], *self._sizes, self._call.x, *others
        groups += symbol == BACKWARD and self._form.stages > 0 and self._gpu.limits.arch == 90
        self._gpu.launch(symbol, grid, 128 * groups, *arguments, shared=shared, variant=self._variant)

    def forward(self) -> None:
        t, slices = self._t, ceil_div(self._pieces, self._gpu.limits.shared_bytes // self._piece_bytes)
        outputs = (getattr(t, part) for part in PARTS)
        self._pass(FORWARD, slices, self._form.forward_groups, ceil_div(self._pieces, slices), *outputs, t.eps)

    def backward(self, carried: torch.Tensor | None) -> None:
        call, gpu, t = self._call, self._gpu, self._t
        grads = [call.matrix(getattr(t, f"grad_{part}")) for part in PARTS[:4]]
        widths, wanted = (call.width, ceil_div(t.sizes.P, 8) * 8), call.wants_parameters()
        normed_x, packed_pair = (gpu.scratch((call.tokens, n), call.operand) if wanted else None for n in widths)
        streamed = self._pieces * self._piece_bytes > gpu.limits.shared_bytes or self._form.stages > 0
        self._pass(
            *(BACKWARD, 1, self._form.backward_groups, (self._form.stages or STREAMED_PIECES) if streamed else self._pieces, *grads),
            *(t.grad_pair.reshape(call.tokens, t.sizes.P), call.matrix(carried), call.rows_for("grad_x", gpu.dtype)),
            *(normed_x, packed_pair, t.eps, int(streamed)),
        )
        if wanted:
            call.parameter_gradients(self._sums(normed_x, *grads, packed_pair))

    def _sums(self, *matrices: Any) -> torch.Tensor:
        gpu, width, groups = self._gpu, self._call.width, self._form.sum_groups
        grid = self._call.tile_grid(ceil_div(self._pieces, groups), SUMMED_TOKENS * self._form.sum_stages)
        sums = gpu.scratch((grid[1], self._pieces * TILE, width + launches.SPARE_COLUMNS), gpu.real)
        shared = self._form.sum_stages * SUMMED_TOKENS * (width + groups * TILE) * 2
        arguments = *self._sizes, *matrices, sums
        gpu.launch("attention_inputs_sums", grid, 128 * groups, *arguments, shared=shared, variant=self._variant)
        return sums


def forward(gpu: Gpu, t: Call) -> None:
    call, fuses = _call(gpu, t)
    if fuses:
        _Fused(call, backward=False).forward()
    else:
        call.staged_forward([getattr(t, part) for part in PARTS])
    if t.carry:
        t.carried.copy_(t.x)


def backward(gpu: Gpu, t: Call) -> None:
    (call, fuses), carried = _call(gpu, t), t.grad_carried if t.carry else None
    if fuses:
        _Fused(call, backward=True).backward(carried)
    else:
        call.staged_backward([getattr(t, f"grad_{part}") for part in PARTS], carried)
    call.finish()
