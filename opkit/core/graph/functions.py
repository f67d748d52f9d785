"""What `opkit.fuse` needs of a Python function: its arguments in order, and the constants that it reads."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any


def binder_of(function: Any) -> Callable[..., tuple[Any, ...]]:
    """Takes the function's arguments, and gives them all in order. `Signature.bind` would cost more than a launch."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty, default=each.empty) for each in signature.parameters.values()]
    binder: Any = eval(
        f"lambda {str(inspect.Signature(bare))[1:-1]}: ({''.join(f'{each.name}, ' for each in bare)})",
        {"__name__": __name__},
    )
    given = [each for each in signature.parameters.values() if each.default is not each.empty]
    binder.__defaults__ = tuple(each.default for each in given if each.kind != each.KEYWORD_ONLY)
    binder.__kwdefaults__ = {each.name: each.default for each in given if each.kind == each.KEYWORD_ONLY}
    binder.__qualname__ = function.__qualname__
    return binder  # type: ignore[no-any-return]


def frozen(function: Any) -> Callable[..., Any]:
    """A copy whose global and enclosed names keep today's values, as they do in its kernels and its derivative."""
    names = {"__name__", "__builtins__", *_names_in(function.__code__)} & function.__globals__.keys()
    cells = tuple(map(_copied, function.__closure__ or ()))
    copy = FunctionType(function.__code__, {name: function.__globals__[name] for name in names}, closure=cells)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return copy


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _copied(cell: CellType) -> CellType:
    with suppress(ValueError):  # it has no value yet
        return CellType(cell.cell_contents)
    return cell
