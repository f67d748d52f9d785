"""Valid scalars for an op: its usual ones, and others from all over their domains."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from hypothesis import strategies as st

from opkit.core.declare.domains import Choice, Domain, Flag, Integers, Reals
from opkit.core.op import Op
from opkit.testing.constants import written_constants

_FARTHEST = 1e4  # stands for the end of a range that has none
_NEAREST = 1e-6  # to zero, in a range that reaches it
_ROUND = (2, 3, 4, 10, 100, 0.25, 0.1, 0, 1, -1, -2)
_FEW = 8  # a range of so many integers is tried whole


def scalar_strategy(domain: Domain, anywhere: bool) -> st.SearchStrategy[Any]:
    """Reals are of a moderate size, unless they may lie `anywhere` in the domain."""
    if isinstance(domain, Choice):
        return st.sampled_from(domain.options)
    if isinstance(domain, Flag):
        return st.booleans()
    if isinstance(domain, Integers):
        return st.integers(domain.low, domain.high)
    low, high = max(domain.low, min(-8.0, domain.high - 8)), min(domain.high, max(8.0, domain.low + 8))
    moderate = st.sampled_from(notable_scalars(domain)) | _between(domain, low, high)
    if not anywhere:
        return moderate
    return moderate | _between(domain, *_ends(domain)) | st.sampled_from(_each_magnitude(domain))


def _between(domain: Reals, low: float, high: float) -> st.SearchStrategy[float]:
    return st.integers(0, 1024).map(lambda step: _within(domain, low + (high - low) * step / 1024))


def _ends(domain: Reals) -> tuple[float, float]:
    """Those that fp32 arithmetic can take."""
    most = torch.finfo(torch.float32).max
    low = domain.low if domain.low >= -most else min(-_FARTHEST, 2 * domain.high)
    return low, domain.high if domain.high <= most else max(_FARTHEST, 2 * domain.low)


def _each_magnitude(domain: Reals) -> list[float]:
    low, high = _ends(domain)
    powers = [sign * 10.0**power for power in range(-38, 39) for sign in (1, -1)]
    inside = [value for value in powers if low <= value <= high and (abs(value) >= _NEAREST or low * high > 0)]
    return [_within(domain, value) for value in (*inside, low, high)]


def _within(domain: Reals, value: float) -> float:
    """Exact in fp32 where the range allows, so that a kink lies at one place in both precisions."""
    single = torch.tensor(value, dtype=torch.float32)
    if not domain.low <= single.item() <= domain.high:
        single = single.nextafter(torch.tensor(math.inf if single.item() < domain.low else -math.inf))
    return single.item() if domain.low <= single.item() <= domain.high else min(max(value, domain.low), domain.high)


def notable_scalars(domain: Domain) -> list[Any]:
    if isinstance(domain, Choice):
        return list(domain.options)
    if isinstance(domain, Flag):
        return [True, False]
    if isinstance(domain, Integers):
        return [domain.example]
    inside = [value for value in (domain.example, *domain.edges, 1.0, 0.0) if domain.low <= value <= domain.high]
    return list(dict.fromkeys(_within(domain, value) for value in inside))


def scalar_rows(op: Op) -> list[tuple[Any, ...]]:
    """The usual scalars, then each notable value of each one in turn."""
    columns = [notable_scalars(domain) for domain in op.scalars.values()]
    usual = tuple(column[0] for column in columns)
    others = [(*usual[:i], value, *usual[i + 1 :]) for i, column in enumerate(columns) for value in column[1:]]
    return [usual, *others]


def _telling(domain: Domain, constants: Sequence[float]) -> list[Any]:
    if isinstance(domain, Choice | Flag) or (isinstance(domain, Integers) and domain.static):
        return []
    inside = [value for value in (*_ROUND, *constants) if domain.low <= value <= domain.high]
    if isinstance(domain, Reals):
        low, high = _ends(domain)
        return [_within(domain, value) for value in (low, high, low + 0.37 * (high - low), *inside)]
    if domain.high - domain.low < _FEW:
        return list(range(domain.low, domain.high + 1))
    return [domain.low, domain.high, *(int(value) for value in inside if value == int(value))]


def telling_scalar_rows(op: Op) -> Iterator[tuple[Any, ...]]:
    """Each scalar in turn at its range's ends, at round numbers, and at those that cpu_kernel.py compares with."""
    usual, constants = scalar_rows(op)[0], written_constants(op)
    for index, domain in enumerate(op.scalars.values()):
        tried = notable_scalars(domain)
        for value in dict.fromkeys(_telling(domain, constants)):
            if value not in tried:
                yield (*usual[:index], value, *usual[index + 1 :])
