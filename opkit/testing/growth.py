"""Chooses the cases that take kernels where the ordinary ones have not. Its budget is work, so it is repeatable."""

import itertools
import math
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from opkit.testing.cases import Case
from opkit.testing.coverage import Ledger
from opkit.testing.dry import DryRun, dry_run, formula_work
from opkit.testing.space import LADDER, Point, Space
from opkit.testing.trial import Trial
from opkit.testing.variants import Search

# A unit of work is one instruction of one warp. Ten million take one or two seconds to check.
_ELEMENT, _THREAD, _CASE = 3, 10, 100_000  # the first is of the formula; the second is a guess, for a case not yet run
_BUDGET = 20_000_000  # for the usual case's sizes
_VARIANT_BUDGET = 2_000_000  # more for each variant or kernel that the usual case does not launch
_VARIATIONS_BUDGET = 10_000_000
_CAP_BUDGET = 60_000_000  # for one case that outgrows a capped grid
_STALE = 8  # variations in a row that reach nothing new
_DEEP_FACTOR = 10

_VARIANT_LADDER = (131, *LADDER[1:])
# A plain loop's sum of more terms than this errs by more than the formula's, though not by a bf16 place.
_LONGEST_FP32 = 1031
_LONGEST_WITHOUT_BF16 = 4099


@dataclass
class _Climb:
    axis: str
    points: Iterator[Point]
    steps_each: float = 0.0  # for each element of the axis, at the last size


