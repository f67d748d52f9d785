"""The slips that people make in a kernel, each as a small edit of its source."""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from opkit.testing.mutation_tokens import Code

Edit = tuple[str, int, int, str]  # the kind of slip, the first and last token that go, and the text in their place


def _both_ways(pairs: str) -> dict[str, str]:
    one_way = dict(pair.split(":") for pair in pairs.split())
    return {second: first for first, second in one_way.items()} | one_way


_COMPARISONS = {"<": ("<=", ">"), "<=": ("<",), ">": (">=", "<"), ">=": (">",), "==": ("!=",), "!=": ("==",)}
_OPERATORS = _both_ways("+:- *:/ &&:|| &:| <<:>> +=:-= *=:/= <<=:>>= |=:&=") | {"%": "/", "^": "|"}
_INDICES = _both_ways("threadIdx:blockIdx blockDim:gridDim")
_FUNCTIONS = _both_ways(
    "min:max fmin:fmax fminf:fmaxf minimum:maximum sin:cos sinf:cosf __sinf:__cosf sinh:cosh floor:ceil floorf:ceilf "
    "exp:exp2 expf:exp2f fast_exp:fast_exp2 log:log2 logf:log2f sqrt:rsqrt sqrtf:rsqrtf erf:erfc erff:erfcf "
    "rint:trunc rintf:truncf isnan:isinf sum:mean sums:means block_sum:warp_sum block_max:warp_max atomicMin:atomicMax "
    "__shfl_up_sync:__shfl_down_sync __any_sync:__all_sync __syncthreads_and:__syncthreads_or"
) | {"tanh": "tan", "tanhf": "tanf", "log1p": "log", "expm1": "exp", "round": "rint", "__syncthreads": "__syncwarp"}
_FUNCTIONS |= dict.fromkeys(("abs", "fabs", "fabsf"), "")
_COMMUTATIVE = {"min", "max", "fmin", "fmax", "fminf", "fmaxf", "minimum", "maximum", "hypot", "hypotf"}
_PLAIN_UPDATES = {
    "atomicAdd": "{0} += {1}",
    "atomicSub": "{0} -= {1}",
    "atomicOr": "{0} |= {1}",
    "atomicAnd": "{0} &= {1}",
    "atomicXor": "{0} ^= {1}",
    "atomicExch": "{0} = {1}",
    "atomicMin": "{0} = min({0}, {1})",
    "atomicMax": "{0} = max({0}, {1})",
}
_WAITS = re.compile(r"sync|wait|fence|commit|arrive|barrier")
_NOT_DELETED = {"if", "else", "for", "while", "do", "switch", "case", "default", "using", "static_assert", "assert"}
_INTEGER = re.compile(r"(0[xX][\da-fA-F]+|0|[1-9]\d*)([uUlL]*)")
_REAL = re.compile(r"((?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][+-]?\d+)?)([fF]?)")


@dataclass(frozen=True)
class Slip:
    kind: str
    file: str
    line: int
    before: str  # the whole lines
    after: str
    source: str  # the whole file, with the slip


def find_slips(sources: Mapping[str, str], seed: int) -> list[Slip]:
    """Every slip in these files. The kinds take turns, so that the first few hold the rare ones too."""
    chance, by_kind = random.Random(seed), defaultdict(list)
    for file, source in sources.items():
        code, seen = Code(source), {source}
        for edit in _edits(code):
            if (slip := _applied(file, code, edit)).source not in seen:
                seen.add(slip.source)
                by_kind[slip.kind].append(slip)
    for slips in (kinds := list(by_kind.values())):
        chance.shuffle(slips)
    chance.shuffle(kinds)
    return [slip for turn in zip_longest(*kinds) for slip in turn if slip]


def _applied(file: str, code: Code, edit: Edit) -> Slip:
    kind, first, last, text = edit
    source, start, end = code.source, code[first].start, code[last].end
    head, tail = source[source.rfind("\n", 0, start) + 1 : start], source[end:].partition("\n")[0]
    before, after = (" ".join(f"{head}{middle}{tail}".split()) for middle in (source[start:end], text))
    text += "\\\n" * (source.count("\n", start, end) - text.count("\n"))  # later lines keep their numbers
    return Slip(kind, file, source.count("\n", 0, start) + 1, before, after, source[:start] + text + source[end:])


def _edits(code: Code) -> Iterator[Edit]:
    for parameters, body in code.regions():
        yield from _other_variables(code, parameters, body)
        for index in body:
            for rule in _RULES:
                yield from rule(code, index)


def _comparison(code: Code, at: int) -> Iterator[Edit]:
    if code.is_binary(at):
        yield from (("comparison", at, at, other) for other in _COMPARISONS.get(code[at].text, ()))


def _operator(code: Code, at: int) -> Iterator[Edit]:
    text = code[at].text
    if text in _OPERATORS and code.is_binary(at):
        yield "operator", at, at, _OPERATORS[text]
    if text in ("+=", "-=", "*=", "|="):
        yield "operator", at, at, "="
    if text in ("++", "--"):
        yield "operator", at, at, "++" if text == "--" else "--"
    if text in ("-", "!", "~") and not code.ends_operand(at - 1):
        yield "sign", at, at, ""


def _loop_bounds(code: Code, at: int) -> Iterator[Edit]:
    """The loop leaves out its first or its last turn."""
    if code[at].text == "for" and code[end := code.next_of(at + 2, ";")].text == ";":
        if code[code.next_of(at + 2, "=", ";")].text == "=" and code[end - 1].kind != "number":
            yield "off by one", end, end, " + 1;"
        if code[bound := code.next_of(end + 1, "<", "<=", ";")].text in ("<", "<="):
            yield "off by one", bound, bound, f"+ 1 {code[bound].text}"


