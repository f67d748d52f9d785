"""What was written against release 0.1.0 keeps working: surface.txt, the op folders in folders/, and a pickled model.

Names are reached by import and getattr alone, so a module may move if its old path is forwarded. New names, flags and
optional parameters pass.
"""

import argparse
import importlib
import math
import re
import runpy
import shutil
import sys
from functools import reduce
from inspect import Parameter, signature
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import opkit
import opkit.cli

HERE = Path(__file__).parent
FOLDERS = HERE / "folders"


def recorded(kind):
    """The lines of each section of one kind, by the section's subject."""
    sections = re.findall(rf"^\[{kind} (.+)\]\n((?:.+\n)*)", (HERE / "surface.txt").read_text(), re.MULTILINE)
    return {subject: lines.splitlines() for subject, lines in sections}


def parameter_breaks(old, new):
    """Why some call that fits the signature `old` would fail, or mean something else, with `new`."""
    old, new = old.parameters, new.parameters
    starred = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    for place, was in enumerate(old.values()):
        by_name = was.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        if by_name:
            now = new.get(was.name)
        elif was.kind in starred:
            now = next((each for each in new.values() if each.kind == was.kind), None)
        else:
            now = next(iter(list(new.values())[place:]), None)
        if now is None or now.kind not in (was.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{was.name} is gone"
        elif was.kind < Parameter.KEYWORD_ONLY and list(new).index(now.name) != place:
            yield f"{was.name} has moved"
        elif was.default is not was.empty and now.default is now.empty:
            yield f"{was.name} is now required"
        elif was.default not in (was.empty, ...) and was.default != now.default:
            yield f"the default of {was.name} has changed"
    unnamed = sum(was.kind == Parameter.POSITIONAL_ONLY for was in old.values())
    for now in list(new.values())[unnamed:]:
        if now.name not in old and now.kind not in starred and now.default is now.empty:
            yield f"{now.name} is new and required"


def name_breaks(owner, lines):
    for line in lines:
        name, bracket, parameters = line.removesuffix(")").partition("(")
        try:
            found = reduce(getattr, name.split("."), owner)
        except AttributeError:
            yield f"{name} is gone"
            continue
        if bracket:
            old = signature(eval(f"lambda {parameters}: None", {"inf": math.inf, "torch": torch}))
            yield from (f"{name}: {problem}" for problem in parameter_breaks(old, signature(found)))


def test_modules_keep_their_names_and_parameters():
    breaks = {
        name: list(name_breaks(importlib.import_module(name), lines)) for name, lines in recorded("module").items()
    }
    assert {name: found for name, found in breaks.items() if found} == {}


def test_returned_objects_keep_their_attributes():
    objects = {
        "emulator": importlib.import_module("opkit.backends.emulator").emulator(),
        "patch_report": opkit.nn.patch(torch.nn.LayerNorm(2)),
        "check_result": opkit.testing.Result(op="relu", backend="reference", check="forward", status="passed"),
    }
    assert [each for name, owner in objects.items() for each in name_breaks(owner, recorded("object")[name])] == []


def test_a_launch_function_gets_the_same_gpu_and_t(tmp_path, monkeypatch):
    seen = []

    def look(**given):
        seen.append([each for name, owner in given.items() for each in name_breaks(owner, recorded("object")[name])])

    monkeypatch.setitem(sys.modules, "onlooker", SimpleNamespace(look=look))
    folder = shutil.copytree(FOLDERS / "own_kernels", tmp_path / "own_kernels")
    with (folder / "cuda_kernel.py").open("a") as file:
        file.write("def forward(gpu, t):\n    __import__('onlooker').look(gpu=gpu, t=t)\n    t.out, t.scale\n")
    with opkit.backend("emulator"):
        opkit.load(folder)(torch.ones(2, 3))
    assert seen and not any(seen), seen


def flag_breaks(parser, lines):
    """A line has the spellings of a flag, or a positional argument's name, and then its settings."""
    actions = [action for action in parser._actions if action.dest != "help"]
    positionals, met = (action for action in actions if not action.option_strings), []
    for line in lines:
        name, *settings = line.split("; ")
        old = eval(f"dict({', '.join(settings)})")
        if name.startswith("-"):
            now = next((action for action in actions if set(name.split()) <= set(action.option_strings)), None)
        else:
            now = next(positionals, None)
        met.append(now)
        if now is None:
            yield f"{name} is gone"
        elif now.nargs != old.get("nargs") and (old.get("nargs"), now.nargs) != (None, "?"):
            yield f"{name} takes another number of values"
        elif (str(now.default) if isinstance(now.default, Path) else now.default) != old.get("default"):
            yield f"the default of {name} has changed"
        elif now.choices and not set(old.get("choices", ())) <= set(now.choices):
            yield f"{name} has lost a choice"
    for action in actions:
        if action.required and action.nargs != "*" and (action.option_strings or action not in met):
            yield f"{action.dest} is now required"


def plugin_parser():
    """The plugin's options, and its configuration settings as --ini-NAME."""
    parser = argparse.ArgumentParser()
    group = SimpleNamespace(addoption=parser.add_argument)

    def addini(name, *_, default=None, **__):
        parser.add_argument(f"--ini-{name}", default=default)

    plugin = importlib.import_module("opkit.testing.plugin")
    plugin.pytest_addoption(SimpleNamespace(getgroup=lambda *_, **__: group, addini=addini))
    return parser


def command_parser(command, monkeypatch):
    """The parser that this command line reaches."""

    class Reached(BaseException): ...

    def stop(parser, arguments=None, namespace=None):
        commands = [action for action in parser._actions if action.nargs == argparse.PARSER]
        raise Reached(commands[0].choices[arguments[0]] if commands else parser)

    with monkeypatch.context() as patch, pytest.raises(Reached) as reached:
        patch.setattr(argparse.ArgumentParser, "parse_known_args", stop)
        patch.setattr(sys, "argv", [command])
        if command == "build_ptx.py":
            runpy.run_path(str(HERE.parent.parent / command), run_name="__main__")
        else:
            opkit.cli.main(command.split()[1:])
    return reached.value.args[0]


@pytest.mark.parametrize("command", recorded("command"))
def test_a_command_keeps_its_flags(command, monkeypatch):
    parser = plugin_parser() if command == "pytest" else command_parser(command, monkeypatch)
    assert list(flag_breaks(parser, recorded("command")[command])) == []


def schema_breaks(old, new):
    """An exported program passes its arguments by position, so a type may only widen."""
    wider = {("int", "SymInt"), ("int", "Scalar"), ("float", "SymFloat"), ("float", "Scalar")}
    (was, old_results), (now, new_results) = (text.partition("(")[2].split(") -> ") for text in (old, new))
    was, now = was.split(", "), [argument for argument in now.split(", ") if argument != "*"]
    if new_results != old_results or len(now) < len(was) or any("=" not in added for added in now[len(was) :]):
        yield f"{old} is now {new}"
    for before, after in zip(was, now, strict=False):
        (old_type, old_name), (new_type, new_name) = before.split(), after.partition("=")[0].split()
        if old_name != new_name or not (new_type in (old_type, f"{old_type}?") or (old_type, new_type) in wider):
            yield f"{old}: {before} is now {after}"


def test_operators_keep_their_schemas():
    opkit.register_all()
    breaks = []
    for old in recorded("operators")["opkit"]:
        breaks += schema_breaks(old, str(getattr(torch.ops.opkit, old.partition("(")[0]).default._schema))
    assert breaks == []


def arguments_for(name, device):
    if name == "copied_attention":
        tensors = [*torch.randn(3, 2, 1, 5, 8), torch.randn(1, 1, 5, 5)]
    else:
        tensors = [torch.randn(3, 5), torch.randn(5)] if name == "along_rows" else [torch.randn(3, 5)]
    return [tensor.to(device).requires_grad_() for tensor in tensors]


FORMULAS = {
    "pointwise": torch.tanh,
    "along_rows": lambda x, gain: x / x.norm(dim=-1, keepdim=True) * gain,
    "own_kernels": lambda x: x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt(),
    # A renamed copy of triangle_attention, which imports from the built-in folders by their absolute paths.
    "copied_attention": lambda q, k, v, bias: (q @ k.mT / 8**0.5 + bias).softmax(-1) @ v,
}


def assert_folder_runs(name, device):
    arguments = arguments_for(name, device)
    found, expected = opkit.load(FOLDERS / name)(*arguments), FORMULAS[name](*arguments)
    incoming = torch.randn_like(expected)
    results = ((out, torch.autograd.grad(out, arguments, incoming)) for out in (found, expected))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_frozen_folder_runs_its_formula(name):
    with opkit.backend("reference"):
        assert_folder_runs(name, "cpu")


@pytest.mark.parametrize("name", FORMULAS)
def test_a_frozen_folder_runs_its_kernels(name, kernel_device):
    assert_folder_runs(name, kernel_device)


@pytest.mark.parametrize(("width", "dtype"), [(8, torch.float32), (64, torch.bfloat16)], ids=["staged", "fused"])
def test_a_copy_of_the_multiplication_runs_its_own_kernels(width, dtype, kernel_device):
    """It imports the built-in's launches, which were written for the kernels that it holds."""

    def draw(*shape):
        return torch.randn(shape, device=kernel_device, dtype=dtype, requires_grad=True)

    rows = {"p_in": 2 * width, "g_in": 2 * width, "p_out": width, "g_out": width}
    x, weights = draw(4, 4, width), {f"{name}_weight": draw(count, width) / 8 for name, count in rows.items()}
    copy, incoming = opkit.load(FOLDERS / "copied_multiplication"), torch.randn_like(x)
    found = copy(x, **weights)
    with opkit.backend("reference"):
        expected = opkit.triangle_multiplicative_update(x, **weights)
    results = ((out, *torch.autograd.grad(out, (x, *weights.values()), incoming)) for out in (found, expected))
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < max(4 * torch.finfo(dtype).eps, 1e-5) * theirs.norm()


def build_with_headers(name, headers, tmp_path):
    """Build a copy of a frozen folder whose op.cu first includes each header and uses its names."""
    lines = []
    for header, names in headers.items():
        lines.append(f"#include <opkit/{header}>")
        for each in names:
            macro = f"#ifndef {each}\n#error {each} is gone\n#endif"
            lines.append(f"namespace uses_{len(lines)} {{ using {each}; }}" if "::" in each else macro)
    source = shutil.copytree(FOLDERS / name, tmp_path / name) / "op.cu"
    source.write_text("\n".join([*lines, source.read_text()]))
    with opkit.backend("emulator"):
        return opkit.load(source.parent)(*arguments_for(name, "cpu"))


# These need the constants that opkit generates for one kind of op. The custom template includes all others, each
# after those that it includes itself.
INCLUDED_BY = {
    "operand.cuh": "pointwise",
    "elementwise.cuh": "pointwise",
    "rowwise.cuh": "along_rows",
    "attention.cuh": "copied_attention",
}


@pytest.mark.parametrize("name", FORMULAS)
def test_headers_declare_their_names(name, tmp_path):
    headers = {
        each: names for each, names in recorded("header").items() if INCLUDED_BY.get(each, "own_kernels") == name
    }
    assert headers and build_with_headers(name, headers, tmp_path).isfinite().all()


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_pickled_patched_model_loads_and_runs(place, monkeypatch):
    # Inside a patched module these two stay the host's classes, of which opkit reads only the parameters.
    host = SimpleNamespace(Attention=torch.nn.Module, OpenfoldLinear=torch.nn.Linear)
    monkeypatch.setitem(sys.modules, "patch_hosts", host)
    model = torch.load(HERE / "patched_model.pt", place, weights_only=False)
    stored = torch.load(HERE / "patched_model_values.pt", place)
    x, found, expected = stored["x"].requires_grad_(), {}, {}
    for name, call in stored["calls"].items():
        out = model[name](x, **call["keywords"])
        found[name] = out, *torch.autograd.grad(out, x, stored["incoming"])
        expected[name] = call["out"], call["gradient"]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("now", "problem"),
    [
        (lambda x, dim=-1, *, eps=0.5: None, None),
        (lambda x=None, dim=-1, eps=0.5, *more, out=None: None, None),
        (lambda input, dim=-1, *, eps=0.5: None, "x is gone"),
        (lambda x, dim=-1: None, "eps is gone"),
        (lambda x, *, dim=-1, eps=0.5: None, "dim is gone"),
        (lambda x, eps=0.5, dim=-1: None, "dim has moved"),
        (lambda x, dim, *, eps=0.5: None, "dim is now required"),
        (lambda x, dim=0, *, eps=0.5: None, "the default of dim has changed"),
        (lambda x, dim=-1, *, eps=0.5, out: None, "out is new and required"),
    ],
)
def test_a_broken_parameter_is_noticed(now, problem):
    found = name_breaks(SimpleNamespace(f=now), ["f(x, dim=-1, *, eps=0.5)"])
    assert next(found, None) == (problem and f"f: {problem}")


