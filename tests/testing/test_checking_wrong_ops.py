"""Proof that the checker can fail: right ops pass, and one small edit makes the check meant for it fail."""

from string import Template

import pytest

from opkit.core.discovery import open_folder
from opkit.testing.checks import CHECKS, Effort, Failure
from tests.testing.test_checking_coverage import FAULTS

FILES = {
    "mod.py": """
import torch
from opkit.core import Elementwise, reals

class Family(Elementwise):
    pass

_op = Family(__file__, tensors=$tensors, scalars={"k": reals(0.25, 4.0)})  # runner

def subject(*arguments):
    return _op(*arguments)

def test_zero_stays_zero(device):
    assert subject(*[torch.zeros(1, device=device) for _ in _op.tensors], 1.0).item() == 0
""",
    "cpu_kernel.py": """
import torch

def forward($names, k):
    return $forward

def derivative($names, k):
    return $derivative
""",
    "cuda_kernel.py": 'PTX, FORWARD, BACKWARD = "subject", "subject_forward", "subject_backward"',
    "op.cu": """
#include <opkit/elementwise.cuh>

struct Op {
  template <class T> __device__ static T f($parameters, T k) { return $f; }
  template <class T> __device__ static auto df($parameters, T k) { return $df; }
};

// Stands in for the family's dense loop, so that an edit can reach the memory accesses.
namespace opkit::elementwise {
template <class Map, int K>
__device__ void loop(const Slots<K>& slots, const config::Scalars& scalars, Dense<K> layout) {
  const Operand first{slots.slot[0], layout.kind[0]}, last{slots.slot[K - 1], layout.kind[K - 1]};
  const config::Real zero = 0;
  dense<Map>(slots, scalars, layout);
}
}
#define dense loop

OPKIT_ELEMENTWISE(Op, subject_forward, subject_backward)
""",
}

UNARY = {"tensors": '{"x": reals()}', "names": "x", "parameters": "T x"}
BINARY = {"tensors": '{"x": reals(), "y": reals()}', "names": "x, y", "parameters": "T x, T y"}
RIGHT_OPS = {
    "smooth": UNARY
    | {"forward": "k * torch.tanh(x)", "derivative": "k * (1 - torch.tanh(x) ** 2)"}
    | {"f": "k * tanh(x)", "df": "k * (1 - tanh(x) * tanh(x))"},
    "kinked": UNARY
    | {"forward": "torch.where(x > k, k, x)", "derivative": "torch.where(x > k, 0, torch.ones_like(x))"}
    | {"f": "x > k ? k : x", "df": "T(x > k ? 0 : 1)"},
    "binary": BINARY
    | {"forward": "x * y + k * y", "derivative": "y, x + k"}
    | {"f": "x * y + k * y", "df": "opkit::partials(y, x + k)"},
}

LOOP = "dense<Map>(slots, scalars, layout);"
IN_BACKWARD = "if (Map::reads > config::tensors)"
HALF_PRODUCT = "opkit::widen(opkit::narrow<opkit::Stored>(x * y))"
FAST_ROUTE = "def fast_forward(x, k):\n    return k * torch.tanh(x.half()).to(x.dtype)\n\ndef forward"
AS_IF_CONTIGUOUS = "[x.as_strided(x.shape, x.contiguous().stride()) if x.dim() == 2 and x.mT.is_contiguous() else x]"


def override(method, body):
    """Edits that give the op's family a wrong method."""
    return "mod.py", {"    pass": f"    def {method}:\n        {body}"}


def in_runner(arguments):
    """An edit that gives the op's runner a wrong `prepare`. `right(reads)` is what the real one would have run."""
    edit = (
        "\nreal = _op.runner.prepare\n"
        "def prepare(backend, reads, wanted, scalars, kept=None):\n"
        "    right = lambda reads, backend=backend: real(backend, reads, wanted, scalars)(reads)\n"
        f"    return lambda reads: {arguments}\n"
        "_op.runner.prepare = prepare"
    )
    return "mod.py", {"  # runner": edit}


def in_formula(edits):
    return "cpu_kernel.py", edits


def in_kernel(old, new):
    return "op.cu", {old: new}


