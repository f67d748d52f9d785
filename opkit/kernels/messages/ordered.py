"""The launches that sum messages in a fixed order. <opkit/messages/ordered.cuh> is the other half."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opkit.core.custom import Gpu, Parameter, any_view, int32, int64, pointer, view
from opkit.kernels.messages.tiling import geometry

CHUNK = 128  # sorted deliveries that one thread sums ahead for a crowded atom


def kernels(op: str, sources: Mapping[str, Parameter], **initial: Parameter) -> dict[str, dict[str, Parameter]]:
    """`sources` are the parameters that messages are made from, and `initial` those that the sums start from."""
    shared = {**sources, "order": pointer, "pairs": int64, "atoms": int32, "width": int64, "pack": int32}
    return {
        f"{op}_receivers": (
            {"neighbors": any_view(2), "receivers": view(2, torch.int32)}
            | {"pairs": int64, "atoms": int32, "directed": int32}
        ),
        f"{op}_chunks": shared | {"receivers": pointer, "chunk_sums": view(2, "real"), "chunks": int64},
        f"{op}_atoms": shared | {"starts": pointer, "chunk_sums": view(2, "real"), "out": view(2), **initial},
    }


def add_in_order(
    gpu: Gpu, op: str, neighbors: Tensor, directed: int, sources: Sequence[Any], pack: int, out: Tensor, *initial: Any
) -> None:
    pairs, (atoms, width) = neighbors.shape[1], out.shape
    receivers = gpu.scratch((1 if directed else 2, pairs), torch.int32)
    gpu.launch(f"{op}_receivers", *geometry(pairs), neighbors, receivers, pairs, atoms, directed)
    receivers, order = receivers.flatten().sort(stable=True)
    starts = torch.searchsorted(receivers, torch.arange(atoms + 1, dtype=torch.int32, device=receivers.device))

    chunks = len(order) // CHUNK
    chunk_sums = gpu.scratch((chunks, width), gpu.real)
    shared = *sources, order, pairs, atoms, width, pack
    gpu.launch(f"{op}_chunks", *geometry(chunks * width // pack), *shared, receivers, chunk_sums, chunks)
    gpu.launch(f"{op}_atoms", *geometry(atoms * width // pack), *shared, starts, chunk_sums, out, *initial)
