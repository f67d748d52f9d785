"""The custom family: what its mod.py and cuda_kernel.py are written with."""

from opkit.backends.device import Limits
from opkit.core.custom.call import Call
from opkit.core.custom.gpu import Gpu
from opkit.core.custom.kernels import Variant
from opkit.core.custom.op import Custom
from opkit.core.custom.parameters import (
    Boxes,
    Parameter,
    any_view,
    float32,
    float64,
    int32,
    int64,
    pointer,
    pointers,
    real,
    tensor_map,
    view,
)
from opkit.core.declare.tensors import indices, shaped

__all__ = [
    "Boxes",
    "Call",
    "Custom",
    "Gpu",
    "Limits",
    "Parameter",
    "Variant",
    "any_view",
    "float32",
    "float64",
    "indices",
    "int32",
    "int64",
    "pointer",
    "pointers",
    "real",
    "shaped",
    "tensor_map",
    "view",
]
