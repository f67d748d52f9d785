import torch

from opkit.core.custom import Call, Gpu, Variant, any_view, view
from opkit.kernels.messages import ordered, tiling

from .cpu_kernel import BOTH_ENDS, FIRST_END, SECOND_END

PTX = "filter_messages"
FORWARD = "filter_messages_forward"
KERNELS = {
    FORWARD: tiling.walk_parameters(view(2, "real"), states=view(2)),
    **ordered.kernels("filter_messages", {"neighbors": any_view(2), "filters": view(2), "states": view(2)}),
}

RUN = 20  # pairs for a thread


def variants(dtype: torch.dtype) -> list[Variant]:
    return [Variant("", {"chunk": ordered.CHUNK})]


def forward(gpu: Gpu, t: Call) -> None:
    if torch.are_deterministic_algorithms_enabled():
        neighbors = t.neighbors.flip(0) if t.receivers == SECOND_END else t.neighbors
        sources = neighbors, t.filters, t.states
        ordered.add_in_order(gpu, "filter_messages", neighbors, int(t.receivers != BOTH_ENDS), sources, 1, t.out)
        return
    sums = (t.out if gpu.dtype == gpu.real else gpu.scratch(t.states.shape, gpu.real)).zero_()
    # Without vector atomics, a warp touches the fewest sectors when its lanes have neighbouring features. Sums for the
    # first end mostly stay in registers.
    has_vector_atomics = gpu.real == torch.float32 and gpu.limits.arch >= 90
    widest = 16 // gpu.real.itemsize if has_vector_atomics or t.receivers == FIRST_END else 1
    pack, tables = tiling.pack_size(tiling.pack_size(widest, t.filters), t.states), 1 + (t.receivers == BOTH_ENDS)
    tiling.walk_pairs(gpu, FORWARD, (t.neighbors, t.filters, sums, t.states), sums, pack, RUN, t.receivers, tables)
    if sums is not t.out:
        t.out.copy_(sums)
