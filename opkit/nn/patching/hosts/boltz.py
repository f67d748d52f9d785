"""Boltz-1 and Boltz-2. Each direction of the multiplication is a class of its own."""

from dataclasses import replace

from opkit.nn.patching import layer_descriptions as layers
from opkit.nn.patching.description import Host, Multiplication
from opkit.nn.patching.hosts.openfold import ATTENTION

OUTGOING = Multiplication(
    classes=["TriangleMultiplicationOutgoing"],
    outgoing=True,
    norm_in="norm_in",
    p_in=["p_in"],
    g_in=["g_in"],
    norm_out="norm_out",
    p_out="p_out",
    g_out="g_out",
)
INCOMING = replace(OUTGOING, classes=["TriangleMultiplicationIncoming"], outgoing=False)

_CONDITIONED = {"a": "x", "s": "conditioning"}
_SWITCHES = {"use_kernels": False, "use_cuequiv_attn": False, "use_cuequiv_mul": False}

TRANSITION = layers.Transition(
    classes=["Transition"], norm="norm", gate="fc1", up="fc2", out="fc3", keeps_dtype="never"
)
ADAPTIVE_NORM = layers.AdaptiveNorm(
    classes=["AdaLN"],
    norm="a_norm",
    conditioning_norm="s_norm",
    scale="s_scale",
    shift="s_bias",
    arguments=_CONDITIONED,
)
CONDITIONED_TRANSITION = layers.ConditionedTransition(
    classes=["ConditionedTransitionBlock"],
    gate=None,
    third_and_gate="swish_gate.0",
    up="a_to_b",
    out="b_to_a",
    output_gate="output_projection.0",
    arguments=_CONDITIONED,
)
PAIR_BIAS_ATTENTION = layers.PairBiasAttention(
    classes=["AttentionPairBias"],
    norm="norm_s",
    pair_norm="proj_z.0",
    pair_bias="proj_z.1",
    q="proj_q",
    k="proj_k",
    v="proj_v",
    gate="proj_g",
    out="proj_o",
    heads="num_heads",
    inf="inf",
    in_fp32=True,
    arguments={"s": "x", "k_in": "keys", "multiplicity": "repeats"},
)
OUTER_PRODUCT = layers.OuterProduct(
    classes=["OuterProductMean"], norm="norm", a="proj_a", b="proj_b", out="proj_o", eps=None
)
PAIR_AVERAGING = layers.PairAveraging(
    classes=["PairWeightedAveraging"],
    norm="norm_m",
    pair_norm="norm_z",
    pair_bias="proj_z",
    v="proj_m",
    gate="proj_g",
    out="proj_o",
    inf="inf",
    arguments={"chunk_heads": "chunk_size"},
)
DIFFUSION_BLOCK = layers.DiffusionBlock(
    classes=["DiffusionTransformerLayer"],
    attention="pair_bias_attn",
    transition="transition",
    norm="adaln",
    output_gate="output_projection.0",
    post_norm="post_lnorm",
    returns_inputs=False,
    arguments={**_CONDITIONED, "bias": "z", "multiplicity": "repeats"},
)
PAIR_BLOCK = layers.PairBlock(
    classes=["PairformerLayer", "PairformerNoSeqLayer"],
    transition="transition_z",
    attention="attention",
    single_transition="transition_s",
    single_norm="pre_norm_s",
    post_norm="s_post_norm",
    rate="dropout",
    shared_axes=[-2, -1],  # it drops whole rows
    in_fp32=True,
    unchunked_by=["use_kernels", "use_cuequiv_attn"],
    arguments={"chunk_size_tri_attn": "chunk_size"},
)

BOLTZ = Host(
    layers=[
        *(replace(ATTENTION, unchunked_by="use_kernels"), OUTGOING, INCOMING, TRANSITION, PAIR_BIAS_ATTENTION),
        *(ADAPTIVE_NORM, CONDITIONED_TRANSITION, OUTER_PRODUCT, PAIR_AVERAGING, DIFFUSION_BLOCK, PAIR_BLOCK),
    ],
    switches=_SWITCHES,
    linears=["Linear"],
    containers=["Attention"],
)
