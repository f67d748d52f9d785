"""The manual's examples work as written, its links lead somewhere, and type checkers see the ops."""

import ast
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import opkit
from opkit.cli import main
from opkit.core.discovery import builtin_names
from opkit.core.graph.rows import Row
from opkit.core.graph.vocabulary import POINTWISE
from scripts.write_stub import STUB, stub

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.M | re.S)
GUIDE = dict(re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", (ROOT / "docs/guide.md").read_text(), re.M | re.S))


def code_blocks(text):
    return [(m[2], textwrap.dedent(m[3])) for m in FENCE.finditer(text)]


def is_script(language, code):
    return language in ("py", "python") and code.startswith(("import ", "from "))


def follow(text, commands=()):
    """Write the text's files, and run its scripts and its lines that start with one of `commands`. Counts the steps."""
    steps = 0
    for language, code in code_blocks(text):
        if file := re.match(r"(?:#|//) (\w+/[\w.]+)\n", code):
            assert Path(file[1]).exists()
            Path(file[1]).write_text(code)
        elif language == "sh":
            for line in code.splitlines():
                if line.startswith(commands):
                    assert main(shlex.split(line, comments=True)[1:]) == 0
        elif is_script(language, code):
            exec(code, {"__name__": "__main__"})
        else:
            continue
        steps += 1
    return steps


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("title", ["An element-wise op", "A row-wise op", "A custom op"])
def test_the_guides_steps(title, empty_folder):
    assert follow(GUIDE[title], "opkit ") == len(code_blocks(GUIDE[title])) > 3


@pytest.mark.parametrize(("page", "name", "tensors"), [("README.md", "softclip", 1), ("docs/families.md", "gated", 2)])
def test_a_whole_op(page, name, tensors, empty_folder):
    """A whole `opkit check` would cost ten times as much, and the guide's steps run it."""
    assert follow((ROOT / page).read_text(), "opkit new") > 3
    function = opkit.load(name)
    inputs = [torch.randn(5, dtype=torch.float64, requires_grad=True) for _ in range(tensors)]
    expected = function(*inputs, 2.0)
    assert torch.autograd.gradcheck(function, (*inputs, 2.0))
    with opkit.backend("emulator"):
        torch.testing.assert_close(function(*inputs, 2.0), expected)
        assert torch.autograd.gradcheck(function, (*inputs, 2.0))


def test_the_op_with_several_outputs(empty_folder):
    follow((ROOT / "docs/families.md").read_text(), "opkit new")
    polar, inputs = opkit.load("polar"), torch.tensor([[1.0, 2.0], [0.5, -3.0]], dtype=torch.float64).requires_grad_()
    for backend in ("reference", "emulator"):
        with opkit.backend(backend):
            torch.testing.assert_close(torch.complex(*polar(*inputs)), torch.polar(*inputs))
            assert torch.autograd.gradcheck(lambda both: polar(*both), inputs)


def test_bringing_in_an_existing_kernel(empty_folder):
    assert follow((ROOT / "docs/existing-kernels.md").read_text(), "opkit new") == 6
    x, grad = torch.randn(5, 2).T.requires_grad_(), torch.randn(2, 5)
    with opkit.backend("emulator"):
        opkit.load("centre")(x).backward(grad)
    torch.testing.assert_close(x.grad, grad - grad.mean(-1, keepdim=True))


def has_scripts(page):
    return any(is_script(*block) for block in code_blocks(page.read_text()))


@pytest.mark.slow
def test_the_recipes_for_effects(empty_folder):
    text = (ROOT / "docs/effects.md").read_text()
    files = list(map(Path, re.findall(r"^# (\w+/\w+\.py)$", text, re.M)))
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    follow(text)
    folders = [f"./{file.parent}" for file in files if file.name == "mod.py"]
    assert len(folders) > 4 and main(["check", "--backend", "reference", "--backend", "emulator", *folders]) == 0


# The first three pages' scripts run above. Those of shipping.md need its package installed, which tests/shipping does.
SCRIPTED = [
    page
    for page in sorted(ROOT.glob("docs/*.md"))
    if page.stem not in ("guide", "existing-kernels", "effects", "shipping")
]


@pytest.mark.parametrize("page", list(filter(has_scripts, SCRIPTED)), ids=lambda page: page.name)
def test_a_pages_scripts_run(page, empty_folder):
    Path("script.py").touch()  # checking.md runs it
    assert follow(page.read_text()) > 0


def test_fragments_are_python():
    blocks = [block for page in PAGES for block in code_blocks(page.read_text())]
    assert all(ast.parse(code).body for language, code in blocks if language in ("py", "python"))


def prose(page):
    return FENCE.sub("", page.read_text())  # a C++ lambda looks like a link, and a comment like a heading


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def test_links_lead_somewhere():
    broken = [
        f"{page.name} links to {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in ROOT.glob("docs/*.md")} <= listed


def test_the_vocabulary_is_listed():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/formulas.md").read_text().replace("logsigmoid", "log_sigmoid")))
    reflected = {"rdiv", "rpow", "rmod", "rfloordiv"}  # what `2 / x` and its like call
    assert {*POINTWISE, *Row.REDUCING, *Row.SPREADING, *Row.NORMS} - listed == reflected


def test_the_stub_is_current():
    assert STUB.read_text() == stub(), "run `python -m scripts.write_stub`"


def test_mypy_sees_every_ops_signature(empty_folder):
    pytest.importorskip("mypy")
    right = ["import torch", "import opkit", "x = torch.ones(3)", "opkit.leaky_relu(x, negative_slope=0.1)"]
    wrong = ["opkit.leaky_relu(x, 'steep')", "opkit.swiglu(x)", "opkit.gleu(x)"]
    unknown = [f"opkit.{name}(x, no_such_argument=1)" for name in builtin_names()]
    Path("user.py").write_text("\n".join(right + wrong + unknown))
    Path("opkit").symlink_to(Path(opkit.__file__).parent)
    # Reading torch would take half a minute, so only the stub and the ops' own files are followed.
    Path("mypy.ini").write_text(
        "[mypy]\nfollow_imports = skip\nignore_missing_imports = True\ncache_dir = /dev/null\n"
        "[mypy-opkit,opkit.ops.*.mod]\nfollow_imports = silent\n"
    )
    command = [sys.executable, "-m", "mypy", "--no-site-packages", "user.py"]
    report = subprocess.run(command, capture_output=True, text=True).stdout
    failed = {int(line) for line in re.findall(r"^user.py:(\d+): error", report, re.M)}
    assert failed == set(range(len(right) + 1, len(right + wrong + unknown) + 1)), report
    assert set(re.findall(r'argument "no_such_argument" for "(\w+)"', report)) == set(builtin_names())
