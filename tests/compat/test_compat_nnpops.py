import pytest
import torch

import opkit
from opkit.compat.nnpops import getNeighborPairs, passMessages

scripts = pytest.mark.filterwarnings("ignore:.*torch.jit")


def test_the_padded_list_feeds_message_passing(device):
    nnpops = opkit.compat.nnpops
    positions = torch.tensor([[0.0, 0, 0], [1, 0, 0], [2, 0, 0]], device=device, requires_grad=True)
    neighbors, _, distances, count = nnpops.getNeighborPairs(
        positions=positions, cutoff=1.5, max_num_pairs=-1, box_vectors=None, check_errors=True
    )
    assert neighbors.tolist() == [[1, -1, 2], [0, -1, 1]] and count.tolist() == [2]
    out = nnpops.passMessages(neighbors=neighbors, messages=distances[:, None], states=torch.zeros(3, 1, device=device))
    assert out.flatten().tolist() == [1, 2, 1]
    assert torch.autograd.grad(out.sum(), positions)[0].tolist() == [[-2, 0, 0], [0, 0, 0], [2, 0, 0]]


class Energy(torch.nn.Module):
    def forward(self, positions, cutoff: float, room: int, box: torch.Tensor | None = None):
        neighbors, _, distances, _ = getNeighborPairs(positions, cutoff, max_num_pairs=room, box_vectors=box)
        return passMessages(neighbors, distances[:, None], torch.zeros_like(positions[:, :1])).square().sum()


def energy_and_forces(model, positions, *arguments):
    energy = model(positions, *arguments)
    return energy, *torch.autograd.grad(energy, positions)


@scripts
@pytest.mark.parametrize(("room", "periodic"), [(-1, False), (40, True)])
def test_a_scripted_model_gives_the_same_forces(room, periodic, device):
    positions, scripted = (4 * torch.rand(9, 3, device=device)).requires_grad_(), torch.jit.script(Energy())
    arguments = positions, 1.9, room, 4 * torch.eye(3, device=device) if periodic else None
    expected = energy_and_forces(Energy(), *arguments)
    assert expected[0] > 0
    for _ in range(3):  # TorchScript optimises a function after its first calls
        torch.testing.assert_close(energy_and_forces(scripted, *arguments), expected)


@scripts
@pytest.mark.parametrize(("cutoff", "room"), [(0.0, -1), (torch.nan, -1), (torch.inf, -1), (1.0, 0), (1.0, -2)])
def test_a_scripted_model_refuses_bad_numbers(cutoff, room):
    with pytest.raises(torch.jit.Error, match="must be positive"):
        torch.jit.script(Energy())(torch.rand(3, 3), cutoff, room)


@scripts
@pytest.mark.parametrize("setup", ["import opkit.compat.nnpops", "opkit.register_all()"])
def test_a_saved_model_runs_in_a_new_process(setup, run_python, tmp_path):
    torch.jit.script(Energy()).save(tmp_path / "energy.pt")
    code = f"""
        import sys, torch, opkit
        {setup}
        positions = torch.tensor([[0.0, 0, 0], [1, 0, 0], [5, 0, 0]], requires_grad=True)
        energy = torch.jit.load(sys.argv[1])(positions, 1.5, -1)
        energy.backward()
        print(energy.item(), *positions.grad[:, 0].tolist())
    """
    assert list(map(float, run_python(code, tmp_path / "energy.pt").split())) == [2, -4, 4, 0]
