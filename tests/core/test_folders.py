"""Op folders as users make them, mistakes included."""

import importlib
import re
import shutil
import sys
import warnings

import pytest
import torch

import opkit
from opkit.core.discovery import BUILTIN_DIR, builtin_names, open_folder
from opkit.core.folder.scaffold import new_op
from opkit.core.folder.source import FILES
from opkit.errors import BuildError, FolderError, InputError, InputTypeError, UsageError


def test_loading_again_picks_up_edits(folder, edit, device):
    x = torch.tensor([50.0], device=device)
    assert opkit.load(folder)(x).item() == 1
    for factor in "23":  # the same size and, most likely, the same second
        before = "" if factor == "2" else "2 * "
        edit(folder / "op.cu", f"return {before}limit *", f"return {factor} * limit *")
        edit(folder / "cpu_kernel.py", f"return {before}limit *", f"return {factor} * limit *")
        assert opkit.load(folder)(x).item() == int(factor)


def test_a_variant_built_after_an_edit_warns(folder, edit):
    op = open_folder(folder).op
    edit(folder / "op.cu", "return limit *", "return 2 * limit *")
    with pytest.warns(RuntimeWarning, match="op.cu has changed since softclip was loaded"):
        op.planner.units()
    with warnings.catch_warnings(action="error"):
        assert open_folder(folder).units()


def test_load_says_where_it_looked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=f"no op folder at {tmp_path}/gelu: .*the built-in op is opkit.gelu"):
        opkit.load("gelu")


def test_loading_again_picks_up_a_new_signature(folder, edit):
    opkit.load(folder)
    edit(folder / "mod.py", "100.0)}", '100.0), "shift": reals()}')
    edit(folder / "mod.py", "_op(x, limit)", "_op(x, limit, 5.0)")
    edit(folder / "cpu_kernel.py", "limit: float", "limit: float, shift: float")
    edit(folder / "cpu_kernel.py", "return limit *", "return shift + limit *")
    assert torch.func.vmap(opkit.load(folder))(torch.zeros(1)).item() == 5


def test_a_folder_as_windows_saves_it(tmp_path, device):
    folder = new_op("softclip", tmp_path / "mes opérations (v2)")
    for name in FILES:
        text = ("// " if name == "op.cu" else "# ") + "größe ≈ 1\n" + (folder / name).read_text()
        (folder / name).write_text(text, "utf-8-sig", newline="\r\n")
    assert opkit.load(folder)(torch.tensor([50.0], device=device), 2.0).item() == 2


def test_a_built_in_folder_works_elsewhere(tmp_path, device):
    copy = opkit.load(shutil.copytree(BUILTIN_DIR / "bias_gelu", tmp_path / "bias_gelu"))
    x = torch.randn(3, device=device)
    assert torch.equal(copy(x, x), opkit.bias_gelu(x, x))


