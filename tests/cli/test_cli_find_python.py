"""How `make` chooses its Python. Shell scripts stand in for interpreters, so nothing is installed."""

import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "find_python.py"


@pytest.fixture
def finder(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("find_python", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setattr(module, "VENV", tmp_path / ".venv")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PYTHON", "chosen")
    return module


def fake_python(path, lacking):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho {lacking}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("lacking", "expected"),
    [
        (["", "", ""], "chosen"),
        (["torch", "", ""], "python3"),
        (["torch", "torch", ""], ".venv/bin/python"),
        (["torch", "torch", "pytest"], "chosen made .venv"),
        (["Python 3.11 or later", "torch", "pytest"], "python3 made .venv"),
    ],
)
def test_the_first_python_that_has_everything_is_used(finder, tmp_path, monkeypatch, lacking, expected):
    monkeypatch.setattr(finder, "set_up_venv", lambda base, purpose: f"{base} made .venv")
    for name, missing in zip(["chosen", "python3", ".venv/bin/python"], lacking, strict=True):
        fake_python(tmp_path / name, missing)
    assert finder.find_python("test") == str(tmp_path / expected)


def test_a_misspelt_python_is_an_error(finder):
    with pytest.raises(SystemExit, match="PYTHON=chosen is not a program"):
        finder.find_python("test")


def test_a_missing_host_compiler_is_named(finder, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(SystemExit, match="apt install g"):
        finder.require_host_compiler("test")


def test_it_knows_this_python(finder):
    assert "pytest" not in finder.ask(sys.executable, "test", "--lacking")
    assert finder.torch_cuda_major() == (torch.version.cuda.split(".")[0] if torch.version.cuda else None)


@pytest.mark.parametrize(
    ("gpu", "cpu_build", "cuda", "expected"),
    [
        (True, True, "13", ["torch==2.13.0", ".[test,cuda13]"]),
        (False, True, "", ["torch==2.13.0+cpu", ".[test,compiler]"]),
        (False, False, "12", ["torch==2.13.0+cpu", "torch==2.13.0", ".[test,cuda12]"]),
    ],
)
def test_what_is_installed(finder, monkeypatch, gpu, cpu_build, cuda, expected):
    for program in ("python", "pip"):
        fake_python(finder.VENV / "bin" / program, "")
    answers, asked_for = iter(["torch 2.7 or later", cuda, ""]), []
    monkeypatch.setattr(finder, "has_gpu", lambda: gpu)
    monkeypatch.setattr(finder, "ask", lambda *arguments: next(answers))
    monkeypatch.setattr(finder, "pip_install", lambda *arguments, **_: asked_for.append(arguments[-1]) or cpu_build)
    assert finder.set_up_venv("python3", "demo") == str(finder.VENV / "bin" / "python")
    assert asked_for == expected


@pytest.mark.parametrize(("version", "lacking"), [("2.7.1+cpu", []), ("2.6.0", ["torch 2.7 or later"])])
def test_the_oldest_torch_and_cuda_12_wheels_are_enough(finder, monkeypatch, version, lacking):
    installed = ("torch", "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvcc-cu12", "nvidia-cuda-cccl-cu12")
    monkeypatch.setattr(finder, "is_installed", installed.__contains__)
    monkeypatch.setattr(finder, "metadata", SimpleNamespace(version=lambda name: version))
    monkeypatch.setattr(finder, "util", SimpleNamespace(find_spec=lambda name: True))
    monkeypatch.setattr(finder, "torch_cuda_major", lambda: None)
    monkeypatch.setattr(finder, "has_gpu", lambda: False)
    assert finder.lacking_here("dev") == lacking
