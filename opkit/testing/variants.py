"""An op's variants, the GPUs that can run each, and a search for the cases that launch them."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from opkit.backends.device import POSED_SHARED_BYTES
from opkit.backends.emulator import emulator
from opkit.build import Unit
from opkit.core.custom.planner import CustomPlanner
from opkit.core.kernel import abi
from opkit.core.op import Op
from opkit.errors import FolderError, OldGpuError
from opkit.testing.cases import Case
from opkit.testing.draw import Wish
from opkit.testing.dry import dry_run
from opkit.testing.space import Point, Space
from opkit.testing.trial import SETTINGS

# The other checks have built most in the first two dtypes. The posed 80 shares the unposed emulator's builds.
_DTYPES = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
_ARCHS = (80, 90, *(arch for arch in POSED_SHARED_BYTES if arch not in (80, 90)))
_MOST_MISSES = 300  # dry runs in a row
_MOST_KERNEL_ATTEMPTS = 60
_EARLY = 12  # variations, which are also tried with the most shared memory


@dataclass(frozen=True)
class Compiled:
    """A variant in one dtype."""

    unit: Unit
    dtype: torch.dtype
    sizes: Mapping[str, int] = field(default_factory=dict)  # that reach it, if the op names them

    def runs_on(self, backend: str) -> bool:
        arch = arch_of(backend)
        return self.unit.min_arch <= arch and self.unit.exact_arch in (None, f"{arch}a")


def arch_of(backend: str) -> int:
    return emulator(SETTINGS[backend].arch).limits.arch


def all_variants(op: Op) -> list[Compiled]:
    """Those that `opkit build` leaves out too."""
    if isinstance(planner := op.planner, CustomPlanner):
        found = [
            Compiled(planner.unit(dtype, options, name), dtype, variant.sizes)
            for dtype, options in itertools.product(op.declaration.dtypes, op.declaration.option_combinations())
            for name, variant in planner.require_kernels().variants(dtype).items()
        ]
    else:
        dtypes = {precision.suffix: dtype for dtype, precision in abi.UNIFORM.items()} | {abi.MIXED.suffix: _DTYPES[0]}
        found = [Compiled(unit, dtypes[unit.variant.partition("-")[0]]) for unit in planner.units()]
    return sorted(found, key=lambda each: _DTYPES.index(each.dtype))


def backends_for(op: Op, backend: str) -> list[str]:
    """Those on which some variant can run: `backend` itself, and then, unless it poses already, every posed one."""
    if not SETTINGS[backend].emulates:
        return [backend]
    variants, posed = all_variants(op), [] if SETTINGS[backend].arch else [f"{backend}:{arch}" for arch in _ARCHS]
    if fitting := [each for each in (backend, *posed) if any(variant.runs_on(each) for variant in variants)]:
        return fitting
    oldest = min((variant.unit for variant in variants), key=lambda unit: unit.min_arch)
    needed = oldest.exact_arch or f"{oldest.min_arch} or later"
    raise OldGpuError(f"{op.name} needs compute_{needed}, and the emulator poses as compute_{arch_of(backend)}")


def _room(backend: str) -> tuple[int, int]:
    limits = emulator(SETTINGS[backend].arch).limits
    return limits.shared_bytes, limits.arch


def _kernel(symbol: str) -> str:
    """Without its dtype."""
    return symbol.rpartition("_")[0]


class Search:
    """Finds points for the variants that have not launched. Unless `deep`, one dtype of each is enough."""

    def __init__(self, space: Space, backends: Sequence[str], deep: bool) -> None:
        self._space, self._backends, self._deep = space, backends, deep
        self._variants = [each for each in all_variants(space.op) if any(map(each.runs_on, backends))]
        self._reached: set[str] = set()
        for variant in self._variants:
            if unknown := sorted(set(variant.sizes) - set(space.axes)):
                raise FolderError(
                    f"{space.op.source.declared_at('def variants')}: the sizes of {variant.unit.variant} name "
                    f"{unknown}, but the op's free axes are {list(space.axes)}"
                )

    def goal(self, variant: str) -> str:
        return variant if self._deep else variant.partition("-")[2]

    def unreached(self, launched: set[str]) -> list[str]:
        goals = {self.goal(each.unit.variant): None for each in self._variants}
        return [goal for goal in goals if goal not in set(map(self.goal, launched))]

    def points(self, launched: set[str]) -> Iterator[Point]:
        """The search has its own seeds, so that every check of an op builds the same variants."""
        self._reached = set(map(self.goal, launched))
        for sizes in {repr(each.sizes): each.sizes for each in self._variants}.values():
            misses, attempts = 0, self._attempts([each for each in self._variants if each.sizes == sizes])
            while misses < _MOST_MISSES and (point := next(attempts, None)):
                run = dry_run(self._space.op, self._space.case(point), point.backend)
                goals = {self.goal(launch.variant) for launch in run.launches}
                misses += 1
                if goals - self._reached and not run.impossible:
                    misses, self._reached = 0, self._reached | goals
                    yield point

    def kernel_points(self, usual: Point, symbols: set[str], built: set[str]) -> Iterator[Point]:
        """The same for kernels that share a variant with others, such as one for deterministic algorithms."""
        declared = {_kernel(entry.symbol) for each in self._variants for entry in each.unit.entries}
        missing, likely, rng = declared - set(map(_kernel, symbols)), self._space.likely_sizes(), random.Random(0)
        for variation in range(1, _MOST_KERNEL_ATTEMPTS):
            if not missing:
                return
            point = replace(usual, variation=variation, sizes=rng.choice(likely) if variation > len(likely) else {})
            launches = dry_run(self._space.op, self._space.case(point), point.backend).launches
            found = missing & {_kernel(launch.symbol) for launch in launches}
            if found and {launch.variant for launch in launches} <= built:
                missing -= found
                yield point

    def _missing(self, variants: Sequence[Compiled]) -> list[Compiled]:
        return [each for each in variants if self.goal(each.unit.variant) not in self._reached]

    def _attempts(self, variants: Sequence[Compiled]) -> Iterator[Point]:
        """The plain call on each GPU, then variations. Most of those keep to a variant's first dtype and GPU."""
        named, rng = variants[0].sizes, random.Random(0)
        likely = [{"leading": 1, **named} if "leading" in self._space.axes else named] if named else []
        likely = likely or self._space.likely_sizes()
        for backend, sizes in itertools.product(self._backends, likely):
            if runnable := [each for each in self._missing(variants) if each.runs_on(backend)]:
                yield Point(runnable[0].dtype, backend, sizes)
        for variation in itertools.count(1):
            if not (missing := self._missing(variants)):
                return
            variant, anywhere = rng.choice(missing), variation % 8 == 0
            if not anywhere:
                variant = next(
                    each for each in missing if self.goal(each.unit.variant) == self.goal(variant.unit.variant)
                )
            backends = list(filter(variant.runs_on, self._backends))
            backend = rng.choice(backends) if anywhere else backends[0]
            point = Point(variant.dtype, backend, rng.choice(likely), variation)
            yield point
            if variation <= _EARLY and (roomiest := max(backends, key=_room)) != point.backend:
                yield replace(point, backend=roomiest)


def builds_needed(op: Op, backends: Sequence[str], search: bool) -> dict[int, list[Unit]]:
    """By arch, the units that the fixed cases launch, and with `search` those that `coverage` goes on to."""
    space, launched = Space(op), defaultdict[int, set[str]](set)

    def note(case: Case, backend: str) -> None:
        launched[arch_of(backend)] |= {launch.variant for launch in dry_run(op, case, backend).launches}

    for case in space.inputs.fixed(Wish(tuple(dtype for dtype in Wish().dtypes if dtype in op.declaration.dtypes))):
        note(case, backends[0])
    for point in Search(space, backends, deep=False).points(launched[arch_of(backends[0])]) if search else ():
        note(space.case(point), point.backend)
    return {arch: [each.unit for each in all_variants(op) if each.unit.variant in launched[arch]] for arch in launched}
