"""Cases that two gloo processes run together: python pair.py EMPTY_FOLDER [CASE...]

They share one start, which costs more than most of them do.
"""

import copy
import os
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._dynamo  # DTensor loads it on first use, which would be after the fork
import torch.distributed as dist
from compare import agree, assert_same, collectives, spread
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_module
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import opkit
from opkit.backends.device import launch_counts
from opkit.backends.emulator.library import forms
from opkit.errors import InputError, UsageError
from opkit.testing.jobs import collect_garbage_rarely

R, P, S0, S1, S2, S3 = Replicate(), Partial(), *map(Shard, range(4))
randn = torch.randn
doubles = partial(torch.randn, dtype=torch.float64)
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def layer_norm(x, weight, bias):
    return opkit.layer_norm(x, weight.shape, weight, bias)


def multiplication(x, p_in, g_in, p_out, g_out):
    return opkit.triangle_multiplicative_update(
        x, p_in_weight=p_in, g_in_weight=g_in, p_out_weight=p_out, g_out_weight=g_out
    )


def triangle(draw, placement, bias_placement, rows=3):
    qkv = [(draw(2, rows, 2, 5, 8), placement) for _ in range(3)]
    mask = torch.rand(2, rows, 1, 1, 5) > 0.3
    return *qkv, (draw(2, 1, 2, 5, 5), bias_placement), (mask, S1 if placement == S1 else R)


def build_on_an_empty_cache(mesh, cache):
    forms()  # loads the emulator itself from the usual cache, which saves building it
    with mock.patch.dict(os.environ, OPKIT_CACHE_DIR=str(cache)), opkit.backend("emulator"):
        x = randn(4, 6)
        sharded = spread(x, mesh, S0)
        assert not cache.exists()
        dist.barrier()
        assert_same([opkit.tanh(sharded)], [x.tanh()])
    assert launch_counts["emulator", "tanh"] == 1 and any(cache.rglob("*.ptx"))


@case
def random_inputs(mesh):
    def dropped(placement, **options):
        x = spread(torch.ones(5, 64), mesh, placement).requires_grad_()
        with torch.random.fork_rng():
            torch.manual_seed(dist.get_rank())  # the processes need not share a seed
            y = opkit.dropout_add(x, torch.zeros(()), **options)
        assert y.placements == (placement,)
        assert torch.equal(torch.autograd.grad(y, x, torch.ones_like(y))[0].full_tensor(), y.full_tensor())
        first_rows = [torch.empty(64), torch.empty(64)]
        dist.all_gather(first_rows, y.to_local()[0].detach())
        return torch.equal(*first_rows)

    assert dropped(R) and not dropped(S0) and dropped(S0, shared_dims=0)


@case
def mutation(mesh):
    plain = [randn(5, 4), randn(5, 4), torch.zeros(5, 4), torch.zeros(5, 4)]
    param, grad, *states = (spread(t.clone(), mesh, R if t is plain[1] else S0).detach() for t in plain)
    version = param._version
    opkit.adamw_step([param], [grad], *([state] for state in states), 1)
    opkit.adamw_step(*plain, 1)
    assert_same([param, *states], [plain[0], *plain[2:]])
    assert param._version > version
    with pytest.raises(InputError, match="it writes to exp_avgs, so that must be a DTensor placed as"):
        opkit.adamw_step(param, grad, spread(plain[2], mesh, S1).detach(), states[1], 2)


@case
def training_ops(mesh):
    x, angles = doubles(5, 3, 8), doubles(3, 4)
    cos, sin = (spread(t, mesh, R).detach() for t in (angles.cos(), angles.sin()))
    turned = opkit.rope(spread(x, mesh, S0), cos, sin)
    assert turned.placements == (S0,)
    assert_same([turned], [opkit.rope(x, angles.cos(), angles.sin())])
    assert_same(opkit.quantize(spread(x, mesh, S1), torch.int8), opkit.quantize(x, torch.int8))
    weights = (doubles(*shape) for shape in ((8,), (8,), (6, 8), (8, 6), (6, 8)))
    agree(opkit.transition, mesh, (x, S0), *((weight, R) for weight in weights))
    agree(opkit.cross_entropy, mesh, (doubles(5, 3), S0), (torch.tensor([0, 2, -100, 1, 1]), S0), gives=None)


