from opkit.core.custom import Call, Gpu, view
from opkit.kernels.messages import tiling

PTX = "gather_messages"
FORWARD = "gather_messages_forward"
KERNELS = {FORWARD: tiling.walk_parameters(view(2))}

RUN = 8  # pairs for a thread


def forward(gpu: Gpu, t: Call) -> None:
    pack = tiling.pack_size(16 // gpu.dtype.itemsize, t.states)
    tiling.walk_pairs(gpu, FORWARD, (t.neighbors, t.states, t.out), t.states, pack, RUN, t.directed)
