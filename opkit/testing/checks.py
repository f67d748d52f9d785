"""The checks that every op must pass, and how each is run over many inputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock
from weakref import WeakKeyDictionary

import hypothesis
import torch
from hypothesis import strategies as st

from opkit.core.discovery import OpFolder, open_folder
from opkit.core.op import Op
from opkit.errors import UsageError
from opkit.testing import formula_checks, gpu_checks, kernel_checks, memory_checks
from opkit.testing.accuracy import Mismatch
from opkit.testing.cases import Case
from opkit.testing.check_base import Announce, Check, CheckOfCases, SkippedKernels, with_kernels
from opkit.testing.check_base import Effort as Effort
from opkit.testing.check_base import Failure as Failure
from opkit.testing.check_base import Skip as Skip
from opkit.testing.draw import Inputs, Wish
from opkit.testing.families import inputs_for as inputs_for
from opkit.testing.gpu_slots import SPARE_BYTES
from opkit.testing.results import posed, unposed
from opkit.testing.trial import SETTINGS, Trial
from opkit.testing.variants import backends_for

_DEEP_FACTOR = 15


@dataclass(frozen=True)
class _OnCases(CheckOfCases):
    """Runs `test` on cases that hypothesis draws and shrinks, then on the fixed ones."""

    wish: Wish = Wish()  # noqa: RUF009
    draws: int = 20
    fixed: bool = True

    def run(self, folder: OpFolder, backend: str, effort: Effort, announce: Announce) -> None:
        if reason := self.left_out(folder.op):
            raise Skip(reason)
        inputs, wish, backend = inputs_for(folder.op), self.wish, backends_for(folder.op, backend)[0]
        if effort.deep and wish.layouts == Wish().layouts and wish.dtypes != (torch.float64,):
            wish = replace(wish, dtypes=Wish().dtypes)
        if backend != "reference":
            wish = with_kernels(wish, folder.op)
        if effort.glance:
            announce(self._reproduce(folder, backend, usual := inputs.usual(wish)))
            return self.run_case(folder, backend, usual)
        failures, skipped = list[Failure](), SkippedKernels()

        def attempt(case: Case) -> None:
            announce(self._reproduce(folder, backend, case))
            try:
                with skipped.noted():
                    self.run_case(folder, backend, case)
            except Failure as failure:
                failures.append(failure)
                index = getattr(failure.__cause__, "index", None)
                if index and (narrowed := inputs.narrowed(case, index)):
                    attempt(narrowed)
                raise Mismatch("") from None  # one type from one place, or hypothesis takes them for several faults

        try:
            if self.draws:
                _attempt_drawn(attempt, folder.op, wish, self.draws, effort)
            for case in (inputs.usual(wish), *inputs.fixed(wish)) if self.fixed else _usual_cases(inputs, wish):
                attempt(case)
        except (Mismatch, hypothesis.errors.Flaky) as error:
            if not failures:  # an error that did not come again, as when other processes fill the GPU's memory
                raise (error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error) from None
            raise failures[-1] from None
        skipped.raise_first()


class _Traced(_OnCases):
    def run(self, folder: OpFolder, backend: str, effort: Effort, announce: Announce) -> None:
        if (
            not self.left_out(folder.op)
            and (higher := folder.op.binding.higher)
            and (obstacle := higher.orders.obstacle())
        ):
            raise Skip(f"its higher orders run in plain torch, since the formula cannot be traced: {obstacle}")
        super().run(folder, backend, effort, announce)


def _usual_cases(inputs: Inputs, wish: Wish) -> Iterator[Case]:
    """A few draws may all be contiguous, and then say nothing about strides."""
    yield (usual := inputs.usual(wish))
    if "transposed" in wish.layouts:
        yield replace(usual, tensors=tuple(t and replace(t, layout="transposed") for t in usual.tensors))


_drawn: WeakKeyDictionary[Op, dict[tuple[Wish, int, Effort], list[Case]]] = WeakKeyDictionary()


def _attempt_drawn(attempt: Callable[[Case], None], op: Op, wish: Wish, draws: int, effort: Effort) -> None:
    """Checks that wish alike draw the same cases, and drawing one costs as much as running it. So only one draws."""
    cases, known = st.composite(inputs_for(op).draw)(wish), _drawn.setdefault(op, {})
    if (key := (wish, draws, effort)) not in known:
        known[key] = _explore(attempt, cases, draws, effort)
        return
    try:
        for case in known[key]:
            attempt(case)
    except Mismatch:
        _explore(attempt, cases, draws, effort)  # finds it again, and shrinks it
        raise


def _explore(attempt: Callable[[Case], None], cases: st.SearchStrategy[Case], draws: int, effort: Effort) -> list[Case]:
    passed = []

    @hypothesis.seed(effort.seed)
    @hypothesis.settings(
        max_examples=draws * (_DEEP_FACTOR if effort.deep else 1),
        database=None,
        deadline=None,
        derandomize=False,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink)[: 1 + effort.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(cases)
    def explore(case: Case) -> None:
        attempt(case)
        passed.append(case)

    # Hypothesis also draws the constants of every source file that the process has loaded, and has no setting against
    # it. A seed's inputs would then depend on which ops were checked before.
    with mock.patch("hypothesis.internal.conjecture.providers.is_local_module_file", lambda path: False, create=True):
        explore()
    return passed


class _OwnTests(Check):
    def run(self, folder: OpFolder, backend: str, effort: Effort, announce: Announce) -> None:
        if not folder.tests:
            raise Skip("mod.py has no test_ function")
        backend, skipped = backends_for(folder.op, backend)[0], SkippedKernels()
        announce(self._reproduce(folder, backend, None))
        for name, test in folder.tests.items():
            torch.manual_seed(effort.seed)
            with skipped.noted(), self._reporting(folder, backend, None, name):
                test("cuda" if backend == "cuda" else "cpu")
        skipped.raise_first()


class _Huge(Check):
    def run(self, folder: OpFolder, backend: str, effort: Effort, announce: Announce) -> None:
        if folder.op.declaration.is_random:
            raise Skip("a row's random numbers depend on its place, so the last cannot be checked alone")
        if (described := inputs_for(folder.op).huge()) is None:
            raise Skip("the op has no batch axis to grow")
        needed = max(gpu_checks.HUGE_BYTES, inputs_for(folder.op).huge_bytes()) + SPARE_BYTES
        if torch.cuda.mem_get_info()[0] < needed:
            raise Skip(f"it needs {needed >> 30} GiB of free GPU memory")
        case, repeated = described
        announce(self._reproduce(folder, backend, None))
        trial = Trial(folder.op, case, backend)
        try:
            with self._reporting(folder, backend, None, f"the last row of over 2^31 elements: {trial}"):
                gpu_checks.huge(trial, repeated)
        except Failure as failure:
            if isinstance(failure.__cause__, torch.OutOfMemoryError):  # other processes share the GPU
                raise Skip("the GPU ran out of memory") from None
            raise


_CPU, _GPU = ("reference",), ("cuda",)
_KERNELS = ("emulator", "cuda")
_ALL = _CPU + _KERNELS
_PLAIN = ("contiguous",)
_SMOOTH = Wish((torch.float64,), edges=False, layouts=_PLAIN)
_ORDINARY = Wish(edges=False, layouts=_PLAIN)
_ORDINARY_FP32 = replace(_ORDINARY, dtypes=(torch.float32,))
_TWO_WIDTHS = Wish((torch.float32, torch.bfloat16), edges=False)

CHECKS: tuple[Check, ...] = (
    _OwnTests("own", "the test_ functions in mod.py", _ALL),
    _OnCases(
        "derivative",
        "cpu_kernel.py's derivative against autograd of its forward",
        _CPU,
        formula_checks.derivative,
        Wish((torch.float64,), finite=True, layouts=_PLAIN),
    ),
    _OnCases("differences", "the same against finite differences", _CPU, formula_checks.finite_differences, _SMOOTH, 5),
    _OnCases("forward", "the outputs against the formula in fp64", _ALL, Trial.check_forward),
    _OnCases("backward", "the gradients against the formula in fp64", _ALL, Trial.check_backward),
    _OnCases("second-order", "gradients of gradients", _CPU + _GPU, formula_checks.second_order, _SMOOTH, 8, False),
    _OnCases(
        "forward-mode", "torch.func.jvp against backward", _CPU + _GPU, formula_checks.forward_mode, _SMOOTH, 8, False
    ),
    _Traced(
        "traced", "the graph behind higher orders against the formula", _CPU, formula_checks.traced, _SMOOTH, 8, False
    ),
    _OnCases(
        "fake", "shapes, strides and dtypes against those promised", _ALL, formula_checks.fake, _TWO_WIDTHS, 10, False
    ),
    _OnCases("compiled", "torch.compile against eager", _CPU + _GPU, formula_checks.compiled, _ORDINARY, 0, False),
    _OnCases(
        "memory", "inputs untouched, outputs all written, nothing beside", _ALL, memory_checks.memory, _TWO_WIDTHS, 10
    ),
    _OnCases(
        "saved", "backward from saved tensors in other layouts", _ALL, memory_checks.saved, _ORDINARY_FP32, 0, False
    ),
    _OnCases("replay", "recorded launches against a fresh run", _KERNELS, memory_checks.replay, _TWO_WIDTHS, 6, False),
    _OnCases("races", "the same bits in another thread order", _KERNELS, memory_checks.races, _TWO_WIDTHS, 10),
    kernel_checks.Cliffs("cliffs", "long axes and offsets past 32 bits", ("emulator",), kernel_checks.hold_at_cliff),
    _OnCases("sanitizer", "no race or unwritten memory", ("sanitized",), memory_checks.sanitizer, _TWO_WIDTHS, 10),
    kernel_checks.FollowsCoverage("coverage", "every variant, loop and branch", ("sanitized",), kernel_checks.hold),
    _OnCases("streams", "runs on torch's current stream", _GPU, gpu_checks.streams, _ORDINARY, 0, False),
    _OnCases("graph", "CUDA graph capture and replay", _GPU, gpu_checks.graph, _ORDINARY, 0, False),
    _Huge("huge", "tensors of over 2^31 elements", _GPU),
)


def check_named(name: str, backend: str) -> Check:
    checks = {each.name: each for each in CHECKS if backend in SETTINGS and unposed(backend) in each.backends}
    if name not in checks:
        raise UsageError(f"the backend {backend!r} has no check {name!r}; it has {', '.join(checks) or 'none'}")
    return checks[name]


def rerun(folder: str | Path, check: str, backend: str, case: Case | None = None, *, arch: int | None = None) -> None:
    """Run one check again, on one case if given. It raises Failure if the fault is still there.

    With `arch`, or a backend such as "emulator:90", the emulator poses as that GPU.
    """
    if arch is not None:
        (backend,) = posed([unposed(backend)], arch)
    # A check may be repeated on a backend that does not have it.
    chosen = check_named(check, next((each.backends[0] for each in CHECKS if each.name == check), backend))
    if case is None or not isinstance(chosen, CheckOfCases):
        chosen.run(open_folder(Path(folder)), backend, Effort(), lambda text: None)
    else:
        chosen.run_case(open_folder(Path(folder)), backend, case)
