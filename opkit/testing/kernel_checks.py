"""The checks that look past the ordinary cases: at every variant and loop, and at the sizes where kernels break."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from opkit.backends.emulator import emulator
from opkit.core.discovery import OpFolder
from opkit.errors import InputError, LaunchError, OldGpuError
from opkit.testing.accuracy import Mismatch
from opkit.testing.cases import Case
from opkit.testing.check_base import Announce, CheckOfCases, Effort, Failure, Skip, SkippedKernels, with_kernels
from opkit.testing.coverage import Ledger
from opkit.testing.draw import Wish
from opkit.testing.dry import dry_run
from opkit.testing.far import NoAddressSpaceError, can_be_far
from opkit.testing.growth import Growth, dry_climb, usual_point
from opkit.testing.results import Coverage
from opkit.testing.space import Space
from opkit.testing.trial import Trial
from opkit.testing.variants import Search, all_variants, arch_of, backends_for

_TWO_DTYPES = Wish((torch.float32, torch.bfloat16))
_FAR_SIZE = 5  # slices, so that the stride itself fits 32 bits


def hold(trial: Trial) -> None:
    trial.check_forward()
    with emulator().thread_order("reversed"):
        trial.check_backward()


class FollowsCoverage(CheckOfCases):
    def run(self, folder: OpFolder, backend: str, effort: Effort, announce: Announce) -> Coverage:
        op, backends, skipped = folder.op, backends_for(folder.op, backend), SkippedKernels()
        space, used = Space(op), {arch_of(backends[0])}
        search = Search(space, backends, effort.deep)

        def attempt(case: Case, posed: str) -> None:
            announce(self._reproduce(folder, posed, case))
            used.add(arch_of(posed))
            with skipped.noted():
                self.run_case(folder, posed, case)

        emulator().forget_coverage()  # or the cases would depend on what this process ran before
        with emulator().noting_kernels() as kernels:
            ledger = Ledger(op, kernels)
            for case in space.inputs.fixed(with_kernels(Wish() if effort.deep else _TWO_DTYPES, op)):
                announce(self._reproduce(folder, backends[0], case))
                with skipped.noted():
                    self._only_run(folder, backends[0], case)
            growth = Growth(space, ledger, attempt, effort.seed, effort.deep)
            growth.explore(search, backends[0])
            skipped.raise_first()
            unlaunched = search.unreached(ledger.variants())
            announce(self._reproduce(folder, backend, None))
            self._run_own_tests(folder, backends[0], effort)
        lines = ledger.unreached_lines(each.unit for each in all_variants(op))
        return Coverage(sorted(used), unlaunched, lines, ledger.unrepeated_loops(), growth.untried)

    def _only_run(self, folder: OpFolder, backend: str, case: Case) -> None:
        """Other checks hold this case to the formula, and look for its races."""
        trial = Trial(folder.op, case, backend)
        with self._reporting(folder, backend, case, str(trial), runs_on=backend.replace("sanitized", "emulator")):
            trial.everything()

    def _run_own_tests(self, folder: OpFolder, backend: str, effort: Effort) -> None:
        """They are an author's way to reach a line that needs special values. `own` reports their failures."""
        for name, test in folder.tests.items():
            torch.manual_seed(effort.seed)
            with suppress(Failure), self._reporting(folder, backend.replace("sanitized", "emulator"), None, name):
                test("cpu")


def hold_at_cliff(trial: Trial) -> None:
    if not any(drawn and drawn.layout.startswith("far") for drawn in trial.case.tensors):
        if refusal := dry_run(trial.op, trial.case, trial.runs_on).refusal:
            raise Mismatch(f"{refusal}\nIf the op is not meant for this size, refuse it with axes= or check=.")
        return
    try:
        with suppress(InputError):  # an op may refuse such strides
            trial.check_forward()
            trial.check_backward()
    except OldGpuError:
        raise
    except (Mismatch, LaunchError) as error:
        raise Mismatch(f"{error}\nThis input has offsets that need more than 32 bits.") from error


class Cliffs(CheckOfCases):
    def run(self, folder: OpFolder, backend: str, effort: Effort, announce: Announce) -> None:
        space, backend, skipped = Space(folder.op), backends_for(folder.op, backend)[0], SkippedKernels()
        announce(self._reproduce(folder, backend, None))
        try:
            for case in (*_refused_cases(space, backend), *_far_cases(space, backend)):
                announce(self._reproduce(folder, backend, case))
                with skipped.noted():
                    self.run_case(folder, backend, case)
        except NoAddressSpaceError as error:
            raise Skip(str(error)) from None
        skipped.raise_first()


def _refused_cases(space: Space, backend: str) -> Iterator[Case]:
    for axis in space.axes if space.op.planner.runs_authors_code else ():
        climbed = dry_climb(space, usual_point(space, backend), axis)
        yield from (space.case(point) for point, run in climbed if run.refusal)


def _far_cases(space: Space, backend: str) -> Iterator[Case]:
    """For each axis, counted from the last, a case in which it is far in every input that has it."""
    usual = usual_point(space, backend)
    longer = {name: _FAR_SIZE for name, axis in space.axes.items() if name == "leading" and axis.usual < _FAR_SIZE}
    case = space.case(usual.resized(longer))
    for axis in range(-max(len(drawn.shape) for drawn in case.tensors if drawn), 0):
        tensors = [replace(t, layout=f"far{axis}") if t and can_be_far(t.shape, axis) else t for t in case.tensors]
        if tensors != list(case.tensors):
            yield replace(case, tensors=tuple(tensors), grad_layout=f"far{axis}")
