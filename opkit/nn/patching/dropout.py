"""A pair block's dropout. opkit draws other numbers than its host, so a trial compares the masks' patterns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_RATE = 0.4  # at a half, a scale of 1 / rate would pass for the right one
_DRAWS = 4  # enough that a mask of only ten values does not look shared by chance
_TOLERANCE = 1e-3

Run = Callable[[nn.Module], Sequence[Any]]
"""Makes one call in training mode, with the same inputs each time. The last result is z."""


class Dropout(NamedTuple):
    rate: str  # the path of the attribute
    dropped: tuple[str, ...]  # the last Linear of each update that has dropout
    transition: str  # that of the one that has none

    def set_rate(self, rate: float, *modules: nn.Module) -> None:
        path, _, name = self.rate.rpartition(".")
        for module in modules:
            setattr(module.get_submodule(path), name, rate)

    def is_alike(self, old: nn.Module, new: nn.Module, run: Run) -> bool:
        """The two modules share their parameters. Each update is seen alone, with the others' weights at zero."""
        self.set_rate(_RATE, old, new)
        with _silenced(old, self.dropped):
            if not all(a is b or _near(a, b) for a, b in zip(run(old), run(new), strict=True)):
                return False
        with _silenced(old, (*self.dropped, self.transition)):
            z = run(old)[-1]
        for path in self.dropped:
            with _silenced(old, [other for other in (*self.dropped, self.transition) if other != path]):
                self.set_rate(0.0, old)
                kept = (run(old)[-1] - z) / (1 - _RATE)
                self.set_rate(_RATE, old)
                theirs, ours = (torch.stack([run(module)[-1] - z for _ in range(_DRAWS)]) for module in (old, new))
            if (pattern := _shared_axes(theirs, kept)) is None or pattern != _shared_axes(ours, kept):
                return False
        return True


def _shared_axes(draws: Tensor, kept: Tensor) -> list[bool] | None:
    """Whether the mask is the same along each axis. None unless each value is either dropped or as in `kept`."""
    is_dropped = draws == 0
    if not _near(draws, kept.where(~is_dropped, 0)):
        return None
    clear = kept.abs() > _TOLERANCE * kept.abs().max()  # a tiny update may be lost in its sum with z
    dropped, stayed = is_dropped & clear, ~is_dropped & clear
    return [not (dropped.any(axis) & stayed.any(axis)).any() for axis in range(draws.dim())]


def _near(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).abs().max() <= _TOLERANCE * a.abs().max())


@contextmanager
def _silenced(module: nn.Module, paths: Sequence[str]) -> Iterator[None]:
    saved = [(p, p.clone()) for path in paths for p in module.get_submodule(path).parameters()]
    for parameter, _ in saved:
        parameter.zero_()
    yield
    for parameter, value in saved:
        parameter.copy_(value)
