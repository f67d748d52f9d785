"""A package's prebuilt PTX, on a machine with no compiler."""

import json

import pytest
import torch

import opkit
from opkit.build import Target, build, toolchain, write_prebuilt
from opkit.cli import main
from opkit.core.discovery import open_folder
from opkit.core.folder.scaffold import new_op
from opkit.errors import ToolchainError

RUN_WITH_NO_COMPILER = """
    import os, sys
    import torch
    from opkit.backends.device import launch_counts
    from opkit.build import describe_toolchain, toolchain

    toolchain._wheels = toolchain._toolkits = list
    os.environ["PATH"] = ""
    assert all(tool.fix for tool in describe_toolchain() if tool.name in ("NVRTC", "nvcc", "ptxas"))

    sys.path.insert(0, sys.argv[1])
    import shipped

    for dtype in (torch.float32, torch.bfloat16):
        for op in (shipped.snake, shipped.unit_length):
            x, upstream = torch.randn(2, 33, 100).to(dtype)
            results, before = [], launch_counts.total()
            for leaf in (x.cuda().requires_grad_(), x.double().requires_grad_()):
                y = op(leaf)
                results.append([t.cpu().to(dtype) for t in (y, *torch.autograd.grad(y, leaf, upstream.to(y)))])
            assert launch_counts.total() >= before + 2
            torch.testing.assert_close(*results)
    print("ran")
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_it_runs_on_the_gpu(install, run_python, tmp_path):
    ops = install("shipped")
    assert main(["build", "shipped.snake", "shipped.unit_length", "--arch", "75", "--out", str(ops / "prebuilt")]) == 0
    assert "ran" in run_python(RUN_WITH_NO_COMPILER, ops.parents[1], OPKIT_CACHE_DIR=str(tmp_path / "empty cache"))


@pytest.mark.slow
def test_it_is_used_until_its_manifest_does_not_fit(install, tmp_path, monkeypatch):
    ops = install("fitting")
    units, target = [unit for unit in open_folder("fitting.snake").units() if unit.variant == "f32"], Target(arch=90)
    write_prebuilt(build(units, Target(arch=75)), ops / "prebuilt")
    monkeypatch.setenv("OPKIT_CACHE_DIR", str(tmp_path / "empty cache"))
    assert {(artifact.arch, artifact.fresh) for artifact in build(units, target)} == {("75", False)}

    manifest = ops / "prebuilt" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"kernel_abi": 0}))
    with monkeypatch.context() as hidden:
        for search in ("_wheels", "_toolkits"):
            hidden.setattr(toolchain, search, list)
        hidden.setenv("PATH", "")
        with pytest.raises(ToolchainError, match=r"(?s)kernel ABI 0.*cannot be rebuilt"):
            build(units, target)
    (rebuilt,) = build(units, target)
    assert (rebuilt.arch, rebuilt.fresh) == ("90", True)


def test_higher_orders_need_no_compiler(tmp_path, monkeypatch):
    folder, x = open_folder(new_op("shipped_op", tmp_path)), torch.tensor([0.5], requires_grad=True)
    with opkit.backend("emulator"):
        y = folder.function(x)
        for search in ("_wheels", "_toolkits"):
            monkeypatch.setattr(toolchain, search, list)
        monkeypatch.setenv("PATH", "")
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        (bend,) = torch.autograd.grad(slope, x)
    torch.testing.assert_close(bend, -2 * x.tanh() / x.cosh() ** 2)
