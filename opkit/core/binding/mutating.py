"""The operators of an op that writes to its inputs. It has no gradient, and every refusal comes before the write."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from opkit.backends import torch_private
from opkit.core.binding.operators import Binding
from opkit.core.binding.overlap import overlaps
from opkit.core.declare.declaration import Declaration, Scalars, Tensors
from opkit.core.declare.sharding import any_dtensor
from opkit.errors import InputError, UsageError


class Writes:
    """The arguments of a call, of which `written` marks some. `names` has one for each, for errors."""

    def __init__(self, op: Declaration, names: Sequence[str], written: Sequence[bool]) -> None:
        self._name, self._names, self._written = op.name, names, written
        self._positions = [index for index, is_written in enumerate(written) if is_written]

    def refuse_gradients(self, tensors: Tensors) -> None:
        for index in self._positions:
            name, tensor = self._names[index], tensors[index]
            if torch.is_grad_enabled() and tensor.requires_grad:
                raise InputError(
                    f"{self._name}: it writes to {name}, which requires a gradient; call it under torch.no_grad()"
                )
            # Asking leaves a view in a traced graph, which Inductor does not expect beside a write.
            if torch_private.in_forward_mode() and torch_private.primal_and_tangent(tensor)[1] is not None:
                raise InputError(f"{self._name}: it writes to {name}, which has a tangent of forward mode")

    def guarded(self, run: Callable[[Tensors], Any], tensors: Tensors) -> Any:
        """`run(tensors)`, for tensors with memory."""
        if torch_private.is_recomputing():
            raise UsageError(
                f"{self._name}: a checkpoint is running it again, which would repeat its write; "
                "call it outside the checkpointed function"
            )
        written = [tensors[index] for index in self._positions]
        suspect = not torch.is_inference_mode_enabled() and any(map(torch.Tensor.is_inference, written))
        for index in self._positions if suspect else ():
            if tensors[index].is_inference():
                raise InputError(
                    f"{self._name}: it writes to {self._names[index]}, which was made in inference mode; "
                    "call it in that mode too"
                )
        for index, other in overlaps(tensors, self._written):
            partner = "itself, as an expanded tensor does" if other == index else self._names[other]
            raise InputError(f"{self._name}: it writes to {self._names[index]}, which shares memory with {partner}")
        results = run(tensors)
        increment_version(written)
        return results


class Mutating(Binding):
    @property
    def writes(self) -> Writes:
        op = self.declaration
        return Writes(op, list(op.tensors), [name in op.mutates for name in op.tensors])

    def _run(self, *args: Any) -> Any:
        tensors, run = self.split(args)[1], super()._run
        return self.writes.guarded(lambda _: run(*args), tensors)

    def _formula(self, tensors: Tensors, scalars: Scalars) -> Any:
        raise UsageError(f"{self.declaration.name} writes to its inputs, which an ONNX model cannot")

    def _autograd(self, *args: Any) -> Any:
        self.writes.refuse_gradients(tensors := self.split(args)[1])
        results = super()._autograd(*args)
        if any_dtensor(tensors):  # only the shards' versions have moved
            increment_version([tensors[position] for position in self.declaration.written.values()])
        return results

    def _vmap(self, info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        op = self.declaration
        for name, position in zip(op.mutates, op.written.values(), strict=True):
            if dims[position] is None:
                raise InputError(f"{op.name}: under vmap, every sample would write to the same {name}; map it too")
        return super()._vmap(info, dims, *args)
