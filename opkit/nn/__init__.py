"""Ops as torch modules. Each is loaded on first use, so that importing this package defines no op."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opkit.nn.activations import GELU, LeakyReLU, PReLU, ReLU, Sigmoid, SiLU, SwiGLU, Tanh
    from opkit.nn.adaptive_norm import AdaptiveLayerNorm
    from opkit.nn.gpt import GPTBlock
    from opkit.nn.norms import LayerNorm, RMSNorm
    from opkit.nn.op_module import OpModule
    from opkit.nn.outer_product import OuterProductMean
    from opkit.nn.pair_averaging import PairWeightedAveraging
    from opkit.nn.pair_bias_attention import AttentionPairBias
    from opkit.nn.pair_block import PairBlock
    from opkit.nn.patching import PatchReport, patch
    from opkit.nn.token_blocks import DiffusionBlock
    from opkit.nn.transitions import ConditionedTransition, Transition
    from opkit.nn.triangle_attention import (
        TriangleAttention,
        TriangleAttentionEndingNode,
        TriangleAttentionStartingNode,
    )
    from opkit.nn.triangle_multiplication import (
        TriangleMultiplicationIncoming,
        TriangleMultiplicationOutgoing,
        TriangleMultiplicativeUpdate,
    )

__all__ = [
    "GELU",
    "AdaptiveLayerNorm",
    "AttentionPairBias",
    "ConditionedTransition",
    "DiffusionBlock",
    "GPTBlock",
    "LayerNorm",
    "LeakyReLU",
    "OpModule",
    "OuterProductMean",
    "PReLU",
    "PairBlock",
    "PairWeightedAveraging",
    "PatchReport",
    "RMSNorm",
    "ReLU",
    "SiLU",
    "Sigmoid",
    "SwiGLU",
    "Tanh",
    "Transition",
    "TriangleAttention",
    "TriangleAttentionEndingNode",
    "TriangleAttentionStartingNode",
    "TriangleMultiplicationIncoming",
    "TriangleMultiplicationOutgoing",
    "TriangleMultiplicativeUpdate",
    "patch",
]

_FILES = {
    "activations": ("GELU", "LeakyReLU", "PReLU", "ReLU", "SiLU", "Sigmoid", "SwiGLU", "Tanh"),
    "adaptive_norm": ("AdaptiveLayerNorm",),
    "gpt": ("GPTBlock",),
    "norms": ("LayerNorm", "RMSNorm"),
    "op_module": ("OpModule",),
    "outer_product": ("OuterProductMean",),
    "pair_averaging": ("PairWeightedAveraging",),
    "pair_bias_attention": ("AttentionPairBias",),
    "pair_block": ("PairBlock",),
    "patching": ("PatchReport", "patch"),
    "token_blocks": ("DiffusionBlock",),
    "transitions": ("ConditionedTransition", "Transition"),
    "triangle_attention": ("TriangleAttention", "TriangleAttentionEndingNode", "TriangleAttentionStartingNode"),
    "triangle_multiplication": (
        "TriangleMultiplicationIncoming",
        "TriangleMultiplicationOutgoing",
        "TriangleMultiplicativeUpdate",
    ),
}


def __getattr__(name: str) -> object:
    for file, names in _FILES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{file}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
