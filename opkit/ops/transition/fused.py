"""The launches of fused.cuh and fused_backward.cuh. Their sizes follow from registers and shared memory."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, Variant, any_view, float32, int32, pointer, pointers
from opkit.kernels.projections.launches import FUSED_WIDTHS, MOST_FUSED_TOKENS, TILE

BACKWARD_GROUPS = 2
WIDEST_IN_ONE_KERNEL = 128  # of backward

_PARAMETERS = {name: any_view(1) for name in ("norm_weight", "norm_bias", "out_bias", "up_bias")}
_PARAMETERS |= {name: any_view(2) for name in ("up_weight", "gate_weight", "out_weight")}
_STREAMED = {**pointers("weights vectors"), "rows": int32, "hidden": int32}
_BACKWARD = {**_STREAMED, **pointers("x residual grad_x norm_sums grad_projected"), "eps": float32}
KERNELS = {
    "transition_arrange": {**_PARAMETERS, **pointers("weights vectors"), "hidden": int32, "out_first": int32},
    "transition_forward": {**_STREAMED, "x": pointer, "out": pointer, "eps": float32, "residual": int32},
    "transition_hidden_backward": {**_BACKWARD, **pointers("grad y activations")},
    "transition_norm_backward": _BACKWARD,
}


def _operand(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float16 else torch.bfloat16


@dataclass(frozen=True)
class Form:
    width: int
    gated: bool
    hopper: bool

    @property
    def name(self) -> str:
        return f"{'hopper' if self.hopper else 'fused'}_{'swiglu' if self.gated else 'relu'}_c{self.width}"

    @property
    def groups(self) -> int:
        """The warpgroups that multiply in forward. On Hopper one more loads for them."""
        return 3 if self.hopper and self.width <= 128 else 2

    @property
    def parks(self) -> bool:
        """Whether the normalised rows lie in shared memory."""
        return self.hopper and self.width > 128

    @property
    def stages(self) -> int:
        return 6 - self.parks if self.hopper else 3  # at the width 256, three fit in 99 KB

    def variant(self, dtype: torch.dtype) -> Variant:
        return Variant(
            self.name,
            {"fused": True, "autocast": int(dtype == torch.float32)}
            | {"groups": self.groups, "stages": self.stages, "parks": self.parks, **vars(self)},
            list(KERNELS)[: 3 + (self.width > WIDEST_IN_ONE_KERNEL)],
            min_arch=90 if self.hopper else 80,
            exact_arch="90a" if self.hopper else None,
            in_default_build=dtype == torch.bfloat16 and self.width == 128 and self.gated,
            sizes={"C": self.width, "H": 3 * TILE},
        )


def variants(dtype: torch.dtype) -> list[Variant]:
    forms = itertools.starmap(Form, itertools.product(FUSED_WIDTHS, (True, False), (False, True)))
    return [] if dtype == torch.float64 else [form.variant(dtype) for form in forms]


def form_for(gpu: Gpu, t: Call, operand: torch.dtype) -> Form | None:
    sizes_fit = t.sizes.C in FUSED_WIDTHS and t.sizes.H % TILE == 0 and t.sizes.batch <= MOST_FUSED_TOKENS
    if gpu.limits.arch < 80 or operand != _operand(gpu.dtype) or not sizes_fit:
        return None
    return Form(t.sizes.C, t.gate_weight is not None, gpu.limits.arch == 90)


class Fused:
    """The parameters of one call, arranged for its kernels."""

    def __init__(self, gpu: Gpu, t: Call, form: Form, backward: bool) -> None:
        self._gpu, self._form, self._hidden = gpu, form, t.sizes.H
        self._groups = BACKWARD_GROUPS if backward else form.groups
        weights = gpu.scratch((2 + form.gated) * form.width * self._hidden, _operand(gpu.dtype))
        self._arranged = weights, gpu.scratch(3 * form.width + self._hidden, torch.float32)
        arguments = *(getattr(t, name) for name in _PARAMETERS), *self._arranged, self._hidden, int(backward)
        gpu.launch("transition_arrange", form.width * self._hidden // 256, 256, *arguments, variant=form.name)

    def launch(self, symbol: str, first: Tensor, *others: Any) -> None:
        """The tensors are contiguous matrices at a multiple of 16 bytes, with a row for each token."""
        gpu, form, rows = self._gpu, self._form, len(first)
        gpu.launch(
            symbol,
            (1, min(ceil_div(rows, self._groups * TILE), gpu.limits.multiprocessors)),
            128 * (self._groups + form.hopper),
            *(*self._arranged, rows, self._hidden, first, *others),
            shared=(form.stages + self._groups * form.parks) * TILE * form.width * 2,
            variant=form.name,
        )
