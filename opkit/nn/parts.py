"""A layer as a function of its norms and Linears, by role. opkit's modules and patched ones run the same one."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkit.nn.one_node import as_one_node
from opkit.nn.projections import Projection, project, weights_of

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


class Linears:
    """A layer's Linears in the dtype of its products. Each group names some that read one input.

    A cast for each parameter would cost the host more time than the products do, so all are cast at once.
    """

    def __init__(self, parts: Parts, dtype: torch.dtype, *groups: tuple[str, ...]) -> None:
        self._joined = {group: _alike(parts, group) for group in groups if all(role in parts for role in group)}
        products = [roles for joined in self._joined.values() for roles in joined]
        stacks = [[parts[role].weight for role in roles] for roles in products]
        stacks += [[parts[role].bias for role in roles] for roles in products if parts[roles[0]].bias is not None]
        stacked = _stacked(stacks, dtype)
        biases = stacked[len(products) :]
        self._products = {
            roles: Projection(weight, None if parts[roles[0]].bias is None else biases.pop(0), len(roles))
            for roles, weight in zip(products, stacked, strict=False)
        }

    def __getitem__(self, role: str) -> Projection:
        """That of a Linear that is a group of its own."""
        return self._products[(role,)]

    def of(self, x: Tensor, *group: str) -> list[Tensor]:
        """What each Linear of the group makes of x."""
        joined = self._joined[group]
        results = project(x, *[self._products[roles] for roles in joined])
        by_role = dict(zip([role for roles in joined for role in roles], results, strict=True))
        return [by_role[role] for role in group]


def _alike(parts: Parts, group: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The roles that can share a product: they have one width, and either all have a bias or none has."""
    sets: dict[tuple[int, bool], tuple[str, ...]] = {}
    for role in group:
        kind = int(parts[role].weight.shape[0]), parts[role].bias is None
        sets[kind] = (*sets.get(kind, ()), role)
    return list(sets.values())


def _stacked(stacks: list[list[Tensor]], dtype: torch.dtype) -> list[Tensor]:
    tensors = [tensor for stack in stacks for tensor in stack]
    if len(stacks) == 1 or all(tensor.dtype == dtype for tensor in tensors):
        return [(torch.cat(stack) if len(stack) > 1 else stack[0]).to(dtype) for stack in stacks]
    flat = torch.cat([tensor.flatten() for tensor in tensors]).to(dtype)
    pieces = flat.split([len(stack) * stack[0].numel() for stack in stacks])
    return [piece.view(-1, *stack[0].shape[1:]) for piece, stack in zip(pieces, stacks, strict=True)]


def in_slices(function: Callable[[slice], Tensor], count: int, values_each: int, axis: int = 0) -> Tensor:
    """The results for all `count` rows, joined along `axis`. Without gradients, few enough exist at once."""
    step = max(_MOST_VALUES // max(values_each, 1), 1)
    if torch.is_grad_enabled() or step >= count:
        return function(slice(None))
    step = -(-count // -(-count // step))  # evenly, so that the last product is not a small one
    return torch.cat([function(slice(first, first + step)) for first in range(0, count, step)], axis)
