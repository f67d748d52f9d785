"""Series, pictures, comparisons and summaries, from stored rows."""

import sys
from pathlib import Path

import pytest

from opkit.bench import store, tables
from opkit.bench.compare import changes_text
from opkit.bench.results import Figures, Row, judge, judge_host
from opkit.bench.series import groups_of
from opkit.cli import bench, main
from opkit.suite import docs

DOCS = Path(__file__).parents[2] / "docs"


def row(label, ours=100.0, eager=100.0, **facts):
    figures = Figures({"opkit": ours, "eager": eager}, 1.0, floor_us=90.0)
    judge(figures, None)
    return Row("mine", label, passes={"forward": figures}, environment={"device": "H100", "date": "today"} | facts)


def stored(path, *rows):
    store.update(path, rows, drop_others=True)
    return str(path)


@pytest.mark.parametrize(
    ("labels", "sizes"),
    [
        (["N=768 C=8 bf16", "N=384 C=8 bf16", "N=384 C=16 bf16", "N=500 C=8 fp32"], [(384, 768), ()]),
        (["64x833 bf16", "64x128 bf16", "64x256 bf16 transposed"], [(128, 833), ()]),
        (["dim 0 40960x16", "dim 0 786x833", "dim 1 40960x16"], [(16, 833), ()]),
        (["100x16", "300x64"], [()]),
        (["20 atoms fp32", "300 atoms fp32"], [(20, 300)]),
        (["1.6M sorted pairs F=48", "1.6M sorted pairs F=128", "1.6M shuffled pairs F=64"], [(48, 128), ()]),
        (["small", "large", "0x4", "8x4"], [()]),
    ],
)
def test_a_line_joins_only_rows_that_differ_in_one_size(labels, sizes):
    groups = groups_of([row(label) for label in labels])
    assert [group.sizes for group in groups] == sizes
    assert sorted(member.label for group in groups for member in group.rows) == sorted(labels)


def test_no_line_joins_two_cards():
    assert [group.sizes for group in groups_of([row("N=1"), row("N=2", device="H200")])] == [()]


def test_a_folders_picture_is_the_same_from_a_plot_and_a_page(tmp_path):
    pytest.importorskip("matplotlib")
    results = stored(tmp_path / "results.json", row("N=1"), row("N=2", 200.0), row("other"))
    page, picture = tmp_path / "page.md", tmp_path / "new" / "mine.png"
    page.write_text("<!-- bench: picture=all.png -->\n<!-- /bench -->\n")
    (tmp_path / "all.png").write_bytes(b"Software\0opkit bench, stale")
    options = ["--no-run", "--json", results, "--plot", str(picture.parent), "--docs", str(page)]
    assert main(["bench", str(tmp_path / "mine"), *options]) == 0
    drawn = picture.read_bytes()
    assert drawn == (tmp_path / "all.png").read_bytes()
    assert drawn.startswith(b"\x89PNG") and b"Software\0opkit bench" in drawn and len(drawn) < 50_000
    assert "![GPU time of mine](all.png)" in page.read_text()


