"""Build the distributions, install them outside the checkout, make that read-only, and use it as a user would.

It needs the dev extra, git and g++, and no network: each environment borrows this Python's torch and NVRTC.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KINDS = ("elementwise", "rowwise", "custom")
NEW_FOLDERS = [f"./my_{kind}" for kind in KINDS]
OFFLINE = ("--quiet", "--disable-pip-version-check", "--no-index", "--no-deps", "--no-build-isolation")

# The command runs in the process for most steps, to spare each the import of torch.
PREAMBLE = """
import sys, torch, opkit
from opkit.cli import main
assert opkit.__file__.startswith(sys.prefix), f"opkit was imported from {opkit.__file__}"
"""

NEW_OPS = """
for kind in sys.argv[1:]:
    assert main(["new", f"my_{kind}", "--kind", kind]) == 0
"""

EVERY_OP = """
import doctest
from opkit.core.discovery import builtin_names, open_folder

for name in builtin_names():
    names = {"torch": torch, **vars(open_folder(name).module)}
    (example,) = doctest.DocTestFinder().find(getattr(opkit, name), globs=names)
    assert example.examples and not doctest.DocTestRunner().run(example).failed, name
"""

# One variant of each shows that its op.cu finds its headers.
EVERY_KERNEL = """
from opkit.build import Target, build
from opkit.core.discovery import builtin_names, open_folder

build([open_folder(name).units()[0] for name in builtin_names()], Target())
"""

BENCH = """
import contextlib, io
errors = io.StringIO()
with contextlib.redirect_stderr(errors):
    status = main(["bench", "--peers", "eager", *sys.argv[1:]])
# With no GPU, it stops once it has loaded the ops and planned their rows.
assert status == 0 if torch.cuda.is_available() else "need a CUDA GPU" in errors.getvalue(), errors.getvalue()
"""

SHIPPED_PTX = """
from opkit.build import Target, build
from opkit.core.discovery import open_folder

opkit.register_all()
assert torch.ops.example_ops.snake(torch.zeros(1), 1.0).item() == 0
units = open_folder("snake").units(90)
assert {(artifact.arch, artifact.fresh) for artifact in build(units, Target(arch=90))} == {("80", False)}
"""


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {problem}")


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    require(done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stdout}")
    return done.stdout


def hashes(folder: Path) -> dict[Path, str]:
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


class Installation:
    """An environment of its own, an empty folder to work in, and an empty cache."""

    def __init__(self, place: Path, requirement: str | Path) -> None:
        self.place, self.prefix, self.work = place, place / "venv", place / "work"
        venv.create(self.prefix, symlinks=True)
        self.work.mkdir()
        self.site = next(self.prefix.glob("lib/python*/site-packages"))
        borrowed = [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
        (self.site / "borrowed.pth").write_text("\n".join(borrowed))
        self.install(requirement)

    def run(self, program: str, *arguments: str | Path, cwd: Path | None = None, cache: str = "cache") -> str:
        command = self.prefix / "bin" / program, *arguments
        return run(*command, cwd=cwd or self.work, OPKIT_CACHE_DIR=str(self.place / cache))

    def python(self, code: str, *arguments: str, cache: str = "cache") -> None:
        self.run("python", "-c", PREAMBLE + code, *arguments, cache=cache)

    def install(self, requirement: str | Path) -> None:
        self.run("python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement)

    def freeze(self) -> None:
        run("chmod", "-R", "a-w", self.site, cwd=self.work)
        self._frozen = self._state()

    def require_unchanged(self) -> None:
        """Root ignores permissions. A folder's times also give away a file that was made and then removed."""
        changed = sorted({str(path) for path, _ in self._frozen ^ self._state()})
        require(not changed, f"the installation was written to: {changed}")

    def _state(self) -> set[tuple[Path, int]]:
        return {(path, path.lstat().st_ctime_ns) for path in (self.prefix, *self.prefix.rglob("*"))}


def commit_copy(source: Path) -> None:
    """A repository of the working tree as it is, so that building leaves nothing in the checkout."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    settings = ("-c", "user.name=opkit", "-c", "user.email=opkit@example.invalid", "-c", "commit.gpgsign=false")
    run("git", *settings, "commit", "-m", "Snapshot", cwd=source)


def build_wheel(source: Path, dist: Path) -> Path:
    """The sdist, then the wheel from it."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, source, cwd=source.parent)
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        held = {name.partition("/")[2] for name in sdist.getnames()}
    wanted = run("git", "ls-files", "opkit", "tests", "docs", "examples", "scripts", cwd=source).splitlines()
    require(held >= set(wanted), f"the sdist lacks {sorted(set(wanted) - held)}")
    return next(dist.glob("*.whl"))


def use_commands(installation: Installation, *, built: list[str], checked: list[str]) -> None:
    installation.python(NEW_OPS, *KINDS)
    require("up to date" in installation.run("opkit", "build", *built), "build said nothing")
    # The emulator is the backend that needs the headers and the runtime.
    installation.run("opkit", "check", *checked, "-j1", "--backend=emulator", "-k", "backward", "--json=check.json")
    require(json.loads((installation.work / "check.json").read_text()), "check stored no results")
    installation.python(EVERY_OP + BENCH, "gelu", *NEW_FOLDERS)


def from_wheel(source: Path, scratch: Path) -> Installation:
    installation = Installation(scratch / "wheel", build_wheel(source, scratch / "dist"))
    installation.freeze()
    # A row-wise op has too many variants to build them all here.
    use_commands(installation, built=["./my_elementwise", "./my_custom"], checked=NEW_FOLDERS)
    installation.python(EVERY_KERNEL)
    return installation


def from_git(source: Path, scratch: Path) -> Installation:
    """With the example package beside it, made as docs/shipping.md says."""
    installation = Installation(scratch / "git", f"git+{source.as_uri()}")
    project = shutil.copytree(source / "examples" / "op_package", scratch / "op_package")
    ops = project / "example_ops" / "ops"
    # PTX for one op of the two saves time, and shows that the other does without.
    installation.run("opkit", "build", ops / "snake", "--arch=80", "--out", ops / "prebuilt")
    installation.run("python", "-m", "build", "--no-isolation", project)
    installation.install(next(project.glob("dist/*.whl")))
    installation.freeze()

    # Rewriting a plugin's assertions would store bytecode beside it, where root can write.
    pytest = ("-m", "pytest", "--assert=plain", "-k", "emulator-forward")
    require(" passed" in installation.run("python", *pytest, cwd=project), "the plugin checked no op")
    require("example_ops.snake" in installation.run("opkit", "list"), "`opkit list` lacks the example package")
    installation.python(SHIPPED_PTX + BENCH, "snake", cache="empty cache")
    use_commands(installation, built=["example_ops.snake"], checked=["snake"])
    return installation


def main() -> None:
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="opkit-install-") as folder, ThreadPoolExecutor() as threads:
        scratch = Path(folder).resolve()
        source = scratch / "source"
        commit_copy(source)
        expected = hashes(source / "opkit")
        for done in [threads.submit(route, source, scratch) for route in (from_wheel, from_git)]:
            installation = done.result()
            differences = {str(name) for name, _ in expected.items() ^ hashes(installation.site / "opkit").items()}
            require(not differences, f"{installation.site} differs from the source in {sorted(differences)}")
            installation.require_unchanged()
            print(f"Installed from {installation.place.name}: {len(expected)} files, used and left unchanged")
    print(f"The installations work ({time.monotonic() - start:.0f} s)")


if __name__ == "__main__":
    main()
