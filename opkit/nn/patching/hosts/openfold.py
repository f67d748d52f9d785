"""OpenFold and its multimer, from which the other hosts took their layers."""

from opkit.nn.patching.description import Attention, Host, Multiplication

ATTENTION = Attention(classes=["TriangleAttention", "TriangleAttentionStartingNode", "TriangleAttentionEndingNode"])
MULTIPLICATION = Multiplication(
    classes=["TriangleMultiplicativeUpdate", "TriangleMultiplicationOutgoing", "TriangleMultiplicationIncoming"]
)
FUSED_MULTIPLICATION = Multiplication(
    classes=[f"Fused{name}" for name in MULTIPLICATION.classes], p_in=["linear_ab_p"], g_in=["linear_ab_g"]
)

OPENFOLD = Host(
    layers=[ATTENTION, MULTIPLICATION, FUSED_MULTIPLICATION],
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
