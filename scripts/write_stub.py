"""Write opkit/__init__.pyi, through which editors and type checkers see what opkit loads on first use."""

from pathlib import Path

import opkit
from opkit.core.discovery import builtin_names

STUB = Path(opkit.__file__).with_suffix(".pyi")


def stub() -> str:
    sources = opkit._EXPORTS | {name: f"opkit.ops.{name}.mod" for name in builtin_names()}
    sources |= {name: "opkit" for name in ("compat", "nn", "optim", "testing") if name in opkit.RESERVED_NAMES}
    imports = [f"from {module} import {name} as {name}\n" for name, module in sorted(sources.items())]
    return (
        "# Written by `python -m scripts.write_stub`.\n# isort: skip_file\n# ruff: noqa: E501\n# fmt: off\n"
        + "".join(imports)
        + "\n__version__: str\nRESERVED_NAMES: frozenset[str]\n_EXPORTS: dict[str, str]\n"
        + "\ndef _op_names() -> list[str]: ...\n"
    )


if __name__ == "__main__":
    STUB.write_text(stub())