CALL = "__call__(self, x, k)"
ON_REFERENCE = "right(reads, __import__('opkit').backends.selection.REFERENCE)"
# `tolist` on the CPU is hidden from a recording.
READS_A_VALUE = """
real = _op.planner.plan
def plan(*arguments):
    run = real(*arguments)
    return lambda reads, scalars: [first_again(t) for t in run(reads, scalars)]
def first_again(t):
    if t.numel():
        t[(0,) * t.dim()].fill_(t[(0,) * t.dim()].tolist())
    return t
_op.planner.plan = plan
"""

# For each backend and check: the fault's name, then the right op, the edit, and words from the failure.
# fmt: off
WRONG_OPS = {
    ("reference", "own"): {
        "formula with an offset": ("smooth", in_formula({"k * torch.tanh(x)": "k * torch.tanh(x) + 1"}), "mod.py:14"),
    },
    ("reference", "derivative"): {
        "off by 0.1%": ("smooth", in_formula({"k * (1": "1.001 * k * (1"}), "gradient of x"),
        "scalar forgotten": ("smooth", in_formula({"k * (1": "(1"}), "gradient of x"),
        "wrong second partial": ("binary", in_formula({"y, x + k": "y, x"}), "gradient of y"),
        "a partial missing": ("binary", in_formula({"y, x + k": "y"}), "one partial for each"),
        "wrong branch at the kink": ("kinked", in_formula({"x > k, 0": "x >= k, 0"}), "gradient of x"),
    },
    ("reference", "differences"): {
        "a detach fools autograd too": (
            "binary", in_formula({"k * y": "k * y.detach()", "y, x + k": "y, x"}), "change of y"),
    },
    ("reference", "forward"): {
        "fast route in half precision": ("smooth", in_formula({"def forward": FAST_ROUTE}), "should be"),
    },
    ("reference", "second-order"): {
        "opaque derivative": ("smooth", in_formula({"tanh(x) ** 2": "tanh(x.detach()) ** 2 + 0 * x"}), "second deriv"),
    },
    ("reference", "forward-mode"): {
        "tangent lost": ("smooth", in_formula({"k * torch.tanh(x)": "k * torch.tanh(x.detach()) + 0 * x"}), "gives"),
    },
    ("reference", "fake"): {
        "strides unlike the fake's": (
            "smooth", in_runner("[each.contiguous() for each in right(reads)]"), "told"),
    },
    ("reference", "compiled"): {
        "differs when compiled": (
            "smooth",
            override(CALL, "return super().__call__(x, 2 * k if torch.compiler.is_compiling() else k)"),
            "under torch.compile"),
    },
    ("reference", "memory"): {
        "formula works in place": ("smooth", in_formula({"k * torch.tanh(x)": "k * x.tanh_()"}), "changed x in place"),
        "output is the input": ("smooth", in_runner("reads"), "shares memory"),
    },
    ("emulator", "own"): {
        "kernel with an offset": ("smooth", in_kernel("k * tanh(x);", "k * tanh(x) + 1;"), "mod.py:14"),
    },
    ("emulator", "forward"): {
        "value off by 0.1%": ("smooth", in_kernel("k * tanh(x);", "T(1.001) * k * tanh(x);"), "should be"),
        "NaN dropped": ("kinked", in_kernel("x > k ? k : x", "fmin(x, k)"), "should be nan"),
        "half-precision arithmetic": ("binary", in_kernel("x * y +", f"{HALF_PRODUCT} +"), "float16"),
        "fp32 maths for fp64": ("smooth", in_kernel("k * tanh(x);", "k * tanhf(x);"), "float64"),
        "exp overflows": ("smooth", in_kernel("k * tanh(x);", "k * expm1(2 * x) / (exp(2 * x) + 1);"), "is nan"),
        "cancellation near 0": ("smooth", in_kernel("k * tanh(x);", "k * (1 - 2 / (exp(2 * x) + 1));"), "should be"),
        "inputs swapped": ("binary", in_kernel("T f(T x, T y", "T f(T y, T x"), "should be"),
        "strides ignored": ("smooth", override(CALL, f"return super().__call__(*{AS_IF_CONTIGUOUS}, k)"), "strides"),
        "silent fallback": (
            "smooth", in_runner(ON_REFERENCE), "no kernel"),
        "divergent barrier": (
            "smooth", in_kernel(LOOP, f"if (threadIdx.x) __syncthreads(); else __syncwarp(); {LOOP}"), "op.cu:15"),
    },
    ("emulator", "backward"): {
        "df off by 0.1%": ("smooth", in_kernel("k * (1", "T(1.001) * k * (1"), "gradient of x"),
        "wrong second partial in df": ("binary", in_kernel("(y, x + k)", "(y, x)"), "gradient of y"),
        "wrong branch at the kink in df": ("kinked", in_kernel("x > k ? 0", "x >= k ? 0"), "gradient of x"),
        "incoming gradient ignored": (
            "smooth",
            in_runner("right([reads[0] * 0 + 1, *reads[1:]] if wanted else reads)"),
            "gradient of x"),
    },
    ("emulator", "memory"): {
        "writes nothing": ("smooth", in_kernel(LOOP, ""), "was not written"),
        "tail lost": ("smooth", in_kernel(LOOP, f"if (layout.count > 8) layout.count &= ~7; {LOOP}"), "not written"),
        "writes past the end": ("smooth", in_kernel(LOOP, f"{LOOP} last.store(layout.count, zero);"), "bytes past"),
        "writes before the start": ("smooth", in_kernel(LOOP, f"{LOOP} last.store(-1, zero);"), "bytes before"),
        "input overwritten": ("smooth", in_kernel(LOOP, f"{LOOP} first.store(0, zero);"), "forward changed x"),
        "incoming gradient overwritten": (
            "smooth", in_kernel(LOOP, f"{LOOP} {IN_BACKWARD} first.store(0, zero);"), "changed the incoming"),
    },
    ("emulator", "saved"): {
        "strides of a saved tensor ignored": (
            "smooth",
            in_runner(f"right([reads[0], *(lambda x: {AS_IF_CONTIGUOUS})(reads[1])] if wanted else reads)"),
            "gradient of x"),
    },
    ("emulator", "replay"): {
        "a value decides the launch": ("smooth", ("mod.py", {"  # runner": READS_A_VALUE}), "in a replay"),
    },
    ("emulator", "races"): {
        "two warps write one place": (
            "smooth", in_kernel(LOOP, f"{LOOP} if (threadIdx.x == 32) last.store(0, zero);"), "reverse order"),
    },
    ("sanitized", "sanitizer"): {
        "two lanes write one place": (
            "smooth", in_kernel(LOOP, f"{LOOP} if (threadIdx.x == 1) last.store(0, zero);"), "a race"),
    },
}
# fmt: on


