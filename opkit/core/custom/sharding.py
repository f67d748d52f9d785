"""The sharding rule of a custom op: it may be split along "..." and along the axes that it declares independent."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from opkit.core.custom.signature import Signature
from opkit.core.declare.domains import Integers
from opkit.core.declare.sharding import Labels
from opkit.core.declare.tensors import Indices, TensorSpec


def axis_labels(spec: TensorSpec, tensor: Tensor | None, independent: Sequence[str]) -> Labels:
    """Axes are matched from the last, since a tensor that broadcasts may lack the first."""
    rank = 0 if tensor is None else tensor.dim()
    labels = [*range(len(spec.axes) - rank, 0), *(axis if axis in independent else None for axis in spec.axes)]
    return labels[len(labels) - rank :]


def problems(signature: Signature, outputs: Sequence[str], independent: Sequence[str]) -> Iterator[str]:
    """What is wrong with the declaration."""
    specs = {**signature.inputs, **signature.results}
    for axis in independent:
        named, bound = f"independent names {axis}, which", signature.bounds.get(axis)
        if lacking := [name for name in outputs if axis not in specs[name].named_axes]:
            yield f"{named} is no axis of the output {lacking[0]}"
        if axis in signature.derived:
            yield f"{named} is derived from other sizes"
        if bound is not None and not (isinstance(bound, Integers) and (bound.low <= 0 or not bound.strict)):
            yield f"{named} must then allow every smaller size in axes=, down to the 0 of an empty shard"
        for name, spec in specs.items():
            if spec.axes.count(axis) > 1:
                yield f"{named} {name} has twice"
            if isinstance(spec.values, Indices) and spec.values.axis == axis:
                yield f"{named} {name} holds positions along"