def test_ops_of_one_name_do_not_clash(tmp_path, edit, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    folders = [new_op("gelu", tmp_path / place) for place in ("first_package", "second_package", "loose-1", "loose-2")]
    for factor, folder in enumerate(folders):
        edit(folder / "cpu_kernel.py", "return limit *", f"return {factor} * limit *")
    for package in ("first_package", "second_package"):
        (tmp_path / package / "__init__.py").touch()
    importlib.invalidate_caches()
    functions = [importlib.import_module("first_package.gelu.mod").gelu, *map(opkit.load, folders[1:])]
    x = torch.tensor([50.0])
    assert [torch.func.vmap(function)(x).item() for function in functions] == [0, 1, 2, 3]
    assert torch.ops.second_package.gelu(x, 1.0).item() == 1
    assert opkit.gelu(x).item() == 50


@pytest.mark.parametrize("name", ["mod.py", "cpu_kernel.py"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(FolderError, match=f"lacks {name}"):
        opkit.load(folder)


@pytest.mark.parametrize(
    ("file", "old", "new", "error", "message"),
    [
        ("op.cu", "softclip_backward", "my_op_backward", FolderError, r"op.cu:\d+ still holds .* placeholder"),
        ("op.cu", "1 - t * t;", "1 - t * t", BuildError, r"op.cu:\d+"),
        ("cuda_kernel.py", "softclip_forward", "softclip_foward", BuildError, r"(?s)cuda_kernel.py:2.*softclip_foward"),
        ("cuda_kernel.py", "BACKWARD", "BACK", FolderError, "cuda_kernel.py does not define BACKWARD"),
        ("cuda_kernel.py", '"softclip"', '"../x"', FolderError, "cuda_kernel.py:1: PTX must be a C identifier"),
        ("cpu_kernel.py", "def forward", "def value", FolderError, "does not define forward"),
        ("cpu_kernel.py", "def forward(x: Tensor, limit: float)", "def forward(x)", FolderError, r":5: .*\(x, limit\)"),
        ("cpu_kernel.py", "import torch\n", "import torch(\n", FolderError, "cpu_kernel.py:1: SyntaxError"),
        ("mod.py", "import torch\n", "1 / 0\n", FolderError, "mod.py:1: ZeroDivisionError"),
        ("mod.py", "def softclip", "def clip", FolderError, r"public function, softclip\(\)"),
        ("mod.py", "reals(0.01, 100.0)", "reals(2, 1)", FolderError, "limit holds no valid value"),
    ],
)
def test_a_mistake_gets_one_clear_error(folder, edit, file, old, new, error, message):
    edit(folder / file, old, new)
    with pytest.raises(error, match=message), opkit.backend("emulator"):
        opkit.load(folder)(torch.ones(1))


@pytest.mark.parametrize("name", ["2x", "a-b", "class", "", "größe", "_hidden", "my_op", "torch", "test_it", "../up"])
def test_new_refuses_a_bad_name(tmp_path, name):
    with pytest.raises(UsageError, match=re.escape(repr(name))):
        new_op(name, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["my_op_v2", "dummy_op", "tanh", "limit", "Op"])
def test_awkward_names_work(tmp_path, name):
    with opkit.backend("emulator"):
        assert opkit.load(new_op(name, tmp_path))(torch.tensor([50.0])).item() == 1


def test_new_never_overwrites(folder):
    (folder / "op.cu").write_text("mine")
    with pytest.raises(UsageError, match="taken"):
        new_op(folder.name, folder.parent)
    assert (folder / "op.cu").read_text() == "mine"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: opkit.mul(x, x[:2]), InputError, r"mul: .*input \(3,\), other \(2,\)"),
        (lambda x: opkit.mul(x, x.to("meta")), InputError, "other is on meta"),
        (lambda x: opkit.gelu(x.int()), InputTypeError, "gelu: input .* torch.int32"),
        (lambda x: opkit.gelu(x.cfloat()), InputTypeError, "complex64"),
        (lambda x: opkit.gelu([1.0]), InputTypeError, "input must be a tensor, not list"),
        (lambda x: opkit.mul(1.0, 2.0), InputTypeError, "input must be a tensor, not float"),
        (lambda x: opkit.gelu(x, "fast"), InputError, "approximate='fast' is not one of 'none', 'tanh'"),
        (lambda x: opkit.leaky_relu(x, "a"), InputTypeError, "negative_slope must be a number"),
        (lambda x: opkit.leaky_relu(x, 1e300), InputError, "negative_slope=1e\\+300 is out of range"),
        (lambda x: opkit.leaky_relu(x, inplace=True), InputError, "inplace=True is not supported"),
        (lambda x: opkit.load(BUILTIN_DIR / "_template")(x, 0.0), InputError, r"limit=0.0 is out of range"),
    ],
)
def test_a_bad_argument_is_named(call, error, message, device):
    with pytest.raises(error, match=message):
        call(torch.ones(3, device=device))


def test_unknown_names():
    with pytest.raises(UsageError, match="'auto', 'reference', 'emulator'"), opkit.backend("cuda"):
        pass
    with pytest.raises(UsageError, match="did you mean gelu"):
        open_folder("gleu")
    assert not hasattr(opkit, "gleu") and set(builtin_names()) <= set(dir(opkit))


def test_import_is_light_and_the_environment_picks_the_backend(run_python):
    code = """
        import sys, opkit
        assert "torch" not in sys.modules
        import torch
        opkit.register_all()
        opkit.gelu(torch.ones(1, requires_grad=True)).backward()
        heavy = {"cupy", "pytest", "hypothesis", "torch._dynamo", "sympy"} & set(sys.modules)
        assert not heavy and not torch.cuda.is_initialized(), heavy
        print(sys.modules["opkit.backends.device"].launch_counts["emulator", "gelu"])
    """
    assert run_python(code, OPKIT_BACKEND="emulator").strip() == "2"


@pytest.mark.parametrize(
    ("installed", "message"),
    [
        ([], "not installed. Fix: pip install cupy-cuda13x"),
        (["cupy-cuda12x"], "does not match .* pip uninstall -y cupy-cuda12x && pip install cupy-cuda13x"),
        (["cupy-cuda12x", "cupy-cuda13x"], "installed over each other"),
    ],
)
def test_a_cupy_that_does_not_fit_names_the_fix(monkeypatch, installed, message):
    cuda = importlib.import_module("opkit.backends.cuda")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(cuda, "_is_installed", installed.__contains__)
    with pytest.raises(BuildError, match=message):
        cuda.CudaDevice(0)


def test_a_torch_whose_private_names_moved_is_refused(monkeypatch):
    monkeypatch.delattr(torch._C, "_are_functorch_transforms_active")
    monkeypatch.delitem(sys.modules, "opkit.backends.torch_private")
    with pytest.raises(opkit.OpkitError, match=r"does not support torch .* torch._C._are_functorch_transforms_active"):
        importlib.import_module("opkit.backends.torch_private")
