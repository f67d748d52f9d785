"""Each layer imports only from those below it. The contracts are in pyproject.toml."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opkit

pytest.importorskip("importlinter", reason="import-linter is not installed")

PACKAGE = Path(opkit.__file__).parent
CONFIG = Path(__file__).parent.parent / "pyproject.toml"
LAZY_MODULES = opkit._EXPORTS | {name: f"opkit.ops.{name}.mod" for name in opkit._op_names()}
LAZY_MODULES |= {name: f"opkit.{name}" for name in opkit.RESERVED_NAMES - opkit._EXPORTS.keys()}


def lazy_imports(source):
    """The modules that `opkit.name` and `from opkit import name` load."""
    if "import opkit" not in source and "from opkit import" not in source:
        return []
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "opkit":
            names.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module == "opkit":
            names.update(alias.name for alias in node.names)
    return [LAZY_MODULES[name] for name in sorted(names) if name in LAZY_MODULES]


def lint(place, planted):
    """Run import-linter on a copy. It skips folders with no __init__.py, as ops' are, and cannot see lazy names."""
    for file in PACKAGE.rglob("*.py"):
        name = file.relative_to(PACKAGE)
        source = file.read_text() + planted.get(str(name), "")
        copy = place / "opkit" / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.with_name("__init__.py").touch()
        copy.write_text(source + "".join(f"\nimport {module}" for module in lazy_imports(source)))
    shutil.copy(CONFIG, place)
    code = "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
    environment = os.environ | {"COLUMNS": "200"}
    done = subprocess.run([sys.executable, "-c", code], cwd=place, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_the_layers_hold(tmp_path):
    status, report = lint(tmp_path, {})
    assert status == 0 and " 0 broken" in report, report


def test_an_upward_import_fails(tmp_path):
    planted = [
        ("ops/gelu/mod.py", "import opkit.nn.norms", "opkit.nn.norms"),
        ("ops/_template/cpu_kernel.py", "def f():\n    from opkit.testing import runner", "opkit.testing.runner"),
        ("ops/relu/mod.py", "import opkit\nopkit.compat", "opkit.compat"),
        ("core/recent.py", "from opkit import silu", "opkit.ops.silu.mod"),
        ("bench/floor.py", "import opkit.testing.cases", "opkit.testing.cases"),
        ("bench/host.py", "def f():\n    import opkit.suite.liger", "opkit.suite.liger"),
        ("bench/wall.py", "import opkit\nopkit.gelu", "opkit.ops.gelu.mod"),
        ("build/ptx.py", "import torch", "torch"),
    ]
    status, report = lint(tmp_path, {file: code for file, code, _ in planted})
    assert status == 1
    for file, _, imported in planted:
        assert f"opkit.{file.removesuffix('.py').replace('/', '.')} -> {imported} " in report


def test_a_circle_in_the_benchmark_fails(tmp_path):
    planted = {
        "bench/results.py": "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import opkit.bench.tables",
        "suite/libraries.py": "def f():\n    import opkit.suite.liger",
    }
    status, report = lint(tmp_path, planted)
    assert status == 1 and all(f"No cycles are allowed in opkit.{name}" in report for name in ("bench", "suite")), (
        report
    )


@pytest.mark.parametrize("guard", ["if TYPE_CHECKING:", "def f():"])
def test_a_circle_fails(guard, tmp_path):
    status, report = lint(tmp_path, {"core/declare/rule.py": f"{guard}\n    import opkit.core.op"})
    assert status == 1 and "No imports form a circle BROKEN" in report
