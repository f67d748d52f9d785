"""An axis that values decide, on the manual's compaction."""

import re
from pathlib import Path

import pytest
import torch

from opkit.backends.replay import recording_after
from opkit.core.declare import counted
from opkit.core.discovery import open_folder
from opkit.errors import FolderError, UsageError
from opkit.testing.cases import Case, Drawn
from opkit.testing.checks import CHECKS, Effort, Failure, rerun

MANUAL = (Path(__file__).parents[2] / "docs/custom.md").read_text()
FILES = dict(re.findall(r"^(?:#|//) compact/([\w.]+)\n(.*?)^```", MANUAL, re.M | re.S))
QUICK = "mod.py", "saves=", "dtypes=[torch.float32], replay=True, saves="
NO_BACKWARD = "cpu_kernel.py", "def backward", "def unused"

pytestmark = pytest.mark.xdist_group("counted")


def open_compact(directory, *edits):
    texts, folder = dict(FILES), directory / "compact"
    for file, old, new in (QUICK, *edits):
        assert old in texts[file]
        texts[file] = texts[file].replace(old, new)
    folder.mkdir()
    for file, text in texts.items():
        (folder / file).write_text(text)
    return open_folder(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return open_compact(tmp_path_factory.mktemp("ops"))


def run_check(folder, backend, name):
    (check,) = (check for check in CHECKS if check.name == name and backend in check.backends)
    check.run(folder, backend, Effort(shrink=False), lambda case: None)


def assert_compacts(function, x):
    kept, places = function(x.requires_grad_())
    assert torch.equal(kept, x[x > 0]) and torch.equal(x[places], kept)
    assert torch.equal(torch.autograd.grad(kept.square().sum(), x)[0], 2 * x.relu())


def test_each_call_has_its_own_count_and_none_is_replayed(folder, device):
    with recording_after(0):
        for x in (*torch.randn(5, 40), -torch.ones(40), torch.ones(0)):
            assert_compacts(folder.function, x.to(device))


@pytest.mark.parametrize("backend", ["reference", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_passes_the_checks(folder, backend):
    left_out = ("own", "huge", *(("second-order", "forward-mode") if backend == "cuda" else ()))
    for check in CHECKS:
        if backend in check.backends and check.name not in left_out:
            run_check(folder, backend, check.name)


def test_a_count_that_rounding_decides_passes(folder):
    """In fp32, 0.1 is the threshold. In fp64 that number lies above it."""
    for check in ("forward", "backward"):
        rerun(folder.path, check, "emulator", Case((Drawn((4,), torch.float32, planted=(0.1, 1.0)),), (0.1,)))


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_graph_may_break_at_it(folder):
    assert_compacts(torch.compile(folder.function, backend="eager"), torch.randn(9))


def test_it_exports_with_an_unbacked_size(folder):
    class Model(torch.nn.Module):
        def forward(self, x):
            return folder.function(x)

    program = torch.export.export(Model(), (torch.randn(9),))
    assert "u0" in map(str, program.range_constraints)
    assert_compacts(program.module(), torch.randn(9))


def test_a_derived_backward_and_torch_func(tmp_path):
    compact = open_compact(tmp_path, NO_BACKWARD, ("mod.py", '"places", "N"', '"x"')).function
    assert_compacts(compact, x := torch.randn(9))
    assert torch.equal(torch.func.jacrev(lambda x: compact(x)[0])(x), torch.eye(9)[x > 0])


def test_where_it_is_refused(folder, device, monkeypatch):
    x = torch.randn(2, 5, device=device)
    with pytest.raises(UsageError, match="under vmap, since values decide the size of K"):
        torch.vmap(folder.function)(x)
    with pytest.raises(UsageError, match="on meta tensors"):
        folder.function(x[0].to("meta"))
    folder.function(x[0])
    monkeypatch.setattr(counted, "is_capturing", lambda place: True)
    with pytest.raises(UsageError, match=r"in a CUDA graph's capture.* it waits for the GPU"):
        folder.function(x[0])


# fmt: off
WRONG_OPS = {
    "a count too small": ("forward", "cuda_kernel.py", "cumsum_(0)[-1]", "cumsum_(0)[-1] // 2", "out of bounds"),
    "a count too large": ("forward", "cuda_kernel.py", "cumsum_(0)[-1]", "cumsum_(0)[-1] + 1", "the formula gives"),
    "one value too few": ("forward", "cuda_kernel.py", "= t.sizes.N", "= max(t.sizes.N - 1, 0)", "the formula gives"),
    "a tie that is kept": ("forward", "op.cu", "> threshold", ">= threshold", "the formula gives"),
    "a result too early": ("forward", "cuda_kernel.py", "    t.found", "    t.kept\n    t.found", "before it called"),
    "no count": ("forward", "cuda_kernel.py", "    t.found", "    return\n    t.found", "without calling t.found"),
    "a count of floats": ("forward", "cuda_kernel.py", "(0)[-1]", "(0)[-1] / 1", "needs one integer"),
    "another axis": ("forward", "cuda_kernel.py", "found(K", "found(N", "got N, which is not"),
    "two lengths in the formula": ("forward", "cpu_kernel.py", "], places", "], places[1:]", "as places, whose shape"),
}
# fmt: on


@pytest.mark.parametrize("fault", WRONG_OPS)
def test_the_wrong_op_is_caught(fault, tmp_path):
    check, *edit, words = WRONG_OPS[fault]
    with pytest.raises(Failure, match=words):
        run_check(open_compact(tmp_path, edit), "emulator", check)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('shaped("N")', 'shaped("N K")', "the input x cannot have it"),
        ('shaped("N")', 'shaped("... N")', 'can have no "..."'),
        ('"threshold"', '"found"', "needs the name found"),
        ('"K", dtype=torch.int64', '"N"', "save a result that has it"),
    ],
)
def test_a_bad_declaration_is_named(old, new, words, tmp_path):
    with pytest.raises(FolderError, match=words):
        open_compact(tmp_path, ("mod.py", old, new))


def test_a_counting_op_may_draw_and_write(tmp_path):
    (path := tmp_path / "thin").mkdir()
    (path / "mod.py").write_text(
        "from opkit.core import Custom, counted, random_like, shaped, uniform\n"
        "_op = Custom(__file__, tensors={'x': shaped('N'), 'noise': shaped('N', values=uniform())},\n"
        "    outputs={'taken': shaped('K')}, mutates=['x'], axes={'K': counted()})\n"
        "def thin(x):\n    return _op(x, random_like(x))\n"
    )
    (path / "cpu_kernel.py").write_text("def forward(x, noise):\n    return x[noise < 0.5], x * (noise >= 0.5)\n")
    thin, x = open_folder(path), torch.arange(1.0, 101.0)
    taken = thin.function(x)
    assert 20 < len(taken) < 80 and torch.equal(taken, (x == 0).nonzero().flatten() + 1.0)
    for check in ("forward", "fake", "compiled", "memory"):
        run_check(thin, "reference", check)
