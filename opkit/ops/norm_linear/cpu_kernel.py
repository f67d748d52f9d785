from typing import Any

from torch import Tensor

from opkit.kernels.projections.formulas import NormedLinears


def forward(
    x: Tensor, norm_weight: Any, norm_bias: Any, weight: Tensor, bias: Any, eps: float, autocast: int
) -> Tensor:
    return NormedLinears(x, norm_weight, norm_bias, (weight, bias), eps, autocast).outputs()[0]


def backward(grad_out: Tensor, x: Tensor, norm_weight: Any, norm_bias: Any, *others: Any) -> tuple[Tensor, ...]:
    return tuple(NormedLinears(x, norm_weight, norm_bias, others[:2], *others[2:]).gradients([grad_out]))