def test_a_missing_name_is_noticed(monkeypatch):
    errors = importlib.import_module("opkit.errors")
    monkeypatch.delattr(errors, "LaunchError")
    assert list(name_breaks(errors, recorded("module")["opkit.errors"])) == ["LaunchError is gone"]


def test_a_broken_flag_is_noticed():
    parser = argparse.ArgumentParser()
    parser.add_argument("--jobs")
    parser.add_argument("--seed", default=1)
    parser.add_argument("--kind", choices=["a", "c"])
    parser.add_argument("--deep")
    parser.add_argument("--new", required=True)
    lines = ["-j --jobs", "--seed; default=0", "--kind; choices=['a', 'b']", "--deep; nargs=0"]
    assert list(flag_breaks(parser, lines)) == [
        "-j --jobs is gone",
        "the default of --seed has changed",
        "--kind has lost a choice",
        "--deep takes another number of values",
        "new is now required",
    ]


def test_a_broken_schema_is_noticed():
    old = "f(Tensor x, int dim) -> Tensor"
    assert not list(schema_breaks(old, "opkit::f(Tensor x, SymInt dim, float eps=1.) -> Tensor"))
    for new in ("(int dim, Tensor x) -> Tensor", "(Tensor x, int dim, float eps) -> Tensor", "(Tensor x) -> Tensor"):
        assert list(schema_breaks(old, f"opkit::f{new}"))


@pytest.mark.parametrize(
    "headers", [{"vanished.cuh": []}, {"numerics.cuh": ["opkit::vanished"]}, {"numerics.cuh": ["OPKIT_vanished"]}]
)
def test_a_broken_header_is_noticed(headers, tmp_path):
    with pytest.raises(opkit.errors.BuildError, match="vanished"):
        build_with_headers("own_kernels", headers, tmp_path)