@case
def elementwise(mesh):
    check = partial(agree, opkit.swiglu, mesh, order=2)
    x, y = doubles(2, 5, 6)
    assert check((x, S0), (y[0], R), gives=S0)[1].placements == (P,)
    assert check((x, S0), (y[0], S0), gives=S0)[1].placements == (S0,)
    check((y[0], S0), (x, S0), gives=S0)
    check((x, S0), (y, S1), gives=S0)
    check((x, R), (y[0], S0), gives=S1)
    check((x, R), (y[:1], S0), gives=R)  # sharded along the axis that it broadcasts
    check((x, P), (y, R), gives=R)
    check((x, P), (y, S1), gives=S1)
    check((x[:1], S0), (y[0, 0], R), gives=S0)  # one shard is empty
    agree(lambda x: opkit.clamp(x, -0.5, 0.5), mesh, (x, S1), gives=S1)
    agree(opkit.prelu, mesh, (x, S1), (y[0], S0), gives=S1)
    agree(lambda x: opkit.gelu(x.T).T.view(-1), mesh, (x[:4], S0), gives=S0)
    agree(lambda x, y: opkit.mul(x.T, y.T).T.view(-1), mesh, (x[:4], S0), (y[:4], S1), gives=S0)


@case
def rowwise(mesh):
    x, y, (weight, bias, other) = doubles(3, 5, 6), doubles(3, 5, 6), doubles(3, 6)
    check = partial(agree, layer_norm, mesh, order=2)
    assert [g.placements for g in check((x, S1), (weight, R), (bias, R), gives=S1)[:3]] == [(S1,), (P,), (P,)]
    check((x, S2), (weight, S0), (bias, R), gives=R)
    check((x, P), (weight, R), (bias, R), gives=R)
    check((x[:1], S0), (weight, S0), (bias, R), gives=S0)
    check((x, S2), (y[0], S1), (y[1], R), gives=R)
    agree(opkit.add_bias_layer_norm, mesh, (x, S0), (y, P), (other, R), (weight, R), (bias, R), gives=S0, order=2)
    agree(lambda x: opkit.logsumexp(x, 0), mesh, (x, S2), gives=S1, order=2)
    agree(lambda x: opkit.var(x, (0, 1), keepdim=True), mesh, (x, S2), gives=S2, order=2)
    agree(opkit.sum, mesh, (x, S1), gives=R, order=2)


@case
def custom(mesh):
    for placement in (S0, S1, S2):
        agree(opkit.triangle_attention, mesh, *triangle(doubles, placement, R), gives=placement)
    agree(opkit.triangle_attention, mesh, *triangle(doubles, S1, S3), gives=S1, order=2)
    q, k, v = doubles(3, 2, 3, 5, 8)
    for placement, gives in ((S0, S0), (S1, S1), (S2, S2), (S3, R)):
        placed = [(t, placement) for t in (q, k, v)]
        agree(opkit.attention_core, mesh, *placed, (doubles(3, 1, 5), R), (doubles(5), S0), gives=gives)
    weights = [(doubles(shape), R) for shape in ((6, 4), (6, 4), (4, 3), (4, 4))]
    agree(multiplication, mesh, (doubles(3, 3, 3, 4), S0), *weights, gives=S0, order=2)
    agree(multiplication, mesh, (doubles(3, 3, 3, 4), S1), *weights, gives=R)
    pairs = torch.randint(-1, 4, (2, 7))
    agree(opkit.gather_messages, mesh, (pairs, S1), (doubles(4, 3), S0), gives=S0, order=2)
    agree(opkit.pass_messages, mesh, (pairs, R), (doubles(7, 3), S1), (doubles(4, 3), S1), gives=S1, order=2)
    agree(opkit.pass_messages, mesh, (pairs, S1), (doubles(7, 3), S0), (doubles(4, 3), R), gives=R)


