"""The cheap form of scripts/regenerate.py."""

import pytest

from opkit.core.discovery import open_folder
from opkit.suite.regenerated import op_names, stripped
from opkit.testing.checks import rerun


def test_every_built_in_follows_from_its_forward(tmp_path):
    names = op_names()
    assert len(names) >= 43
    for name in names:
        op = open_folder(stripped(name, tmp_path)).op
        assert sorted(op.source.generated) == ["cpu_kernel.py"] * op.declaration.has_backward + ["op.cu"], name


@pytest.mark.parametrize("name", ["layer_norm", "softmax", "pow"])
def test_derived_gradient(name, tmp_path):
    rerun(stripped(name, tmp_path), "derivative", "reference")
