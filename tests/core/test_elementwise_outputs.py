"""Element-wise ops that name their outputs."""

import pytest
import torch

import opkit
from opkit.core.elementwise.kernels import fits

KERNEL = """#include <opkit/elementwise.cuh>
struct Op {{
  template <class T> OPKIT_INLINE static auto f({takes}) {{ return {f}; }}
  template <class T> OPKIT_INLINE static auto backward({back_takes}) {{ return {back}; }}
}};
OPKIT_ELEMENTWISE(Op, forward, backward)
"""


def write(root, name, inputs, outputs, values, gradients, saved=None, declared=""):
    """An op with the scalar k, whose expressions read alike in Python and in C++."""
    folder, takes = root / name, [*inputs, "k"]
    back_takes = [*(f"grad_{each}" for each in outputs), *(inputs if saved is None else saved), "k"]
    folder.mkdir()
    (folder / "mod.py").write_text(
        "from opkit.core import Elementwise, reals\n"
        f"_op = Elementwise(__file__, dict.fromkeys({inputs}, reals()), dict(k=reals(-4, 4)), outputs={outputs!r}, "
        f"{declared})\n"
        f"def {name}({', '.join(inputs)}, k=2.0):\n    return _op({', '.join(takes)})\n"
    )
    (folder / "cpu_kernel.py").write_text(
        f"def forward({', '.join(takes)}):\n    return {values}\n"
        f"def backward({', '.join(back_takes)}):\n    return {gradients}\n"
    )
    (folder / "cuda_kernel.py").write_text(f'PTX = "{name}"\nFORWARD = "forward"\nBACKWARD = "backward"\n')
    (folder / "op.cu").write_text(
        KERNEL.format(
            takes=", ".join(f"T {each}" for each in takes),
            back_takes=", ".join(f"T {each}" for each in back_takes),
            f=f"opkit::values({values})" if len(outputs) > 1 else values,
            back=f"opkit::partials({gradients})" if len(inputs) > 1 else gradients,
        )
    )
    return folder


PAIR = ["x", "y"], ("a", "b"), "x * y, k * y", "grad_a * y, grad_a * x + grad_b * k"


def plain_pair(x, y, k=2.0):
    return x * y, (k * y).expand_as(x * y)


@pytest.fixture(scope="module")
def pair_folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("outputs"), "pair", *PAIR)


@pytest.fixture(scope="module")
def pair(pair_folder):
    return opkit.load(pair_folder)


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def assert_same(function, plain, inputs, used):
    """The outputs, and the gradients when only the outputs at `used` have one: the first an expanded view."""
    found = []
    for each in (function, plain):
        outputs = each(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        loss = outputs[used[0]].sum() + sum(outputs[k].square().sum() for k in used[1:])
        found.append((outputs, torch.autograd.grad(loss, inputs, materialize_grads=True)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["reference", "sanitized"])
@pytest.mark.parametrize("shapes", [[(37,), (37,)], [(6, 8), (8,)], [(5, 1), (3, 1, 7)], [(), ()], [(0, 3), (3,)]])
def test_outputs_and_gradients_match_torch(pair, backend, shapes):
    with opkit.backend(backend):
        for used in ([0], [1], [0, 1], [1, 0]):
            assert_same(pair, plain_pair, drawn(*shapes), used)
