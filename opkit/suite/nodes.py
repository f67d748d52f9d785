"""The rows of `opkit bench attention_node`, z + a starting node, and the libraries that have such a module."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from opkit.bench.calls import Call
from opkit.core import Sample, Workload
from opkit.suite import libraries
from opkit.suite.multiplication import PAIR_BLOCK_CUEQUIVARIANCE

HEAD_WIDTH, PADDED_TOKENS = 32, 8


def _parameters(eager: Call) -> list[Tensor]:
    """The norm's weight and bias, and the weights for the pair bias, q, k, v, the gate and the output."""
    norm, *linears = getattr(eager.function, "node")._parts()  # noqa: B009 (mypy knows only a callable)
    return [norm.weight, norm.bias, *(linear.weight for linear in linears)]


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def node_miniworld(eager: Call) -> Call:
    """Its module adds z itself, and takes one mask for all rows."""
    (z, mask), width = eager.args, eager.args[0].shape[-1]
    kind = import_module("miniworld_engine.modules.triangle_attention").TriangleAttention
    node = kind(width, width // HEAD_WIDTH, implementation="miniworld", p_drop=0.0).to(z.device)
    linears = node.to_bias, node.to_query, node.to_key, node.to_value, node.to_gate, node.to_out
    _copy([node.ln_pair.weight, node.ln_pair.bias, *(linear.weight for linear in linears)], _parameters(eager))
    return Call(node, (z, mask[:, 0].bool()), {})


def node_bionemo(eager: Call) -> Call:
    """Its module has 16-bit parameters and no backward, and takes each row's number of keys."""
    (z, mask), width = eager.args, eager.args[0].shape[-1]
    kind = import_module("bionemo_ir._torch.layers.triangle_nodes").TriangleAttentionStartingNode
    node = kind(width, HEAD_WIDTH, width // HEAD_WIDTH, dtype=z.dtype, attn_backend="Heuristic").to(z.device).eval()
    weight, bias, to_bias, *to_qkvg, to_out = _parameters(eager)
    linears = node.pair_bias_proj, node.mha.in_proj, node.mha.o_proj
    targets = [node.layer_norm.weight, node.layer_norm.bias, *(linear.weight for linear in linears)]
    _copy(targets, [weight, bias, to_bias, torch.cat(to_qkvg), to_out])
    return Call(node, (z.detach(),), {"mask_bias": mask.sum(-1, dtype=torch.int32), "residual": True})


NODE_MINIWORLD = libraries.miniworld(node_miniworld)
NODE_BIONEMO = libraries.bionemo(node_bionemo)


def attention_node(tokens: int, width: int = 128, residual: torch.dtype = torch.bfloat16, **fields: Any) -> Workload:
    """It has fp32 parameters under autocast, and its last tokens are padding."""
    from opkit.suite.plain_pair import AttentionNode, PlainAttentionNode

    def padded(device: torch.device) -> Tensor:
        return (torch.arange(tokens, device=device) < tokens - PADDED_TOKENS).repeat(1, tokens, 1).to(residual)

    sizes = width, HEAD_WIDTH, width // HEAD_WIDTH
    return Workload(
        f"N={tokens} C={width} bf16 autocast{', fp32 z' if residual == torch.float32 else ''}",
        (Sample((1, tokens, tokens, width), residual), padded),
        function=partial(AttentionNode, *sizes),
        baseline=partial(PlainAttentionNode, *sizes),
        module_dtype=torch.float32,
        autocast=torch.bfloat16,
        further_peers=(PAIR_BLOCK_CUEQUIVARIANCE, NODE_MINIWORLD, NODE_BIONEMO),
        floor=False,
        **{"peers": ("cuequivariance",), **fields},
    )


def attention_nodes() -> list[Workload]:
    trained = [attention_node(n, peers=("cuequivariance", "miniworld"), target=(1.1, 1.25)) for n in (384, 768)]
    inferred = [
        attention_node(*sizes, peers=("bionemo",), target=(1.1, 1.0), backward=False)
        for sizes in ((384, 128), (768, 128), (384, 256))
    ]
    inferred = [replace(row, label=f"{row.label}, inference") for row in inferred]
    return [*trained, attention_node(500), attention_node(384, residual=torch.float32), *inferred]
