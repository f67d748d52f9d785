"""Liger-Kernel's public functions in place of the eager calls. It normalises the last axis alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opkit.bench.calls import Call
from opkit.suite import libraries


def layer_norm(eager: Call) -> Call | None:
    from liger_kernel.transformers.functional import liger_layer_norm

    def arguments(
        x: Tensor, shape: Sequence[int], weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> tuple[Any, ...] | None:
        return None if weight is None or bias is None or weight.dim() != 1 else (x, weight, bias, eps)

    return _call(eager, liger_layer_norm, arguments(*eager.args, **eager.kwargs))


def rms_norm(eager: Call) -> Call | None:
    from liger_kernel.transformers.functional import liger_rms_norm

    def arguments(
        x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
    ) -> tuple[Any, ...] | None:
        if weight is None or weight.dim() != 1:
            return None
        return x, weight, torch.finfo(torch.float32).eps if eps is None else eps

    # By default its backward overwrites the upstream gradient, which every replay needs again.
    return _call(eager, liger_rms_norm, arguments(*eager.args, **eager.kwargs), in_place=False)


def softmax(eager: Call) -> Call | None:
    from liger_kernel.transformers.functional import liger_softmax

    def arguments(x: Tensor, dim: int) -> tuple[Any, ...] | None:
        return (x,) if dim in (-1, x.dim() - 1) else None

    return _call(eager, liger_softmax, arguments(*eager.args, **eager.kwargs))


def cross_entropy(eager: Call) -> Call | None:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return _call(eager, liger_cross_entropy, eager.args)


def rope(eager: Call) -> Call | None:
    """It turns q and k at once, in place, with heads innermost and doubled tables. So each gets half of x's heads."""
    from liger_kernel.transformers.functional import liger_rope

    x, *tables = eager.args
    halves = [half.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for half in x.chunk(2, 1)]
    return _call(eager, liger_rope, (*halves, *(table.repeat(1, 1, 2) for table in tables)))


def _call(eager: Call, function: Any, args: tuple[Any, ...] | None, **kwargs: Any) -> Call | None:
    return None if args is None else replace(eager, function=function, args=args, kwargs=kwargs)


CROSS_ENTROPY = libraries.liger(cross_entropy, capturable=False)
ROPE = libraries.liger(rope)
LAYER_NORM = libraries.liger(layer_norm)
RMS_NORM = libraries.liger(rms_norm)
SOFTMAX = libraries.liger(softmax)
