"""Recognising a LayerNorm."""

from collections.abc import Sequence

from torch import Tensor, nn

from opkit.nn.norms import LayerNorm
from opkit.nn.patching.description import Host
from opkit.nn.patching.inspection import Unsure, check_class, check_instance, forward_arguments, named_ancestor, setting
from opkit.nn.patching.modules import PatchedLayerNorm
from opkit.nn.patching.swap import Swap
from opkit.nn.patching.trial import Call, Drawn, Trials
from opkit.nn.plain_numbers import plain

_PARAMETERS = ("weight", "bias")
_COMPAT_NORM = ("opkit.compat.protenix", "TorchLayerNorm")  # by name, as it lives in the import layer above


def known_norm(module: nn.Module, hosts: Sequence[Host]) -> type | None:
    """The class that makes the module a LayerNorm. A host's own comes first, since it may derive from torch's."""
    own = {name for host in hosts for name in host.norms} - {"LayerNorm"}
    return named_ancestor(module, own) or named_ancestor(module, ["LayerNorm"])


def plan_norm(module: nn.Module, hosts: Sequence[Host], trials: Trials, subject: str = "it") -> Swap:
    kind, known = type(module), known_norm(module, hosts)
    if known is None:
        raise Unsure(f"{subject} is a {kind.__name__}, not a known LayerNorm")
    check_instance(module, subject, parameters=_PARAMETERS)
    if kind.forward in (LayerNorm.forward, PatchedLayerNorm.forward):
        return Swap(kind, {})
    if (kind.__module__, kind.__name__) == _COMPAT_NORM:
        return Swap(PatchedLayerNorm, {})
    check_class(module, known, subject)
    if known is nn.LayerNorm:
        return Swap(LayerNorm, {name: plain(getattr(module, name)) for name in ("normalized_shape", "eps")})

    forward_arguments(module, ("input", "x"), (), subject)
    shape, eps = _normalized_shape(module, subject), setting(module, "eps", (float, int), subject)
    absent = {name: None for name in _PARAMETERS if not hasattr(module, name)}
    affine = getattr(module, "weight", None) is not None
    swap = Swap(PatchedLayerNorm, {"normalized_shape": shape, "eps": eps, "elementwise_affine": affine, **absent})
    if known.__name__ != "FusedLayerNorm" or issubclass(known, nn.LayerNorm):  # Protenix's runs on CUDA only
        # Where the variance is near eps, it shows where eps is added.
        x = Drawn((2, 3, *shape), spread=2 * max(eps, 1e-12) ** 0.5)
        calls = Call("inference", input=x), Call("training", training=True, input=x)
        trials.compare(module, swap, calls, {}, subject)
    return swap


def _normalized_shape(module: nn.Module, subject: str) -> tuple[int, ...]:
    for name in ("normalized_shape", "c_in", *_PARAMETERS):
        value = plain(getattr(module, name, None))
        if isinstance(value, Tensor):
            return tuple(value.shape)
        if isinstance(value, int | tuple | list):
            return (value,) if isinstance(value, int) else tuple(map(int, value))
    raise Unsure(f"{subject} is an unknown variant, without the setting normalized_shape")
