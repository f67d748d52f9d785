"""Write the end of docs/ops.md from the signatures and docstrings of the built-in ops and of opkit.nn."""

import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import opkit.nn
from opkit.core.discovery import builtin_names, open_builtin

REFERENCE = Path(__file__).resolve().parent.parent / "docs" / "ops.md"
FAMILIES = {"elementwise": "Element-wise", "rowwise": "Row-wise", "custom": "Custom"}
WIDTH = 100
# These are explained elsewhere in the manual, so the reference gives only their call and a link.
EXPLAINED_AT = {
    "attention_core": "triangle.md#attention",
    "triangle_attention": "triangle.md#attention",
    "transition": "triangle.md#transition",
    "triangle_multiplication": "triangle.md#triangle-multiplication",
    "triangle_multiplicative_update": "triangle.md#triangle-multiplication",
    **dict.fromkeys(("attention_inputs", "gated_linear", "norm_linear"), "triangle.md#around-an-attention"),
    "neighbor_pairs": "neighbors.md#the-list",
    "neighbor_list": "neighbors.md#crystals",
    "pair_gradients": "neighbors.md#gradients-of-a-list",
    "filter_messages": "neighbors.md#filtered-messages",
    "multiply_ends": "neighbors.md#filtered-messages",
    "gather_messages": "neighbors.md#messages",
    "pass_messages": "neighbors.md#messages",
    "OpModule": "#any-op-as-a-module",
    "patch": "patch.md",
    "TriangleAttention": "triangle.md#attention-modules",
    "TriangleMultiplicativeUpdate": "triangle.md#multiplication-modules",
}
MARKER = "<!-- `python -m scripts.write_reference` writes the rest of this page. Edit the docstrings instead. -->"
INTRODUCTION = "The lists below leave out types and examples, which `help(opkit.gelu)` shows."


def reference() -> str:
    folders = [open_builtin(name) for name in builtin_names()]
    page = REFERENCE.read_text()
    blocks = [page[: page.index(MARKER)] + MARKER, INTRODUCTION]
    for family, title in FAMILIES.items():
        blocks += _section(title, {folder.name: folder.function for folder in folders if folder.op.family == family})
    blocks += _section("opkit.nn", {name: getattr(opkit.nn, name) for name in opkit.nn.__all__})
    return "\n\n".join(blocks) + "\n"


def _section(title: str, members: dict[str, Callable[..., Any]]) -> list[str]:
    """A table of the members that one line describes, then a heading for each of the others."""
    table, entries = ["| Call | Meaning |", "|---|---|"], []
    for name, member in members.items():
        call = _call(name, member)
        summary, _, details = (inspect.getdoc(member) or "").partition(">>>")[0].strip().partition("\n")
        if name in EXPLAINED_AT:
            summary, details = f"See [its section]({EXPLAINED_AT[name]}).", ""
        if details:
            wrapped = textwrap.fill(call, WIDTH, subsequent_indent="    ")
            entries += [f"### {name}", f"```text\n{wrapped}\n```", _markdown(f"{summary}\n{details}")]
        else:
            table.append(f"| `{call}` | " + _escaped(summary).replace("|", "\\|") + " |")
    return [f"## {title}", *(["\n".join(table)] if len(table) > 2 else []), *entries]


def _call(name: str, member: Callable[..., Any]) -> str:
    """Without annotations, which are long and print differently in each Python."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def _markdown(docstring: str) -> str:
    blocks = []
    for paragraph in docstring.split("\n\n"):
        if paragraph.startswith("Args:\n"):
            arguments = textwrap.dedent(paragraph.removeprefix("Args:\n"))
            blocks.append(re.sub(r"^([\w, ]*\w):", r"- `\1`:", _escaped(arguments), flags=re.M))
        else:
            blocks.append(paragraph if paragraph.startswith("    ") else _escaped(paragraph))
    return "\n\n".join(blocks)


def _escaped(prose: str) -> str:
    """Outside backticks, a star that touches a word or a bracket would start emphasis."""
    parts = prose.split("`")
    parts[::2] = [re.sub(r"(?<=\S)\*|\*(?=\S)", r"\\*", part) for part in parts[::2]]
    return "`".join(parts)


if __name__ == "__main__":
    REFERENCE.write_text(reference())
