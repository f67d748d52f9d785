"""Print the seconds from a new formula to its first value and gradient on the GPU, with every cache empty.

Each figure comes from a process of its own, which has imported torch and has its arguments on the GPU. The time
includes every further import, and all compiling.
"""

import argparse
import inspect
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from opkit.bench.calls import make_calls
from opkit.core import Sample, Workload
from opkit.suite.formulas import Function, formula_samples

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CACHES = "OPKIT_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"

# It takes the formula's source and saved arguments, so that nothing of opkit is imported before the clock starts.
TIMED = """\
import time
import torch
import torch.nn.functional as F
from torch import Tensor

{source}
arguments = torch.load({arguments!r})
torch.autograd.grad(arguments[0].neg().sum(), arguments[0])[0].cpu()
start = time.perf_counter()
{wrap}
out = {name}(*arguments)
torch.autograd.grad(out.sum(), [each for each in arguments if each.requires_grad])[0].cpu()
print(time.perf_counter() - start)
"""
WRAPS = {"opkit": "import opkit; {0} = opkit.fuse({0})", "eager": "", "compile": "{0} = torch.compile({0})"}


def seconds(contender: str, formula: Function, samples: tuple[Sample, ...]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        script, arguments, name = Path(scratch, "timed.py"), f"{scratch}/arguments.pt", formula.__name__
        workload = Workload(name, samples, function=formula, baseline=formula)
        torch.save(make_calls(workload, torch.device(DEVICE))[0].args, arguments)
        wrap = WRAPS[contender].format(name)
        script.write_text(TIMED.format(source=inspect.getsource(formula), arguments=arguments, wrap=wrap, name=name))
        environment = os.environ | {cache: f"{scratch}/{cache}" for cache in CACHES}
        return float(subprocess.check_output([sys.executable, script], env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="processes to time at once (default: 1)")
    parser.add_argument("--contenders", nargs="+", choices=WRAPS, default=list(WRAPS))
    options, formulas = parser.parse_args(), formula_samples((4096, 256))
    with ThreadPoolExecutor(options.jobs) as threads:
        columns = [threads.map(partial(seconds, each), formulas, formulas.values()) for each in options.contenders]
        print(f"| Formula | {' | '.join(options.contenders)} |\n{'|---' * (len(columns) + 1)}|")
        for formula, *times in zip(formulas, *columns, strict=True):
            print(f"| {formula.__name__} | {' | '.join(f'{time:.2f}' for time in times)} |")


if __name__ == "__main__":
    main()
