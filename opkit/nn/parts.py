"""A layer as a function of its norms and Linears, by role. opkit's modules and patched ones run the same one."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkit.nn.one_node import as_one_node
from opkit.nn.projections import weights_of

Parts = Mapping[str, Any]
"""Modules, or a `Part` for each. Those of an inner layer have roles such as "norm.scale"."""

_MOST_VALUES = 2**27  # in a scratch tensor, where no gradient needs it whole


class Part(NamedTuple):
    weight: Any
    bias: Tensor | None
    eps: float | None = None


def within(parts: Parts, role: str) -> Parts:
    """The parts of the inner layer that has this role."""
    return {name.removeprefix(f"{role}."): part for name, part in parts.items() if name.startswith(f"{role}.")}


def nested(role: str, parts: Parts) -> Parts:
    return {f"{role}.{name}": part for name, part in parts.items()}


def as_layer(function: Callable[..., Tensor], tensors: Sequence[Tensor | None], parts: Parts, *settings: Any) -> Tensor:
    """`function(*tensors, parts, *settings)` as one autograd node. The settings must be hashable."""
    if is_dynamo_compiling():
        return function(*tensors, parts, *settings)
    eps = tuple([vars(part).get("eps") for part in parts.values()])
    return as_one_node(_of_tensors(function, tuple(parts), eps, settings), [*tensors, *weights_of(*parts.values())])


@lru_cache(maxsize=256)
def _of_tensors(
    function: Callable[..., Tensor], roles: tuple[str, ...], eps: tuple[Any, ...], settings: tuple[Any, ...]
) -> Callable[..., Tensor]:
    """The same function for equal arguments, since `as_one_node` knows a layer by it."""

    def layer(*tensors: Any) -> Tensor:
        inputs, weights = tensors[: -2 * len(roles)], tensors[-2 * len(roles) :]
        parts = dict(zip(roles, map(Part, weights[::2], weights[1::2], eps), strict=True))
        return function(*inputs, parts, *settings)

    return layer


def in_slices(function: Callable[[slice], Tensor], count: int, values_each: int, axis: int = 0) -> Tensor:
    """The results for all `count` rows, joined along `axis`. Without gradients, few enough exist at once."""
    step = max(_MOST_VALUES // max(values_each, 1), 1)
    if torch.is_grad_enabled() or step >= count:
        return function(slice(None))
    step = -(-count // -(-count // step))  # evenly, so that the last product is not a small one
    return torch.cat([function(slice(first, first + step)) for first in range(0, count, step)], axis)
