"""OpenFold and its multimer, from which the other hosts took their layers."""

from opkit.nn.patching import layer_descriptions as layers
from opkit.nn.patching.description import Attention, Host, Multiplication

ATTENTION = Attention(classes=["TriangleAttention", "TriangleAttentionStartingNode", "TriangleAttentionEndingNode"])
MULTIPLICATION = Multiplication(
    classes=["TriangleMultiplicativeUpdate", "TriangleMultiplicationOutgoing", "TriangleMultiplicationIncoming"]
)
FUSED_MULTIPLICATION = Multiplication(
    classes=[f"Fused{name}" for name in MULTIPLICATION.classes], p_in=["linear_ab_p"], g_in=["linear_ab_g"]
)
TRANSITION = layers.Transition(
    classes=["PairTransition", "MSATransition"],
    norm="layer_norm",
    gate=None,
    up="linear_1",
    out="linear_2",
    keeps_dtype="always",
    arguments={"z": "x", "m": "x"},
)
MSA_ATTENTION = layers.MSAAttention(classes=["MSAAttention"])
OUTER_PRODUCT = layers.OuterProduct(classes=["OuterProductMean"])
PAIR_BLOCK = layers.PairBlock(
    classes=["PairStack"],
    rate="ps_dropout_row_layer.dropout.p",
    arguments={"_attn_chunk_size": "attention_chunk_size", "_mask_trans": "masks_transition"},
)

OPENFOLD = Host(
    layers=[ATTENTION, MULTIPLICATION, FUSED_MULTIPLICATION, TRANSITION, MSA_ATTENTION, OUTER_PRODUCT, PAIR_BLOCK],
    switches={
        "use_cuequivariance_attention": False,
        "use_cuequivariance_multiplicative_update": False,
        "use_deepspeed_evo_attention": False,
        "use_lma": False,
        "use_memory_efficient_kernel": False,
    },
    linears=["Linear"],
    containers=["Attention"],
)
