"""SDPA, trifast and cuEquivariance in place of the eager attention calls, each on the layout that it prefers."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from opkit.bench.calls import Call
from opkit.core import Peer
from opkit.suite import libraries


def core_sdpa(eager: Call) -> Call:
    """With the kernel that torch chooses."""

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, bias, scale=1.0)

    return replace(eager, function=attend)


def core_sdpa_efficient(eager: Call) -> Call:
    """With the memory-efficient kernel. Torch prefers cuDNN's on some GPUs, whichever is faster for the shape."""
    return replace(eager, function=sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)(core_sdpa(eager).function))


def triangle_sdpa(eager: Call) -> Call:
    q, k, v, bias, mask = eager.args

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask_bias: Tensor) -> Tensor:
        # SDPA takes one bias, so the sum is part of its work. An addition has a cheaper backward than a `where`.
        return scaled_dot_product_attention(q, k, v, (bias + mask_bias).flatten(0, 1))

    # Its fused kernels take four axes only.
    rows = (_leaf(x.flatten(0, 1)) for x in (q, k, v))
    return replace(eager, function=attend, args=(*rows, bias, torch.where(mask, 0.0, -1e9).to(q.dtype)))


def triangle_trifast(eager: Call) -> Call:
    from trifast import triangle_attention

    q, k, v, bias, mask = eager.args
    heads_first = (_leaf(x.transpose(1, 2)) for x in (q, k, v))
    dropped = ~mask[:, :, 0, 0]
    return replace(eager, function=triangle_attention, args=(*heads_first, _leaf(bias[:, 0]), dropped))


def triangle_cuequivariance(eager: Call) -> Call:
    from cuequivariance_torch import triangle_attention

    q, k, v, bias, mask = eager.args
    # It would widen the bias on every call.
    return replace(eager, function=triangle_attention, args=(q, k, v, _leaf(bias.float()), mask))


def _leaf(x: Tensor) -> Tensor:
    return x.detach().contiguous().requires_grad_(x.requires_grad)


CORE_SDPA = Peer("sdpa", core_sdpa)
CORE_SDPA_EFFICIENT = Peer("sdpa-efficient", core_sdpa_efficient)
TRIANGLE_SDPA = Peer("sdpa", triangle_sdpa)
TRIANGLE_TRIFAST = libraries.trifast(triangle_trifast)
TRIANGLE_CUEQUIVARIANCE = libraries.cuequivariance(triangle_cuequivariance)
