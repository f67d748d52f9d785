"""`patch` on the hosts' own code. `make test-hosts` names this file, and `make test` passes it by: it needs pip."""

import copy
import sys
from datetime import timedelta
from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import opkit
from benchmarks import train_pairformer, whole_models
from benchmarks.agreement import MODES, step, without_dropout, worst_error
from benchmarks.hosts import load
from benchmarks.stacks import PINNED, STACKS, with_random_weights
from opkit.backends.device import launch_counts
from opkit.nn import patch

pytestmark = pytest.mark.filterwarnings("ignore")  # the hosts warn of a missing GPU

PAIRFORMERS = ["protenix-pairformer", "boltz-pairformer", "openfold3-pairformer"]
TRIANGLES = opkit.nn.TriangleAttention, opkit.nn.TriangleMultiplicativeUpdate
TOLERANCE = 1e-4  # of each tensor's norm, in fp32


@cache
def both(name):
    """The shipped stack, the patched one, the report and the inputs."""
    torch.manual_seed(0)
    shipped = STACKS[name].build(blocks=2 if "msa" in name else 1)  # the last block has no layers for the MSA
    patched = copy.deepcopy(shipped)
    return shipped, patched, patch(patched), STACKS[name].inputs(tokens=7, sequences=3)


def errors(found, expected):
    pairs = (found.outputs, expected.outputs), (found.gradients, expected.gradients)
    return np.array([worst_error(*pair) for pair in pairs if pair[1]])


def check(name, mode, model):
    shipped, _, _, inputs = both(name)
    with without_dropout(model, shipped):
        found, expected = (step(STACKS[name], each, inputs, MODES[mode]) for each in (model, shipped))
    assert bool(expected.gradients) == (mode == "training")
    assert (errors(found, expected) < TOLERANCE).all()


@pytest.mark.parametrize("name", PINNED)
def test_every_layer_is_swapped(name):
    shipped, patched, report, _ = both(name)
    wanted = [key for key, module in shipped.named_modules() if "Triangle" in type(module).__name__]
    assert list(report.left) == ["blocks.0"] * ("templates" in name) and not report.unknown
    assert [key for key, module in patched.named_modules() if isinstance(module, TRIANGLES)] == wanted


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", PINNED)
def test_outputs_and_gradients_stay(name, mode):
    """Training runs under the host's own checkpointing."""
    check(name, mode, both(name)[1])


@pytest.mark.parametrize("mode", ["training", "chunked"])
@pytest.mark.parametrize("name", PAIRFORMERS)
def test_the_kernels_keep_them_too(name, mode):
    before = launch_counts.copy()
    with opkit.backend("emulator"):
        check(name, mode, both(name)[1])
    launched = " ".join(map(str, launch_counts - before))
    assert all(word in launched for word in ("attention", "multipl", "layer_norm")), launched


@pytest.mark.parametrize("name", PAIRFORMERS)
def test_autocast_keeps_its_dtypes_and_its_error(name):
    shipped, patched, _, inputs = both(name)
    exact = step(STACKS[name], shipped, inputs, MODES["inference"])
    theirs, ours = (step(STACKS[name], model, inputs, MODES["inference"], bf16=True) for model in (shipped, patched))
    assert [out.dtype for out in ours.outputs] == [out.dtype for out in theirs.outputs]
    assert (errors(ours, exact) < 1.5 * errors(theirs, exact)).all()


@pytest.mark.parametrize("name", PAIRFORMERS)
def test_a_checkpoint_loads_in_the_unpatched_host(name, tmp_path):
    torch.save(both(name)[1].state_dict(), tmp_path / "weights.pt")
    fresh, state = STACKS[name].build(blocks=1), torch.load(tmp_path / "weights.pt")
    assert list(state) == list(fresh.state_dict())
    fresh.load_state_dict(state, strict=True)
    check(name, "inference", fresh)


@pytest.mark.parametrize("name", PAIRFORMERS)
def test_a_patched_stack_compiles(name):
    check(name, "training", torch.compile(both(name)[1], fullgraph=True, backend="aot_eager"))


def train_in_two_processes(rank, store):
    """Each process has inputs of its own, and must get the mean of the shipped stack's gradients on both."""
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank)
    for name in PAIRFORMERS:
        stack, (shipped, patched, _, _) = STACKS[name], both(name)
        without_dropout(shipped, patched).__enter__()  # for as long as this process lives
        torch.manual_seed(rank)
        inputs = stack.inputs(tokens=7, sequences=3)
        own_gradients = len(stack.shapes(7))  # those of the inputs, which come first
        expected = step(stack, shipped, inputs, MODES["training"]).gradients[own_gradients:]
        for gradient in expected:
            dist.all_reduce(gradient.div_(2))
        for wrap in (DistributedDataParallel, sharded):
            with opkit.backend("emulator" if "boltz" in name else "reference"):  # one host is enough for the kernels
                found = step(stack, wrap(copy.deepcopy(patched)), inputs, MODES["training"]).gradients[own_gradients:]
            whole = [gradient.full_tensor() for gradient in found] if wrap is sharded else found
            assert worst_error(whole, expected) < TOLERANCE, (name, wrap)
    dist.destroy_process_group()


def sharded(model):
    shard = partial(fully_shard, mesh=dist.init_device_mesh("cpu", (2,)))
    for block in getattr(model, "blocks", None) or model.layers:
        shard(block)
    return shard(model)


def test_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for name in PAIRFORMERS:
        both(name)  # before the fork, so that it is built once
    torch.multiprocessing.start_processes(train_in_two_processes, (tmp_path / "store",), 2, start_method="fork")


def test_training_follows_the_same_path():
    shipped, patched = train_pairformer.train_both_ways(steps=15)
    assert shipped[-1] < 0.8 * shipped[0]
    np.testing.assert_allclose(patched, shipped, rtol=1e-3)


def test_the_benchmark_prints_its_table(monkeypatch, capsys):
    arguments = "openfold3-templates --tiny --blocks 1 --modes in-place"
    monkeypatch.setattr(sys, "argv", ["whole_models", *arguments.split()])
    whole_models.main()
    _, _, model, error, _, milliseconds, mebibytes, _ = capsys.readouterr().out.splitlines()[-1].split("|")
    assert model.strip() == "patched" and float(error) < TOLERANCE and min(float(milliseconds), float(mebibytes)) > 0


def patched_copy(module):
    shipped = with_random_weights(lambda: module, "cpu")
    patched = copy.deepcopy(shipped)
    assert "" in patch(patched).swapped
    return shipped, patched


def test_the_pairs_may_have_a_larger_batch_than_the_msa():
    shipped, patched = patched_copy(load("boltz.model.layers.pair_averaging").PairWeightedAveraging(8, 4, 2, 2))
    inputs = torch.randn(1, 3, 5, 8), torch.randn(2, 5, 5, 4), torch.ones(2, 5, 5)
    torch.testing.assert_close(patched(*inputs), shipped(*inputs))


@pytest.mark.parametrize("package", ["boltz.model", "openfold3.core.model"])
def test_an_outer_product_keeps_its_dtype_under_fp16_autocast(package):
    modules = patched_copy(load(f"{package}.layers.outer_product_mean").OuterProductMean(8, 4, 4))
    with torch.autocast("cpu", torch.float16):
        shipped, patched = (module(torch.randn(1, 3, 5, 8), torch.ones(1, 3, 5)) for module in modules)
    assert patched.dtype == shipped.dtype
