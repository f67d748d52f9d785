from typing import Any

from torch import Tensor

from opkit.kernels.projections.formulas import NormedLinears


def _layer(x: Tensor, norm_weight: Any, norm_bias: Any, *others: Any) -> NormedLinears:
    *parameters, eps, autocast, _ = others
    return NormedLinears(x, norm_weight, norm_bias, parameters, eps, autocast)


def forward(*arguments: Any) -> tuple[Tensor, ...]:
    x, carry = arguments[0], arguments[-1]
    return *_layer(*arguments).outputs(), (x if carry else x[..., :0]).clone()


def backward(*arguments: Any) -> tuple[Tensor, ...]:
    grad_carried, carry = arguments[5], arguments[-1]
    grad_x, *others = _layer(*arguments[6:]).gradients(arguments[:5])
    return grad_x + grad_carried if carry else grad_x, *others