@case
def an_op_without_a_rule_is_replicated(mesh):
    agree(lambda positions: opkit.neighbor_pairs(positions, 50.0)[::-1][1:], mesh, (doubles(5, 3), S0), gives=R)


@case
def a_counted_axis_is_refused(mesh):
    with pytest.raises(UsageError, match="on DTensors, since values decide the size of P"):
        opkit.neighbor_list(spread(doubles(5, 3), mesh, S0), 50.0)
    agree(lambda x: opkit.neighbor_list(x, 50.0, max_num_pairs=20)[2:4], mesh, (doubles(5, 3), S0), gives=R)


@case
def kernels_run_on_the_shards(mesh):
    check = partial(agree, kernels=True)
    with opkit.backend("emulator"):
        check(opkit.swiglu, mesh, (randn(5, 8), S0), (randn(8), R), gives=S0)
        check(layer_norm, mesh, (randn(5, 8), S0), (randn(8), R), (randn(8), S0), gives=S0)
        check(opkit.triangle_attention, mesh, *triangle(randn, S1, S3), gives=S1)
        agree(opkit.swiglu, mesh, (randn(1, 8), S0), (randn(8), R), gives=S0)
        agree(layer_norm, mesh, (randn(1, 8), S0), (randn(8), R), (randn(8), R), gives=S0)
        agree(opkit.triangle_attention, mesh, *triangle(randn, S1, R, rows=1), gives=S1)


@case
def triangle_attention_over_rows_moves_only_the_bias(mesh):
    sharded = S3, {"all_gather_into_tensor": 1}, {"reduce_scatter_tensor": 1}
    for bias_placement, gathers, sums in (sharded, (R, {}, {})):
        inputs = [spread(t, mesh, p) for t, p in triangle(randn, S1, bias_placement)]
        with collectives() as forward:
            out = opkit.triangle_attention(*inputs)
        with collectives() as backward:
            out.backward(torch.ones_like(out))
        assert (forward, backward) == (gathers, sums)
        assert [t.grad.placements for t in inputs[:4]] == [(S1,)] * 3 + [(S3 if gathers else P,)]


@case
def operators(mesh):
    opkit.softmax, opkit.attention_core  # noqa: B018 (loading an op defines its operators)
    agree(lambda x: torch.ops.opkit.softmax(x, 0), mesh, (doubles(3, 5), S1), gives=S1, order=2)
    qkv = [(doubles(3, 5, 8), S0) for _ in range(3)]
    agree(lambda *qkv: torch.ops.opkit.attention_core_with_statistics(*qkv, None, None, 1.0, 0), mesh, *qkv, gives=S0)


@case
def modes(mesh):
    x, weight = randn(5, 6), randn(6)
    sharded, replicated = spread(x, mesh, S0), spread(weight, mesh, R)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same([opkit.rms_norm(sharded, 6, replicated)], [opkit.rms_norm(x, 6, weight)])
            with torch.autocast("cpu"):
                assert opkit.prelu(sharded, replicated).dtype == torch.bfloat16
    checkpointed = partial(torch.utils.checkpoint.checkpoint, layer_norm, use_reentrant=False)
    agree(layer_norm, mesh, (x, S0), (weight, S0), (weight, R), on_shards=checkpointed)


@case
def plain_tensors(mesh):
    x = randn(5, 6)
    sharded, scale, row = spread(x, mesh, S0), torch.tensor(2.0, requires_grad=True), randn(6, requires_grad=True)
    with pytest.raises(InputError, match="mul: other is a plain tensor beside a DTensor"):
        opkit.mul(sharded, row)
    with implicit_replication():
        opkit.mul(sharded, row).sum().backward()
    opkit.mul(sharded, scale).sum().backward()
    assert_same([row.grad, scale.grad], [x.sum(0), x.sum()])


