"""Putting opkit's kernels into a model that was built from another package's modules."""

from collections.abc import Sequence

from torch import jit, nn

from opkit.errors import InputTypeError
from opkit.nn.patching.hosts import BUILT_IN, Host
from opkit.nn.patching.inspection import Unsure
from opkit.nn.patching.planner import Planner
from opkit.nn.patching.report import PatchReport
from opkit.nn.patching.swap import apply_all
from opkit.nn.patching.trial import Trials
from opkit.nn.patching.triangles import Triangles
from opkit.nn.patching.unknown import large_unknown_modules
from opkit.nn.switches import ATTENTION, MULTIPLICATION

__all__ = ["PatchReport", "patch"]


def patch(
    model: nn.Module,
    *,
    triangle_attention: str | None = "opkit",
    triangle_multiplicative: str | None = "opkit",
    hosts: Sequence[Host] = (),
    layers: bool = True,
) -> PatchReport:
    """Turn the model's norms, triangle modules, other layers and blocks into opkit's. Print the result to see which.

    Parameters, state-dict keys, calling conventions and writes to the input stay. The triangle modules then run the
    kernels named here, whatever their callers and the environment ask for; None takes the environment's present choice.
    `hosts` describes forks, beside the families in `opkit.nn.patching.hosts`. With `layers=False`, only norms and
    triangle modules are swapped.
    A module that may do anything else is left alone, and if this raises, the whole model is.
    """
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"patch: model must be a torch.nn.Module, not {type(model).__name__}")
    hosts, trials = _with_built_in(hosts), Trials()
    kernels = ATTENTION.choose(triangle_attention), MULTIPLICATION.choose(triangle_multiplicative)
    planner = Planner(hosts, Triangles(hosts, *kernels, trials), trials, layers)
    report, swaps = PatchReport(), []
    for name, module in model.named_modules():
        try:
            if (swap := planner.plan(module)) is None:
                _refuse_look_alike(module)
            elif swap.changes(module):
                report.swapped[name] = type(module).__name__
                swaps.append((module, swap))
            else:
                report.left[name] = "it is opkit's already"
        except Unsure as reason:
            report.left[name] = str(reason)
    report.unknown.update(large_unknown_modules(model, {*report.swapped, *report.left}))
    apply_all(swaps)
    return report


def _with_built_in(hosts: Sequence[Host]) -> tuple[Host, ...]:
    if not isinstance(hosts, list | tuple):
        raise InputTypeError(f"patch: hosts must be a list of Host objects, not {type(hosts).__name__}")
    for host in hosts:
        if not isinstance(host, Host):
            raise InputTypeError(
                f"patch: hosts must hold opkit.nn.patching.hosts.Host objects, not {type(host).__name__}"
            )
    return *hosts, *BUILT_IN


def _refuse_look_alike(module: nn.Module) -> None:
    """These are reported, so that nobody takes them to be swapped. A "LayerNorm" with children only holds norms."""
    scripted = isinstance(module, jit.ScriptModule)
    name = getattr(module, "original_name", "") if scripted else type(module).__name__
    if "TriangleAtt" in name or "TriangleMul" in name or ("LayerNorm" in name and not list(module.children())):
        raise Unsure("it is compiled with TorchScript" if scripted else f"it is the unknown variant {name}")
