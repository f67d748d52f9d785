from functools import partial

from opkit.core.custom import Call, Gpu
from opkit.kernels.attention import shapes, tiling

PTX = "triangle_attention"
FORWARD = "triangle_attention_forward"
BACKWARD = "triangle_attention_query_gradient"  # the first of three

KERNELS = tiling.kernels(PTX)
variants = partial(shapes.variants, PTX, key_biases=False, in_rows=True)


def _call(gpu: Gpu, t: Call) -> tiling.Attention:
    return tiling.Attention(
        PTX, gpu, t, (*t.sizes.leading, t.sizes.N, t.sizes.H), ["bias"], ["bias"], t.mask, in_rows=True
    )


def forward(gpu: Gpu, t: Call) -> None:
    _call(gpu, t).forward()


def backward(gpu: Gpu, t: Call) -> None:
    _call(gpu, t).backward()
