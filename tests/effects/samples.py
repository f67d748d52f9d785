"""Small ops with each effect in each family. Most have only a formula, and so get generated kernels."""

import textwrap

HEAD = "import torch\nfrom opkit.core import *\n"

CUSTOM_CUDA = """
from opkit.core import ceil_div
from opkit.core.custom import any_view, int64, view

PTX, FORWARD = "{name}", "run"
KERNELS = {{FORWARD: {{{parameters}, "count": int64}}}}

def forward(gpu, t):
    count = t.sizes.batch
    gpu.launch(FORWARD, ceil_div(count, 64), 64, {arguments}, count)
"""
CUSTOM_KERNEL = """
#include <opkit/custom.cuh>
using namespace opkit;
using T = config::Storage;
using Real = config::Real;

OPKIT_KERNEL(run)({parameters}, int64 count) {{
  const int64 i = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= count) return;
  {body}
}}
"""

# The declaration, cpu_kernel.py, and for a custom op its parameters in Python, its arguments, and its CUDA.
OPS = {
    "masked": (
        """Elementwise(__file__, {"x": reals(), "keep": element(dtype=torch.bool), "shift": reals(),
        "count": element(dtype=torch.int32), "gain": number(reals(-4, 4))}, {"twice": flag()}, constants=["shift"])""",
        """
        def forward(x, keep, shift, count, gain, twice):
            y = torch.where(keep != 0, (x + shift).sin() * gain, count)
            return 2 * y if twice else y
        """,
    ),
    "packed": (
        """Elementwise(__file__, {"x": reals(), "small": element(dtype=torch.float8_e4m3fn)}, outputs={
        "wide": element(dtype="real"), "e5m2": element(dtype=torch.float8_e5m2), "byte": element(dtype=torch.uint8),
        "short": element(dtype=torch.int16), "long": element(dtype=torch.int64), "sign": element(dtype=torch.bool)})""",
        """
        def forward(x, small):
            return x * small, x, x, 4 * x, -x, x > small
        """,
    ),
    "noisy": (
        """Elementwise(__file__, {"x": reals(), "noise": normal()})""",
        """
        def forward(x, noise):
            return x.sin() * noise
        """,
    ),
    "rounding": (
        """Elementwise(__file__, {"x": reals(), "y": reals()}, surrogate=True)""",
        """
        def forward(x, y):
            return x.round() * y

        def derivative(x, y):
            return y * x.cos(), x.round()
        """,
    ),
    "inferred": (
        """Elementwise(__file__, {"x": reals()}, outputs=["y"], constants=["y"])""",
        """
        def forward(x):
            return x.tanh()
        """,
    ),
    "averaged": (
        """Elementwise(__file__, {"mean": reals(), "x": reals(), "rate": number(reals(0, 1))}, mutates=["mean"])""",
        """
        def forward(mean, x, rate):
            return mean + rate * (x - mean)
        """,
    ),
    "exchanged": (
        """Elementwise(__file__, {"x": reals(), "count": element(dtype=torch.int8)},
        outputs=["y"], mutates=["count"])""",
        """
        def forward(x, count):
            return x * count, count + 1
        """,
    ),
    "noisy_rows": (
        """Rowwise(__file__, {"x": row(), "noise": row(uniform()), "keep": row(dtype=torch.bool),
        "weight": column(), "gain": number(reals(-4, 4))}, constants=["weight", "most"],
        outputs={"y": row(), "total": per_row(dtype="real"), "most": per_row(), "kept": per_row(dtype=torch.int32)},
        least_width=1)""",
        """
        def forward(x, noise, keep, weight, gain):
            y = torch.where(keep != 0, x * noise, weight) * gain
            return y, y.sum(-1, keepdim=True), x.amax(-1, keepdim=True), keep.sum(-1, keepdim=True)
        """,
    ),
    "centered": (
        """Rowwise(__file__, {"x": row(), "seen": per_row()}, mutates=["x", "seen"], least_width=1)""",
        """
        def forward(x, seen):
            top = x.amax(-1, keepdim=True)
            return x - top, seen + top
        """,
    ),
    "jittered": (
        """Custom(__file__, {"x": shaped("..."), "noise": shaped("...", values=uniform()),
        "gain": number(reals(-4, 4))}, outputs={"small": shaped("...", dtype=torch.int8)},
        mutates=["x"], replay=True)""",
        """
        def forward(x, noise, gain):
            return (noise * 64).floor(), x + gain * noise
        """,
        '"x": view(1), "key": view(0, torch.int64), "gain": any_view(0), "small": view(1, torch.int8)',
        't.folded("x"), t.noise, t.gain, t.folded("small")',
        "View<T, 1> x, View<const int64, 0> key, AnyView<0> gain, View<signed char, 1> small",
        "const Real u = uniform<Real>(key(), i);\n  small(i) = u * 64;\n  x.store(x.load(i) + gain.load() * u, i);",
    ),
}


def write_op(directory, name):
    declaration, formula, *custom = OPS[name]
    (folder := directory / name).mkdir()
    (folder / "mod.py").write_text(f"{HEAD}_op = {declaration}\n\ndef {name}(*args):\n    return _op(*args)\n")
    (folder / "cpu_kernel.py").write_text("import torch\n" + textwrap.dedent(formula))
    if custom:
        cuda = CUSTOM_CUDA.format(name=name, parameters=custom[0], arguments=custom[1])
        (folder / "cuda_kernel.py").write_text("import torch\n" + cuda)
        (folder / "op.cu").write_text(CUSTOM_KERNEL.format(parameters=custom[2], body=custom[3]))
    return folder
