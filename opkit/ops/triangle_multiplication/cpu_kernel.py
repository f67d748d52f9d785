from typing import Any

from torch import Tensor, cat

from opkit.ops.triangle_multiplicative_update import cpu_kernel as update

_INNER = range(4, 8)  # where p_in's and g_in's weights and biases are among the update's arguments


def _joined(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """A bias that only one of them has is zeros in the other."""
    if a is None:
        return None if b is None else cat([b.new_zeros(b.shape), b])
    return cat([a, a.new_zeros(a.shape) if b is None else b])


class _Layer:
    def __init__(self, *arguments: Any) -> None:
        tensors, (*of_b, self._noise), scalars = list(arguments[:14]), arguments[14:19], arguments[19:22]
        self.separate, self._residual, self._chance, self._scale, self._by_row = arguments[22:]
        if self.separate:
            for index, b in zip(_INNER, of_b, strict=True):
                tensors[index] = _joined(tensors[index], b)
        self.of_update = *tensors, *scalars

    def dropped(self, value: Tensor) -> Tensor:
        if self._noise is None:
            return value
        scaled: Tensor = value * self._scale
        return scaled.where(self._noise.unsqueeze(-2 if self._by_row else -3) >= self._chance, 0)

    def plus(self, value: Tensor, residual: Tensor) -> Tensor:
        return residual + value if self._residual else value


def forward(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    layer = _Layer(x, *arguments)
    out, *planes = update.forward(*layer.of_update)
    return layer.plus(layer.dropped(out), x), *planes


def backward(grad_out: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    layer = _Layer(*arguments)
    gradients = list(update.backward(layer.dropped(grad_out), *layer.of_update))
    gradients[0] = layer.plus(gradients[0], grad_out)
    if not layer.separate:
        return *gradients, *[None] * len(_INNER)
    for index in _INNER:  # a bias's gradient is still to be summed over the tokens
        gradients[index], of_b = gradients[index].chunk(2, -1 if index % 2 else -2)
        gradients.append(of_b)
    return tuple(gradients)
