"""Breaks the long lines of generated source, where its expressions bind most loosely."""

import re

_COLUMNS = 120
# Strings and comments come first, so that nothing within them counts.
_TOKEN = re.compile(r'"[^"]*"|//.*|[(\[{]|[)\]}]|, | (?:[-+*/?&|]|&&|\|\||and|:) ')
_TIGHTNESS = {"+": 1, "-": 1, "*": 2, "/": 2}
_STATEMENT = re.compile(r"( *)(return |if |\w+ = )(.*?)(:?)")
_DEFINITION = re.compile(r"(def \w+\()(.*)(\)(?: -> .*)?:)")


def cxx(text: str) -> str:
    return "\n".join(part for line in text.split("\n") for part in _broken(line, 4))


def python(text: str) -> str:
    return "\n".join(part for line in text.split("\n") for part in _python_line(line))


def _python_line(line: str) -> list[str]:
    if len(line) <= _COLUMNS:
        return [line]
    if found := _DEFINITION.fullmatch(line):
        return [found[1], *_broken(f"    {found[2]}", 0), *_broken(found[3], 4)]
    if found := _STATEMENT.fullmatch(line):
        indent, start, value, end = found.groups()
        return [f"{indent}{start}(", *_broken(f"{indent}    {value}", 0), f"{indent}){end}"]
    return _broken(line, 4) if line.endswith(")") and re.match(r" *\w+\(", line) else [line]


def _broken(line: str, further: int) -> list[str]:
    """The lines after the first are indented by `further` more."""
    if len(line) <= _COLUMNS:
        return [line]
    places, depth = {}, 0
    for token in _TOKEN.finditer(line):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0].endswith(" ") and not token[0].startswith("//"):
            places[token.start() + (token[0] == ", ")] = depth, _TIGHTNESS.get(token[0].strip(), 0)
    margin = " " * (len(line) - len(line.lstrip()) + further)
    lines, start, indent = [], 0, ""
    while len(indent) + len(line) - start > _COLUMNS:
        if not (fitting := [place for place in places if start < place <= start + _COLUMNS - len(indent)]):
            break
        end = min(fitting, key=lambda place: (places[place], -place))
        lines.append(indent + line[start:end])
        start, indent = end + 1, margin
    return [*lines, indent + line[start:]]
