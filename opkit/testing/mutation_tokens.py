"""CUDA source as tokens, with as much structure as mutation needs. A wrong guess costs one failed compilation."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_TOKEN = re.compile(
    r"""(?P<ignored> //(?:\\\n|[^\n])* | /\*.*?\*/ | ^[ \t]*\#[ \t]*define[ \t]+\w+(?:\([^)]*\))?
                   | ^[ \t]*\#(?:\\\n|[^\n])* | \\\n )
      | (?P<text> R"(?P<fence>[^(\s]*)\(.*?\)(?P=fence)" | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*' )
      | (?P<number> \.?\d(?:[eEpP][+-]|[\w.'])* )
      | (?P<name> [^\W\d]\w*(?:::[^\W\d]\w*)* )
      | (?P<mark> \.\.\. | :: | -> | \+\+ | -- | && | \|\| | (?:<<|(?<=\s)>>|[-+*/%&|^<>=!])=? | \S )""",
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_HEADS = {"if", "for", "while", "switch", "constexpr"}  # the last as in `if constexpr (`
_NO_OPERANDS = {"return", "else", "case", "const", "auto", "do", *_HEADS}


@dataclass(frozen=True)
class Token:
    kind: str  # "text", "number", "name", "mark", or "angle" for a template's bracket
    text: str
    start: int
    end: int

    @property
    def last_name(self) -> str:
        """Without its namespaces."""
        return self.text.rpartition("::")[2]


_NOTHING = Token("mark", "", 0, 0)


class Code:
    """Tokens are named by their index. Comments and directives have none, but the body of a macro has."""

    def __init__(self, source: str) -> None:
        self.source = source
        found = (each for each in _TOKEN.finditer(source) if each.lastgroup != "ignored")
        self._tokens = [Token(each.lastgroup or "", each[0], *each.span()) for each in found]
        self.partner: dict[int, int] = {}  # of each bracket
        self._pair_brackets()
        for index in reversed(range(len(self))):
            self._pair_angles(index)

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, index: int) -> Token:
        return self._tokens[index] if 0 <= index < len(self) else _NOTHING

    def _pair_brackets(self) -> None:
        unclosed: list[int] = []
        for index, token in enumerate(self._tokens):
            if token.text in _CLOSERS:
                unclosed.append(index)
            elif unclosed and token.text == _CLOSERS[self[unclosed[-1]].text]:
                opener = unclosed.pop()
                self.partner |= {opener: index, index: opener}

    def _pair_angles(self, opener: int) -> None:
        if self[opener].text != "<" or self[opener - 1].kind != "name":
            return
        if self[opener - 1].end < self[opener].start and self[opener - 1].text != "template":
            return
        closer = self.next_of(opener + 1, ">", ";", "&&", "||")
        if self[closer].text == ">":
            self.partner |= {opener: closer, closer: opener}
            for index in (opener, closer):
                self._tokens[index] = Token("angle", self[index].text, self[index].start, self[index].end)

    def level(self, first: int) -> Iterator[int]:
        """The tokens from `first` to the bracket that closes around it, without what inner brackets hold."""
        index = first
        while index < len(self):
            yield index
            if self.partner.get(index, index) < index:
                return
            index = self.partner.get(index, index) + 1

    def next_of(self, first: int, *texts: str) -> int:
        """The first of these on the level of `first`, or else the level's end."""
        ends = (i for i in self.level(first) if self[i].text in texts or self.partner.get(i, i) < i)
        return next(ends, len(self))

    def between(self, first: int, last: int) -> str:
        return self.source[self[first].start : self[last].end]

    def arguments(self, opener: int) -> list[tuple[int, int]]:
        """The first and last token of each."""
        spans, first = [], opener + 1
        while first < self.partner.get(opener, 0):
            spans.append((first, (end := self.next_of(first, ",")) - 1))
            first = end + 1
        return spans

    def closes_head(self, index: int) -> bool:
        """Whether this is the `)` of an `if` or a loop."""
        return self[index].text == ")" and self[self.partner.get(index, 0) - 1].text in _HEADS

    def ends_operand(self, index: int) -> bool:
        token = self[index]
        if token.kind == "name":
            return token.text not in _NO_OPERANDS
        return token.kind in ("number", "angle") or (token.text in (")", "]") and not self.closes_head(index))

    def is_binary(self, index: int) -> bool:
        """The spaces tell `a * b` and `a*b` from `T* p` and `T *p`."""
        before, token, after = self[index - 1], self[index], self[index + 1]
        evenly_spaced = (before.end == token.start) == (token.end == after.start)
        has_right_side = after.text not in (")", ",", ">")
        return token.kind == "mark" and self.ends_operand(index - 1) and evenly_spaced and has_right_side

    def declared_type(self, index: int) -> str | None:
        """If the name at `index` is declared there, its type."""
        last = index - 1
        while self[last].text in ("*", "&", "&&", "__restrict__") and not self.is_binary(last):
            last -= 1
        first = self.partner[last] - 1 if self[last].kind == "angle" and self[last].text == ">" else last
        typed = self[first].kind == "name" and (self[first].text == "auto" or self.ends_operand(first))
        return self.between(first, index - 1) if typed and self[index].kind == "name" else None

    def regions(self) -> Iterator[tuple[int, range]]:
        """Each function's body, with the start of its parameters; and each value that is given outside a function."""
        index = 0
        while index < len(self):
            text, end = self[index].text, index
            if text == "(" and index in self.partner:
                end = self.partner[index]
                opener = self.next_of(end + 1, "{", ";")
                between = {self[each].text for each in range(end, opener)}
                if self[opener].text == "{" and opener in self.partner and not between & {"struct", "class"}:
                    yield index, range(opener + 1, end := self.partner[opener])
            elif text == "=" and self[index - 2].text != "using":
                yield index, range(index + 1, end := self.next_of(index, ";"))
            elif self[index].kind == "angle":
                end = max(index, self.partner[index])
            index = end + 1
