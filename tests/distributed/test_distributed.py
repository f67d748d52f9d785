"""More than one process. The cases themselves are in pair.py."""

import re
from pathlib import Path

import pytest

from opkit.errors import FolderError
from tests.custom.sample_ops import open_op

HERE = Path(__file__).parent


@pytest.mark.slow
def test_two_processes_agree_with_one(run_python, tmp_path):
    code = "import sys; sys.path.insert(0, sys.argv[1]); import pair; pair.main(sys.argv[2])"
    printed = run_python(code, HERE, tmp_path, CUDA_VISIBLE_DEVICES="")
    cases = re.findall(r"^@case\ndef (\w+)", (HERE / "pair.py").read_text(), re.M)
    assert cases and set(printed.splitlines()) >= {f"{rank} passed {name}" for rank in (0, 1) for name in cases}


ONE_RANK = """
    import copy, sys
    sys.path.insert(0, sys.argv[1])
    import torch, opkit
    import torch.distributed as dist
    from compare import agree, assert_same
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard
    from opkit.backends.device import launch_counts

    dist.init_process_group("nccl", store=dist.FileStore(sys.argv[2], 1), rank=0, world_size=1)
    mesh = init_device_mesh("cuda", (1,))
    torch.manual_seed(0)
    x, weight = torch.randn(5, 8, device="cuda"), torch.randn(8, device="cuda")
    block = lambda x, weight: opkit.mul(opkit.gelu(opkit.layer_norm(x, 8, weight)), 0.5)
    agree(block, mesh, (x, Shard(0)), (weight, Replicate()), gives=Shard(0), kernels=True)

    alone = torch.nn.Sequential(torch.nn.Linear(8, 8), opkit.nn.LayerNorm(8), opkit.nn.GELU()).to("cuda")
    sharded = fully_shard(copy.deepcopy(alone), mesh=mesh)
    alone(x).square().sum().backward()
    before = launch_counts.total()
    sharded(x).square().sum().backward()
    assert_same(*([p.grad for p in model.parameters()] for model in (sharded, alone)))
    print("launched", launch_counts.total() - before)
    dist.destroy_process_group()
"""


@pytest.mark.gpu
def test_dtensor_and_fsdp_on_one_gpu(run_python, tmp_path):
    printed = run_python(ONE_RANK, HERE, tmp_path / "store", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    assert int(re.search(r"launched (\d+)", printed)[1]) >= 4


def test_plain_calls_do_not_load_dtensor(run_python):
    code = """
        import sys, torch, opkit
        x = torch.nn.Parameter(torch.ones(2, 3))
        opkit.sum(opkit.gelu(x))
        torch.ops.opkit.sum(x, 0)
        print("torch.distributed.tensor" in sys.modules)
    """
    assert run_python(code).strip() == "False"


BAD_RULES = [
    ("attend", "D", "", "", "independent names D, which is no axis of the output lse"),
    ("attend", "N", "axes={", 'axes={"N": integers(1, 9), ', "down to the 0 of an empty shard"),
    ("attend", "N", "axes={", 'axes={"N": lambda s: s.D, ', "is derived from other sizes"),
    ("attend", "N", '"... N 2"', '"... N N"', "totals has twice"),
    ("gather", "P", 'indices("A"', 'indices("P"', "index holds positions along"),
]


@pytest.mark.parametrize(("op", "axis", "old", "new", "words"), BAD_RULES)
def test_a_bad_rule_is_named(op, axis, old, new, words, tmp_path):
    rule = "mod.py", "__file__,", f"__file__, independent=[{axis!r}],"
    with pytest.raises(FolderError, match=words):
        open_op(tmp_path, op, rule, ("mod.py", old, new))
