"""What several of the benchmark's tests set up."""

from opkit.backends.device import launch_counts
from opkit.core.folder.scaffold import new_op


def as_kernel(function):
    """Plain torch that counts as a launch, so that each fault can be planted."""

    def kernel(*args, **kwargs):
        launch_counts["test", "stand-in"] += 1
        return function(*args, **kwargs)

    return kernel


def folder_with(directory, name, workloads):
    """The template, with these workloads in place of its own."""
    folder = new_op(name, directory)
    with (folder / "mod.py").open("a") as module:
        module.write(f"""
import os, torch
from dataclasses import replace
from opkit.core import Peer, Sample, Workload
X = (Sample((4, 33), torch.float32), 2.0)
_op.workloads = lambda function: {workloads}
""")
    return str(folder)