def test_a_missing_matplotlib_is_reported_before_measuring(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(bench, "require_gpu", lambda: pytest.fail("went on to measure"))
    page = tmp_path / "page.md"
    page.write_text("<!-- bench: neg overview=neg.png -->\n<!-- /bench -->\n")
    for options in (["--plot", str(tmp_path)], ["--json", str(tmp_path / "new.json"), "--docs", str(page)]):
        assert main(["bench", "neg", *options]) == 1
        assert "pip install matplotlib" in capsys.readouterr().err


def test_a_users_picture_is_kept(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    (tmp_path / "neg.png").write_bytes(b"a photo")
    assert main(["bench", "neg", "--plot", str(tmp_path)]) == 2
    assert "was not drawn by `opkit bench`" in capsys.readouterr().err
    assert (tmp_path / "neg.png").read_bytes() == b"a photo"


def test_a_comparison_shows_changes_and_only_counts_noise():
    earlier = [row("steady"), row("slower"), row("rival", 110.0), row("edge", 102.0), row("old"), row("broken")]
    later = [row("steady", 102.0), row("slower", 120.0), row("rival", 110.0, 130.0), row("edge", 104.0), row("new")]
    lines = [
        " ".join(line.split())
        for line in changes_text(earlier, [*later, Row("mine", "broken", error="no")]).splitlines()
    ]
    assert [line for line in lines[1:] if line] == [
        "mine slower forward 100 -> 120 +20% 1.00x -> 0.83x eager newly missed",
        "mine rival forward 110 -> 110 same 0.91x -> 1.18x eager newly met",
        "mine edge forward 102 -> 104 same 0.98x -> 0.96x eager newly missed (within noise)",
        "Added: mine new",
        "Gone: mine old",
        "Newly failing: mine broken: no",
        "Passes that changed: 3. Within 3%: 1.",
    ]


def test_a_comparison_keeps_to_the_chosen_rows_and_warns_of_another_card(tmp_path, capsys):
    earlier = stored(tmp_path / "earlier.json", row("kept", device="A100"), row("other"))
    command = ["bench", "--no-run", "--json", stored(tmp_path / "later.json", row("kept")), "--compare"]
    assert main([*command, earlier, "-k", "kept"]) == 0
    shown = capsys.readouterr().out
    assert "the cards differ (A100, then H100)" in shown and "Gone" not in shown
    assert main([*command, str(tmp_path / "absent.json")]) == 2


def test_a_page_names_its_one_setting_once_and_its_worst_miss_first(tmp_path):
    rows = [row("near", 110.0, torch="2.11.0"), row("far", 200.0, torch="2.11.0+cu130", vesin="1"), row("met")]
    page = tmp_path / "page.md"
    page.write_text("<!-- bench: show=missed -->\n<!-- /bench -->\n<!-- bench: mine -->\n<!-- /bench -->\n")
    text = docs.render(page, {"mine": rows})
    assert text.count("Measured on") == text.count("Measured on H100, today: torch 2.11.0, vesin 1.") == 1
    assert (
        text.index("| Against eager torch alone | 1 of 3 |")
        < text.index("| mine far | forward")
        < text.index("| mine near | forward")
    )
    assert len(tables.measured_on([*rows, row("newer", torch="2.13.0")])) == 2


def test_the_page_follows_the_stored_results():
    results = store.read(DOCS / "benchmarks.json")
    page = DOCS / "benchmarks.md"
    assert page.read_text() == docs.render(page, results), "run the second command of docs/benchmarking.md"


def test_targets_are_counted_in_groups():
    def judged(kind, times, counted=None, target=1.0):
        figures = Figures({"opkit": 100.0, **times}, target)
        (judge if kind == "gpu" else judge_host)(figures, counted)
        return Row("mine", kind, kind, passes={"forward": figures})

    rows = [
        judged("gpu", {"eager": 200.0, "compile": 50.0}),
        judged("gpu", {"eager": 200.0, "compile": 300.0}),
        judged("gpu", {"vesin": 200.0}),
        judged("gpu", {"eager": 200.0}),
        judged("gpu", {"eager": 200.0, "compile": 50.0}, ["eager"]),
        judged("host", {"torch.relu": 200.0}),
        judged("chain", {"eager": 50.0}),
        judged("chain", {"eager": 50.0}, target=None),
        judged("wall", {"GPU time": 90.0}, target=1.15),
        judged("wall", {"GPU time": 80.0}, target=1.15),
    ]
    counts = ["Against the field's fastest | 2 of 3", "Against eager torch alone | 2 of 2", "Host time | 2 of 4"]
    page, terminal = tables.missed_markdown(rows), " ".join(tables.summary_text(rows).split())
    assert all(line in page and line.replace(" |", "") in terminal for line in counts)
    assert page.index("Host time:") < page.index("| mine chain |") < page.index("| mine wall | forward | GPU time |")
    assert "| mine wall | 80.0 | 100 | 1.25x | 1.15x | missed |" in tables.summary_markdown(rows)
    assert "newly missed (the target was none, and is 1x)" in changes_text([rows[7]], [rows[6]])
