"""ESMFold in Hugging Face's transformers, which has OpenFold's layers under other names."""

from opkit.nn.patching.description import Attention, Host, Multiplication

ESMFOLD = Host(
    layers=[
        Attention(classes=["EsmFoldTriangleAttention"]),
        Multiplication(classes=["EsmFoldTriangleMultiplicativeUpdate"]),
    ],
    switches={"use_lma": False, "use_memory_efficient_kernel": False},
    norms=["EsmFoldLayerNorm"],
    containers=["EsmFoldAttention"],
)
