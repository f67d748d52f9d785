import torch

from opkit.core.custom import Call, Gpu, Variant, view
from opkit.kernels.messages import ordered, tiling

PTX = "pass_messages"
FORWARD = "pass_messages_forward"
KERNELS = {
    FORWARD: tiling.walk_parameters(view(2, "real")),
    **ordered.kernels("pass_messages", {"messages": view(2)}, states=view(2)),
}

RUN = 20  # pairs for a thread


def variants(dtype: torch.dtype) -> list[Variant]:
    return [Variant("", {"chunk": ordered.CHUNK})]


def forward(gpu: Gpu, t: Call) -> None:
    if torch.are_deterministic_algorithms_enabled():
        pack = tiling.pack_size(16 // gpu.real.itemsize, t.messages)
        ordered.add_in_order(gpu, "pass_messages", t.neighbors, t.directed, [t.messages], pack, t.out, t.states)
    else:
        _add_atomically(gpu, t)


def _add_atomically(gpu: Gpu, t: Call) -> None:
    sums = t.out if gpu.dtype == gpu.real else gpu.scratch(t.states.shape, gpu.real)
    torch.mul(t.states, 1, out=sums)  # in a CUDA graph, copy_ becomes a slower memcpy
    # Without vector atomics, a warp touches the fewest sectors when its lanes have neighbouring features.
    has_vector_atomics = gpu.real == torch.float32 and gpu.limits.arch >= 90
    pack = tiling.pack_size(4 if has_vector_atomics else 1, t.messages)
    tiling.walk_pairs(gpu, FORWARD, (t.neighbors, t.messages, sums), sums, pack, RUN, t.directed)
    if sums is not t.out:
        t.out.copy_(sums)
