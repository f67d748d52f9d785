"""A built-in op is a folder like any other: it imports only what is public, and a copy of it runs its own code."""

import ast
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from opkit._moved import MOVED
from opkit.core.discovery import BUILTIN_DIR, builtin_names, open_folder
from opkit.testing.checks import inputs_for
from opkit.testing.draw import Wish
from opkit.testing.trial import Trial

MANUAL = " ".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
PUBLIC = r"opkit(\.errors|\.core(\.custom|\.rowwise\.workloads)?|\.kernels\.[\w.]+|\.ops\.\w+\.cpu_kernel)?"


def imports_from_opkit(folder):
    """Each as its module and its name. A module that is imported whole has no name."""
    for file in folder.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((alias.name, None) for alias in node.names if alias.name.startswith("opkit"))
            elif isinstance(node, ast.ImportFrom) and not node.level and node.module.startswith("opkit"):
                for alias in node.names:
                    is_module = node.module != "opkit" and f"{node.module}.{alias.name}" in sys.modules
                    yield (f"{node.module}.{alias.name}", None) if is_module else (node.module, alias.name)


@pytest.mark.parametrize("name", builtin_names())
def test_it_imports_only_what_is_public_and_documented(name):
    open_folder(name)
    for module, imported in imports_from_opkit(BUILTIN_DIR / name):
        assert re.fullmatch(PUBLIC, module) and not module.startswith(f"opkit.ops.{name}."), module
        if imported or not module.endswith("cpu_kernel"):
            assert re.search(rf"`[\w.]*\b{imported or module.rpartition('.')[2]}\b", MANUAL), (module, imported)


@pytest.mark.parametrize("name", builtin_names())
def test_a_copy_under_a_new_name_runs_its_own_code(name, tmp_path):
    folder = shutil.copytree(BUILTIN_DIR / name, tmp_path / f"own_{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for file in folder.glob("*.py"):
        marker = "\n\nRAN_FROM = __file__\n" + f"own_{name} = {name}\n" * (file.name == "mod.py")
        file.write_text(file.read_text() + marker)
    with (folder / "cpu_kernel.py").open("a") as file:
        file.write(
            "\ncalls, _forward = [], forward\ndef forward(*args):\n    calls.append(1)\n    return _forward(*args)\n"
        )
        file.write("globals().pop('native_forward', None), globals().pop('fast_forward', None)\n")
    copy, original = open_folder(folder), open_folder(name)

    package = copy.op.source.cpu.__package__
    loaded = {Path(module.RAN_FROM).name for key, module in sys.modules.items() if key.startswith(f"{package}.")}
    assert loaded == {file.name for file in folder.glob("*.py")}
    assert {unit.source.parent for unit in copy.units()} == {folder}
    case = inputs_for(copy.op).usual(Wish((torch.float32,)))
    found, expected = (Trial(each.op, case, "reference").outputs() for each in (copy, original))
    assert copy.op.source.cpu.calls
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_every_moved_path_gives_the_names_of_its_successors():
    for old, successors in MOVED.items():
        forwarded, first = import_module(f"opkit.{old}"), import_module(f"opkit.{successors[0]}")
        own = [name for name, value in vars(first).items() if getattr(value, "__module__", "") == first.__name__]
        assert own and all(getattr(forwarded, name) is getattr(first, name) for name in own)
