import torch

import opkit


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
