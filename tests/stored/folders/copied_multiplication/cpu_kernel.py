from functools import partial
from typing import Any

from torch import Tensor, cat
from torch.nn.functional import pad

from opkit.core import may_round
from opkit.ops.layer_norm.cpu_kernel import normalized
from opkit.ops.triangle_multiplicative_update.precision import operand_format, padded, plane_format


class _Norm:
    def __init__(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, precision: int) -> None:
        normed, _, self._rstd = normalized(x, eps)
        self._normed, self._weight = may_round(normed, partial(operand_format, precision)), weight
        scaled = self._normed if weight is None else self._normed * weight
        self.value = scaled if bias is None else scaled + bias

    def gradients(self, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of x, the weight and the bias."""
        scaled = grad if self._weight is None else grad * self._weight
        along = self._normed * (scaled * self._normed).mean(-1, keepdim=True)
        return self._rstd * (scaled - scaled.mean(-1, keepdim=True) - along), grad * self._normed, grad


class _Linear:
    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, precision: int) -> None:
        self._round = partial(may_round, to=partial(operand_format, precision))
        # As matrices: matmul would pick its order of sums by what needs a gradient.
        self._shape, self._x, self._weight = x.shape, x.flatten(0, -2), self._round(weight)
        product = self._round(self._x @ self._weight.mT).unflatten(0, x.shape[:-1])
        self.value = product if bias is None else product + self._round(bias)

    def gradients(self, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of x, the weight and the bias."""
        grad = self._round(grad).flatten(0, -2)
        return self._round(grad @ self._weight).view(self._shape), grad.mT @ self._x, grad


class _Update:
    """The formula, with every step kept for backward."""

    def __init__(
        self,
        x: Tensor,
        mask: Tensor | None,
        norm_in_weight: Tensor | None,
        norm_in_bias: Tensor | None,
        p_in_weight: Tensor,
        p_in_bias: Tensor | None,
        g_in_weight: Tensor,
        g_in_bias: Tensor | None,
        norm_out_weight: Tensor | None,
        norm_out_bias: Tensor | None,
        p_out_weight: Tensor,
        p_out_bias: Tensor | None,
        g_out_weight: Tensor,
        g_out_bias: Tensor | None,
        incoming: int,
        eps: float,
        precision: int,
    ) -> None:
        self._round, self._incoming = partial(may_round, to=partial(plane_format, precision)), incoming
        self._mask = 1.0 if mask is None else mask.to(x.dtype).unsqueeze(-1)
        self._y = _Norm(x, norm_in_weight, norm_in_bias, eps, precision)
        self._p_in = _Linear(self._y.value, p_in_weight, p_in_bias, precision)
        self._g_in = _Linear(self._y.value, g_in_weight, g_in_bias, precision)
        self._gate_in = self._g_in.value.sigmoid()
        self.a, self.b = self._round(self._mask * self._gate_in * self._p_in.value).movedim(-1, -3).chunk(2, -3)
        self.t = self._round(self.a.mT @ self.b if incoming else self.a @ self.b.mT)
        self._z = _Norm(self.t.movedim(-3, -1), norm_out_weight, norm_out_bias, eps, precision)
        self._p_out = _Linear(self._z.value, p_out_weight, p_out_bias, precision)
        self._g_out = _Linear(self._y.value, g_out_weight, g_out_bias, precision)
        self._gate_out = self._g_out.value.sigmoid()
        self.out = self._p_out.value * self._gate_out

    def gradients(self, grad_out: Tensor) -> tuple[Tensor, ...]:
        grad_z, *p_out = self._p_out.gradients(grad_out * self._gate_out)
        from_g_out, *g_out = self._g_out.gradients(grad_out * self.out * (1 - self._gate_out))
        grad_t, *norm_out = self._z.gradients(grad_z)
        grad_t = self._round(grad_t).movedim(-1, -3)
        halves = (self.b @ grad_t.mT, self.a @ grad_t) if self._incoming else (grad_t @ self.b, grad_t.mT @ self.a)
        gated = self._round(cat(halves, -3)).movedim(-3, -1) * self._gate_in
        from_p_in, *p_in = self._p_in.gradients(gated * self._mask)
        from_g_in, *g_in = self._g_in.gradients(gated * self._mask * self._p_in.value * (1 - self._gate_in))
        grad_x, *norm_in = self._y.gradients(from_g_out + from_p_in + from_g_in)
        return grad_x, (gated * self._p_in.value).sum(-1), *norm_in, *p_in, *g_in, *norm_out, *p_out, *g_out


def forward(*arguments: Any) -> tuple[Tensor, ...]:
    update = _Update(*arguments)
    extra = padded(update.t.shape[-1]) - update.t.shape[-1]
    return update.out, *(pad(plane.detach(), (0, extra, 0, extra)) for plane in (update.a, update.b, update.t))


def backward(grad_out: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return _Update(*arguments).gradients(grad_out)
