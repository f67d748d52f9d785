from functools import partial
from typing import Any

from torch import Tensor

from opkit.core import may_round
from opkit.kernels.products import operand_dtype
from opkit.ops.layer_norm.cpu_kernel import normalized
from opkit.ops.swiglu import cpu_kernel as swiglu


def _plus(value: Tensor, term: Tensor | None) -> Tensor:
    return value if term is None else value + term


class _Layer:
    """The formula up to its hidden activations, on rows. As matrices, the order of sums is the same in every mode."""

    def __init__(
        self,
        x: Tensor,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        up_weight: Tensor,
        out_weight: Tensor,
        gate_weight: Tensor | None,
        up_bias: Tensor | None,
        out_bias: Tensor | None,
        eps: float,
        residual: bool,
        autocast: int,
    ) -> None:
        self._round = rounded = partial(may_round, to=partial(operand_dtype, autocast))
        self._x, self._residual, self._norm_weight, self._out_bias = x, residual, norm_weight, out_bias
        self._normed, _, self._rstd = normalized(x.reshape(-1, x.shape[-1]), eps)
        self._y = rounded(_plus(self._normed if norm_weight is None else self._normed * norm_weight, norm_bias))
        self._up_weight, self._out_weight = rounded(up_weight), rounded(out_weight)
        self._up = _plus(self._y @ self._up_weight.mT, up_bias)
        self._gate_weight = None if gate_weight is None else rounded(gate_weight)
        self._gate = None if self._gate_weight is None else self._y @ self._gate_weight.mT
        self._hidden = rounded(self._up.relu() if self._gate is None else swiglu.forward(self._gate, self._up))

    def output(self) -> Tensor:
        update = _plus(self._hidden @ self._out_weight.mT, self._out_bias).view(self._x.shape)
        return self._x + update if self._residual else update

    def gradients(self, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grad = self._round(grad_out).reshape(self._y.shape)
        grad_hidden, grad_gate_weight = grad @ self._out_weight, None
        if self._gate is None or self._gate_weight is None:
            grad_up = self._round(grad_hidden * (self._up > 0))
            grad_y = grad_up @ self._up_weight
        else:
            grad_gate, grad_up = (self._round(grad_hidden * each) for each in swiglu.derivative(self._gate, self._up))
            grad_y = grad_up @ self._up_weight + grad_gate @ self._gate_weight
            grad_gate_weight = grad_gate.mT @ self._y
        scaled = grad_y if self._norm_weight is None else grad_y * self._norm_weight
        along = self._normed * (scaled * self._normed).mean(-1, keepdim=True)
        grad_x = (self._rstd * (scaled - scaled.mean(-1, keepdim=True) - along)).view(self._x.shape)
        return (
            *(grad_x + grad_out if self._residual else grad_x, grad_y * self._normed, grad_y),
            *(grad_up.mT @ self._y, grad.mT @ self._hidden, grad_gate_weight, grad_up, grad_out),
        )


def forward(*arguments: Any) -> Tensor:
    return _Layer(*arguments).output()


def backward(grad_out: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    return _Layer(*arguments).gradients(grad_out)
