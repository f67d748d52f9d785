"""How a custom op runs on a device: worked out once for a layout, and then run many times."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from opkit.backends.torch_private import any_autocast, without_autocast
from opkit.core.custom.call import Call, adopted, collected
from opkit.core.custom.gpu import Gpu
from opkit.core.custom.signature import Resolved, Sizes, Target

if TYPE_CHECKING:
    from opkit.core.custom.op import Custom
    from opkit.core.op import Plan, Scalars, Tensors, Wanted

Targets = dict[str, Target]


def forward_plan(op: Custom, gpu: Gpu, sizes: Sizes, tensors: Tensors, targets: Targets) -> Plan:
    if all(0 in target.shape for target in targets.values()):
        return lambda tensors, scalars: [target.empty() for target in targets.values()]
    return _kernel_plan(op, gpu, "forward", sizes, dict(zip(op.tensors, tensors, strict=True)), targets, list(targets))


def backward_plan(
    op: Custom, gpu: Gpu, resolved: Resolved, reads: Tensors, targets: Targets, copies: dict[int, Target]
) -> Plan:
    """`targets` has the wanted gradients, each as grad_<input>, and `copies` the reads to lay out anew."""
    names, sizes = [f"grad_{name}" for name in op.tensors], resolved.sizes
    no_outputs = all(0 in sizes.shape_of(op.specs[name]) for name in op.differentiable)
    if no_outputs or all(0 in target.shape for target in targets.values()):
        return lambda reads, scalars: [targets[name].empty().zero_() if name in targets else None for name in names]

    count = len(op.outputs)
    read_names = [*(f"grad_{name}" for name in op.outputs), *op.saves, *op.statistics]
    run = _kernel_plan(op, gpu, "backward", sizes, dict(zip(read_names, reads, strict=False)), targets, names)
    if copies:
        run = partial(_on_copies, run, copies)
    if all(grad is not None or name not in op.differentiable for name, grad in zip(op.outputs, reads, strict=False)):
        return run
    return lambda reads, scalars: run((*op.incoming(reads[:count], resolved), *reads[count:]), scalars)


def _on_copies(run: Plan, copies: dict[int, Target], reads: Tensors, scalars: Scalars) -> list[Any]:
    return run([copies[i].empty().copy_(read) if i in copies else read for i, read in enumerate(reads)], scalars)


def _kernel_plan(
    op: Custom, gpu: Gpu, direction: str, sizes: Sizes, reads: dict[str, Any], targets: Targets, results: list[str]
) -> Plan:
    function, specs, real = getattr(op.source.cuda, direction), op.specs, gpu.real
    where = f"{op.source.cuda.__file__}: {direction}"
    read_names, scalar_names = list(reads), list(op.scalars)
    constant = {name: None for name in results if name not in targets} | {"sizes": sizes}
    # With the stride 0 along each axis that is broadcast, a kernel can index these as it does any other.
    expanded = [
        (name, sizes.shape_of(specs[name]))
        for name, tensor in reads.items()
        if name in op.tensors and specs[name].broadcasts and tensor is not None
    ]

    def run(reads: Tensors, scalars: Scalars) -> list[Any]:
        values = dict(zip(read_names, reads), **constant)  # noqa: B905 (stand-ins may follow what is named)
        if scalars:
            op.runtime_scalars(scalars, real)
            values.update(zip(scalar_names, scalars))  # noqa: B905
        for name, shape in expanded:
            values[name] = values[name].expand(shape)
        call = Call(values, targets, specs)
        if any_autocast():  # it would change the dtype of a torch product between two launches
            with without_autocast():
                function(gpu, call)
        else:
            function(gpu, call)
        return collected(call, results, reads, where)

    return run


def delegated_plan(op: Custom, backend: str, wanted: Wanted, targets: Targets) -> Plan:
    """Backward by the op that mod.py names."""
    count = len(op.outputs)

    def run(reads: Tensors, scalars: Scalars) -> list[Any]:
        with torch.no_grad():
            found = op.differentiable_gradients(backend, reads[:count], reads[count:], wanted, scalars)
        results: list[Any] = []
        for name, value in zip(op.tensors, found, strict=True):
            target = targets.get(f"grad_{name}")
            results.append(target and adopted(value, target, [*reads, *results], f"{op.name}: grad_{name}"))
        return results

    return run
