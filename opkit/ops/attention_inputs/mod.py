from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from opkit.core import Custom, Workload, flag, integers, shaped
from opkit.errors import InputError
from opkit.kernels.projections import samples
from opkit.kernels.projections.declaring import NORM_SCALARS, NORMED, WIDTHS, parameter, projected, with_autocast

_PARTS = {"q": "H", "k": "H", "v": "H", "gate": "H", "pair": "P"}


def _baseline(x: Tensor, norm_weight: Tensor, norm_bias: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    y = layer_norm(x, x.shape[-1:], norm_weight, norm_bias)
    return tuple(linear(y, weight) for weight in weights)


def _workload(tokens: int, width: int) -> Workload:
    weights = (samples.weight(outputs, width) for outputs in (*[width] * 4, width // 32))
    return Workload(
        f"N={tokens} C={width} bf16",
        (samples.pairs(tokens, width), *samples.norm(width), *weights),
        function=lambda x, norm_weight, norm_bias, *weights: attention_inputs(x, norm_weight, norm_bias, weights),
        baseline=_baseline,
    )


_op = Custom(
    __file__,
    tensors=NORMED
    | {
        name: spec
        for part, axis in _PARTS.items()
        for name, spec in ((f"{part}_weight", parameter(f"{axis} C", False)), (f"{part}_bias", parameter(axis)))
    },
    scalars={**NORM_SCALARS, "carry": flag()},
    outputs={**{part: projected(f"... {axis}") for part, axis in _PARTS.items()}, "carried": shaped("... R")},
    axes={"C": WIDTHS, "H": WIDTHS, "P": integers(0, 2**15), "R": lambda s: s.C if s.carry else 0},
    drawn={"C": (8, 1, 37), "H": (8, 1, 19), "P": (2, 0, 9)},
    flops=lambda s: (2 * s.batch * s.C * (4 * s.H + s.P), 4 * s.batch * s.C * (4 * s.H + s.P)),
    replay=True,
    workloads=[_workload(768, 128), _workload(500, 128), _workload(384, 256)],
)


def attention_inputs(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    eps: float = 1e-5,
    carry: bool = False,
) -> tuple[Tensor, ...]:
    """q, k, v, the gate's logits and the pair bias, each a Linear of layer_norm(x), from one pass over x [*, C].

    `weights` holds four of [H, C], and then [P, C] if there is a pair bias. `biases` has a tensor or None for each.
    Parameters may have any float dtype, and the results have x's dtype, or autocast's. With `carry` a copy of x
    follows them. Use that as the residual, and backward adds its gradient in the same pass.

    >>> attention_inputs(torch.tensor([3.0, 1.0]), None, None, [torch.tensor([[n, 0.0]]) for n in range(4)], eps=0)
    (tensor([0.]), tensor([1.]), tensor([2.]), tensor([3.]))
    """
    count = len(weights)
    if count not in (4, 5) or (biases is not None and len(biases) != count):
        raise InputError(
            "attention_inputs: give the weights of q, k, v, the gate and perhaps the pair bias, and as many biases or "
            f"none, not {count} weights and {0 if biases is None else len(biases)} biases"
        )
    x, autocast = with_autocast(x)
    biases = [None] * count if biases is None else biases
    parameters = [tensor for pair in zip(weights, biases, strict=True) for tensor in pair]
    if count == 4:
        parameters += [weights[0].detach()[:0] if isinstance(weights[0], Tensor) else None, None]
    results: tuple[Tensor, ...] = _op(x, norm_weight, norm_bias, *parameters, eps, autocast, carry)
    return results[:count] + results[5:] if carry else results[:count]


def test_a_residual_is_carried_with_all_its_digits(device: str) -> None:
    x, weights = torch.randn(3, 64, device=device, requires_grad=True), [torch.ones(64, 64, device=device)] * 4
    with torch.autocast(device, torch.bfloat16):
        *projections, carried = attention_inputs(x, None, None, weights, carry=True)
    assert [each.dtype for each in projections] == [torch.bfloat16] * 4
    assert torch.equal(carried, x)
    assert torch.equal(torch.autograd.grad(carried, x, x)[0], x)
