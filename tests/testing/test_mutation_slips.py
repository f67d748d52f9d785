"""Which changes `opkit check --mutate` makes. Nothing is compiled here."""

from pathlib import Path

import pytest

import opkit
from opkit.testing.mutation_slips import find_slips


def slips_of(body, seed=0):
    return find_slips({"op.cu": f"__global__ void k(float* p, int i, int n) {{\n{body}\n}}\n"}, seed)


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("comparison", "if (i < n) f();", "if (i <= n) f();"),
        ("comparison", "if (i<n && j>0) f();", "if (i<n && j>=0) f();"),
        ("comparison", "a = g<int>(i) == n;", "a = g<int>(i) != n;"),
        ("operator", "a = b*c;", "a = b/c;"),
        ("operator", "a += b;", "a = b;"),
        ("operator", "a = b >> 2;", "a = b << 2;"),
        ("sign", "return -a;", "return a;"),
        ("off by one", "a = 0x1fu;", "a = 0x20u;"),
        ("off by one", "for (int j = i; j < n; ++j) f();", "for (int j = i + 1; j < n; ++j) f();"),
        ("off by one", "for (int j = 0; j < n; ++j) f();", "for (int j = 0; j + 1 < n; ++j) f();"),
        ("constant", "a = 2e-3f;", "a = 0.00202f;"),
        ("constant", "a = 0.0;", "a = 1.0;"),
        ("index", "a = threadIdx.x;", "a = blockIdx.x;"),
        ("index", "a = tile[i][j + 1];", "a = tile[j + 1][i];"),
        ("index", "a = x.load(i, j);", "a = x.load(j, i);"),
        ("variable", "p[i] = 0;", "p[n] = 0;"),
        ("variable", "e.y = e.x * e.gain;", "e.y = e.x * e.x;"),
        ("deletion", "if (i >= n) return;", "if (i >= n) ;"),
        ("deletion", "*p = a;", ";"),
        ("barrier", "a(); __syncthreads();", "a(); ;"),
        ("barrier", "opkit::wait_for_copies<1>();", ";"),
        ("barrier", 'asm volatile("cp.async.wait_all;");', ";"),
        ("atomic", "atomicAdd(p + i, a);", "*(p + i) += a;"),
        ("atomic", "a = atomicOr(p, 1);", "a = [&] { auto old_ = *(p); *(p) |= 1; return old_; }();"),
        ("function", "a = opkit::block_sum(a);", "a = opkit::warp_sum(a);"),
        ("function", "a = std::abs(b);", "a = (b);"),
    ],
)
def test_each_kind_of_slip_is_made(kind, before, after):
    assert (kind, 2, before, after) in [(each.kind, each.line, each.before, each.after) for each in slips_of(before)]


@pytest.mark.parametrize(
    "body",
    [
        "// a = b + 1;\n/* a < b;\n f(); */",
        'const char* s = "a + 1; // \\" - 2"; char c = \'+\';',
        'const char* s = R"x(a + 1 )" - 2)x";',
        "#pragma unroll 4\n#if A > 1 && \\\n B\n#endif",
        "const Pack<Pack<float, N>> a; T* b; const T& c = *b; T *d;",
    ],
)
def test_comments_strings_directives_and_declarations_stay(body):
    assert [each.after for each in slips_of(body)] == []


def test_constants_and_macros_change_but_signatures_do_not():
    source = "constexpr int tile = 8;\n#define AT(i) p[i]\n#define F(n) void n() { g(); }\nvoid k(View<T, 2> x);\n"
    found = {each.after for each in find_slips({"a.cuh": source}, 0)}
    assert found == {"constexpr int tile = 7;", "constexpr int tile = 9;", "#define F(n) void n() { ; }"}


def test_the_seed_chooses_the_order_and_rare_kinds_come_early():
    body = "p[i] = p[n] * 2 + 3 - i;\n" * 20 + "__threadfence();"
    first, other = slips_of(body), slips_of(body, seed=1)
    assert first == slips_of(body) and first != other and set(first) == set(other)
    kinds = {each.kind for each in first}
    assert "barrier" in kinds and {each.kind for each in first[: len(kinds)]} == kinds


def test_real_kernels_keep_their_line_numbers():
    for file in (Path(opkit.__file__).parent / "ops" / "neighbor_pairs").glob("*.cu*"):
        lines = file.read_text().splitlines()
        slips = find_slips({file.name: file.read_text()}, 0)
        assert slips
        for slip in slips:
            changed = slip.source.splitlines()
            assert len(changed) == len(lines) and changed[: slip.line - 1] == lines[: slip.line - 1]
            assert slip.before.startswith(" ".join(lines[slip.line - 1].split()))


def test_unbalanced_source_gives_no_error():
    source = "#if A\nvoid k(int a) { if (a) {\n#else\nvoid k() { for (;;) { x[1]][2]; atomicAdd(a, 1\n#endif\n} > ) ="
    for end in range(len(source) + 1):
        assert all(each.source != source[:end] for each in find_slips({"op.cu": source[:end]}, 0))