def _constant(code: Code, at: int) -> Iterator[Edit]:
    text = code[at].text.replace("'", "") if code[at].kind == "number" else code[at].text
    if integer := _INTEGER.fullmatch(text):
        value, spell = int(integer[1], 0), hex if "x" in text.lower() else str
        yield from (("off by one", at, at, spell(other) + integer[2]) for other in (value + 1, value - 1) if other >= 0)
    elif real := _REAL.fullmatch(text):
        yield "constant", at, at, repr(float(f"{float(real[1]) * 1.01 or 1:.9g}")) + real[2]
    elif text in ("true", "false"):
        yield "constant", at, at, "true" if text == "false" else "false"


def _index(code: Code, at: int) -> Iterator[Edit]:
    if code[at].text in _INDICES:
        yield "index", at, at, _INDICES[code[at].text]
        if code[at + 1].text == ".":
            yield "index", at + 2, at + 2, "y" if code[at + 2].text == "x" else "x"
    if code[at].text == "]" and code[at + 1].text == "[" and {at, at + 1} <= code.partner.keys():
        first, last = code.partner[at], code.partner[at + 1]
        yield "index", first, last, code.between(at + 1, last) + code.between(first, at)


def _call(code: Code, at: int) -> Iterator[Edit]:
    name = code[at].last_name
    opener = code.partner[at + 1] + 1 if code[at + 1].kind == "angle" and code[at + 1].text == "<" else at + 1
    if code[at].kind != "name" or code[opener].text != "(" or code.closes_head(code.partner.get(opener, -1)):
        return
    if name in _FUNCTIONS:
        yield "function", at, at, _FUNCTIONS[name] and code[at].text.removesuffix(name) + _FUNCTIONS[name]
    if name not in _COMMUTATIVE:
        for left, right in pairwise(code.arguments(opener)):
            if all(first == last or code[first].text == "-" for first, last in (left, right)):
                yield "index", left[0], right[1], f"{code.between(*right)}, {code.between(*left)}"


def _atomic(code: Code, at: int) -> Iterator[Edit]:
    name = code[at].last_name
    if code[at + 1].text != "(" or len(spans := code.arguments(at + 1)) != 2:
        return
    first, second = (code.between(*span) for span in spans)
    end = code.partner[at + 1]
    if name == "atomic_add":  # opkit's, of an array
        yield "atomic", at, end, f"[&](auto* to_) {{ for (auto each_ : {second}) *to_++ += each_; }}({first})"
    elif update := _PLAIN_UPDATES.get(name):
        plain = update.format(f"*({first})", second)
        if not _starts_statement(code, at):  # its result, the old value, is used
            plain = f"[&] {{ auto old_ = *({first}); {plain}; return old_; }}()"
        yield "atomic", at, end, plain


def _starts_statement(code: Code, at: int) -> bool:
    return code[at - 1].text in (";", "{", "}", "else") or code.closes_head(at - 1)


def _deletion(code: Code, at: int) -> Iterator[Edit]:
    token, end = code[at], code.next_of(at, ";")
    if not _starts_statement(code, at) or code[end].text != ";" or token.text in _NOT_DELETED:
        return
    if (token.kind != "name" and token.text not in ("*", "++", "--")) or _in_loop_head(code, end):
        return
    declares = any(map(code.declared_type, range(at + 1, code.next_of(at, "=", "(", "[", "{", ";"))))
    if token.text == "asm" or not (declares or (token.text == "return" and end > at + 1)):
        callee = code.between(at, end if token.text == "asm" else code.next_of(at, "(", "=", ";"))
        yield "barrier" if _WAITS.search(callee) else "deletion", at, end, ";"


def _in_loop_head(code: Code, semicolon: int) -> bool:
    return code[code.next_of(semicolon)].text == ")"


def _other_variables(code: Code, parameters: int, body: range) -> Iterator[Edit]:
    """A variable becomes the latest other one of its type, and a member another of the same object."""
    types: dict[str, str] = {}
    members: dict[str, dict[str, None]] = defaultdict(dict)
    for at in range(parameters, body.stop):
        name, owner, alike = code[at].text, code[at - 2].text, []
        if code[at].kind != "name":
            continue
        if code[at - 1].text in (".", "->"):
            if code[at + 1].text != "(" and code[at - 2].kind == "name" and owner not in _INDICES:
                alike = list(members[owner])
                members[owner][name] = None
        elif declared := code.declared_type(at):
            types.pop(name, None)
            types[name] = declared
        elif types.get(name, "auto").rstrip("&") != "auto":
            unfinished = _being_declared(code, at)
            alike = [other for other, kind in types.items() if kind == types[name] and other != unfinished]
        if at in body and (others := [other for other in alike if other != name]):
            yield "variable", at, at, others[-1]


def _being_declared(code: Code, at: int) -> str | None:
    """The variable whose first value the token is a part of."""
    while at > 0 and code[at].text not in (";", "{", "}"):
        if code[at + 1].text in ("=", "(") and code.declared_type(at):
            return code[at].text
        at -= 1
    return None


_RULES: tuple[Callable[[Code, int], Iterator[Edit]], ...] = (
    _comparison,
    _operator,
    _loop_bounds,
    _constant,
    _index,
    _call,
    _atomic,
    _deletion,
)
