"""Element-wise ops that name their outputs."""

import pytest
import torch

import opkit
from opkit.core.discovery import open_folder
from opkit.core.elementwise.kernels import fits
from opkit.errors import FolderError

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


@pytest.mark.parametrize("backend", ["reference", "emulator"])
def test_one_input_that_saves_nothing(tmp_path, backend):
    spec = ["x"], ("a", "b"), "x, k * x", "grad_a + k * grad_b"
    fork = opkit.load(write(tmp_path, "fork", *spec, saved=[], declared='saves="nothing"'))
    with opkit.backend(backend):
        for used in ([0], [1], [1, 0]):
            assert_same(fork, lambda x: (x * 1, 2 * x), drawn((5, 9)), used)


def test_a_lone_output_and_a_gradient_that_is_a_number(tmp_path):
    spec = ["x", "y"], ("a",), "k * x", "k * grad_a, 0"
    lone = opkit.load(write(tmp_path, "lone", *spec, declared="saves=dict(x=[], y=[])"))
    assert_same(lone, lambda x, y: 2 * x + 0 * y, drawn((4,), (3, 4)), [0])


def test_more_tensors_than_fit_with_every_axis(tmp_path):
    names = [f"x{k}" for k in range(9)]
    gradients = ", ".join(f"{k} * grad_a" for k in range(8)) + ", grad_b"
    values = " + ".join(f"{k} * x{k}" for k in range(8)) + ", x8"
    many = opkit.load(write(tmp_path, "many", names, ("a", "b"), values, gradients))
    with opkit.backend("emulator"):
        plain = lambda *x: (sum(k * x[k] for k in range(8)), x[8].expand(3, 5))  # noqa: E731
        assert_same(many, plain, drawn(*[(3, 5)] * 8, (5,)), [0, 1])


@pytest.mark.parametrize(("inputs", "outputs", "fitting"), [(23, 1, True), (15, 17, True), (23, 2, False)])
def test_fits_says_what_a_declaration_accepts(tmp_path, inputs, outputs, fitting):
    names = [f"x{k}" for k in range(inputs)], tuple(f"y{k}" for k in range(outputs))
    folder = write(tmp_path, "wide", *names, "x0", "x0")
    assert fits(inputs, outputs) == fitting
    if fitting:
        assert max(sum(p.size for p in e.params) for u in open_folder(folder).units() for e in u.entries) <= 4096
    else:
        with pytest.raises(FolderError, match="too many tensors for the 4 KB"):
            opkit.load(folder)


@pytest.mark.parametrize(
    ("inputs", "outputs", "declared", "message"),
    [
        (["x"], "ab", "", "distinct names"),
        (["x"], (), "", "distinct names"),
        (["x"], ("a", "a"), "", "distinct names"),
        (["x"], ("x",), "", "distinct ASCII names"),
        (["grad_a"], ("a",), "", "those of the outputs' gradients"),
        (["x"], ("a",), 'saves="output"', "saves must be"),
        (["x"], ("a",), "gates=True", "gates is for"),
    ],
)
def test_a_wrong_declaration_is_named(tmp_path, inputs, outputs, declared, message):
    folder = write(tmp_path, "wrong", inputs, outputs, "1", "1", declared=declared)
    (folder / "cpu_kernel.py").write_text("")
    with pytest.raises(FolderError, match=message):
        opkit.load(folder)


def test_a_gradient_that_does_not_broadcast_is_named(tmp_path):
    wrong = opkit.load(write(tmp_path, "wrong", ["x"], ("a",), "k * x", "grad_a[:, None]"))
    with pytest.raises(FolderError, match=r"broadcasts to \(3,\), not the shape \(3, 1\)"):
        wrong(*drawn((3,))).sum().backward()


def test_numbers_and_vmap(pair):
    x, y = drawn((3, 4), (4,))
    torch.testing.assert_close(pair(x[0, 0], 3.0), (3 * x[0, 0], torch.tensor(6.0)))
    torch.testing.assert_close(torch.vmap(pair, (0, None))(x, y), plain_pair(x, y))
    assert torch.autograd.gradgradcheck(pair, (x.double(), y.double()))


def test_inductor_is_given_the_formula(pair):
    """Its decompositions, without the time that its code generation takes."""
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    def step(x, y):
        outputs = pair(x, y)
        return *outputs, *pair(x.detach(), y.detach()), *torch.autograd.grad(outputs[1].sum(), (x, y))

    inputs = drawn((3, 4), (4,))
    make_fx(step, tracing_mode="fake")(*inputs)  # the first trace offers them
    graph = make_fx(step, select_decomp_table(), tracing_mode="fake")(*inputs)
    assert {node.target.namespace for node in graph.graph.nodes if hasattr(node.target, "namespace")} <= {
        "aten",
        "prims",
    }
    torch.testing.assert_close(graph(*inputs), step(*inputs))
