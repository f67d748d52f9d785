"""What an op says about sharding, and how a DTensor is told without importing torch.distributed.tensor."""

from collections.abc import Hashable, Iterable, Sequence

from torch import Tensor, distributed

# A label for each axis of a tensor. Axes with one label can be split together; one labelled None must stay whole.
Labels = Sequence[Hashable | None]


def _dtensors_are_imported() -> bool:
    # Dynamo would walk through all of sys.modules, and fail if something were imported meanwhile.
    return hasattr(distributed, "tensor")


def is_dtensor(tensor: object) -> bool:
    if tensor is None or type(tensor) is Tensor or not _dtensors_are_imported():
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(tensor, DTensor)


def any_dtensor(tensors: Iterable[object]) -> bool:
    return _dtensors_are_imported() and any(is_dtensor(tensor) for tensor in tensors)
