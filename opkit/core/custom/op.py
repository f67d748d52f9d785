"""Custom ops: the author gives layouts, whole kernels and their launches, and this gives everything about torch."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opkit.core.binding.operators import Binding
from opkit.core.custom import counting, sharding
from opkit.core.custom.call import RESERVED_NAMES
from opkit.core.custom.derived import derive_backward
from opkit.core.custom.planner import CustomPlanner
from opkit.core.custom.rule import ByLayouts
from opkit.core.custom.signature import Signature, SizeRule
from opkit.core.declare.declaration import Alias, Autocast, Declaration
from opkit.core.declare.domains import Domain
from opkit.core.declare.dtypes import FLOATS
from opkit.core.declare.effects import with_effects
from opkit.core.declare.gradients import same_gradients
from opkit.core.declare.tensors import TensorSpec
from opkit.core.declare.workload import Workload
from opkit.core.folder.source import Source
from opkit.core.op import Op
from opkit.errors import UsageError


class Custom(Op):
    """An op with kernels of its own design. docs/custom.md has the details.

    Args:
        file: `__file__` of the op's mod.py.
        tensors, scalars: each input's name and description.
        outputs, statistics: the same for forward's results. The statistics serve the backward kernels.
        saves: the inputs, outputs and axis sizes that backward receives; by default all inputs.
        axes: for an axis, the sizes that it may have, a function that derives it from the others and the scalars, or
            `counted()` if the values decide it.
        independent: the axes, beside "...", along which the op works independently, and so keeps DTensors sharded.
        check: raises for further bad arguments. It gets them and `sizes` by name, and may not read tensors' values.
        backward: computes the gradients with other ops, from the arguments of cpu_kernel.py's `backward`.
        differentiable_backward: the same, used only under `create_graph`. cuda_kernel.py then keeps its `backward`.
        same_gradient: maps an input to another that has the same gradient.
        passes_gradient: maps an input to an output whose incoming gradient is the input's too, and is not copied.
        dtypes: those that the kernels are built for.
        drawn: for an axis, the sizes that tests try, the usual one first.
        fix_up: gets drawn arguments by name, and assigns tensors that satisfy a joint condition.
        canonical: sorts outputs whose order is free, so that tests can compare them.
        flops: from the sizes by name, the operations of forward and of backward, for torch's FlopCounterMode.
            Beside the sizes, `given` names the inputs that are not None.
        replay: cuda_kernel.py's functions depend only on layouts, scalars, TF32 and deterministic mode. So what they
            launch may be recorded once and replayed, which makes a call several times cheaper for the host.
        deterministic: False says that the last bits vary from run to run, as those of float atomics do. The kernels
            then refuse to run under `torch.use_deterministic_algorithms(True)`.
        constants, surrogate, mutates, autocast, baseline, workloads: as for `Elementwise`.
    """

    family = "custom"

    def __init__(
        self,
        file: str | os.PathLike[str],
        tensors: Mapping[str, TensorSpec],
        scalars: Mapping[str, Domain] | None = None,
        *,
        outputs: Mapping[str, TensorSpec] | None = None,
        statistics: Mapping[str, TensorSpec] | None = None,
        saves: Sequence[str] | None = None,
        axes: Mapping[str, SizeRule] | None = None,
        independent: Sequence[str] = (),
        check: Callable[[Any], None] | None = None,
        backward: Callable[..., Any] | None = None,
        differentiable_backward: Callable[..., Any] | None = None,
        same_gradient: Mapping[str, str] | None = None,
        passes_gradient: Mapping[str, str] | None = None,
        dtypes: Sequence[torch.dtype] = FLOATS,
        drawn: Mapping[str, Sequence[int]] | None = None,
        fix_up: Callable[[Any], None] | None = None,
        canonical: Callable[..., Any] | None = None,
        flops: Callable[[Any], tuple[int, int]] | None = None,
        replay: bool = False,
        deterministic: bool = True,
        constants: Sequence[str] = (),
        surrogate: bool = False,
        mutates: Sequence[str] = (),
        autocast: Autocast = None,
        baseline: Callable[..., Any] | None = None,
        workloads: Sequence[Workload] = (),
    ) -> None:
        source, outputs = Source.around(file), outputs or {}
        declared = [*tensors.items(), *outputs.items(), *(statistics or {}).items()]
        for name, spec in declared:
            if not isinstance(spec, TensorSpec):
                raise source.mistake(f"describe the tensor {name} with shaped()")
        tensors, outputs = with_effects(source, tensors, outputs, constants, mutates)
        outputs |= {f"new_{name}": replace(outputs[f"new_{name}"], like=name) for name in mutates}
        for name, output in (passes_gradient or {}).items():
            pair = (tensors[name], outputs[output]) if name in tensors and output in outputs else ()
            if len({(spec.layout, spec.dtype, spec.broadcasts) for spec in pair}) != 1:
                raise source.mistake(
                    f"passes_gradient must map an input to an output of its layout and dtype, not {name} to {output}"
                )
        passed = {name: Alias(output) for name, output in (passes_gradient or {}).items()}
        reads = tuple(tensors if saves is None else saves)
        declaration = Declaration(
            source,
            self.family,
            dict(tensors),
            dict(scalars or {}),
            dict(outputs),
            saves=tuple(name for name in reads if not any(name in spec.axes for _, spec in declared)),
            statistics=dict(statistics or {}),
            stand_ins=tuple(name for name in tensors if name not in reads),
            aliases=passed | same_gradients(source, tensors, same_gradient) | passed,
            delegate=backward,
            autocast=autocast,
            dtypes=tuple(dtypes),
            flops=flops,
            replay=replay,
            deterministic=deterministic,
            surrogate=surrogate,
            mutates=tuple(mutates),
        )
        self.signature, self.drawn = Signature(declaration, axes or {}), drawn or {}
        self.fix_up, self.canonical = fix_up, canonical
        if problem := next(self._problems(declaration, independent), None):
            raise source.mistake(problem)
        rule = ByLayouts(declaration, self.signature, reads, tuple(independent), check)
        rule.differentiable_backward = differentiable_backward
        if declaration.lacks_gradient("backward"):
            vars(source.cpu)["backward"] = derive_backward(declaration, rule.backward_takes)
        super().__init__(rule, CustomPlanner(declaration), baseline, workloads)
        name = f"{self.name}_with_statistics"
        self._with_statistics = Binding(self.runner, name, list(declaration.results)) if statistics else None

    def with_statistics(self, *args: Any) -> tuple[Tensor, ...]:
        """Call the op, and get its outputs and then its statistics, which carry no gradient."""
        if self._with_statistics is None:
            raise UsageError(f"{self.name} declares no statistics")
        results: tuple[Tensor, ...] = self.checked_call(args, self._with_statistics)
        return results

    def _problems(self, op: Declaration, independent: Sequence[str]) -> Iterator[str]:
        declared = [*op.tensors, *op.results]
        yield from self.signature.problems([*declared, *op.scalars])
        yield from sharding.problems(self.signature, list(op.outputs), independent)
        yield from counting.problems(op, self.signature.counted, independent)
        if taken := {*declared, *op.scalars} & {*RESERVED_NAMES, "leading", *(f"grad_{name}" for name in declared)}:
            yield f"opkit needs the names {sorted(taken)} for itself"
        for name, spec in op.tensors.items():
            if spec.random and spec.broadcasts:
                yield f"{name} is random, so it cannot broadcast: leave the shared axes out of its layout"
        free = set(self.signature.axes) - set(self.signature.derived)
        if not all(axis in free and sizes for axis, sizes in self.drawn.items()):
            yield f"drawn must map some of the axes {sorted(free)} to sizes"
