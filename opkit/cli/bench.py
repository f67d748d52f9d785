"""Check and time ops on the GPU, against their peers and the memory floor."""

import argparse
from pathlib import Path

from opkit.bench import compare, pictures, store, tables
from opkit.bench.results import Row, is_chosen
from opkit.build.cache import write_atomically
from opkit.errors import OpkitError, UsageError
from opkit.suite import docs


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help="a built-in op or model, or a folder (default: all built-in ones)")
    add("-k", dest="texts", action="append", default=[], metavar="TEXT", help="only rows that hold TEXT; repeatable")
    add("--host", action="store_true", help="only the rows of host time and wall time, which are quick")
    add("--peers", metavar="A,B", help="only these peers; 'eager' spares the wait for torch.compile")
    add("--json", type=Path, metavar="FILE", help="store the results here, beside those of other ops")
    add("--plot", type=Path, metavar="DIR", help="draw each op's results to DIR/OP.png; needs matplotlib")
    add("--compare", type=Path, metavar="FILE", help="show what changed against the results stored in FILE")
    add(
        "--docs",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="rewrite this Markdown page's tables and pictures from the stored results; repeatable",
    )
    add("--no-run", action="store_true", help="measure nothing: work from the results stored in --json")
    add("--merge", type=Path, metavar="FILE", help="measure nothing: store FILE's rows in --json, and keep its others")


def run(args: argparse.Namespace) -> int:
    # The files and matplotlib are checked first, so that a slip in a name does not cost a run.
    if args.json is None and (args.docs or args.no_run or args.merge):
        raise UsageError("--docs, --no-run and --merge work from stored results: name their file with --json")
    stored = store.read(args.json) if args.json else {}
    earlier = _read_existing(args.compare) if args.compare else None
    for page in args.docs:
        pictures.check([picture.path for picture in docs.pictures_of(page, stored)])
    measuring = not (args.no_run or args.merge)
    rows = _measure(args) if measuring else _recall(args.merge or args.json, args)
    if args.merge:
        store.check_writable(args.json)
        store.update(args.json, rows, drop_others=False)
    print(tables.summary_text(rows))
    if earlier is not None:
        names = _names(args.ops, earlier) + [row.op for row in rows]
        before = _chosen(earlier, names, args)
        print(f"\nAgainst {args.compare}:\n\n{compare.changes_text(before, rows)}")
    if args.plot:
        for op in dict.fromkeys(row.op for row in rows):
            _draw(pictures.Picture(args.plot / f"{op}.png", [row for row in rows if row.op == op]))
    for page in args.docs:
        _rewrite(page, store.read(args.json))
    return int(measuring and any(row.error for row in rows))


def _rewrite(page: Path, stored: dict[str, list[Row]]) -> None:
    for picture in docs.pictures_of(page, stored):
        _draw(picture)
    write_atomically(page.resolve(), docs.render(page, stored).encode())
    print(f"Wrote {page}")


def _draw(picture: pictures.Picture) -> None:
    if picture.panels:
        pictures.write(picture)
        print(f"Wrote {picture.path}")
    else:
        print(f"Did not write {picture.path}: it has no row of GPU time")


def _check_plot(args: argparse.Namespace, ops: list[str]) -> None:
    if args.plot:
        pictures.check([args.plot / f"{op}.png" for op in ops])


def _read_existing(path: Path) -> dict[str, list[Row]]:
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    return store.read(path)


def _names(ops: list[str], stored: dict[str, list[Row]]) -> list[str]:
    return [op if op in stored else Path(op).resolve().name for op in ops] or list(stored)


def _chosen(stored: dict[str, list[Row]], names: list[str], args: argparse.Namespace) -> list[Row]:
    rows = (row for name in dict.fromkeys(names) for row in stored.get(name, ()))
    return [row for row in rows if is_chosen(row.op, row.label, args.texts) and not (args.host and row.kind == "gpu")]


def _recall(path: Path, args: argparse.Namespace) -> list[Row]:
    stored = _read_existing(path)
    names = _names(args.ops, stored)
    if unknown := [name for name in names if name not in stored]:
        raise UsageError(f"{path} holds no results for {', '.join(unknown)}")
    _check_plot(args, names)
    return _chosen(stored, names, args)


def _measure(args: argparse.Namespace) -> list[Row]:
    from opkit.bench import run as benchmark
    from opkit.suite import catalogue

    plans, broken = benchmark.choose(args.ops or catalogue.names(), args.texts, args.host, catalogue.open_subject)
    for row in broken:
        print(tables.row_text(row))
    wanted = None if args.peers is None else args.peers.replace(",", " ").split()
    skipped = benchmark.skipped_peers(wanted, plans, catalogue.peer_names())
    if not args.ops:
        plans = benchmark.contested_first(plans)
    _check_plot(args, [jobs[0].op for jobs in plans])
    device_type = require_gpu()
    if args.json:
        store.check_writable(args.json)
    rows = benchmark.run(plans, skipped, device_type, args.json, whole_ops=not (args.texts or args.host))
    print()
    return broken + rows


def require_gpu() -> str:
    """The type of the device to measure on."""
    import torch

    from opkit.backends.cuda import cupy_problem

    if not torch.cuda.is_available():
        raise OpkitError("benchmarks need a CUDA GPU, and torch sees none. `opkit doctor` says what is missing.")
    if problem := cupy_problem():
        raise OpkitError(problem)
    return "cuda"
