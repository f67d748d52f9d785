"""The signs that a module may compute something other than its name says."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from opkit.backends.torch_private import has_hooks
from opkit.nn.plain_numbers import plain

T = TypeVar("T")


class Unsure(Exception):
    """A reason to leave a module alone. Its `subject` is "it", or a part such as "its linear_q"."""


def first_sure(plans: Iterable[Callable[[], T]]) -> T:
    """The result of the first plan that raises no `Unsure`. If all do, the first one's reason is given."""
    reasons = []
    for plan in plans:
        try:
            return plan()
        except Unsure as reason:
            reasons.append(reason)
    raise reasons[0]


def named_ancestor(module: nn.Module, names: Collection[str]) -> type | None:
    """The most basic of the module's classes that has one of these names: a subclass may reuse its base's name."""
    return next((kind for kind in reversed(type(module).__mro__) if kind.__name__ in names), None)


def check_class(module: nn.Module, known: type, subject: str) -> None:
    """Raise if the module's class does more than choose the arguments for the constructor of `known`."""
    for kind in type(module).__mro__:
        if kind not in known.__mro__ and (added := [name for name in vars(kind) if _is_behaviour(name)]):
            member = "forward" if "forward" in added else added[0]
            raise Unsure(f"{subject} is of the subclass {kind.__name__}, which has its own {member}")


def _is_behaviour(name: str) -> bool:
    return name == "__call__" or not (name.startswith("__") or name in ("_abc_impl", "extra_repr"))


def check_instance(
    module: nn.Module, subject: str, *, parameters: Collection[str] = (), children: Collection[str] = ()
) -> None:
    """Raise if anything was added to the module. It must have these children, and may have these parameters."""
    if is_parametrized(module):
        raise Unsure(f"{subject} has a parametrization")
    if has_hooks(module):
        raise Unsure(f"{subject} has hooks")
    if replaced := [name for name in vars(module) if callable(getattr(type(module), name, None))]:
        raise Unsure(f"{subject} has its own {replaced[0]}, set on the instance")
    if buffers := [name for name, _ in module.named_buffers(recurse=False)]:
        raise Unsure(f"{subject} has the unknown buffer {buffers[0]}")
    _check_parameters(module, subject, parameters)
    _check_children(module, subject, children)


def _check_parameters(module: nn.Module, subject: str, allowed: Collection[str]) -> None:
    for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
        if name not in allowed:
            raise Unsure(f"{subject} has the unknown parameter {name}")
    for name in allowed:
        value = getattr(module, name, None)
        if value is not None and not (type(value) is nn.Parameter and value.is_floating_point()):
            raise Unsure(f"{subject} holds its {name} as something other than a plain floating Parameter")


def _check_children(module: nn.Module, subject: str, wanted: Collection[str]) -> None:
    for name in wanted:
        if not isinstance(getattr(module, name, None), nn.Module):
            raise Unsure(f"{subject} is an unknown variant, without {name}")
    for name, child in module.named_children():
        if wanted and type(child) is nn.Sigmoid:  # the hosts keep their gates' function as a child
            check_instance(child, f"its {name}")
        elif name not in wanted:
            raise Unsure(f"{subject} has the unknown submodule {name}")


def check_linear(linear: nn.Module, casting: Collection[str], subject: str) -> None:
    """opkit's modules read its parameters, and never call it. Only the classes in `casting` may have a forward."""
    if not isinstance(linear, nn.Linear):
        raise Unsure(f"{subject} is a {type(linear).__name__}, not a torch.nn.Linear")
    check_instance(linear, subject, parameters=("weight", "bias"))
    for kind in type(linear).__mro__:
        if kind not in nn.Linear.__mro__ and "forward" in vars(kind) and kind.__name__ not in casting:
            raise Unsure(f"{subject} is of the subclass {kind.__name__}, which has its own forward")
    if getattr(linear, "precision", None) is not None:
        raise Unsure(f"{subject} has its own precision")


def setting(module: nn.Module, name: str, kind: type[T] | tuple[type[T], ...], subject: str = "it") -> T:
    """`name` may be a path, as in "dropout.p"."""
    value: Any = module
    for step in name.split("."):
        value = plain(getattr(value, step, None))
    if not isinstance(value, kind):
        raise Unsure(f"{subject} is an unknown variant, without the setting {name}")
    return value


def described(module: nn.Module, name_or_value: object, kind: type | tuple[type, ...]) -> Any:
    return setting(module, name_or_value, kind) if isinstance(name_or_value, str) else name_or_value


def defaults_of(arguments: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    return {name: given.default for name, given in arguments.items() if given.default is not given.empty}


def by_meaning(names: Collection[str], meanings: Mapping[str, str]) -> dict[str, str]:
    """The host's name for each of these arguments, by opkit's."""
    found = {meanings.get(name, name): name for name in names}
    if len(found) < len(names):
        raise Unsure("two of its arguments are described as meaning the same")
    return found


def forward_arguments(
    module: nn.Module, first: Collection[str], others: Collection[str], subject: str = "it"
) -> dict[str, inspect.Parameter]:
    """Raise unless opkit knows what each argument of the module's forward means."""
    arguments = dict(inspect.signature(module.forward).parameters)
    if not arguments:
        raise Unsure(f"{subject} takes no input")
    for place, (name, argument) in enumerate(arguments.items()):
        stars = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(argument.kind.name, "")
        if stars or name not in (others if place else first):
            raise Unsure(f"{subject} takes the unknown argument {stars}{name}")
    return arguments
