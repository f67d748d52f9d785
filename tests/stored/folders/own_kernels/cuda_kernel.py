from opkit.core.custom import Call, Gpu, int64, real, view

PTX = "own_kernels"
FORWARD = "own_kernels_forward"
BACKWARD = "own_kernels_backward"

# Each kernel's parameters, in the order of op.cu.
KERNELS = {
    FORWARD: {"x": view(2), "out": view(2), "scale": view(1, "real"), "rows": int64, "width": int64, "eps": real},
    BACKWARD: {
        "grad_out": view(2),
        "x": view(2),
        "scale": view(1, "real"),
        "grad_x": view(2),
        "rows": int64,
        "width": int64,
    },
}


def _geometry(t: Call) -> tuple[int, int]:
    """A block for each row, as far as a grid reaches."""
    return min(t.sizes.batch, 2**31 - 1), 32 if t.sizes.D <= 256 else 256


def forward(gpu: Gpu, t: Call) -> None:
    tensors = map(t.folded, ("x", "out", "scale"))  # "..." as one axis
    gpu.launch(FORWARD, *_geometry(t), *tensors, t.sizes.batch, t.sizes.D, t.eps)


def backward(gpu: Gpu, t: Call) -> None:
    tensors = map(t.folded, ("grad_out", "x", "scale", "grad_x"))
    gpu.launch(BACKWARD, *_geometry(t), *tensors, t.sizes.batch, t.sizes.D)
