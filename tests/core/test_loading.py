"""A loaded op stays one version, in any thread or process, and no cache outlives an edit."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opkit
from opkit.core.discovery import open_folder
from opkit.core.folder.scaffold import new_op
from opkit.errors import UsageError

FAR = torch.tensor([50.0])


@pytest.mark.parametrize("new_signature", [False, True])
def test_a_function_keeps_its_version(folder, edit, new_signature):
    torch.compiler.reset()
    first = opkit.load(folder)
    edit(folder / "cpu_kernel.py", "return limit *", "return 2 * limit *")
    if new_signature:
        edit(folder / "mod.py", "100.0)}", '100.0), "unused": reals()}')
        edit(folder / "mod.py", "_op(x, limit)", "_op(x, limit, 0.0)")
        edit(folder / "cpu_kernel.py", "limit: float", "limit: float, unused: float")
    second = opkit.load(folder)
    for wrap in (lambda f: f, torch.func.vmap, lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)):
        assert [wrap(function)(FAR).item() for function in (first, second)] == [1, 2]
    with pytest.raises(UsageError, match="edited and loaded again"):
        torch.fx.symbolic_trace(lambda x: first(x))


def test_threads_load_at_once(tmp_path):
    folders, interval = [new_op("softclip", tmp_path / place) for place in "ab"], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            values = list(pool.map(lambda path: torch.func.vmap(opkit.load(path))(FAR).item(), folders * 24))
    finally:
        sys.setswitchinterval(interval)
    assert values == [1] * 48


@pytest.mark.slow
def test_a_loaded_op_travels(tmp_path, run_python):
    folders = [new_op("softclip", tmp_path / place) for place in ("ein Ordner ü", "gone")]
    for index, folder in enumerate(folders):
        holder = torch.nn.Module()
        holder.first, holder.second = opkit.load(folder), opkit.load(folder)
        assert pickle.loads(pickle.dumps(holder)).first is holder.first
        torch.save(holder, tmp_path / f"{index}.pt")
    folders[1].rename(tmp_path / "elsewhere")
    code = """
        import sys, torch
        holder = torch.load(f"{sys.argv[1]}/0.pt", weights_only=False)
        print(holder.first(torch.tensor(50.0)).item(), holder.second(torch.tensor(50.0), 2).item())
        torch.save(holder, f"{sys.argv[1]}/again.pt")
        try:
            torch.load(f"{sys.argv[1]}/1.pt", weights_only=False)
        except RuntimeError as error:
            print(error)
    """
    values, refusal = run_python(code, tmp_path).splitlines()
    assert values == "1.0 2.0" and f"loaded from {folders[1]}" in refusal


@pytest.fixture
def with_helper(folder, edit, tmp_path):
    """The formula is scaled by a constant that lies two imports away, outside the folder."""
    (tmp_path / "scaling").mkdir()
    (tmp_path / "scaling" / "__init__.py").touch()
    (tmp_path / "scaling" / "near.py").write_text("from .far import FACTOR\n")
    (tmp_path / "scaling" / "far.py").write_text("FACTOR = 1\n")
    edit(folder / "cpu_kernel.py", "return limit *", "from scaling.near import FACTOR\n    return FACTOR * limit *")
    return folder


def test_the_digest_covers_helpers_and_data(with_helper, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    digests = [open_folder(with_helper).op.source.digest for _ in range(2)]
    for path in (tmp_path / "scaling" / "far.py", with_helper / "table.json"):
        path.write_text("2")
        digests.append(open_folder(with_helper).op.source.digest)
    assert digests[0] == digests[1] and len(set(digests)) == 3


@pytest.mark.slow
def test_the_compile_cache_forgets_an_edited_helper(with_helper, tmp_path, run_python):
    """Through the public operator and on another thread, so only the cache's tag tells the versions apart."""
    code = """
        import sys, threading, torch, opkit
        sys.path.insert(0, sys.argv[1])
        opkit.load(f"{sys.argv[1]}/softclip")
        compiled = torch.compile(lambda x: torch.ops.opkit_local.softclip(x, 1.0), fullgraph=True)
        thread = threading.Thread(target=lambda: print(compiled(torch.tensor([50.0])).item()))
        thread.start()
        thread.join()
    """
    assert run_python(code, tmp_path).strip() == "1.0"
    (tmp_path / "scaling" / "far.py").write_text("FACTOR = 20\n")
    assert run_python(code, tmp_path).strip() == "20.0"
