"""Putting opkit's kernels into a model that was built from another package's modules."""

from torch import jit, nn

from opkit.errors import InputTypeError
from opkit.nn.patching import norms, triangles
from opkit.nn.patching.inspection import Unsure, named_ancestor
from opkit.nn.patching.report import PatchReport
from opkit.nn.patching.swap import Swap, apply_all
from opkit.nn.patching.trial import Trials
from opkit.nn.switches import ATTENTION, MULTIPLICATION

__all__ = ["PatchReport", "patch"]


def patch(
    model: nn.Module, *, triangle_attention: str | None = "opkit", triangle_multiplicative: str | None = "opkit"
) -> PatchReport:
    """Turn the model's LayerNorm and triangle modules into opkit's, in place. Print the result to see which.

    Parameters, state-dict keys, calling conventions and writes to the input stay. The triangle modules then run the
    kernels named here, whatever their callers and the environment ask for; None takes the environment's present choice.
    A module that may do anything else is left alone, and if this raises, the whole model is.
    """
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"patch: model must be a torch.nn.Module, not {type(model).__name__}")
    attention, multiplication = ATTENTION.choose(triangle_attention), MULTIPLICATION.choose(triangle_multiplicative)
    report, swaps, trials = PatchReport(), [], Trials()
    for name, module in model.named_modules():
        try:
            swap = _plan(module, attention, multiplication, trials)
        except Unsure as reason:
            report.left[name] = str(reason)
            continue
        if swap is None:
            continue
        if swap.changes(module):
            report.swapped[name] = type(module).__name__
            swaps.append((module, swap))
        else:
            report.left[name] = "it is opkit's already"
    apply_all(swaps)
    return report


def _plan(module: nn.Module, attention: str, multiplication: str, trials: Trials) -> Swap | None:
    """None if the module is neither a norm nor a triangle module."""
    if named_ancestor(module, norms.NAMES):
        return norms.plan_norm(module, trials)
    if known := named_ancestor(module, triangles.ATTENTION_NAMES):
        return triangles.plan_attention(module, known, attention, trials)
    if known := named_ancestor(module, triangles.MULTIPLICATION_NAMES):
        return triangles.plan_multiplication(module, known, multiplication, trials)

    # Look-alikes are reported, so that nobody takes them to be swapped. A "LayerNorm" with children only holds norms.
    scripted = isinstance(module, jit.ScriptModule)
    name = getattr(module, "original_name", "") if scripted else type(module).__name__
    if "TriangleAtt" in name or "TriangleMul" in name or ("LayerNorm" in name and not list(module.children())):
        raise Unsure("it is compiled with TorchScript" if scripted else f"it is the unknown variant {name}")
    return None
