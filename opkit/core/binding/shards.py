"""Runs an op on DTensors: it places the inputs, calls the op on the local shards, and wraps the results.

All of that lies above the op's own autograd node, so both directions run what they run in one process. Import this
only once there is a DTensor: torch.distributed.tensor is slow to load.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from opkit.backends.torch_private import private_module, replicates_implicitly
from opkit.core.declare import layout
from opkit.core.declare.counted import refuse_counting
from opkit.core.declare.declaration import Declaration, Scalars, Tensors, as_listed, as_returned
from opkit.core.declare.gradients import Saving
from opkit.core.declare.rule import ShapeRule, empties
from opkit.core.declare.sharding import Labels
from opkit.errors import InputError, InputTypeError

Placements = tuple[Placement, ...]

collectives = private_module("distributed._functional_collectives")  # torch.compile can trace these


class _Spread(NamedTuple):
    """How one tensor, and its gradient, lie across the mesh while the op runs."""

    mesh: DeviceMesh
    whole: Tensor  # the global shape and strides, without memory
    placements: Placements
    grad_placements: Placements

    def of_gradient(self) -> _Spread:
        return _Spread(self.mesh, self.whole, self.grad_placements, self.placements)


def call(rule: ShapeRule, run: Callable[..., Any], returned: int, tensors: Tensors, scalars: Scalars) -> Any:
    """`run(*tensors)` for DTensors. It returns the first `returned` of the op's results."""
    op = rule.declaration
    mesh = _common_mesh(op, tensors)
    tensors = [_lifted(op, name, tensor, mesh) for name, tensor in zip(op.tensors, tensors, strict=True)]
    # The global shapes are checked first, so that every process raises alike and none is left in a collective.
    inputs = [None if tensor is None else _without_memory(tensor) for tensor in tensors]
    frame = rule.forward(inputs, scalars)
    refuse_counting(op.name, frame.uncounted, "on DTensors")
    results = empties(frame, inputs)
    made = returned + len(op.mutates)
    wholes = [*inputs, *results[:made]]
    labels = _splittable(rule.axis_labels([*inputs, *results], scalars)[: len(wholes)], wholes, made)
    mutated = list(op.written.values())
    splits = _chosen_splits(mesh, [t if i in mutated or not mutated else None for i, t in enumerate(tensors)], labels)
    spreads = [_spread(mesh, whole, own, splits) for whole, own in zip(wholes, labels, strict=True)]
    for name, position in zip(op.mutates, mutated, strict=True):
        if (given := getattr(tensors[position], "placements", "plain")) != (needed := spreads[position].placements):
            raise InputError(
                f"{op.name}: it writes to {name}, so that must be a DTensor placed as {needed}, not {given}"
            )

    wanted = op.wanted(tensors)
    shards = [
        _to_local(t, spread)
        if isinstance(t, DTensor)
        else _key_of_shard(t, spread)
        if spec.random and t is not None
        else t
        for t, spread, spec in zip(tensors, spreads, op.tensors.values(), strict=False)
    ]
    computed = as_listed(run(*shards))
    if not computed:
        return None
    saved = Saving(op, inputs, wanted).pick(inputs, results) if wanted else ()
    is_saved = [whole is not None and any(whole is other for other in saved) for whole in wholes]
    wrapped = _from_local(
        computed,
        spreads[len(tensors) : len(tensors) + returned],
        guarded_inputs=[tensor for tensor, kept in zip(tensors, is_saved, strict=False) if kept],
        guarded_results=[index for index, kept in enumerate(is_saved[len(tensors) :]) if kept],
    )
    return as_returned(wrapped)


def _key_of_shard(key: Tensor, spread: _Spread) -> Tensor:
    """The argument of a random input here. Replicas get the same key, whatever their seeds, and shards each another."""
    if not key.numel():
        return _part_here(key, spread)
    own, number = key[(0,) * key.dim()], 0
    for axis, (placement, place) in enumerate(zip(spread.placements, spread.mesh.get_coordinate() or (), strict=True)):
        own = collectives.all_reduce(own, "max", (spread.mesh, axis))
        number = number * spread.mesh.size(axis) + place * isinstance(placement, Shard)
    return (own + number).expand(_part_here(key, spread).shape)


