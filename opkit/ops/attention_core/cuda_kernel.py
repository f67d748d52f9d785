from functools import partial

from opkit.core.custom import Call, Gpu
from opkit.kernels.attention import shapes, tiling

PTX = "attention_core"
FORWARD = "attention_core_forward"
BACKWARD = "attention_core_query_gradient"  # the first of three

KERNELS = tiling.kernels(PTX)
variants = partial(shapes.variants, PTX)

_BIASES = ("bias_1", "bias_2")


def forward(gpu: Gpu, t: Call) -> None:
    tiling.Attention(PTX, gpu, t, (*t.sizes.leading, t.sizes.H), _BIASES).forward()


def backward(gpu: Gpu, t: Call) -> None:
    # An expanded bias may be the same for every query, and still need a gradient for each.
    gradients = zip(_BIASES, (t.grad_bias_1, t.grad_bias_2), strict=True)
    in_tiles = [name for name, grad in gradients if grad is not None and grad.dim() > 1 and grad.shape[-2] > 1]
    tiling.Attention(PTX, gpu, t, (*t.sizes.leading, t.sizes.H), _BIASES, in_tiles).backward(bool(t.deterministic))
