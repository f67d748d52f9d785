from opkit.core.custom import Call, Gpu, int64, real, view

PTX = "my_op"
FORWARD = "my_op_forward"
BACKWARD = "my_op_backward"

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


def _geometry(gpu: Gpu, t: Call) -> tuple[int, int]:
    """A block for each row, up to far more than the GPU runs at once. Past that, a block takes several rows."""
    return min(t.sizes.batch, 256 * gpu.limits.multiprocessors), 32 if t.sizes.D <= 256 else 256


def forward(gpu: Gpu, t: Call) -> None:
    tensors = map(t.folded, ("x", "out", "scale"))  # "..." as one axis
    gpu.launch(FORWARD, *_geometry(gpu, t), *tensors, t.sizes.batch, t.sizes.D, t.eps)


def backward(gpu: Gpu, t: Call) -> None:
    tensors = map(t.folded, ("grad_out", "x", "scale", "grad_x"))
    gpu.launch(BACKWARD, *_geometry(gpu, t), *tensors, t.sizes.batch, t.sizes.D)
