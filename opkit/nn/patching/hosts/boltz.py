"""Boltz-1 and Boltz-2. Each direction of the multiplication is a class of its own."""

from dataclasses import replace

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

BOLTZ = Host(
    layers=[replace(ATTENTION, unchunked_by="use_kernels"), OUTGOING, INCOMING],
    switches={"use_kernels": False},
    linears=["Linear"],
    containers=["Attention"],
)