class Growth:
    """`run` checks a case. What that reached, and what it cost, decide the next one."""

    def __init__(self, space: Space, ledger: Ledger, run: Callable[[Case, str], None], seed: int, deep: bool) -> None:
        self._space, self._op, self._ledger, self._run_case, self._seed = space, space.op, ledger, run, seed
        self._factor = _DEEP_FACTOR if deep else 1
        self._gains = Counter[str]()  # the progress that each axis has brought
        self.untried: list[str] = []  # sizes that would outgrow a capped grid, but are over the budget

    def explore(self, search: Search, backend: str) -> None:
        usual, ledger = usual_point(self._space, backend), self._ledger
        reaching = self._run_all(search.points(ledger.variants()))
        self._climb(self._climbs([usual], self._space.axes, LADDER), _BUDGET)
        if self._op.planner.runs_authors_code:  # a family's grids and loops have tests of their own
            self._run_all(self._past_caps(usual))
            reaching += self._run_all(search.kernel_points(usual, ledger.symbols(), ledger.variants()))
            reaching.sort(key=lambda point: point.backend == backend)  # another GPU's kernels are the least alike
            axes = [axis for axis, gain in self._gains.most_common() if gain] or list(self._space.axes)
            self._climb(self._climbs(reaching, axes, _VARIANT_LADDER), _VARIANT_BUDGET * len(reaching))
        self._vary([usual, *reaching])

    def _run(self, point: Point) -> tuple[int, int]:
        """The steps that it took, and the progress that it made."""
        steps, progress = self._ledger.steps(), self._ledger.progress()
        self._run_case(self._space.case(point), point.backend)
        return self._ledger.steps() - steps, self._ledger.progress() - progress

    def _run_all(self, points: Iterable[Point]) -> list[Point]:
        done = []
        for point in points:
            self._run(point)
            done.append(point)
        return done

    def _is_worth_more(self) -> bool:
        """A custom kernel may lack the very loop or branch that a case would need, so no coverage is enough for it."""
        return self._op.planner.runs_authors_code or self._ledger.has_open_branches()

    def _climbs(self, starts: Sequence[Point], axes: Iterable[str], ladder: tuple[int, ...]) -> deque[_Climb]:
        """An axis that was chosen to reach a variant stays as it is."""
        pairs = ((axis, start) for axis in axes for start in starts if axis not in start.sizes)
        return deque(_Climb(axis, self._space.climb(start, axis, ladder, others=2)) for axis, start in pairs)

    def _climb(self, climbs: deque[_Climb], budget: int) -> None:
        """They take turns, and no case may take over half of what is left."""
        left = budget * self._factor
        while climbs and self._is_worth_more():
            climb = climbs.popleft()
            if (point := next(climb.points, None)) is None or (point := self._in_fit_dtype(point)) is None:
                continue
            size = point.sizes[climb.axis]
            if (work := self._formula_work(point, left // 2, int(climb.steps_each * size))) is not None:
                steps, progress = self._run(point)
                left, climb.steps_each = left - work - steps, steps / size
                self._gains[climb.axis] += progress
                climbs.append(climb)

    def _in_fit_dtype(self, point: Point) -> Point | None:
        longest = max(point.sizes.values())
        if longest <= _LONGEST_FP32 or point.dtype == torch.bfloat16:
            return point
        if torch.bfloat16 in self._op.declaration.dtypes:
            return replace(point, dtype=torch.bfloat16)
        return point if longest <= _LONGEST_WITHOUT_BF16 else None

    def _formula_work(self, point: Point, most: int, steps: int = 0) -> int | None:
        """None if the case, with about so many `steps`, would cost more than `most`, or the op does not accept it."""
        case = self._space.case(point)
        work = _CASE + _ELEMENT * _elements(case)
        if work + steps > most or (run := dry_run(self._op, case, point.backend)).impossible:
            return None
        spare = most - work - max(steps, _THREAD * sum(launch.threads for launch in run.launches))
        elements = formula_work(Trial(self._op, case, point.backend), spare // _ELEMENT) if spare > 0 else None
        return None if elements is None else work + _ELEMENT * elements

    def _past_caps(self, usual: Point) -> Iterator[Point]:
        """For each axis along which a grid grows and then stops, a size past that."""
        for axis in self._space.axes:
            climbed = list(dry_climb(self._space, usual, axis))
            for rung in _capped_at([run for _, run in climbed]):
                size = climbed[rung][0].sizes[axis]
                # The formula is tried at each size on the way, since its memory may grow much faster than the axis.
                ladder = *(each for each in LADDER if each < size), size + size // 8
                way = [self._in_fit_dtype(each) or each for each in self._space.climb(usual, axis, ladder, others=1)]
                if all(self._formula_work(point, _CAP_BUDGET * self._factor) for point in way):
                    yield from way[-1:]
                else:
                    self.untried.append(f"{axis} = {size}")

    def _vary(self, starts: Sequence[Point]) -> None:
        stale, left = 0, _VARIATIONS_BUDGET * self._factor
        for variation, start in enumerate(itertools.cycle(starts), 10_000 * (self._seed + 1)):
            if left <= 0 or stale >= _STALE * self._factor or not self._is_worth_more():
                return
            point, rng = replace(start, variation=variation, edges=True), random.Random(variation)
            axis, progress = rng.choice(list(self._space.axes)), 0
            if variation % 2 and axis not in start.sizes:  # some branches need an option and a long axis at once
                point = next(self._space.climb(point, axis, (rng.choice(LADDER[:2]),), others=2), point)
            launches = dry_run(self._op, self._space.case(point), point.backend).launches
            # Each variant has launched, so another build would add little.
            is_built = {launch.variant for launch in launches} <= self._ledger.variants()
            if is_built and (work := self._formula_work(point, left)):
                steps, progress = self._run(point)
                left -= work + steps
            stale = 0 if progress else stale + 1


def usual_point(space: Space, backend: str) -> Point:
    dtypes = space.op.declaration.dtypes
    return Point(torch.float32 if torch.float32 in dtypes else dtypes[0], backend)


def dry_climb(space: Space, start: Point, axis: str) -> Iterator[tuple[Point, DryRun]]:
    """Up to the first size that is impossible or refused."""
    for point in space.climb(start, axis, (16, *LADDER), 1):
        run = dry_run(space.op, space.case(point), point.backend)
        if run.launches or run.refusal:
            yield point, run
        if run.impossible or run.refusal:
            return


def _capped_at(runs: Sequence[DryRun]) -> list[int]:
    """The first run in which a kernel has all the blocks that it ever gets, if it had fewer before and runs later."""
    grids = [{launch.symbol: launch.blocks for launch in run.launches} for run in runs]
    rungs = set()
    for symbol in {symbol for grid in grids for symbol in grid}:
        blocks = [(grid[symbol], rung) for rung, grid in enumerate(grids) if symbol in grid]
        full = [rung for count, rung in blocks if count == blocks[-1][0]]
        if len(full) > 1 and blocks[0][0] < blocks[-1][0]:
            rungs.add(full[0])
    return sorted(rungs)


def _elements(case: Case) -> int:
    return sum(math.prod(drawn.shape) for drawn in case.tensors if drawn)
