"""Folders that opkit writes or completes: `opkit generate`, `opkit new --from`, and checking a fused function."""

import ast
import codecs
import inspect
import runpy
import tempfile
from pathlib import Path

import pytest
import torch

import opkit
from opkit.build import Target, build, write_prebuilt
from opkit.build.sources import Reader, substituted
from opkit.cli import main
from opkit.core.discovery import open_folder
from opkit.core.folder.scaffold import new_op
from opkit.core.graph import wrapping
from opkit.errors import InputError
from opkit.testing import check
from opkit.testing.mutation_jobs import own_sources

FUNCTIONS = '''
import math

import torch
import torch.nn.functional as F

import opkit

SCALE = 3.0


@opkit.fuse
def snake(x: torch.Tensor, alpha=1.0):
    """A "periodic" activation"""
    # its own words
    return x + torch.sin(alpha * x) ** 2 / alpha


def geglu(gain: float, x, /, gate, *, approximate="tanh", limit=math.inf):
    return (gain * x * F.gelu(gate, approximate=approximate) / math.pi).clamp(max=limit)


def scaled(x, row):
    return SCALE * x.sin() * row, x.exp()


def moments(x, weight, eps=1e-5):
    y = x * weight
    return y.mean(-1), y.var(-1, keepdim=True), y / (y.norm(dim=-1, keepdim=True) + eps)


def total(x): return (x * x).sum(-1)


alone = lambda x: (x.cos(),)


def branches(x):
    return x if x > 0 else -x
'''


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("maths.py").write_text(FUNCTIONS)
    return lambda *arguments: (main([str(each) for each in arguments]), "".join(capsys.readouterr()))


def only_forward(parent, kind="elementwise", text=None):
    folder = new_op("bare", parent, kind)
    (folder / "op.cu").unlink()
    (folder / "cuda_kernel.py").unlink()
    path = folder / "cpu_kernel.py"
    path.write_bytes(text or path.read_bytes().partition(b"\ndef derivative")[0].partition(b"\ndef backward")[0])
    return folder


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def with_gradients(function, *arguments):
    results = function(*arguments)
    outputs = results if isinstance(results, tuple) else (results,)
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    return results, torch.autograd.grad(sum(each.sin().sum() for each in outputs), tensors)


