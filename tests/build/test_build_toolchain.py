"""Finding tools, and choosing code that the GPU and its driver will load."""

import sys
from dataclasses import replace

import pytest

from opkit.build import Target, build, build_host_runtime, describe_toolchain, find_ptxas, toolchain
from opkit.build.ptx import driver_needed
from opkit.build.target import choose_code
from opkit.errors import BuildError, ToolchainError

CUDA, KNOWN = (12, 6), (75, 80, 86, 90)


@pytest.mark.parametrize(
    ("fields", "arch", "driver", "expected"),
    [
        ({}, None, None, ("75", ".ptx")),
        ({"min_arch": 80}, None, None, ("80", ".ptx")),
        ({}, 86, (12, 6), ("86", ".ptx")),
        ({"exact_arch": "90a"}, 80, None, ("90a", ".ptx")),
        ({}, 120, (13, 0), ("90", ".ptx")),
        ({}, 90, (12, 2), ("90", ".cubin")),
        ({}, 89, (12, 2), ("86", ".cubin")),
    ],
)
def test_choice_of_code(make_unit, fields, arch, driver, expected):
    assert choose_code(make_unit(**fields), Target("nvrtc", arch, driver), CUDA, KNOWN) == expected


@pytest.mark.parametrize(
    ("fields", "arch", "driver", "message"),
    [
        ({"min_arch": 80}, 75, None, "needs compute_80 or later"),
        ({"min_arch": 70}, 70, None, "oldest target is compute_75"),
        ({"exact_arch": "100a"}, 100, None, "newer than nvrtc 12.6"),
        ({"min_arch": 100}, 120, None, "newer than nvrtc 12.6"),
        ({}, 120, (12, 2), "newer than nvrtc 12.6"),
        ({}, 80, (11, 8), "Update the NVIDIA driver"),
        ({}, None, (12, 2), "Update the NVIDIA driver"),
    ],
)
def test_no_code_fits(make_unit, fields, arch, driver, message):
    with pytest.raises(BuildError, match=message):
        choose_code(make_unit(**fields), Target("nvrtc", arch, driver), CUDA, KNOWN)


def test_driver_for_each_ptx_version():
    assert [driver_needed(each) for each in [(7, 8), (8, 5), (8, 7), (9, 0)]] == [(11, 8), (12, 5), (12, 8), (13, 0)]


@pytest.mark.parametrize("any_target", ["nvrtc", "nvcc"], indirect=True)
def test_older_driver_gets_a_checked_cubin(make_unit, any_target, monkeypatch):
    compiler = toolchain.find_compiler(any_target.compiler)
    major = compiler.cuda[0]
    monkeypatch.setattr("opkit.build.plan.find_compiler", lambda *_: replace(compiler, cuda=(major, 9)))
    target = replace(any_target, arch=90, driver=(major, 0))
    (artifact,) = build([make_unit()], target)
    assert (artifact.path.suffix, artifact.path.read_bytes()[:4]) == (".cubin", b"\x7fELF")
    with pytest.raises(BuildError, match="no kernel named other"):
        build([make_unit(symbol="other")], target)


def test_exact_arch_reaches_the_compiler(make_unit, nvrtc):
    (artifact,) = build([make_unit(exact_arch="90a")], nvrtc)
    assert artifact.arch == "90a"
    assert ".target sm_90a" in artifact.path.read_text()


def test_description_has_versions_or_fixes(nvrtc, remove_tools):
    tools = {tool.name: tool for tool in describe_toolchain()}
    assert list(tools) == ["NVRTC", "nvcc", "ptxas", "ninja", "g++"]
    assert tools["NVRTC"].version.count(".") == 2
    assert "libnvrtc" in tools["NVRTC"].path
    remove_tools()
    assert all(tool.path is None and "Install it" in tool.fix for tool in describe_toolchain())
    assert find_ptxas() is None


@pytest.mark.parametrize(
    ("compiler", "fix"), [("nvrtc", "cuda-toolkit"), ("nvcc", "CUDA_HOME"), ("host", "cuda-toolkit")]
)
def test_missing_compiler_is_reported_once(make_unit, remove_tools, compiler, fix):
    remove_tools()
    with pytest.raises(ToolchainError) as caught:
        build([make_unit(variant="a"), make_unit(variant="b")], Target(compiler))
    assert str(caught.value).count(fix) == 1


def test_the_emulator_names_its_missing_compiler(remove_tools):
    remove_tools()
    with pytest.raises(ToolchainError, match=r"needs g\+\+.*apt install"):
        build_host_runtime(Target("host"))


def test_missing_or_broken_ninja(make_unit, nvrtc, remove_tools, tmp_path, monkeypatch):
    compiler = toolchain.find_compiler("nvrtc")
    monkeypatch.setattr("opkit.build.plan.find_compiler", lambda *_: compiler)
    remove_tools()
    with pytest.raises(ToolchainError, match="pip install ninja"):
        build([make_unit()], nvrtc)
    (tmp_path / "ninja").write_text("#!/bin/sh\necho out of order\nexit 1\n")
    (tmp_path / "ninja").chmod(0o755)
    with pytest.raises(ToolchainError, match="out of order"):
        build([make_unit()], nvrtc)


def test_nvrtc_follows_torch_unless_the_driver_is_too_old(remove_tools, tmp_path, monkeypatch):
    remove_tools()
    for torch_cuda, driver, expected in [("12.8", None, 12), ("13.0", None, 13), ("13.0", (12, 8), 12)]:
        site = tmp_path / f"site-{torch_cuda}-{expected}"
        files = ["cuda_nvrtc/lib/libnvrtc.so.12", "cuda_runtime/include/cuda_fp16.h"]
        files += ["cu13/lib/libnvrtc.so.13", "cu13/include/cuda_fp16.h", "../torch/version.py"]
        for file in files:
            (site / "nvidia" / file).parent.mkdir(parents=True, exist_ok=True)
            (site / "nvidia" / file).touch()
        (site / "torch/version.py").write_text(f"debug = False\ncuda: Optional[str] = '{torch_cuda}'\n")
        monkeypatch.setattr(sys, "path", [str(site), *sys.path])
        monkeypatch.setattr(toolchain, "_ask", lambda path, _: f"compute_75 release {path.suffix[1:]}.0")
        compiler = toolchain.find_compiler("nvrtc", driver)
        assert compiler.cuda[0] == expected
        assert compiler.include_dirs[0] == site / "nvidia" / ("cuda_runtime" if expected == 12 else "cu13") / "include"


def test_the_fix_for_ptxas_beside_cuda_12_leaves_torch_its_nvrtc(remove_tools, monkeypatch):
    remove_tools()
    monkeypatch.setattr(toolchain, "_torch_cuda", lambda: (12, 6))
    with pytest.raises(ToolchainError, match=r'pip install "nvidia-cuda-nvcc-cu12==12\.6\.\*"'):
        toolchain.require_ptxas()