def write_op(directory, kind):
    folder = directory / "subject"
    folder.mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(Template(text).substitute(RIGHT_OPS[kind]))
    return folder


def run_check(folder, backend, name):
    (check,) = (check for check in CHECKS if check.name == name and backend in check.backends)
    check.run(folder, backend, Effort(), lambda case: None)


def faults():
    return [(*where, name, *fault) for where, named in WRONG_OPS.items() for name, fault in named.items()]


@pytest.mark.slow
@pytest.mark.parametrize("kind", RIGHT_OPS)
def test_the_right_op_passes(kind, tmp_path):
    folder = open_folder(write_op(tmp_path, kind))
    for backend, check in dict.fromkeys(fault[:2] for fault in faults() if fault[3] == kind):
        run_check(folder, backend, check)


@pytest.mark.slow
@pytest.mark.parametrize("fault", faults(), ids=lambda fault: "-".join(fault[:3]))
def test_the_wrong_op_is_caught(fault, tmp_path, edit):
    backend, check, _, kind, (file, edits), words = fault
    folder = write_op(tmp_path, kind)
    for old, new in edits.items():
        edit(folder / file, old, new)
    with pytest.raises(Failure) as caught:
        run_check(open_folder(folder), backend, check)
    assert words in str(caught.value)
    with pytest.raises(Failure) as again:
        exec(caught.value.reproduce, {})
    assert again.value.message == caught.value.message


def test_every_check_that_needs_no_gpu_has_a_wrong_op():
    names = {check.name for check in CHECKS if {"reference", "emulator", "sanitized"} & set(check.backends)}
    names.remove("traced")  # its wrong op is an element-wise one, in tests/core/test_higher_orders.py
    assert names == {check for _, check in WRONG_OPS} | {check for (_, check), *_ in FAULTS.values()}
