from opkit.core.custom import Call, Gpu, view
from opkit.kernels.messages import tiling

PTX = "multiply_ends"
FORWARD = "multiply_ends_forward"
KERNELS = {FORWARD: tiling.walk_parameters(view(2), right=view(2))}

RUN = 8  # pairs for a thread


def forward(gpu: Gpu, t: Call) -> None:
    pack = tiling.pack_size(tiling.pack_size(16 // gpu.real.itemsize, t.left), t.right)
    tensors = t.neighbors, t.left, t.out, t.right
    tiling.walk_pairs(gpu, FORWARD, tensors, t.left, pack, RUN, t.directed, tables=2 - t.directed)