def sample(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()


@pytest.mark.parametrize("kind", ["elementwise", "rowwise"])
def test_generate_writes_what_ran_before(kind, command, tmp_path):
    folder = only_forward(tmp_path, kind)
    before, x = open_folder(folder), sample(3, 5)
    expected = with_gradients(before.function, x)
    hashes = [Reader().snapshot(unit).content_hash() for unit in before.units()]
    status, said = command("generate", folder)
    assert status == 0 and all(name in said for name in ("cpu_kernel.py", "cuda_kernel.py", "op.cu"))
    after, written = open_folder(folder), files(folder)
    assert not after.op.source.generated and not after.op.source.missing
    assert [Reader().snapshot(unit).content_hash() for unit in after.units()] == hashes  # so prebuilt PTX still fits
    torch.testing.assert_close(with_gradients(after.function, x), expected, rtol=0, atol=0)
    assert command("generate", folder) == (0, f"Nothing is missing from {folder}.\n") and files(folder) == written


@pytest.mark.parametrize(
    ("start", "newline"),
    [
        (codecs.BOM_UTF8 + "# é\r\n".encode(), b"\r\n"),
        (b"# coding: latin-1\n# \xe9\n", b"\n"),
        (b'"""Words."""\nfrom __future__ import annotations\n', b"\n"),
    ],
)
def test_generate_keeps_the_files_bytes(start, newline, command, tmp_path):
    text = start + b"def forward(x, limit):" + newline + b"    return (x * limit).sin()"
    path = only_forward(tmp_path, text=text) / "cpu_kernel.py"
    path.chmod(0o640)
    assert command("generate", path.parent)[0] == 0
    data = path.read_bytes()
    added = iter(data.removeprefix(codecs.BOM_UTF8).splitlines())
    assert all(line in added for line in text.removeprefix(codecs.BOM_UTF8).splitlines())
    assert data.startswith(codecs.BOM_UTF8) == text.startswith(codecs.BOM_UTF8) and path.stat().st_mode & 0o777 == 0o640
    assert data.count(b"\n") == data.count(newline) and (b"\r" in data) == (b"\r" in text)
    assert torch.autograd.gradcheck(opkit.load(path.parent), (sample(3), 2.0))


def test_a_failed_generate_changes_nothing(command, tmp_path):
    rows = only_forward(tmp_path / "a", "rowwise")
    (rows / "cuda_kernel.py").write_text('PTX = "bare"\nFORWARD = "f"\nBACKWARD = "b"\nREDUCTIONS = 7, 7\n')
    clash = only_forward(tmp_path / "b", text=b"Tensor = 1\ndef forward(x, limit):\n    return x.sin()\n")
    custom = only_forward(tmp_path / "c", "custom")
    for folder, words in ((rows, "cuda_kernel.py:4"), (clash, "own Tensor"), (custom, "cannot write a custom op's")):
        before = files(folder)
        status, said = command("generate", folder)
        assert status == 1 and words in said and files(folder) == before


def test_long_lines_are_wrapped():
    names = [f"a_long_name_{i}" for i in range(20)]
    condition = " and ".join(f'{name} == "a, b + c"' for name in names)
    text = (
        f"def f({', '.join(f'{name}: Tensor' for name in names)}) -> tuple[{', '.join(['Tensor'] * 20)}]:\n"
        f"    if {condition}:\n"
        f"        value = g({' * '.join(names)}) - {' + '.join(names)}\n    return {', '.join(names)}\n"
    )
    assert ast.dump(ast.parse(wrapping.python(text))) == ast.dump(ast.parse(text))
    line = f"    return opkit::partials({', '.join(f'{name} * T(1e-05)' for name in names)});"
    assert wrapping.cxx(line).split() == line.split()
    assert max(map(len, (wrapping.python(text) + wrapping.cxx(line)).splitlines())) <= 120


def test_a_generated_kernel_can_be_shipped_and_mutated(tmp_path):
    folder = only_forward(tmp_path)
    unit, path = open_folder(folder).units()[0], str(folder / "op.cu")
    write_prebuilt(build([unit], Target()), folder / "prebuilt")
    assert "op.cu" not in files(folder) and own_sources(folder, print) == {path: unit.text}
    original = Reader().snapshot(unit).content_hash()
    assert original in (folder / "prebuilt/manifest.json").read_text()
    with substituted(path, unit.text.replace("tanh", "sinh").encode()):
        assert Reader().snapshot(unit).content_hash() != original


@pytest.mark.parametrize(
    ("name", "arguments", "kept"),
    [
        ("snake", (sample(3, 5), 0.7), "    # its own words\n    return x + torch.sin(alpha * x) ** 2 / alpha\n"),
        ("geglu", (2.0, sample(3, 5), sample(5)), "import torch.nn.functional as F"),
        ("scaled", (sample(3, 5), sample(3, 5)), "3.0"),
        ("moments", (sample(3, 5), sample(5)), "y = x * weight"),
        ("total", (sample(3, 5),), "(x * x).sum(-1)"),
        ("alone", (sample(4),), "cos"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isalpha() else "",
)
def test_a_folder_from_a_function(name, arguments, kept, command):
    assert command("new", "made", "--from", f"maths.py:{name}")[0] == 0
    plain, folder = inspect.unwrap(runpy.run_path("maths.py")[name]), open_folder("made")
    assert len(files(folder.path)) == 4 and not folder.op.source.generated
    assert kept in Path("made/cpu_kernel.py").read_text()
    ours, theirs = (inspect.signature(each).parameters.values() for each in (folder.function, plain))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]
    torch.testing.assert_close(with_gradients(folder.function, *arguments), with_gradients(plain, *arguments))
    if name == "geglu":
        with pytest.raises(InputError, match="made for approximate='tanh'"):
            folder.function(*arguments, approximate="none")


@pytest.mark.parametrize(
    ("name", "place", "status", "words"),
    [
        ("made", "maths.py", 2, "FILE.py:FUNCTION"),
        ("made", "absent.py:f", 2, "there is no file"),
        ("made", "maths.py:absent", 2, "does not define absent"),
        ("made", "maths.py:SCALE", 2, "must be a function, not float"),
        ("made", "maths.py:branches", 1, "maths.py:39: it branches"),
        ("made", "broken.py:f", 1, "broken.py:1: ZeroDivisionError"),
        ("reals", "maths.py:snake", 2, "is taken"),
    ],
)
def test_a_function_that_makes_no_folder(name, place, status, words, command):
    Path("broken.py").write_text("1 / 0")
    found, said = command("new", name, "--from", place)
    assert found == status and words in said and not Path(name).exists()


def test_checking_a_fused_function_with_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    fused = opkit.fuse(eval("lambda x, gain=2.0: gain * x.tanh()"))
    fused(torch.ones(2), torch.ones(2))
    report = check(fused, backends=["reference"], select="derivative", jobs=1)
    assert [(op.name, [each.status for each in op.results]) for op in report.ops] == [
        ("fused", ["passed"]),
        ("fused_2", ["passed"]),
    ]
    assert not list(tmp_path.glob("opkit-fused-*"))