def _part_here(tensor: Tensor, spread: _Spread) -> Tensor:
    for axis, (placement, place) in enumerate(zip(spread.placements, spread.mesh.get_coordinate() or (), strict=True)):
        if isinstance(placement, Shard):
            size = -(-tensor.shape[placement.dim] // spread.mesh.size(axis))
            tensor = tensor[(slice(None),) * placement.dim + (slice(place * size, (place + 1) * size),)]
    return tensor


def gathered(tensor: Any, dims: Sequence[int]) -> Any:
    placements = tuple(Replicate() if getattr(p, "dim", -1) in dims else p for p in tensor.placements)
    if placements == tensor.placements:
        return tensor
    if torch.compiler.is_dynamo_compiling():  # gathering uneven shards leaves gaps that the global strides do not show
        return tensor.redistribute(tensor.device_mesh, placements).clone()
    return _Move.apply(tensor, placements)  # type: ignore[no-untyped-call]


def _common_mesh(op: Declaration, tensors: Tensors) -> DeviceMesh:
    meshes = {name: t.device_mesh for name, t in zip(op.tensors, tensors, strict=True) if isinstance(t, DTensor)}
    first, mesh = next(iter(meshes.items()))
    for name, other in meshes.items():
        if other != mesh:
            raise InputError(f"{op.name}: all DTensors must share a mesh, but {first} has {mesh} and {name} {other}")
    if mesh.get_coordinate() is None:
        raise InputError(f"{op.name}: this process is not in the mesh of {first}, {mesh}; call the op on its members")
    return mesh


def _lifted(op: Declaration, name: str, tensor: Tensor | None, mesh: DeviceMesh) -> Tensor | None:
    """As in torch, a plain tensor counts as replicated if it is 0-d, or under `implicit_replication()`."""
    if tensor is None or isinstance(tensor, DTensor) or op.tensors[name].random:
        return tensor
    if tensor.dim() == 0 and not tensor.requires_grad:
        return tensor
    if tensor.dim() and not replicates_implicitly():
        raise InputTypeError(
            f"{op.name}: {name} is a plain tensor beside a DTensor; "
            "make it one with distribute_tensor or DTensor.from_local"
        )
    replicated = (Replicate(),) * mesh.ndim
    return _from_local([tensor], [_Spread(mesh, _without_memory(tensor), replicated, replicated)])[0]


def _without_memory(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _splittable(labels: Sequence[Labels], wholes: Tensors, returned: int) -> list[Labels]:
    """The labels that every result has, and only where a tensor is not broadcast."""
    sizes = {
        label: size
        for label, size in zip(labels[-1], wholes[-1].shape, strict=True)
        if all(label in own for own in labels[-returned:])
    }

    def kept(label: Hashable, size: int) -> Hashable:
        return label if label in sizes and not layout.surely(size != sizes[label]) else None

    return [() if t is None else list(map(kept, own, t.shape)) for own, t in zip(labels, wholes, strict=True)]


def _chosen_splits(mesh: DeviceMesh, tensors: Tensors, labels: Sequence[Labels]) -> list[Hashable]:
    """For each axis of the mesh, the label that it splits, or None.

    An input that is sharded along a label already decides. The least broadcast comes first, as the dearest to move.
    """
    given = [(tensor, own) for tensor, own in zip(tensors, labels, strict=False) if isinstance(tensor, DTensor)]
    given.sort(key=lambda pair: -sum(label is not None for label in pair[1]))
    splits = []
    for axis in range(mesh.ndim):
        offered = [own[p.dim] for tensor, own in given if type(p := tensor.placements[axis]) is Shard]
        splits.append(next((label for label in offered if label is not None), None))
    return splits


def _spread(mesh: DeviceMesh, whole: Any, labels: Labels, splits: Sequence[Hashable]) -> _Spread:
    def placement(split: Hashable, if_absent: Placement) -> Placement:
        if split is None:
            return Replicate()
        return Shard(labels.index(split)) if split in labels else if_absent

    # A tensor that lacks the split axis serves every shard, so each process finds one term of its gradient.
    placements, grad_placements = (tuple(placement(s, absent) for s in splits) for absent in (Replicate(), Partial()))
    return _Spread(mesh, whole, placements, grad_placements)


def _to_local(tensor: Tensor, spread: _Spread) -> Tensor:
    shard: Tensor = _ToLocal.apply(tensor, spread)  # type: ignore[no-untyped-call]
    return shard


def _from_local(
    shards: Sequence[Tensor],
    spreads: Sequence[_Spread],
    *,
    final: Placements | None = None,
    guarded_inputs: Sequence[Tensor] = (),
    guarded_results: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    """DTensors of these shards, moved to the `final` placements if there are any.

    The guarded ones are those whose shards the op saved. Changing a DTensor in place leaves no mark on its shard, so
    the DTensors are saved too, for autograd to notice.
    """
    options = spreads, final, guarded_inputs, guarded_results
    wrapped: tuple[Tensor, ...] = _FromLocal.apply(options, *shards)  # type: ignore[no-untyped-call]
    return wrapped


class _ToLocal(torch.autograd.Function):
    """This and `_FromLocal` are each other's backward. torch's own pair can drop a second derivative in silence."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, spread: _Spread) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.spread, ctx.given = spread, tensor.placements
        return _shard(tensor, spread.placements)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        # A replicated input's gradient stays as it is, so that its terms can accumulate before they are summed.
        pairs = zip(ctx.given, ctx.spread.grad_placements, strict=True)
        final = tuple(found if given.is_replicate() else _for_gradient(given) for given, found in pairs)
        return _from_local([grad], [ctx.spread.of_gradient()], final=final)[0], None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *shards: Tensor) -> tuple[Tensor, ...]:
        ctx.spreads, final, guarded_inputs, guarded_results = options
        results = [_wrapped(t, s.mesh, s.placements, s.whole) for t, s in zip(shards, ctx.spreads, strict=True)]
        if final is not None:
            results = [result if result.placements == final else _moved(result, final) for result in results]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(r for r, t in zip(results, shards, strict=True) if not t.requires_grad))
        ctx.save_for_backward(*guarded_inputs, *(results[index] for index in guarded_results))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if one has changed
        return None, *(
            _to_local(grad, spread.of_gradient()) if needed and grad is not None else None
            for grad, spread, needed in zip(grads, ctx.spreads, ctx.needs_input_grad[1:], strict=True)
        )


class _Move(torch.autograd.Function):
    """`redistribute`, with a backward that undoes the move at every order."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, placements: Placements) -> Tensor:
        ctx.given, ctx.placements = tensor.placements, placements
        return _moved(tensor, placements)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[Tensor, None]:
        axes = zip(ctx.given, ctx.placements, grad.placements, strict=True)
        back = tuple(found if given == moved else _for_gradient(given) for given, moved, found in axes)
        return _Move.apply(grad, back), None  # type: ignore[no-untyped-call]


def _for_gradient(given: Placement) -> Placement:
    return given if type(given) is Shard else Replicate()


def _shard(tensor: DTensor, placements: Placements) -> Tensor:
    if tensor.placements == placements:
        return tensor.to_local().detach()
    if any(each.is_partial() for each in placements):
        # torch 2.7 refuses a Partial target even on an axis that stays so. As a replicated one, it is left alone too.
        pairs = zip(tensor.placements, placements, strict=True)
        moves = [(Replicate(), Replicate()) if old == new and old.is_partial() else (old, new) for old, new in pairs]
        given, placements = zip(*moves, strict=True)
        tensor = _wrapped(tensor.to_local(), tensor.device_mesh, given, tensor)
    return tensor.redistribute(tensor.device_mesh, placements).to_local().detach()


def _moved(tensor: DTensor, placements: Placements) -> DTensor:
    return _wrapped(_shard(tensor, placements), tensor.device_mesh, placements, tensor)


def _wrapped(shard: Tensor, mesh: DeviceMesh, placements: Placements, whole: Tensor) -> DTensor:
    """DTensor judges a view by the global strides, so the shard's axes must lie in their order."""
    shard = shard.detach()
    strides = layout.strides_like(shard.shape, whole)
    axes = zip(shard.shape, shard.stride(), strides, strict=True)
    if any(layout.surely(size > 1) and layout.surely(has != needs) for size, has, needs in axes):
        shard = shard.new_empty_strided(shard.shape, strides).copy_(shard)
    global_strides = tuple(layout.strides_like(whole.shape, whole))
    return DTensor.from_local(shard, mesh, placements, shape=whole.shape, stride=global_strides)
