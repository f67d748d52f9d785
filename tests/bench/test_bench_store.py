"""Stored results, and the tables that are written from them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from opkit.bench import store
from opkit.bench.results import Figures, Row
from opkit.cli import main

PAGE = "# Speed\n<!-- bench: gelu mul -->\nstale\n<!-- /bench -->\nThe end.\n"


def row(op, label, time=100.0):
    figures = Figures({"opkit": time, "eager": 200.0}, 1.5, "eager", 200 / time, True, {"opkit": 2**21}, 10, 90.0)
    facts = {"device": "H100", "date": "2026-01-02", "torch": "2.11.0"}
    return Row(op, label, passes={"forward": figures}, absent={"compile": "missing"}, environment=facts)


@pytest.fixture
def results(tmp_path):
    path = tmp_path / "results.json"
    store.update(path, [row("gelu", "a"), row("gelu", "b")], drop_others=True)
    store.update(path, [row("neg", "a")], drop_others=True)
    return path


def test_rows_are_replaced_in_place(results):
    store.update(results, [row("gelu", "a", 50.0)], drop_others=False)
    assert store.read(results) == {"gelu": [row("gelu", "a", 50.0), row("gelu", "b")], "neg": [row("neg", "a")]}
    assert list(results.parent.iterdir()) == [results]


def test_a_whole_op_replaces_only_itself(results):
    store.update(results, [row("gelu", "c")], drop_others=True)
    assert store.read(results) == {"gelu": [row("gelu", "c")], "neg": [row("neg", "a")]}


def test_unknown_fields_are_read_past_and_a_newer_format_is_refused(results, capsys):
    document = json.loads(results.read_text())
    document["ops"]["neg"]["rows"][0]["colour"] = "red"
    results.write_text(json.dumps(document))
    assert store.read(results)["neg"] == [row("neg", "a")]
    results.write_text(json.dumps(document | {"version": store.VERSION + 1}))
    assert main(["bench", "--json", str(results)]) == 2
    assert "newer opkit" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [b"", b"notes", b"\xff\xfe\xfd", b"[]", b'{"a": 1}', b'{"format": "opkit-bench", "version": 1, "ops": 3}'],
)
def test_another_file_is_refused_and_kept(tmp_path, capsys, content):
    path = tmp_path / "mine.json"
    path.write_bytes(content)
    assert main(["bench", "gelu", "--json", str(path)]) == 2
    assert "does not hold results" in capsys.readouterr().err
    assert path.read_bytes() == content


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_docs_are_rewritten_between_the_markers(results, tmp_path, newline):
    page = tmp_path / "page.md"
    page.write_text(PAGE, newline=newline)
    command = ["bench", "--no-run", "--json", str(results), "--docs", str(page)]
    assert main(command) == 0
    written, text = page.read_bytes(), page.read_text()
    assert text.startswith("# Speed\n<!-- bench: gelu mul -->\n")
    assert "Not measured: mul." in text and text.endswith(".\n\n<!-- /bench -->\nThe end.\n")
    assert "| gelu a | 100 | 200 | missing | 90.0 | 2.00x | 1.5x | met | 2 | - |" in text
    assert "Measured on H100, 2026-01-02: torch 2.11.0." in text
    assert "stale" not in text and "neg" not in text
    assert written == text.replace("\n", newline).encode()
    assert main(command) == 0
    assert page.read_bytes() == written


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("No markers\n", "nowhere to put"), ("<!-- bench: gelu -->\nMy words\n" + PAGE, "page.md:1: this marker has no")],
)
def test_a_page_with_bad_markers_is_refused_and_kept(results, tmp_path, capsys, text, complaint):
    page = tmp_path / "page.md"
    page.write_text(text)
    assert main(["bench", "--json", str(results), "--docs", str(page)]) == 2
    assert complaint in capsys.readouterr().err
    assert page.read_text() == text


def test_stored_rows_are_shown_without_a_run(results, capsys):
    assert main(["bench", "gelu", "-k", "GELU b", "--no-run", "--json", str(results)]) == 0
    shown = capsys.readouterr().out
    assert "gelu b" in shown and "gelu a" not in shown and "neg" not in shown
    assert main(["bench", "mul", "--no-run", "--json", str(results)]) == 2


@pytest.mark.parametrize(
    ("filters", "shown"),
    [
        ('only="gelu b" only=neg', ["gelu b", "neg a"]),
        ('without="gelu b"', ["gelu a", "neg a"]),
        ("but=b", []),
        ('only="', []),
    ],
)
def test_a_marker_chooses_rows(results, tmp_path, filters, shown):
    page = tmp_path / "page.md"
    page.write_text(f"<!-- bench: gelu neg {filters} -->\n<!-- /bench -->\n")
    assert main(["bench", "--no-run", "--json", str(results), "--docs", str(page)]) == (0 if shown else 2)
    assert [name for name in ("gelu a", "gelu b", "neg a") if f"| {name} |" in page.read_text()] == shown


def test_a_merge_replaces_and_adds_only_the_chosen_rows(results, tmp_path, capsys):
    chain = replace(row("gelu", "chained host time"), kind="chain")
    fresh = tmp_path / "fresh.json"
    store.update(fresh, [row("gelu", "b", 50.0), chain, row("mul", "a")], drop_others=True)
    command = ["bench", "--json", str(results), "--merge", str(fresh)]
    assert main([*command, "--host"]) == 0
    assert store.read(results) == {"gelu": [row("gelu", "a"), row("gelu", "b"), chain], "neg": [row("neg", "a")]}
    assert main(command) == 0
    merged = {"gelu": [row("gelu", "a"), row("gelu", "b", 50.0), chain], "mul": [row("mul", "a")]}
    assert store.read(results) == merged | {"neg": [row("neg", "a")]}
    assert main(["bench", "--merge", str(fresh)]) == main([*command[:-1], str(tmp_path / "absent.json")]) == 2
    assert "absent.json does not exist" in capsys.readouterr().err


def test_a_file_of_the_first_release_opens_whole(tmp_path, capsys):
    released, copy = Path(__file__).parents[1] / "stored" / "benchmarks.json", tmp_path / "copy.json"
    assert main(["bench", "--json", str(copy), "--merge", str(released), "--compare", str(released)]) == 0
    assert "Passes that changed: 0." in capsys.readouterr().out
    rewritten = json.loads(copy.read_text())
    for entry in rewritten["ops"].values():
        for figures in (figures for stored in entry["rows"] for figures in stored["passes"].values()):
            assert figures.pop("gpu_paced") == []
    assert rewritten == json.loads(released.read_text())