@case
def mistakes(mesh):
    x = spread(randn(5, 6), mesh, S0)
    with pytest.raises(InputError, match=r"do not broadcast: input \(5, 6\), other \(6, 6\)"):
        opkit.mul(x, spread(randn(6, 6), mesh, S0))  # the first process's shards would fit
    with pytest.raises(InputError, match="must share a mesh"):
        opkit.mul(x, spread(randn(6), init_device_mesh("cpu", (1, 2)), [R, R]))
    hidden = x * 2
    for result, changed in ((opkit.gelu(hidden), hidden), (opkit.softmax(x, -1),) * 2):
        changed.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
    agree(lambda x: opkit.gelu(x).mul_(2), mesh, (doubles(5, 6), S0))  # gelu does not save its result


@case
def a_mesh_of_two_axes(mesh):
    grid = init_device_mesh("cpu", (dist.get_world_size() // 2, 2))
    x, (weight, bias) = doubles(3, 5, 6), doubles(2, 6)
    for given, gives in (([S0, S1], [S0, S1]), ([S0, S0], [S0, S0]), ([S1, S2], [S1, R]), ([P, S0], [R, S0])):
        agree(layer_norm, grid, (x, given), (weight, [R, S0]), (bias, [R, R]), gives=gives, order=2)


@case
def compiled(mesh):
    def block(x, weight, bias):
        return opkit.var(opkit.swiglu(layer_norm(x, weight, bias), bias), (1, 2))

    on_shards = torch.compile(block, backend="aot_eager", fullgraph=True)
    agree(block, mesh, (doubles(3, 5, 6), S1), (doubles(6), S0), (doubles(6), R), gives=R, on_shards=on_shards)


def _model():
    layers = opkit.nn.LayerNorm(8), torch.nn.Linear(8, 16), opkit.nn.GELU(), torch.nn.Linear(16, 8)
    return torch.nn.Sequential(*layers)


def _trains_like(model, alone, x, own_loss):
    """Two steps, so that the second forward sees parameters that were gathered anew."""
    optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (model, alone)]
    for _ in range(2):
        before = launch_counts.total()
        with opkit.backend("emulator"):
            own_loss(model).backward()
        assert launch_counts.total() - before >= 4
        alone(x).square().mean().backward()
        assert_same(*([p.grad for p in m.parameters()] for m in (model, alone)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@case
def data_parallel(mesh):
    # Over gloo, torch 2.7's FSDP2 sums the gradients that it should average, even those of a plain Linear.
    for wrap in (DistributedDataParallel, *[partial(fully_shard, mesh=mesh)] * (torch.__version__ >= "2.8")):
        alone, x = _model(), randn(4, 3, 8)
        own = x.chunk(mesh.size())[dist.get_rank()]
        _trains_like(wrap(copy.deepcopy(alone)), alone, x, lambda model, own=own: model(own).square().mean())


@case
def tensor_parallel(mesh):
    alone, x = _model(), randn(2, 4, 8)
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=S1, use_local_output=False),
        "3": RowwiseParallel(use_local_output=False),
    }
    model = parallelize_module(copy.deepcopy(alone), mesh, plan)
    _trains_like(model, alone, x, lambda model: model(spread(x, mesh, S1)).square().mean())


@case
def pair_block(mesh):
    alone = opkit.nn.PairBlock(8, 4, 4, 2, 2).double()
    for parameter in alone.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model = distribute_module(copy.deepcopy(alone), mesh)
    agree(alone, mesh, (doubles(2, 3, 3, 8), S0), gives=S0, on_shards=model)


def run(rank, size, folder, names):
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=300))
    mesh = init_device_mesh("cpu", (size,))
    torch.manual_seed(0)
    if not names:
        build_on_an_empty_cache(mesh, folder / "cache")
    for name in names or CASES:
        torch.manual_seed(0)
        CASES[name](mesh)
        print(f"{rank} passed {name}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main(folder, *names):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    collect_garbage_rarely()
    # Forked, so that the imports are paid once.
    torch.multiprocessing.start_processes(run, (2, Path(folder), names), nprocs=2, start_method="fork")


if __name__ == "__main__":
    main(*sys.argv[1:])
