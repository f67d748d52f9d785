"""Results on disk: a JSON file that holds each op's rows, so that a run replaces only what it measured."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from opkit.bench.results import Figures, Row
from opkit.build.cache import write_atomically
from opkit.errors import UsageError

FORMAT = "opkit-bench"
VERSION = 1  # raise it when a field changes its meaning; a new field with a default needs no new version


def read(path: Path) -> dict[str, list[Row]]:
    """The rows by op, which are none if there is no such file. Any other file is refused, so it is not overwritten."""
    if not path.exists():
        return {}
    try:
        document = json.loads(path.read_bytes())
        if document["format"] == FORMAT:
            if document["version"] > VERSION:
                raise UsageError(f"{path} has format version {document['version']}, which needs a newer opkit")
            return {op: [_row(row) for row in entry["rows"]] for op, entry in document["ops"].items()}
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, IsADirectoryError):
        pass
    raise UsageError(f"{path} does not hold results of `opkit bench`; name another file")


def update(path: Path, rows: Sequence[Row], drop_others: bool) -> None:
    """Store rows, each in place of its op's row with that label. `drop_others` drops those ops' other rows."""
    ops = read(path)
    for op in dict.fromkeys(row.op for row in rows):
        kept = [] if drop_others else ops.get(op, [])
        ops[op] = list({row.label: row for row in [*kept, *rows] if row.op == op}.values())
    entries = {name: {"rows": [asdict(row) for row in ops[name]]} for name in sorted(ops)}
    document = {"format": FORMAT, "version": VERSION, "ops": entries}
    write_atomically(path.resolve(), json.dumps(document, indent=1).encode() + b"\n")


def check_writable(path: Path) -> None:
    """Fail now, and not once there are results to lose."""
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write {path}: its folder is read-only")


def _row(stored: Mapping[str, Any]) -> Row:
    passes = {name: Figures(**_known(Figures, figures)) for name, figures in stored["passes"].items()}
    return Row(**_known(Row, {**stored, "passes": passes}))


def _known(kind: type[Row | Figures], stored: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: stored[field.name] for field in fields(kind) if field.name in stored}
