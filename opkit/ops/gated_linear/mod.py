from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from opkit.core import Custom, Workload, random_like, reals, shaped, uniform
from opkit.errors import DimError, InputError, InputTypeError
from opkit.kernels.products import AUTOCASTS, autocast_of
from opkit.kernels.projections import samples
from opkit.kernels.projections.declaring import AUTOCAST, WIDTHS, parameter

_CHANCES = reals(0, 1)
_FACTOR = shaped("... S I H", dtype="any", values=reals(-10.0, 10.0, finite=True))


def _flops(s: Any) -> tuple[int, int]:
    forward = 2 * s.batch * s.S * s.I * s.H * s.C
    return forward, 2 * forward


def _workload(tokens: int, width: int) -> Workload:
    pairs = samples.pairs(tokens, width)
    return Workload(f"N={tokens} C={width} bf16", (pairs, pairs, samples.weight(width, width), None, pairs))


# All places along S share a dropout mask. The op's dtype is the residual's, and without one the gate's.
_op = Custom(
    __file__,
    tensors={
        "gate": _FACTOR,
        "values": _FACTOR,
        "weight": parameter("C H", optional=False),
        "bias": parameter("C"),
        "residual": shaped("... S I C", optional=True, values=reals(-100.0, 100.0, finite=True)),
        "noise": shaped("... I C", optional=True, values=uniform()),
    },
    scalars={"p": _CHANCES, "scale": reals(0, 10, strict=False), "autocast": AUTOCAST},
    outputs={"out": shaped("... S I C")},
    saves=["gate", "values", "weight", "noise"],
    passes_gradient={"residual": "out"},
    axes={"C": WIDTHS, "H": WIDTHS},
    drawn={"S": (3, 1, 0), "I": (5, 1, 0, 23), "C": (8, 1, 37), "H": (8, 1, 19)},
    flops=_flops,
    replay=True,
    baseline=lambda gate, values, weight, bias, residual: residual + linear(gate.sigmoid() * values, weight, bias),
    workloads=[_workload(768, 128), _workload(500, 128), _workload(384, 256)],
)


def gated_linear(
    gate: Tensor,
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    dropout: float = 0.0,
    shared_dim: int | None = None,
    key: Tensor | None = None,
) -> Tensor:
    """residual + dropout(linear(sigmoid(gate) * values)), for gate and values [*, H] and weight [C, H].

    The product is in the dtype of `values`, or autocast's, and parameters may have any float dtype. The result has the
    dtype that the sum would have, so an fp32 residual stays fp32. One dropout mask serves all places along
    `shared_dim`, and it is the one that `dropout_add` would draw. `key` is a 0-d result of `random_like`, to draw from.

    >>> gated_linear(torch.zeros(2), torch.tensor([2.0, 4.0]), torch.ones(1, 2), residual=torch.tensor([10.0]))
    tensor([13.])
    """
    p = _CHANCES.accept(dropout, "gated_linear: dropout")
    _check(gate=gate, values=values, weight=weight, **({} if residual is None else {"residual": residual}))
    if key is not None and not (isinstance(key, Tensor) and key.dim() == 0 and not key.is_floating_point()):
        raise InputError("gated_linear: key must be what random_like gives for a 0-d tensor")
    shape = (*values.shape[:-1], *weight.shape[:1])
    if gate.shape != values.shape or not values.dim() or (residual is not None and residual.shape != shape):
        found = ", ".join(str(tuple(t.shape)) for t in (gate, values, weight, residual) if t is not None)
        raise InputError(f"gated_linear: the shapes must be [*, H], [*, H], [C, H] and [*, C], and are {found}")
    operand = AUTOCASTS[autocast_of(values)] or values.dtype
    if residual is not None:
        residual = residual.to(torch.promote_types(residual.dtype, operand))
    tokens, noise = _tokens(shape[:-1], shared_dim, p > 0), None
    if p > 0:
        noise = (random_like(values.new_empty(())) if key is None else key).expand(*tokens[:-2], tokens[-1], shape[-1])
    gate, values = gate.to(operand), values.to(operand)
    if tokens != shape[:-1]:
        gate, values, residual = (t if t is None else t.reshape(*tokens, t.shape[-1]) for t in (gate, values, residual))  # type: ignore[assignment]
    autocast = AUTOCASTS.index(operand) if operand in AUTOCASTS else 0
    out: Tensor = _op(gate, values, weight, bias, residual, noise, p, 1 / (1 - p) if p < 1 else 0.0, autocast)
    return out if tokens == shape[:-1] else out.view(shape)


def _check(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise InputTypeError(f"gated_linear: {name} must be a floating-point tensor, not {found}")


def _tokens(shape: tuple[int, ...], shared_dim: int | None, drops: bool) -> tuple[int, ...]:
    """The axes before the channels, as the op's "... S I"."""
    rank = len(shape) + 1
    if shared_dim is not None and (
        type(shared_dim) is not int or not -rank <= shared_dim < rank or shared_dim % rank == rank - 1
    ):
        raise DimError(
            f"gated_linear: shared_dim={shared_dim!r} must be one of the {rank - 1} axes before the channels"
        )
    if drops and shared_dim is not None:
        axis = shared_dim % rank
        return *shape[: axis + 1], prod(shape[axis + 1 :])
    return (*shape, 1, 1) if drops or len(shape) < 2 else shape


def test_it_drops_what_dropout_add_drops(device: str) -> None:
    from opkit import dropout_add

    gate, values, residual = torch.randn(3, 2, 3, 5, 8, device=device)
    weight = torch.randn(8, 8, device=device)
    for shared in (None, 0, -3, -2):
        torch.manual_seed(0)
        out = gated_linear(gate, values, weight, None, residual, dropout=0.25, shared_dim=shared)
        torch.manual_seed(0)
        update = (gate.sigmoid() * values) @ weight.T
        torch.testing.assert_close(out, dropout_add(update, residual, 0.25, True, () if shared is None else shared))
