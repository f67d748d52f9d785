"""A LayerNorm and several Linears of its result, for cpu_kernel.py."""

from collections.abc import Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor

from opkit.core import Format, may_round
from opkit.kernels.products import operand_dtype, tf32_allowed


def _operand_format(autocast: int, dtype: torch.dtype) -> Format:
    operand = operand_dtype(autocast, dtype)
    return "tf32" if operand == torch.float32 and tf32_allowed() else operand


def as_operand(autocast: int, value: Tensor) -> Tensor:
    """`value`, which a kernel may round for a product."""
    return may_round(value, partial(_operand_format, autocast))


def plus(value: Tensor, term: Tensor | None) -> Tensor:
    return value if term is None else value + term


def times(value: Tensor, factor: Tensor | None) -> Tensor:
    return value if factor is None else value * factor


def as_rows(tensor: Tensor) -> Tensor:
    """As a matrix, for which the order of a product's sums is the same in every mode."""
    return tensor.reshape(prod(tensor.shape[:-1]), tensor.shape[-1])


class NormedLinears:
    """`parameters` holds each Linear's weight and bias in turn."""

    def __init__(
        self,
        x: Tensor,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        parameters: Sequence[Tensor],
        eps: float,
        autocast: int,
    ) -> None:
        self._round = partial(as_operand, autocast)
        self._shape, self._norm_weight, self._norm_bias = x.shape, norm_weight, norm_bias
        self._weights, self._biases = [self._round(weight) for weight in parameters[::2]], parameters[1::2]
        centred = as_rows(x) - as_rows(x).mean(-1, keepdim=True)
        centred = centred - centred.mean(-1, keepdim=True)  # takes out the rounding error, so a constant row gives 0
        self._rstd = torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
        self._normed = centred * self._rstd

    def outputs(self) -> list[Tensor]:
        y = self._round(plus(times(self._round(self._normed), self._norm_weight), self._norm_bias))
        return [
            plus(y @ weight.mT, None if bias is None else self._round(bias)).view(*self._shape[:-1], weight.shape[0])
            for weight, bias in zip(self._weights, self._biases, strict=True)
        ]

    def gradients(self, grads: Sequence[Tensor]) -> list[Tensor]:
        """Of x, the norm's weight and bias, and then `parameters`."""
        normed, rounded = self._normed, self._round(self._normed)
        scaled = of_norm_weight = of_norm_bias = normed.new_zeros(())
        of_parameters = []
        for grad, weight in zip(map(as_rows, grads), self._weights, strict=True):
            scaled = self._round(scaled + grad @ self._round(times(weight, self._norm_weight)))
            outer, total = grad.mT @ rounded, grad.sum(0)[:, None]
            shifted = None if self._norm_bias is None else total * self._norm_bias
            of_parameters += [plus(times(outer, self._norm_weight), shifted), grad]
            of_norm_weight = of_norm_weight + (outer * weight).sum(0)
            of_norm_bias = of_norm_bias + (total * weight).sum(0)
        along = normed * (scaled * normed).mean(-1, keepdim=True)
        grad_x = self._rstd * (scaled - scaled.mean(-1, keepdim=True) - along)
        return [grad_x.view(self._shape), of_norm_weight, of_norm_bias, *of_parameters]
