"""Print the time and peak memory of the built-in ops on the CPU, beside torch's.

    python scripts/cpu_times.py [--threads N] [--rows N] [OP ...]

A time is the best of several calls, taken in turn with torch's. With one thread it is CPU time, which other processes
disturb less. The peak is the most that torch's allocator held during a call and its gradients, beyond the inputs.
"""

import argparse
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import opkit

WIDTH = 768
TARGET = 1.3
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SECONDS = 0.12  # for each pair of times, unless three calls take longer


class Row(NamedTuple):
    op: str
    theirs: Callable[..., Any]
    arguments: tuple[Any, ...]  # a torch.Size stands for a random tensor that needs a gradient
    options: dict[str, Any] = {}  # noqa: RUF012
    note: str = ""
    ours: Callable[..., Any] | None = None  # by default the op itself
    in_torch: bool = True  # False where `theirs` is several of torch's ops, so that the target does not apply


def _add_bias_layer_norm(x: Tensor, y: Tensor, bias: Tensor, *parameters: Tensor) -> Tensor:
    return F.layer_norm(x + y + bias, x.shape[-1:], parameters[0], parameters[1])


def _our_normed(*tensors: Any) -> Tensor:
    return opkit.add_bias_layer_norm(*tensors)[1]


def _triangle_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, bias)


def _triangle_multiplication(x: Tensor, *weights: Tensor) -> Tensor:
    p_in, g_in, p_out, g_out = weights
    y = F.layer_norm(x, x.shape[-1:])
    a, b = (F.linear(y, g_in).sigmoid() * F.linear(y, p_in)).chunk(2, -1)
    return (
        F.linear(F.layer_norm(torch.einsum("ikd,jkd->ijd", a, b), a.shape[-1:]), p_out) * F.linear(y, g_out).sigmoid()
    )


def _our_multiplication(x: Tensor, *weights: Tensor) -> Tensor:
    names = "p_in_weight", "g_in_weight", "p_out_weight", "g_out_weight"
    named: dict[str, Any] = dict(zip(names, weights, strict=True))
    return opkit.triangle_multiplicative_update(x, **named)


def rows(count: int) -> Iterator[Row]:
    size, x, column = torch.Size, torch.Size((count, WIDTH)), torch.Size((WIDTH,))
    unary = "abs cos exp log nan_to_num neg reciprocal relu sigmoid sin sqrt square tanh"
    yield from (Row(name, getattr(torch, name), (x,)) for name in unary.split())
    yield from (Row(name, getattr(F, name), (x,)) for name in ("gelu", "leaky_relu", "silu"))
    yield Row("gelu", F.gelu, (x,), {"approximate": "tanh"}, "tanh")
    yield from (Row(name, getattr(torch, name), (x, x)) for name in ("add", "sub", "mul", "div", "maximum", "minimum"))
    yield Row("add", torch.add, (x, column), note="broadcast")
    yield Row("mul", torch.mul, (x, 0.1), note="by 0.1")
    yield from (Row("div", torch.div, (x, x), {"rounding_mode": mode}, mode) for mode in ("floor", "trunc"))
    yield from (Row("pow", torch.pow, (x, exponent), note=str(exponent)) for exponent in (3.0, 1.7))
    yield Row("clamp", torch.clamp, (x, -0.5, 0.5))
    yield Row("prelu", F.prelu, (x, column))
    yield Row("huber_error", partial(F.huber_loss, reduction="none"), (x, x))
    yield Row("bce_with_logits", partial(F.binary_cross_entropy_with_logits, reduction="none"), (x, x))
    yield Row("layer_norm", F.layer_norm, (x, (WIDTH,), column, column))
    yield Row("rms_norm", F.rms_norm, (x, (WIDTH,), column))
    for name in ("softmax", "log_softmax", "logsumexp", "sum", "mean", "var", "amax", "amin"):
        yield Row(name, getattr(torch, name), (x, -1))
    yield Row("sum", torch.sum, (x,), note="of all")
    heads = size((2, 8, 512, 128))
    yield Row("attention_core", F.scaled_dot_product_attention, (heads,) * 3, {"scale": 128**-0.5}, "2x8x512x128")

    composed = partial(Row, in_torch=False)
    yield composed("add_bias", lambda x, y, bias: x + y + bias, (x, x, column))
    yield composed("add_bias_layer_norm", _add_bias_layer_norm, (x, x, column, column, column), ours=_our_normed)
    yield composed("bias_gelu", lambda x, bias: F.gelu(x + bias, approximate="tanh"), (x, column))
    yield composed("sigmoid_gate", lambda gate, x: gate.sigmoid() * x, (x, x))
    yield composed("swiglu", lambda gate, up: F.silu(gate) * up, (x, x))
    yield composed("triangle_attention", _triangle_attention, (*[size((96, 4, 96, 32))] * 3, size((1, 4, 96, 96))))
    weights = size((128, 64)), size((128, 64)), size((64, 64)), size((64, 64))
    yield composed(
        "triangle_multiplicative_update",
        _triangle_multiplication,
        (size((128, 128, 64)), *weights),
        ours=_our_multiplication,
    )
    pairs = torch.randint(4096, (2, 32768))
    states, messages = size((4096, 48)), size((32768, 48))
    yield composed(
        "pass_messages", lambda p, m, s: s.index_add(0, p[0], m).index_add(0, p[1], m), (pairs, messages, states)
    )
    yield composed("gather_messages", lambda p, s: s.index_select(0, p[0]) + s.index_select(0, p[1]), (pairs, states))


