"""The built-in ops of the first release, whose names mean them wherever a command is run.

This list never grows. A later built-in gives way to a user's op of its name, and `opkit.NAME` then names it.
"""

_NAMES = (
    "abs add add_bias add_bias_layer_norm amax amin attention_core bce_with_logits bias_gelu clamp cos div exp "
    "gather_messages gelu huber_error layer_norm leaky_relu log log_softmax logsumexp maximum mean minimum mul "
    "nan_to_num neg neighbor_pairs pass_messages pow prelu reciprocal relu rms_norm rounded_div sigmoid sigmoid_gate "
    "silu sin softmax split_bf16x3 sqrt square sub sum swiglu tanh triangle_attention triangle_multiplicative_update "
    "var "
)
FIRST_OPS = frozenset(_NAMES.split())


def reference_to(builtin: str) -> str:
    """What names this built-in op, whatever a user has."""
    return builtin if builtin in FIRST_OPS else f"opkit.{builtin}"
