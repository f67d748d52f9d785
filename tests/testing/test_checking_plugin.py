"""The pytest plugin, in a project that is not this one."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from opkit.core.discovery import BUILTIN_DIR
from opkit.core.folder.scaffold import new_op

pytestmark = pytest.mark.slow

ROOT = BUILTIN_DIR.parent.parent


@pytest.fixture
def run_pytest(tmp_path):
    """pytest in tmp_path, where opkit's entry point is registered as an installation would do."""
    entry_points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"]
    record = tmp_path / ".site" / "opkit_torch-0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: opkit-torch\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[pytest11]\n" + "\n".join(map("=".join, entry_points.items())))
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers\n")
    paths = os.pathsep.join(filter(None, [str(ROOT), str(record.parent), os.environ.get("PYTHONPATH")]))

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "", "PYTEST_ADDOPTS": ""}
        # Else each process rewrites the assertions in all of hypothesis, which is a plugin too.
        command = [sys.executable, "-m", "pytest", "--assert=plain", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=500)
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("arguments", [(), ("-p", "opkit.testing.plugin")])
def test_it_does_nothing_without_an_op_folder(tmp_path, run_pytest, arguments):
    (tmp_path / "mod.py").write_text("raise SystemExit")
    (tmp_path / "test_plain.py").write_text(
        "import sys\n"
        "def test_plain(pytestconfig):\n"
        "    assert pytestconfig.option.opkit_seed == 0 and 'torch' not in sys.modules\n"
    )
    assert "= 1 passed in" in run_pytest(*arguments)


def test_it_collects_ops_but_no_templates_or_copies(tmp_path, run_pytest):
    for directory in ("", "package/ops", ".venv/lib", "build/lib"):
        new_op("softclip", tmp_path / directory)
    new_op("draft", tmp_path).rename(tmp_path / "_draft")
    items = re.findall(r"^(\S+)::(\S+)$", run_pytest("--collect-only", "-q"), re.M)
    assert {str(Path(file).parent) for file, _ in items} == {"softclip", "package/ops/softclip"}
    assert {name.partition("-")[0] for _, name in items} == {
        "reference",
        "emulator",
        "sanitized",
        "cuda",
        "kernel_runs",
    }


def test_it_selects_and_reports_under_xdist(tmp_path, run_pytest, edit):
    for name in ("right", "wrong", "unchosen"):
        new_op(name, tmp_path)
    edit(tmp_path / "wrong" / "cpu_kernel.py", "return 1 - ", "return 2 - ")
    shown = run_pytest("-n2", "--dist=loadgroup", "-k", "reference-derivative and not unchosen")
    assert "1 failed, 1 passed" in shown
    assert "FAILED wrong, backend reference, check derivative" in shown and "to reproduce" in shown


def test_a_skipped_kernel_is_no_pass(tmp_path, folder, run_pytest, edit):
    edit(folder / "op.cu", "return 1 - t * t;", 'asm volatile("pmevent 1;"); return t;')
    checks = (f"softclip/mod.py::emulator:75-{name}" for name in ("saved", "replay"))
    newer = new_op("newer", tmp_path, "custom")
    with (newer / "cuda_kernel.py").open("a") as file:
        file.write("from opkit.core.custom import Variant\nvariants = lambda dtype: [Variant('', min_arch=80)]\n")
    early = new_op("early", tmp_path, "custom")
    for name in ("op.cu", "cuda_kernel.py"):
        (early / name).unlink()
    of_early = (f"early/mod.py::{name}" for name in ("reference-own", "emulator:75-own", "kernel_runs"))
    shown = run_pytest("--opkit-arch=75", *checks, "newer/mod.py::kernel_runs", *of_early)
    assert f"INCOMPLETE early has no kernel yet: {early} lacks cuda_kernel.py and op.cu" in shown
    assert "INCOMPLETE newer: op.cu runs on no backend" in shown and "needs compute_80" in shown
    assert "3 failed, 1 passed, 2 skipped" in shown and "INCOMPLETE softclip: a kernel was skipped" in shown
    assert "pmevent" in shown
