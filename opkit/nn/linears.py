"""A layer's Linears in few launches. At the sizes of a diffusion model, the host takes longer than the GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opkit.nn.layer_inputs import in_own_dtype
from opkit.nn.parts import Parts
from opkit.nn.projections import Projection, project

# What each Linear of a layer reads. All output gates of a block read one conditioning.
_INPUTS = {
    **dict.fromkeys(("q", "k", "v", "gate", "up", "third_and_gate", "a", "b"), "y"),
    **dict.fromkeys(("scale", "shift"), "normed conditioning"),
    "out": "hidden",
    "output_gate": "conditioning",
}
Roles = tuple[str, ...]


class Linears:
    """All are cast at once, and those that read one input share their products. With `keyed`, k and v have their own.

    A scale is left without its bias, which the norm's kernel adds. It can then share the product of its shift.
    """

    def __init__(self, parts: Parts, dtype: torch.dtype, keyed: bool = False) -> None:
        self.dtype = dtype
        self._waiting: dict[str, Tensor] = {}
        self._input = {role: _input_of(role, keyed) for role in parts if role.rpartition(".")[2] in _INPUTS}
        biases = {role: None if role.endswith("scale") else parts[role].bias for role in self._input}
        alike: dict[tuple[str, int, bool], Roles] = {}
        for role, source in self._input.items():
            kind = source, int(parts[role].weight.shape[0]), biases[role] is None
            alike[kind] = (*alike.get(kind, ()), role)
        with_bias = [roles for roles in alike.values() if biases[roles[0]] is not None]
        stacks: list[Any] = [[parts[role].weight for role in roles] for roles in alike.values()]
        stacked = _stacked(stacks + [[biases[role] for role in roles] for roles in with_bias], dtype)
        stacked_biases = dict(zip(with_bias, stacked[len(stacks) :], strict=True))
        self._products = {
            roles: Projection(weight, stacked_biases.get(roles), len(roles))
            for roles, weight in zip(alike.values(), stacked, strict=False)
        }

    def of(self, role: str, x: Tensor) -> Tensor:
        """What this Linear makes of x. The others that read x run now too, and each result waits to be asked for."""
        if role not in self._waiting:
            joined = [roles for roles in self._products if self._input[roles[0]] == self._input[role]]
            if joined == [(role,)]:  # `project` would give a view that a host may not write to, as dropout does
                only = self._products[(role,)]
                return F.linear(x.to(self.dtype), only.weight, only.bias)
            results = project(x.to(self.dtype), *[self._products[roles] for roles in joined])
            self._waiting.update(zip([each for roles in joined for each in roles], results, strict=True))
        return self._waiting.pop(role)

    def weight(self, role: str) -> Tensor:
        """For a product in another layout."""
        roles = next(roles for roles in self._products if role in roles)
        return self._products[roles].weight.chunk(len(roles))[roles.index(role)]


def _input_of(role: str, keyed: bool) -> str:
    layer, _, name = role.rpartition(".")
    source = "keys" if keyed and name in ("k", "v") else _INPUTS[name]
    return source if name == "output_gate" else f"{layer} {source}"


def _stacked(stacks: list[list[Tensor]], dtype: torch.dtype) -> list[Tensor]:
    """Each stack as one tensor. Those that must be joined or cast go through one buffer."""
    is_ready = [len(stack) == 1 and stack[0].dtype == dtype for stack in stacks]
    others = [stack for stack, ready in zip(stacks, is_ready, strict=True) if not ready]
    if not others:
        return [stack[0] for stack in stacks]
    with in_own_dtype(others[0][0]):  # the CPU's autocast refuses to join the other 16-bit dtype
        flat = torch.cat([tensor.flatten() for stack in others for tensor in stack]).to(dtype)
    pieces = list(flat.split([len(stack) * stack[0].numel() for stack in others]))
    return [
        stack[0] if ready else pieces.pop(0).view(-1, *stack[0].shape[1:])
        for stack, ready in zip(stacks, is_ready, strict=True)
    ]
