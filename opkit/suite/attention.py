"""Other libraries in place of the eager attention calls, each on the layout that it prefers."""

from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from opkit.bench.calls import Call
from opkit.core import Peer
from opkit.suite import libraries


def core_sdpa(eager: Call) -> Call:
    """With the kernel that torch chooses."""

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float = 1.0) -> Tensor:
        return scaled_dot_product_attention(q, k, v, bias, scale=scale)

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


def triangle_flex(eager: Call) -> Call | None:
    from torch.nn.attention.flex_attention import flex_attention

    q, k, v, bias, mask = eager.args
    if (dropped := _dropped_by_all_rows(mask)) is None:
        return None
    torch.compiler.reset()  # else earlier rows count against the limit on recompiles

    @torch.compile(dynamic=False)
    def flex(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Any:
        return flex_attention(q, k, v, score_mod=lambda score, row, head, query, key: score + bias[head, query, key])

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Any:
        return flex(q, k, v, bias.masked_fill(dropped, -1e9))

    return replace(eager, function=attend, args=tuple(map(_leaf, (q[0], k[0], v[0], bias[0, 0]))))


def triangle_flashpairformer(eager: Call) -> Call | None:
    """BioNeMo-IR's build of that kernel. It has no backward, and takes only each row's number of keys."""
    kernels = import_module("bionemo_ir._torch.attention_backend.triangle_attention")
    q, k, v, bias, mask = eager.args
    kept = mask[:, :, 0, 0]
    lengths = kept.sum(-1, dtype=torch.int32)
    if not torch.equal(kept, torch.arange(kept.shape[-1], device=kept.device) < lengths[..., None]):
        return None
    heads, width = q.shape[2], q.shape[4]
    kernel = kernels.ClaudeKitTriangleAttentionSM90D32(0, heads, width)

    def attend(projected: Tensor, bias: Tensor) -> Any:
        return kernel.forward(*projected.chunk(3, -1), biases=[lengths, bias])

    projected = torch.cat([x.detach().transpose(2, 3).flatten(3) for x in (q, k, v)], -1)
    return replace(eager, function=attend, args=(projected, bias.detach()[:, 0]))


def triangle_miniworld(eager: Call) -> Call | None:
    """Its kernels without the projections around them, which its module has."""
    library = import_module("miniworld_engine.kernels.triangle_attention.cuda.h100_sm90")
    q, k, v, bias, mask = eager.args
    if (found := _dropped_by_all_rows(mask)) is None:
        return None
    dropped, scale = found, q.shape[-1] ** -0.5

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, training: bool) -> Any:
            bias = library.scaled_bias(bias.masked_fill(dropped, -torch.inf))
            out, log_sum = library._core().triattn_fwd(q, k, v, bias, scale, training)[:2]
            ctx.save_for_backward(q, k, v, bias, out, log_sum)
            return out

        @staticmethod
        def backward(ctx: Any, *incoming: Tensor) -> Any:
            *inputs, out, log_sum = ctx.saved_tensors
            kernels, grad_out = library._bwd(), incoming[0].contiguous()
            given = (*inputs, grad_out, log_sum, kernels.triattn_delta(grad_out, out), scale)
            grad_bias = torch.zeros_like(inputs[3], dtype=torch.float32)
            grad_k, grad_v = kernels.triattn_bwd_kv(*given)
            return library.bwd_q(kernels, *given, grad_bias), grad_k, grad_v, grad_bias.to(bias.dtype), None

    def attend(*tensors: Tensor) -> Any:
        return Attention.apply(*tensors, torch.is_grad_enabled())  # type: ignore[no-untyped-call]

    tokens_first = (_leaf(x.transpose(2, 3)) for x in (q, k, v))
    return replace(eager, function=attend, args=(*tokens_first, _leaf(bias[:, 0])))


def _dropped_by_all_rows(mask: Tensor) -> Tensor | None:
    """For a library that needs the mask folded into the bias. It is None if the rows' masks differ."""
    first = mask[0, 0, 0, 0]
    return ~first if (mask == first).all() else None


def _leaf(x: Tensor) -> Tensor:
    return x.detach().contiguous().requires_grad_(x.requires_grad)


CORE_SDPA = Peer("sdpa", core_sdpa)
CORE_SDPA_EFFICIENT = Peer("sdpa-efficient", core_sdpa_efficient)
TRIANGLE_SDPA = Peer("sdpa", triangle_sdpa)
TRIANGLE_FLEX = Peer("flex", triangle_flex, warming="alone")
TRIANGLE_FLASHPAIRFORMER = libraries.flashpairformer(triangle_flashpairformer)
TRIANGLE_MINIWORLD = libraries.miniworld(triangle_miniworld)
TRIANGLE_TRIFAST = libraries.trifast(triangle_trifast)
TRIANGLE_CUEQUIVARIANCE = libraries.cuequivariance(triangle_cuequivariance)
