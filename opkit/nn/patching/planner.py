"""Deciding what each module of a model becomes. A block's fate depends on that of its parts."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from opkit.nn.pair_bias_attention import Attending
from opkit.nn.patching import layer_descriptions as kinds
from opkit.nn.patching import layers, modules
from opkit.nn.patching.description import Host
from opkit.nn.patching.inspection import (
    Unsure,
    by_meaning,
    check_class,
    check_instance,
    check_linear,
    defaults_of,
    first_sure,
    forward_arguments,
    named_ancestor,
)
from opkit.nn.patching.layer_trials import TRIALS, Found, host_calls
from opkit.nn.patching.norms import known_norm, plan_norm
from opkit.nn.patching.swap import Swap
from opkit.nn.patching.trial import Trials
from opkit.nn.patching.triangles import Triangles, check_attention_fits

# The parts that are layers, by their fields. Any other is a Linear, or a norm if its name ends so.
_INNER: Mapping[str, tuple[type, ...]] = {
    **dict.fromkeys(("outgoing", "incoming"), (modules.PatchedMultiplication,)),
    **dict.fromkeys(("starting", "ending"), (modules.PatchedAttention,)),
    **dict.fromkeys(("norm", "key_norm"), (layers.PatchedAdaptiveNorm,)),
    "attention": (layers.PatchedPairBiasAttention,),
    "transition": (layers.PatchedTransition, layers.PatchedConditionedTransition),
    "single_transition": (layers.PatchedTransition,),
}


class Planner:
    def __init__(self, hosts: Sequence[Host], triangles: Triangles, trials: Trials, with_layers: bool) -> None:
        self._hosts, self._triangles, self._trials, self._with_layers = hosts, triangles, trials, with_layers
        self._verdicts: dict[int, Swap | Unsure | None] = {}

    def plan(self, module: nn.Module) -> Swap | None:
        """None if opkit does not know the module. Raises `Unsure` if it is to be left alone."""
        if id(module) not in self._verdicts:
            try:
                self._verdicts[id(module)] = self._verdict(module)
            except Unsure as reason:
                self._verdicts[id(module)] = reason
        if isinstance(verdict := self._verdicts[id(module)], Unsure):
            raise verdict
        return verdict

    def _verdict(self, module: nn.Module) -> Swap | None:
        if known_norm(module, self._hosts):
            return plan_norm(module, self._hosts, self._trials)
        if isinstance(module, layers.PatchedLayer):
            return _for_this_gpu(module)
        if (swap := self._triangles.plan(module)) or not self._with_layers:
            return swap
        if type(module).__module__.startswith("opkit."):
            return None
        # Names such as Transition are common, so a module counts as a host's only if it has the parts too.
        fitting = [
            (-len(paths), _unknown_arguments(module, host, layer), partial(self._plan_as, module, host, layer, paths))
            for host in self._hosts
            for layer in host.layers
            if isinstance(layer, kinds.Composite) and (paths := _present_parts(module, layer))
        ]
        closest = min((each[:2] for each in fitting), default=None)
        return first_sure(each[2] for each in fitting if each[:2] == closest) if fitting else None

    def _plan_as(self, module: nn.Module, host: Host, layer: kinds.Composite, paths: Mapping[str, str]) -> Swap:
        check_class(module, named_ancestor(module, layer.classes) or type(module), "it")
        _check_the_rest(module, host, list(paths.values()))
        known = [*layer.OPTIONS, *layer.arguments, *host.switches]
        arguments = forward_arguments(module, known, known)
        names = by_meaning(arguments, layer.arguments)
        found = self._with_parts(module, host, layer, paths)
        trial = TRIALS[type(layer)](found)
        _check_heads(module, found.roles, trial.settings[0].get("attending"))

        inner = dict(self._swaps_within(module))
        norms = {path: swap for path, swap in inner.items() if issubclass(swap.kind, nn.LayerNorm)}
        on_the_cpu = {
            path: swap.having(kernel="torch") if "kernel" in swap.attributes else swap
            for path, swap in inner.items()
            if path not in norms
        }
        convention = {"host_arguments": tuple(arguments), "host_defaults": defaults_of(arguments), "host_names": names}
        parts = {"host_layer": layer, "host_roles": found.roles, "host_route": _route(module, found.roles, inner)}

        def tried(settings: Mapping[str, object]) -> Swap:
            swap = Swap(layers.mixed(trial.kind, type(module)), {**convention, **parts, **settings})
            calls = host_calls(trial, found, names)
            self._trials.compare(module, swap, calls, norms, layers=on_the_cpu, dropout=trial.dropout)
            return swap

        return first_sure(partial(tried, settings) for settings in trial.settings)

    def _with_parts(self, module: nn.Module, host: Host, layer: kinds.Composite, paths: Mapping[str, str]) -> Found:
        """Raise unless each part is a plain Linear, or will be swapped for a norm or layer of the right kind."""
        roles: dict[str, str] = {}
        inner: dict[str, dict[str, Any]] = {}
        for name, path in paths.items():
            part, role, subject = module.get_submodule(path), layer.ROLES[name], f"its {path}"
            if name.endswith("norm") and (known_norm(part, self._hosts) or name not in _INNER):
                plan_norm(part, self._hosts, self._trials, subject)
            elif name in _INNER:
                inner[name] = self._swapped_attributes(part, _INNER[name], subject)
            else:
                check_linear(part, host.linears, subject)
            own = inner.get(name, {}).get("host_roles")
            roles |= {role: path} if own is None else {f"{role}.{r}": f"{path}.{p}" for r, p in own.items()}
        return Found(module, host, layer, roles, inner)

    def _swapped_attributes(self, part: nn.Module, wanted: tuple[type, ...], subject: str) -> dict[str, Any]:
        try:
            swap = self.plan(part)
        except Unsure:
            raise Unsure(f"{subject} is left alone") from None
        if swap is None or not issubclass(swap.kind, wanted):
            raise Unsure(f"{subject} is the unknown variant {type(part).__name__}")
        return {**vars(part), **swap.attributes}

    def _swaps_within(self, module: nn.Module) -> Iterator[tuple[str, Swap]]:
        for path, part in module.named_modules(remove_duplicate=False):
            if path and (swap := self.plan(part)):
                yield path, swap


def _present_parts(module: nn.Module, layer: kinds.Composite) -> dict[str, str]:
    """The paths of those that the module has, by their fields. None count unless it has the class and all it needs."""
    if not named_ancestor(module, layer.classes):
        return {}
    there = {path for path, part in module.named_modules(remove_duplicate=False) if type(part) is not nn.Identity}
    paths = {name: path for name, path in layer.paths.items() if path in there}
    return paths if layer.paths.keys() <= {*paths, *layer.OPTIONAL} else {}


def _unknown_arguments(module: nn.Module, host: Host, layer: kinds.Composite) -> int:
    return len(inspect.signature(module.forward).parameters.keys() - {*layer.OPTIONS, *layer.arguments, *host.switches})


def _check_the_rest(module: nn.Module, host: Host, paths: Sequence[str]) -> None:
    """Beside its parts, a module may hold their containers and functions such as SiLU, which the trial then judges."""
    parts = {id(module.get_submodule(path)) for path in paths}
    for path, other in module.named_modules(remove_duplicate=False):
        if id(other) in parts or any(path.startswith(f"{part}.") for part in paths):
            continue
        if path and next(other.parameters(), None) is not None and not any(p.startswith(f"{path}.") for p in paths):
            raise Unsure(f"it has the unknown submodule {path}")
        subject = f"its {path}" if path else "it"
        check_instance(other, subject, children=[name for name, _ in other.named_children()])
        if path and (known := named_ancestor(other, host.containers)):
            check_class(other, known, subject)


def _route(module: nn.Module, roles: Mapping[str, str], swaps: Mapping[str, Swap]) -> tuple[layers.Step, ...]:
    """Each submodule that the host's forward would call. A triangle module never calls its own."""
    places, steps, by_path = {"": 0}, [], {path: role for role, path in roles.items()}
    for path, part in module.named_modules(remove_duplicate=False):
        parent, _, name = path.rpartition(".")
        if path and parent in places:
            kind = swaps[path].kind if path in swaps else type(part)
            named = layers.PatchedLayer if issubclass(kind, layers.PatchedLayer) else kind  # pickle needs a name
            steps.append(layers.Step(places[parent], name, named, by_path.get(path)))
            if not issubclass(kind, modules.HostCall):
                places[path] = len(steps)
    return tuple(steps)


def _check_heads(module: nn.Module, roles: Mapping[str, str], attending: object) -> None:
    if isinstance(attending, Attending):
        q = module.get_parameter(next(f"{path}.weight" for role, path in roles.items() if role.split(".")[-1] == "q"))
        check_attention_fits(len(q) // max(attending.heads, 1), q.device)


def _for_this_gpu(module: layers.PatchedLayer) -> Swap:
    """A layer that was patched elsewhere goes back to its host's forward if this GPU is too old for its attention."""
    try:
        if module.host_route is not None:
            _check_heads(module, module.host_roles, module.attending)
    except Unsure:
        return Swap(type(module), {"host_route": None})
    return Swap(type(module), {})
