"""On a torch whose private names have moved, opkit says so and gives no gradient."""

import ast
import json
import re
import sys
from pathlib import Path

import pytest
import torch

import opkit
from opkit.backends import torch_private
from opkit.errors import OpkitError

PACKAGE = Path(opkit.__file__).parent
PRIVATE = Path(torch_private.__file__)

# Those that no top-level line spells out.
OTHER_NAMES = [
    "utils._python_dispatch.TorchDispatchMode",
    "_C.DispatchKeySet",
    "_C.DispatchKey.AutogradCUDA",
    "_ops.OpOverload._schema",
    *(["compiler._is_exporting_flag"] if torch.__version__ < "2.13" else []),
    *(f"nn.Module.{name}" for name in (*torch_private._HOOK_TABLES, "_parameters", "_modules")),
]


@pytest.mark.slow
def test_each_moved_name_is_refused(run_python):
    names = [*re.findall(r'^(?:\w+ = )?private\("([\w.]+)"\)', PRIVATE.read_text(), re.M), *OTHER_NAMES]
    assert "autograd.forward_ad._current_level" in names
    printed = run_python(Path(__file__).with_name("moved_names.py").read_text(), "", *names)
    assert "Traceback" not in printed, printed
    outcomes = {name: both for name, *both in map(json.loads, printed.splitlines())}
    assert outcomes.pop("") == ["right", "right"]  # with nothing removed
    assert list(outcomes) == names
    for name, both in outcomes.items():
        refusal = f"OpkitError: opkit does not support torch {torch.__version__}, which has no torch.{name}"
        assert all(outcome.startswith(refusal) for outcome in both), (name, both)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        "_inductor.decomposition.decompositions",
        "_inductor.decomposition.fast_random_decomps",
        "fx.experimental.proxy_tensor.disable_proxy_modes_tracing",
    ],
)
def test_a_moved_name_of_the_compiler_is_refused(path, monkeypatch):
    torch_private.add_inductor_decompositions({})
    monkeypatch.delattr(f"torch.{path}")
    with pytest.raises(OpkitError, match=f"has no torch.{path}"):
        torch_private.add_inductor_decompositions({})


def test_a_moved_module_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._inductor.decomposition", None)
    with pytest.raises(OpkitError, match=r"has no torch\._inductor\.decomposition;"):
        torch_private.add_inductor_decompositions({})


def test_a_moved_stream_getter_is_refused(monkeypatch):
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
    with pytest.raises(OpkitError, match="_cuda_getCurrentRawStream"):
        torch_private.raw_stream_getter()


def private_names(source):
    """What the source imports from torch, or reaches through such an import, that has a private part."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    names = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            first, _, rest = ast.unparse(node).partition(".")
            names.add(f"{imported.get(first, first)}.{rest}")
    return {name for name in names if re.match(r"torch(\.\w+)*\._[A-Za-z]", name)}


def test_private_names_are_used_in_one_module():
    planted = "import torch\nfrom torch import autograd as a, _VF\ntorch.__version__, a.forward_ad._current_level"
    assert private_names(planted) == {"torch._VF", "torch.autograd.forward_ad._current_level"}
    allowed = {
        "torch.utils._python_dispatch.TorchDispatchMode",  # where torch's own manual imports it from
        "torch.cuda._sleep",  # only delays a stream, in a check
    }
    found = {
        str(file.relative_to(PACKAGE)): names
        for file in PACKAGE.rglob("*.py")
        if file != PRIVATE and "torch" in (source := file.read_text()) and (names := private_names(source) - allowed)
    }
    assert not found, "use these through opkit/backends/torch_private.py"
