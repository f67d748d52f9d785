"""OpenFold3. Its ending node is a starting node that is called with `transpose_bias`."""

from dataclasses import replace

from opkit.nn.patching import layer_descriptions as layers
from opkit.nn.patching.description import Host
from opkit.nn.patching.hosts.openfold import (
    ATTENTION,
    FUSED_MULTIPLICATION,
    MULTIPLICATION,
    OUTER_PRODUCT,
    PAIR_BLOCK,
)

TRANSITION = layers.Transition(
    classes=["SwiGLUTransition"],
    norm="layer_norm",
    gate="swiglu.linear_a",
    up="swiglu.linear_b",
    out="linear_out",
    keeps_dtype="always",
)
PAIR_BIAS_ATTENTION = layers.PairBiasAttention(
    classes=["AttentionPairBias"],
    norm="layer_norm_a",
    pair_norm="layer_norm_z",
    pair_bias="linear_z",
    q="mha.linear_q",
    k="mha.linear_k",
    v="mha.linear_v",
    gate="mha.linear_g",
    out="mha.linear_o",
    heads="mha.no_heads",
    inf="inf",
    arguments={"a": "x", "use_high_precision_attention": "in_fp32"},
)

_CONDITIONED = {"a": "x", "s": "conditioning"}
_DIFFUSING = {**_CONDITIONED, "use_high_precision_attention": "in_fp32"}
DIFFUSION = (
    layers.AdaptiveNorm(
        classes=["AdaLN"],
        norm="layer_norm_a",
        conditioning_norm="layer_norm_s",
        scale="linear_g",
        shift="linear_s",
        arguments=_CONDITIONED,
    ),
    layers.ConditionedTransition(
        classes=["ConditionedTransitionBlock"],
        norm="layer_norm",
        gate="swiglu.linear_a",
        up="swiglu.linear_b",
        out="linear_out",
        output_gate="linear_g",
        arguments=_CONDITIONED,
    ),
    replace(
        PAIR_BIAS_ATTENTION, classes=["DiffusionAttentionPairBias"], output_gate="linear_ada_out", arguments=_DIFFUSING
    ),
    layers.DiffusionBlock(
        classes=["DiffusionTransformerBlock"],
        transition="conditioned_transition",
        returns_inputs=False,
        arguments={**_DIFFUSING, "_mask_trans": "masks_transition"},
    ),
)

OPENFOLD3 = Host(
    layers=[
        replace(ATTENTION, pair_bias="linear_z"),
        MULTIPLICATION,
        FUSED_MULTIPLICATION,
        OUTER_PRODUCT,
        PAIR_BIAS_ATTENTION,
        TRANSITION,
        replace(PAIR_BLOCK, classes=["PairBlock"], transposes_bias=True),
        *DIFFUSION,
    ],
    switches={
        "use_cueq_triangle_kernels": False,
        "use_deepspeed_evo_attention": False,
        "use_lma": False,
        "use_triton_triangle_kernels": False,
    },
    linears=["Linear"],
    containers=["Attention"],
)
