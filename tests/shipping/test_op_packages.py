"""Ops of installed packages. Each test names its packages anew, because torch keeps their operators."""

import importlib
import sys

import pytest
import torch

import opkit
from opkit.cli import main
from opkit.core.discovery import BUILTIN_DIR, open_folder
from opkit.core.folder.scaffold import new_op
from opkit.errors import FolderError, UsageError

X = torch.tensor([-1.0, 0.5, 2.0])
SNAKE = X + X.sin() ** 2


def test_list_shows_them_under_their_full_names(install, capsys):
    install("listed")
    assert main(["list"]) == 0
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines() if line.startswith("listed.")]
    assert rows == [["listed.snake", "elementwise"], ["listed.unit_length", "rowwise"]]


def test_a_name_gives_the_function_that_an_import_gives(install):
    install("named")
    assert open_folder("snake").function is open_folder("named.snake").function is sys.modules["named"].snake
    with pytest.raises(UsageError, match=r"did you mean named\.snake"):
        open_folder("named.snale")


def test_register_all_defines_them(install):
    install("registered")
    opkit.register_all()
    torch.testing.assert_close(torch.ops.registered.snake(X, 1.0), SNAKE)


def test_packages_may_share_a_name(install, edit, capsys, device):
    install("first")
    ops = install("second")
    edit(ops / "snake/cpu_kernel.py", "return x + ", "return x - ")
    edit(ops / "snake/op.cu", "return x + ", "return x - ")
    x = X.to(device)
    torch.testing.assert_close(open_folder("first.snake").function(x), x + x.sin() ** 2)
    torch.testing.assert_close(open_folder("second.snake").function(x), x - x.sin() ** 2)
    for command in ("build", "check", "bench"):
        assert main([command, "snake"]) == 2
        assert "'snake' is ambiguous: write first.snake or second.snake" in capsys.readouterr().err


def test_a_package_takes_no_name_from_a_built_in_op_or_a_folder(install, tmp_path, monkeypatch):
    new_op("relu", install("rival"))
    opkit.register_all()
    assert open_folder("relu").path == open_folder("opkit.relu").path == BUILTIN_DIR / "relu"
    assert torch.equal(torch.ops.opkit.relu(X), X.relu())
    torch.testing.assert_close(torch.ops.rival.relu(X, 1.0), X.tanh())
    monkeypatch.chdir(tmp_path)
    assert new_op("snake", tmp_path) == open_folder("snake").path


@pytest.mark.parametrize(
    ("name", "entry_point", "start", "complaint"),
    [
        ("absent", "x = no_such_package.ops", "", "there is no package no_such_package"),
        ("misspelt", "x = misspelt.opz", "", "opz/__init__.py does not exist"),
        ("empty", "x = empty", "", "holds no op folder"),
        ("attribute", "x = attribute.ops:snake", "", "must be the package that holds the op folders"),
        ("damaged", "no equals sign", "", "entry point of damaged cannot be read"),
        ("raising", None, "import no_such_module", "__init__.py:1: ModuleNotFoundError"),
        ("exiting", None, "raise SystemExit(3)", "__init__.py:1: SystemExit"),
    ],
)
def test_a_broken_package_is_reported_and_harms_no_other(install, capsys, name, entry_point, start, complaint):
    (install(name, entry_point).parent / "__init__.py").write_text(start)
    sound = f"with_{name}"
    install(sound)
    with pytest.warns(RuntimeWarning, match=complaint):
        opkit.register_all()
    torch.testing.assert_close(getattr(torch.ops, sound).snake(X, 1.0), SNAKE)
    assert main(["list"]) == 1
    shown = capsys.readouterr()
    assert complaint in shown.err and f"{sound}.snake" in shown.out and "gelu" in shown.out
    with pytest.raises(UsageError if entry_point else FolderError, match=complaint):
        open_folder(f"{name}.snake")


def test_looking_for_a_name_runs_no_package(install):
    install("bystander")
    with pytest.raises(UsageError):
        open_folder("gelo")
    assert "bystander" not in sys.modules


def test_a_folder_with_relative_imports_opens_by_path(install, edit):
    """As a check's worker opens it, before anything has imported the package that imports it."""
    folder = install("relative") / "snake"
    (folder / "defaults.py").write_text("FREQUENCY = 1.0\n")
    edit(folder / "mod.py", "\n_op = ", "from .defaults import FREQUENCY\n_op = ")
    torch.testing.assert_close(opkit.load(folder)(X), SNAKE)
    torch.testing.assert_close(importlib.import_module("relative").snake(X), SNAKE)
