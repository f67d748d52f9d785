import importlib
import shutil
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "op_package"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out the example package as pip would, under a given name, and returns its folder of ops."""
    site, names = tmp_path / "site", []
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def install(name, entry_point=None):
        names.append(name)
        shutil.copytree(EXAMPLE / "example_ops", site / name, ignore=shutil.ignore_patterns("__pycache__", "prebuilt"))
        record = site / f"{name}-1.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (record / "entry_points.txt").write_text(f"[opkit.ops]\n{entry_point or f'{name} = {name}.ops'}\n")
        importlib.invalidate_caches()
        return site / name / "ops"

    yield install
    for module in [module for module in sys.modules if module.partition(".")[0] in names]:
        del sys.modules[module]
