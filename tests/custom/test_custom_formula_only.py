"""A custom op whose folder holds only mod.py and a `forward`."""

import json
from functools import partial

import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.func import jacfwd, jacrev, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opkit
from opkit.cli import main
from opkit.core.discovery import open_folder
from opkit.core.folder.scaffold import new_op
from opkit.core.formula import slices
from opkit.errors import FolderError, NoKernelError
from opkit.testing.accuracy import Mismatch, hold_to_formula

MOD = """
import torch
from opkit.core import Custom, reals, shaped
from opkit.core.custom import indices

_op = Custom(
    __file__,
    tensors={
        "x": shaped("... D"),
        "index": shaped("... K", values=indices("D")),
        "gain": shaped("... D", optional=True, broadcasts=True),
    },
    scalars={"scale": reals(0.5, 2.0)},
    outputs={"picked": shaped("... K"), "signs": shaped("... D", dtype=torch.bool), "norm": shaped("...")},
    statistics={"total": shaped("...", dtype="real")},
)


def pick(x, index, gain=None, scale=1.5):
    return _op(x, index, gain, scale)
"""
FORMULA = """
def forward(x, index, gain, scale):
    y = x if gain is None else x * gain
    total = y.square().sum(-1)
    return (scale * y).sin().gather(-1, index), x > 0, total.sqrt(), total
"""
INDEX = torch.tensor([[2, 2], [0, 1]])


def write(parent, mod=MOD, formula=FORMULA):
    (folder := parent / "pick").mkdir()
    (folder / "mod.py").write_text(mod)
    (folder / "cpu_kernel.py").write_text(formula)
    return folder


@pytest.fixture(scope="module")
def pick(tmp_path_factory):
    return open_folder(write(tmp_path_factory.mktemp("formula")))


def leaves():
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3), (3,))]


def loss(function, x, gain):
    picked, _, norm = function(x, INDEX, gain, 1.5)[:3]
    return (picked * norm[:, None]).square().sum()


def three_orders(loss, x, gain):
    found = [loss(x, gain)]
    for _ in range(3):
        found += grad(sum(each.sin().sum() for each in found[-2:]), (x, gain), create_graph=True)
    return found


def batched_backward(loss, x, gain):
    value = loss(x, gain)
    return vmap(lambda seed: grad(value, (x, gain), seed, retain_graph=True))(torch.arange(3.0).double())


def forward_over_backward(loss, x, gain):
    value, one = loss(x, gain), torch.ones(()).double()
    return torch.func.jvp(lambda seed: grad(value, (x, gain), seed), (one,), (one,))


def within(context, loss, x, gain):
    value = loss(x, gain)
    with context():
        return grad(value, (x, gain))


def forces_in_a_checkpoint(loss, x, gain):
    forces = checkpoint(lambda x: grad(loss(x, gain), x, create_graph=True)[0], x, use_reentrant=False)
    return grad(forces.square().sum(), (x, gain))


USES = {
    "three orders": three_orders,
    "a gain with no axes": lambda loss, x, gain: grad(loss(x, gain[0]), gain),
    "no gain": lambda loss, x, gain: grad(loss(x, None), x),
    "one tensor twice": lambda loss, x, gain: three_orders(lambda x, gain: loss(*[x * gain] * 2), x, gain),
    "one input from another": lambda loss, x, gain: three_orders(lambda x, gain: loss(x, x * gain), x, gain),
    "torch.func": lambda loss, x, gain: jacrev(jacfwd(jacrev(loss)))(x, gain),
    "vmap of backward": batched_backward,
    "jvp of backward": forward_over_backward,
    "hooks": partial(within, torch.autograd.graph.save_on_cpu),
    "a mode": partial(within, partial(FlopCounterMode, display=False)),
    "inference mode": partial(within, torch.inference_mode),
    "checkpoint": forces_in_a_checkpoint,
    "compiled": lambda loss, *args: grad(torch.compile(loss, backend="aot_eager", fullgraph=True)(*args), args),
}


@pytest.mark.parametrize("use", USES)
def test_derived_backward_agrees_with_torch(pick, use):
    args = leaves()
    assert_close(*[USES[use](partial(loss, each), *args) for each in (pick.function, pick.op.source.cpu.forward)])


