import gc
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import opkit
from opkit.backends.device import launch_counts
from opkit.core.folder.scaffold import new_op
from opkit.testing.gpu_slots import SPARE_BYTES, gpu_slot
from opkit.testing.jobs import collect_garbage_rarely

# The tests run side by side, so threads within one would only compete.
torch.set_num_threads(1)
collect_garbage_rarely()


# Each copies ops into a folder of its process, so every process that uses one builds the kernels anew.
COPIED_OPS = {"attend": "samples", "indexing": "samples", "scored": "scored", "copies": "hopper", "copy": "fused"}
COPIED_OPS["sample"] = "effects"


# On the emulator each of these compiles several generated ops.
DEEP_TRANSFORMS = re.compile(r"third_order|hessian|backward3|(jvp|jacfwd|jacrev)_(jvp|jac)|forward_over_backward")
LARGE_OPS = ("triangle", "attention", "transition", "gated_linear", "norm_linear")
# These take long to compile, and layer_norm, softmax and amax run the same loops in the quick tests.
SLOW_ROWWISE_OPS = ("add_bias_layer_norm", "amin", "cross_entropy", "log_softmax", "logsumexp", "rms_norm")


def is_slow_by_kind(item):
    """Tests that are made from tables, and so carry no mark of their own."""
    if item.path.name == "mod.py":
        name = item.path.parent.name
        grows_inputs = item.name == "sanitized-coverage" and not name.startswith("_template")
        runs_kernels = item.name.startswith(("sanitized", "emulator", "kernel_runs"))
        return grows_inputs or (runs_kernels and (name.startswith(LARGE_OPS) or name in SLOW_ROWWISE_OPS))
    return "emulator" in item.name and DEEP_TRANSFORMS.search(item.name)


def starts_first(item):
    if item.path.name == "mod.py":
        return item.path.parent.name.startswith(LARGE_OPS)
    return item.get_closest_marker("slow") and not item.get_closest_marker("xdist_group")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would put every group before the slow tests


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    for item in filter(is_slow_by_kind, items):
        item.add_marker(pytest.mark.slow)
    if hasattr(config, "workerinput"):
        for item in items:
            if groups := [COPIED_OPS[name] for name in getattr(item, "fixturenames", ()) if name in COPIED_OPS]:
                item.add_marker(pytest.mark.xdist_group(groups[0]))
        # A slow test or a group that came last would leave the other processes idle.
        items.sort(key=lambda item: (not starts_first(item), not item.get_closest_marker("xdist_group")))
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def on_backend(name):
    with opkit.backend("emulator" if name == "emulator" else "auto"):
        yield "cuda" if name == "cuda" else "cpu"


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", "emulator", CUDA])
def device(request):
    """The device for tensors, once for each backend."""
    yield from on_backend(request.param)


@pytest.fixture(params=["emulator", CUDA])
def kernel_device(request):
    """The same for the backends that run op.cu. The test must launch a kernel."""
    before = launch_counts.total()
    yield from on_backend(request.param)
    assert launch_counts.total() > before, "no kernel was launched"


@pytest.fixture
def claim_gpu_memory():
    """For a test that needs gigabytes. It has the GPU's one slot, and calls this with its bytes, which may skip it."""

    def claim(needed):
        if torch.cuda.mem_get_info()[0] < needed + SPARE_BYTES:
            pytest.skip(f"needs {needed >> 30} GiB of free GPU memory")

    with gpu_slot():
        torch.cuda.empty_cache()
        yield claim
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def poisoned_memory():
    """torch.empty gives NaN, so that what a kernel leaves unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def folder(tmp_path):
    """A fresh copy of the element-wise template."""
    return new_op("softclip", tmp_path)


@pytest.fixture
def edit():
    def replace(path, old, new):
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new))

    return replace


@pytest.fixture
def run_python():
    """Run code in a new process, which must succeed, and return what it printed."""

    def run(code, *arguments, **environment):
        paths = os.pathsep.join(filter(None, [str(Path(opkit.__file__).parent.parent), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
        done = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": paths} | environment, capture_output=True, text=True, timeout=500
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
