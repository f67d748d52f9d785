"""What the row-wise and custom families share: named outputs, statistics, and a `backward` in cpu_kernel.py."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opkit.core.op import Gradients, Op, Scalars, Tensors, Wanted
from opkit.core.source import is_op_name
from opkit.errors import FolderError


class Structured(Op):
    """cpu_kernel.py's `forward` returns the outputs and then the statistics. Its `backward` takes the incoming
    gradients and what `saves` names, and returns a gradient for each tensor input.

    `backward` never sees the statistics: to autograd they are constants, so using them would make every higher
    derivative wrong.
    """

    saves: tuple[str, ...]
    symbols: tuple[str, ...] = ("FORWARD", "BACKWARD")  # what cuda_kernel.py must name
    same_gradient: Mapping[str, str] = {}  # an input whose gradient is that of another

    def _check_declaration(self) -> None:
        super()._check_declaration()
        names = [*self.tensors, *self.scalars, *self.outputs, *self.statistics]
        if not self.outputs or len(set(names)) != len(names) or not all(map(is_op_name, names)):
            raise self.declaration_error(f"an op needs an output, and a distinct ASCII name for each of {names}")
        if unknown := set(self.saves) - {*self.tensors, *self.outputs}:
            raise self.declaration_error(f"saves names {sorted(unknown)}, which is neither an input nor an output")
        if unknown := {*self.same_gradient, *self.same_gradient.values()} - set(self.tensors):
            raise self.declaration_error(f"same_gradient names {sorted(unknown)}, which is no input")
        self.saved_names = *self.saves, *self.statistics
        for constant in self.symbols:
            self.source.symbol(constant)

    def saved(self, tensors: Tensors, results: Sequence[Tensor], wanted: Wanted) -> Tensors:
        named = dict(zip((*self.tensors, *self.outputs, *self.statistics), (*tensors, *results), strict=True))
        return [named[name] for name in self.saved_names]

    def gradients(
        self, compute: Callable[[Wanted], Gradients], grads: Tensors, wanted: Wanted, scalars: Scalars
    ) -> Gradients:
        if not self.same_gradient:
            return compute(wanted)
        specs = dict(zip(self.tensors, wanted, strict=True))
        shared = {name: other for name, other in self.same_gradient.items() if specs[name] == specs[other]}
        found = dict(zip(specs, compute([None if name in shared else s for name, s in specs.items()]), strict=True))
        return [found[shared.get(name, name)] for name in specs]

    def listed(self, function: str, returned: Any, names: Sequence[str]) -> list[Any]:
        """What a function of cpu_kernel.py returned, as one value for each of `names`."""
        values = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(values) != len(names):
            raise FolderError(
                f"{self.source.cpu.__file__}: {function} must return one value for each of {list(names)}, "
                f"but it returned {len(values)}"
            )
        return values

    def formula(self, *args: Any) -> Any:
        count = len(self.tensors)
        return self.visible(self.formula_results(self.source.cpu.forward, args[:count], args[count:]))

    def looped(
        self, call: Callable[..., Any], size: int, tensors: Tensors, dims: Sequence[int | None], scalars: Scalars
    ) -> Any:
        """The vmap rule of last resort: one call for each sample."""
        samples = [
            call(*[t if dim is None else t.select(dim, index) for t, dim in zip(tensors, dims, strict=True)], *scalars)
            for index in range(size)
        ]
        if isinstance(samples[0], Tensor):
            return torch.stack(samples)
        return tuple(map(torch.stack, zip(*samples, strict=True)))
