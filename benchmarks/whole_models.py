"""Compare the hosts' stacks as shipped and after `opkit.nn.patch`: agreement, wall time and peak memory.

    python -m benchmarks.whole_models --tiny
    python -m benchmarks.whole_models boltz-pairformer --bf16 --host-kernels --tokens 768 --modes in-place
    python -m benchmarks.whole_models protenix-diffusion --tf32 --quick

The weights are random. Errors are against the shipped stack in fp32, on plain torch. Only a GPU's times and memory say
anything about opkit's kernels: on the CPU the ops run their formulas in torch, or the emulator.
"""

import argparse
import copy
import json
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

import opkit
from benchmarks.agreement import MODES, Step, step, without_dropout, worst_error
from benchmarks.stacks import PINNED, STACKS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FULL, TINY = {"tokens": 384, "blocks": 4, "sequences": 2048}, {"tokens": 12, "blocks": 2, "sequences": 6}
SAMPLES = {True: 48, False: 5}  # of diffusion, in training and otherwise
WARM_UPS = 4  # the first few calls of a layout are recorded
COLUMNS = "Mode", "Model", "Error of outputs", "Error of gradients", "Wall time, ms", "Peak memory, MiB"


def finished() -> float:
    """The time, once the GPU has done what it was given."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def wall_time(run: Callable[[], object], seconds: float) -> float:
    """The median of at least three runs that take so long together."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = finished()
        run()
        times.append(finished() - start)
    return statistics.median(times)


def peak_memory(run: Callable[[], object]) -> int:
    """The most bytes of tensors that a run holds beyond those that were there before."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    changes = [event["args"] for event in sorted(events, key=lambda e: e.get("ts", 0)) if event["name"] == "[memory]"]
    before = changes[0]["Total Allocated"] - changes[0]["Bytes"]
    return int(max(change["Total Allocated"] for change in changes) - before)


def error_cell(found: list[Tensor], expected: list[Tensor]) -> str:
    return f"{worst_error(found, expected):.1e}" if expected else ""


def cost_cells(run: Callable[[], object], seconds: float) -> tuple[str, str]:
    for _ in range(WARM_UPS if DEVICE == "cuda" else 0):
        run()
    return f"{wall_time(run, seconds) * 1e3:.1f}", f"{peak_memory(run) / 2**20:.1f}"


def compare(name: str, args: argparse.Namespace) -> Iterator[str]:
    """The report of `patch`, and then a Markdown table."""
    torch.manual_seed(0)
    stack = STACKS[name]
    shipped = stack.build(args.blocks, DEVICE)
    patched = copy.deepcopy(shipped)
    yield f"\n## {name}\n\n{opkit.nn.patch(patched)}\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|"
    for mode_name in args.modes:
        plain = MODES[mode_name]
        inputs = stack.inputs(args.tokens, args.sequences, DEVICE, args.samples or SAMPLES[plain.training])
        torch.backends.cuda.matmul.allow_tf32 = False
        with without_dropout(shipped):
            expected = Step([], []) if args.quick else step(stack, shipped, inputs, plain)
        torch.backends.cuda.matmul.allow_tf32 = args.tf32
        mode = replace(plain, options=replace(plain.options, kernels=args.host_kernels))
        for label, model in (("shipped", shipped), ("patched", patched)):
            run = partial(step, stack, model, stack.in_bf16(inputs) if args.bf16 else inputs, mode, args.bf16)
            with without_dropout(model):
                found = run()
            errors = error_cell(found.outputs, expected.outputs), error_cell(found.gradients, expected.gradients)
            del found
            costs = ("", "") if args.no_timing else cost_cells(run, 0.1 if args.quick else 1.0)
            yield f"| {' | '.join((mode_name, label, *errors, *costs))} |"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stacks", nargs="*", default=PINNED, help=f"any of {', '.join(STACKS)}; all but the last")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["training", "in-place"])
    parser.add_argument("--tiny", action="store_true", help="sizes for a CPU")
    for name in FULL:
        parser.add_argument(f"--{name}", type=int, help=f"{FULL[name]}, or {TINY[name]} with --tiny")
    parser.add_argument("--samples", type=int, help="of diffusion: 48 in training and else 5, or 2 with --tiny")
    parser.add_argument("--quick", action="store_true", help="no errors, and few runs")
    parser.add_argument("--tf32", action="store_true", help="allow TF32, as Protenix does in inference")
    parser.add_argument("--bf16", action="store_true", help="run under autocast")
    parser.add_argument("--host-kernels", action="store_true", help="let the shipped stack use cuEquivariance")
    parser.add_argument("--emulator", action="store_true", help="run opkit's kernels on the emulator")
    parser.add_argument("--no-timing", action="store_true", help="measure only the agreement")
    args = parser.parse_args()
    for name, default in (TINY if args.tiny else FULL).items():
        if getattr(args, name) is None:
            setattr(args, name, default)
        if getattr(args, name) < (least := 2 if name == "tokens" else 1):  # one token is padding
            parser.error(f"--{name} must be at least {least}")
    if args.samples is None and args.tiny:
        args.samples = 2
    if args.samples is not None and args.samples < 1:
        parser.error("--samples must be at least 1")
    if args.quick and args.no_timing:
        parser.error("--quick and --no-timing together leave nothing to measure")
    if unknown := [name for name in args.stacks if name not in STACKS]:
        parser.error(f"there is no stack {unknown[0]}; choose from {', '.join(STACKS)}")
    if "esmfold" in args.stacks and not find_spec("transformers"):
        parser.error("esmfold needs transformers in this Python")
    if args.host_kernels and not (DEVICE == "cuda" and find_spec("cuequivariance_torch")):
        parser.error("--host-kernels needs a GPU and cuequivariance-torch")
    if args.emulator and DEVICE == "cuda":
        parser.error("--emulator runs on the CPU, so hide the GPU with CUDA_VISIBLE_DEVICES=")
    return args


def main() -> None:
    args = parse_arguments()
    warnings.showwarning = lambda *_, **__: None  # the hosts warn in every call, and reset the filters
    place = torch.cuda.get_device_name() if DEVICE == "cuda" else "the emulator" if args.emulator else "the CPU"
    sizes = ", ".join(f"{getattr(args, name)} {name}" for name in FULL)
    precision = "bf16 autocast" if args.bf16 else "TF32" if args.tf32 else "fp32"
    print(f"# {sizes}, {precision}, on {place}, with torch {torch.__version__}")
    with opkit.backend("emulator" if args.emulator else "auto"):
        for name in args.stacks:
            print(*compare(name, args), sep="\n", flush=True)  # at once, since the profiler prints too


if __name__ == "__main__":
    main()
