import pytest
import torch
import torch.nn.functional as F

import opkit
from opkit.backends.device import launch_counts


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("offset", [True, False])
def test_both_kinds_share_keys_and_results(scale, offset, device, monkeypatch):
    monkeypatch.setenv("LAYERNORM_TYPE", "torch")
    plain = opkit.compat.protenix.LayerNorm(16, scale, offset, 0.1).to(device)
    fused = opkit.compat.protenix.FusedLayerNorm(16, create_scale=scale, create_offset=offset, eps=0.1).to(device)
    assert list(fused.state_dict()) == ["weight"] * scale + ["bias"] * offset
    state = {key: value.normal_().clone() for key, value in plain.state_dict().items()}
    fused.load_state_dict(state)
    x = torch.randn(5, 16, device=device)
    for norm in (plain, fused):
        torch.testing.assert_close(norm(x), F.layer_norm(x, (16,), state.get("weight"), state.get("bias"), 0.1))
        assert norm(x.bfloat16()).dtype == torch.bfloat16
        norm.reset_parameters()
        torch.testing.assert_close(norm(x), F.layer_norm(x, (16,), eps=0.1))


def test_the_switch_chooses_the_kernel(kernel_device, monkeypatch):
    for value, fused in [("torch", False), ("fast_layernorm", True)]:
        monkeypatch.setenv("LAYERNORM_TYPE", value)
        norm, before = opkit.compat.protenix.LayerNorm(16).to(kernel_device), launch_counts.total()
        norm(torch.randn(5, 16, device=kernel_device))
        assert isinstance(norm, opkit.compat.protenix.FusedLayerNorm) == fused == (launch_counts.total() > before)


def test_the_factory_has_protenixs_default_and_keyword(monkeypatch):
    monkeypatch.delenv("LAYERNORM_TYPE", raising=False)
    protenix = opkit.compat.protenix
    for norm in (protenix.LayerNorm(8), protenix.LayerNorm(c_in=8), protenix.LayerNorm(normalized_shape=8)):
        assert type(norm) is protenix.FusedLayerNorm and norm.normalized_shape == (8,)
    for widths in ({}, {"normalized_shape": 8, "c_in": 8}):
        with pytest.raises(TypeError, match="give the width once"):
            protenix.LayerNorm(**widths)


def test_members_load_on_first_use(run_python):
    code = (
        "import sys, opkit; print('protenix' in dir(opkit.compat), hasattr(opkit.compat, 'x'), 'torch' in sys.modules)"
    )
    assert run_python(code).split() == ["True", "False", "False"]