def test_derived_backward_agrees_with_finite_differences(pick):
    def function(x, gain):
        return pick.function(x, INDEX, gain)[::2]

    assert gradcheck(function, leaves(), check_batched_grad=True, check_forward_ad=True)
    assert gradgradcheck(function, leaves(), check_batched_grad=True, check_fwd_over_rev=True)


def test_derived_backward_in_slices(pick, monkeypatch):
    for name in ("BUDGET", "LEAST_WORK"):
        monkeypatch.setattr(slices, name, 0)
    x, gain, index = torch.randn(32, 3).requires_grad_(), torch.randn(3).requires_grad_(), INDEX.repeat(16, 1)
    both = pick.function, pick.op.source.cpu.forward
    assert_close(*[grad(each(x, index, gain, 1.5)[0].sum(), (x, gain)) for each in both])


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_infinite_slope_of_an_unused_output_gives_no_nan(pick, create_graph):
    x = torch.zeros(2, 3, dtype=torch.bfloat16, requires_grad=True)
    (found,) = grad(pick.function(x, INDEX)[0].sum(), x, create_graph=create_graph)
    assert found.dtype == torch.bfloat16 and found.tolist() == [[0, 0, 3], [1.5, 1.5, 0]]


def test_an_input_that_needs_no_gradient_needs_no_derivative(tmp_path):
    formula = FORMULA.replace("x * gain", "gain.igamma(x)")  # torch has no derivative by the first argument
    pick, x, gain = open_folder(write(tmp_path, formula=formula)), torch.rand(2, 3).requires_grad_(), torch.rand(3) + 1
    assert_close(*[grad(loss(each, x, gain), x) for each in (pick.function, pick.op.source.cpu.forward)])


def test_saves_must_hold_every_input_unless_backward_is_written(tmp_path):
    folder = write(tmp_path, MOD.replace("    scalars=", '    saves=["x", "norm"],\n    scalars='))
    with pytest.raises(FolderError, match=r"mod.py: saves lacks index and gain.*a derived one reads every input"):
        opkit.load(folder)
    written = "def backward(grad_picked, grad_norm, x, norm, scale):\n    return x * 0 + 7, None, None\n"
    (folder / "cpu_kernel.py").write_text(FORMULA + written)
    x = leaves()[0]
    assert (grad(opkit.load(folder)(x, INDEX)[0].sum(), x)[0] == 7).all()


@pytest.mark.parametrize("lacks", [["op.cu"], ["cuda_kernel.py"], ["cuda_kernel.py", "op.cu"]])
def test_what_needs_a_kernel_names_the_files(tmp_path, capsys, lacks):
    folder = new_op("unit", tmp_path, "custom")
    for name in lacks:
        (folder / name).unlink()
    unit, message = opkit.load(folder), f"unit has no kernel yet: {folder} lacks {' and '.join(lacks)}."
    assert_close(unit(torch.tensor([3.0, 4.0])), torch.tensor([0.6, 0.8]))
    for rows in (2, 0):
        with opkit.backend("emulator"), pytest.raises(NoKernelError) as raised:
            unit(torch.ones(rows, 2))
        assert message in str(raised.value)
    assert main(["build", str(folder)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_check_runs_the_reference_and_is_incomplete(pick, tmp_path, capsys):
    assert main(["check", str(pick.path), "-k", "reference d", "-j", "1", "--json", str(tmp_path / "out")]) == 1
    assert "pick: INCOMPLETE, it has no kernel yet (2 passed)" in capsys.readouterr().out
    assert json.loads((tmp_path / "out").read_text())["ops"][0]["results"][0]["no_kernel"]


def test_a_bool_output_beside_a_float_that_needs_its_allowance():
    def evaluate(dtype):
        return {"signs": torch.tensor([True]), "out": torch.tensor([1e4 + 0.1], dtype=dtype).sin()}

    hold_to_formula(evaluate(torch.float32), evaluate, torch.float32)
    with pytest.raises(Mismatch, match="out"):
        hold_to_formula(evaluate(torch.float32) | {"out": torch.tensor([2.0])}, evaluate, torch.float32)
