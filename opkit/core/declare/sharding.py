"""What an op says about sharding, and how a DTensor is told without importing torch.distributed.tensor."""

import sys
from collections.abc import Hashable, Iterable, Sequence

from torch import Tensor

# A label for each axis of a tensor. Axes with one label can be split together; one labelled None must stay whole.
Labels = Sequence[Hashable | None]


def is_dtensor(tensor: object) -> bool:
    if tensor is None or type(tensor) is Tensor or "torch.distributed.tensor" not in sys.modules:
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(tensor, DTensor)


def any_dtensor(tensors: Iterable[object]) -> bool:
    return "torch.distributed.tensor" in sys.modules and any(is_dtensor(tensor) for tensor in tensors)