def best_times(calls: list[Callable[[], Any]], clock: Callable[[], float]) -> list[float]:
    best, end = [math.inf] * len(calls), clock() + SECONDS
    for turn in itertools.count():
        if turn >= 3 and clock() > end:
            break
        for index, call in enumerate(calls):
            start = clock()
            call()
            best[index] = min(best[index], clock() - start)
    return best


def peak_bytes(call: Callable[[], Any]) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    assert profile.profiler is not None
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def measure(row: Row, dtype: torch.dtype, clock: Callable[[], float]) -> list[list[float]]:
    """opkit's figure and torch's, for the value's time, the time with the gradients, and the peak."""
    draw = torch.rand if row.op in ("log", "sqrt", "pow", "bce_with_logits") else torch.randn
    arguments = [draw(a).to(dtype).requires_grad_() if isinstance(a, torch.Size) else a for a in row.arguments]
    leaves = [a for a in arguments if isinstance(a, Tensor) and a.requires_grad]
    ours = row.ours or getattr(opkit, row.op)
    calls = [partial(function, *arguments, **row.options) for function in (ours, row.theirs)]
    with torch.no_grad():
        upstream = torch.randn_like(calls[0]())
        values = best_times([*calls], clock)

    def with_gradients(call: Callable[[], Tensor]) -> Any:
        return torch.autograd.grad(call(), leaves, upstream)

    both: list[Callable[[], Any]] = [partial(with_gradients, call) for call in calls]
    return [values, best_times(both, clock), [peak_bytes(call) for call in both]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: all")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rows", type=int, default=2048, help=f"of {WIDTH} values, for element-wise and row-wise ops")
    options = parser.parse_args()
    if min(options.threads, options.rows) < 1:
        parser.error("--threads and --rows must be at least 1")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would log each start and stop
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    known = list(rows(options.rows))
    if unknown := set(options.ops) - {row.op for row in known}:
        parser.error(f"there is no row for {', '.join(sorted(unknown))}")
    clock = time.process_time if options.threads == 1 else time.perf_counter

    print(f"torch {torch.__version__}, {options.threads} threads, {options.rows}x{WIDTH} where the op allows it.")
    print(f"A ! marks a ratio over {TARGET}. A * marks an op that torch lacks, timed against several of its ops.\n")
    print("| Op | dtype | Value, ms | torch | Ratio | With gradients, ms | torch | Ratio | Peak, MB | torch |")
    print("|---|---|" + "--:|" * 8)
    for row, (name, dtype) in itertools.product(known, DTYPES.items()):
        if options.ops and row.op not in options.ops:
            continue
        *times, peaks = measure(row, dtype, clock)
        cells = [f"{row.op} {row.note}".strip() + ("" if row.in_torch else " *"), name]
        for ours, theirs in times:
            mark = " !" if row.in_torch and ours > TARGET * theirs else ""
            cells += [f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{ours / theirs:.2f}{mark}"]
        print("|", " | ".join([*cells, *(f"{peak / 1e6:.0f}" for peak in peaks)]), "|", flush=True)


if __name__ == "__main__":
    main()
