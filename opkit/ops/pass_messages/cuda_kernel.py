import torch

from opkit.core.custom import Call, Gpu, Variant, any_view, int32, int64, pointer, view
from opkit.kernels.messages import tiling

PTX = "pass_messages"
FORWARD = "pass_messages_forward"
RECEIVERS, CHUNKS, ATOMS = "pass_messages_receivers", "pass_messages_chunks", "pass_messages_atoms"

RUN = 20  # pairs for a thread
CHUNK = 128  # sorted deliveries that one thread sums ahead for a crowded atom

_SORTED = {"messages": view(2), "order": pointer, "pairs": int64, "atoms": int32, "width": int64, "pack": int32}
KERNELS = {
    FORWARD: tiling.walk_parameters(view(2, "real")),
    RECEIVERS: {
        "neighbors": any_view(2),
        "receivers": view(2, torch.int32),
        "pairs": int64,
        "atoms": int32,
        "directed": int32,
    },
    CHUNKS: _SORTED | {"receivers": pointer, "chunk_sums": view(2, "real"), "chunks": int64},
    ATOMS: _SORTED | {"starts": pointer, "chunk_sums": view(2, "real"), "states": view(2), "out": view(2)},
}


def variants(dtype: torch.dtype) -> list[Variant]:
    return [Variant("", {"chunk": CHUNK})]


def forward(gpu: Gpu, t: Call) -> None:
    if torch.are_deterministic_algorithms_enabled():
        _add_in_order(gpu, t)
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


def _add_in_order(gpu: Gpu, t: Call) -> None:
    pairs, atoms, width = t.sizes.P, t.sizes.A, t.sizes.F
    receivers = gpu.scratch((1 if t.directed else 2, pairs), torch.int32)
    gpu.launch(RECEIVERS, *tiling.geometry(pairs), t.neighbors, receivers, pairs, atoms, t.directed)
    receivers, order = receivers.flatten().sort(stable=True)
    starts = torch.searchsorted(receivers, torch.arange(atoms + 1, dtype=torch.int32, device=receivers.device))

    pack, chunks = tiling.pack_size(16 // gpu.real.itemsize, t.messages), len(order) // CHUNK
    chunk_sums = gpu.scratch((chunks, width), gpu.real)
    shared = t.messages, order, pairs, atoms, width, pack
    gpu.launch(CHUNKS, *tiling.geometry(chunks * width // pack), *shared, receivers, chunk_sums, chunks)
    gpu.launch(ATOMS, *tiling.geometry(atoms * width // pack), *shared, starts, chunk_sums, t.states, t.out)
