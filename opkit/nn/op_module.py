"""The base class that makes a module of a function."""

from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, signature
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from opkit.errors import InputTypeError, UsageError
from opkit.nn.plain_numbers import PlainNumbers

_PLACEMENT = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in ("device", "dtype")]


class OpModule(PlainNumbers):
    """An op as a layer: `class Softsign(OpModule, function=softsign): ...`.

    `forward` takes the function's tensors. The constructor takes its other arguments, and keeps each as an attribute.

    `learned` maps some of the tensors to functions that give their first values. These tensors become parameters, and
    the constructor also takes those functions' arguments, then `device` and `dtype`.
    """

    _function: ClassVar[Callable[..., Any]]
    _inputs: ClassVar[tuple[str, ...]]
    _held: ClassVar[tuple[str, ...]]  # the function's arguments that are attributes of the module
    _learned: ClassVar[Mapping[str, Callable[..., Tensor]]]
    _options: ClassVar[tuple[str, ...]]
    _constructor: ClassVar[Signature]

    def __init_subclass__(
        cls,
        function: Callable[..., Any] | None = None,
        learned: Mapping[str, Callable[..., Tensor]] | None = None,
        **others: Any,
    ) -> None:
        super().__init_subclass__(**others)
        if function is None:
            if learned or not hasattr(cls, "_function"):
                raise UsageError(f"{cls.__name__} must name its op: class {cls.__name__}(OpModule, function=...)")
            return
        arguments, learned = signature(function).parameters, dict(learned or {})
        if unknown := [name for name in learned if name not in arguments]:
            raise UsageError(f"{cls.__name__} cannot learn {unknown[0]}: its function takes {', '.join(arguments)}")
        inputs = tuple(name for name, argument in arguments.items() if name not in learned and _is_input(argument))
        options = {name: p for name, p in arguments.items() if name not in (*inputs, *learned)}
        for first_value in learned.values():
            options |= {name: p for name, p in signature(first_value).parameters.items() if name not in options}
        if taken := [name for name in (*options, *learned) if hasattr(OpModule, name)]:
            raise UsageError(f"{cls.__name__} cannot keep the argument {taken[0]}: nn.Module uses that name")

        cls._function, cls._inputs, cls._learned, cls._options = staticmethod(function), inputs, learned, tuple(options)
        cls._held = tuple(name for name in arguments if name not in (*inputs, "inplace"))
        taken_by_constructor = [*options.values(), *(p for p in _PLACEMENT if learned and p.name not in options)]
        cls._constructor = Signature(sorted(taken_by_constructor, key=lambda p: (p.kind, p.default is not p.empty)))
        cls.__doc__ = cls.__doc__ or function.__doc__

        # torch.compile allows a code object only a few compilations, so each class has its own (equal) one.
        if cls.forward.__code__ == OpModule.forward.__code__:
            cls.forward = _copy(OpModule.forward)  # type: ignore[method-assign]
        if cls.__init__.__code__ == OpModule.__init__.__code__:
            shown = Signature([Parameter("self", Parameter.POSITIONAL_ONLY), *cls._constructor.parameters.values()])
            cls.__init__ = _copy(OpModule.__init__, __signature__=shown)  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        try:
            given = self._constructor.bind(*args, **kwargs)
        except TypeError as error:
            raise InputTypeError(f"{type(self).__name__}{self._constructor}: {error}") from None
        given.apply_defaults()
        for name in self._options:
            setattr(self, name, given.arguments[name])
        for name in self._learned:
            device, dtype = given.arguments["device"], given.arguments["dtype"] or torch.get_default_dtype()
            value = self._first_value(name).detach().to(device=device, dtype=dtype, copy=True)
            self.register_parameter(name, nn.Parameter(value))

    def _first_value(self, name: str) -> Tensor:
        make = self._learned[name]
        return make(**{option: getattr(self, option) for option in signature(make).parameters})

    def reset_parameters(self) -> None:
        with torch.no_grad():
            for name in self._learned:
                getattr(self, name).copy_(self._first_value(name))

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if len(inputs) > len(self._inputs):
            raise InputTypeError(f"{type(self).__name__} takes ({', '.join(self._inputs)}), but got {len(inputs)}")
        given = {self._inputs[index]: value for index, value in enumerate(inputs)}
        return type(self)._function(**given, **named, **{name: getattr(self, name) for name in self._held})

    def extra_repr(self) -> str:
        shown = [name for name in self._options if name != "inplace" or self.inplace]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)


def _is_input(argument: Parameter) -> bool:
    """Whether `forward` takes it. An optional tensor that may be a number, like clamp's bounds, is an option."""
    required = argument.default is argument.empty
    if argument.annotation is argument.empty:
        return required
    types = str(argument.annotation)  # it is a string already under `from __future__ import annotations`
    return "Tensor" in types and (required or "float" not in types)


def _copy(method: Any, **attributes: object) -> Any:
    copied = FunctionType(method.__code__.replace(), method.__globals__, closure=method.__closure__)
    vars(copied).update(attributes)
    return copied
