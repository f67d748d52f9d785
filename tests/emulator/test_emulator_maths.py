"""The maths library, intrinsics and vector types."""

import math

import pytest
import torch

FUNCTIONS = {
    **{name: getattr(torch, name) for name in ("exp", "exp2", "expm1", "log", "log1p", "tanh", "erf", "erfc")},
    **{name: getattr(torch, name) for name in ("sqrt", "rsqrt", "sin", "cos", "floor", "lgamma", "abs")},
    "rint": torch.round,
    "normcdf": lambda x: torch.erfc(-x / math.sqrt(2)) / 2,
    "sinpi": lambda x: torch.sin(math.pi * x),
    "cospi": lambda x: torch.cos(math.pi * x),
}

EXPRESSIONS = {
    "sizeof(exp(1.f)) + sizeof(pow(1.f, 2)) + sizeof(max(1.f, 2.f)) + sizeof(fma(1.f, 1.f, 1.f))": 16,
    "alignof(float4) * 1000 + alignof(float3) * 100 + alignof(short4) * 10 + alignof(char2)": 16482,
    "alignof(double4) + sizeof(double4) + make_uint3(1, 2, 3).z": 51,
    'fmax(nanf(""), 2.f) + min(3.0, nan(""))': 5,
    "min(-1, 2u)": 2,
    "fmax(-1.f, 0) + pow(2.0, 3)": 8,
    "[] { int sum = 0; for (int i : {1, 2}) sum += i; return sum; }()": 3,
    "isnan(__int_as_float(0x7fc00000)) + 2 * isinf(-1 / 0.f) + 4 * isfinite(1e300) + 8 * signbit(-0.f)": 15,
    "copysign(3.f, -0.f)": -3,
    "__float_as_uint(-2.f)": 0xC0000000,
    "__double_as_longlong(1.0) >> 52": 1023,
    "__hiloint2double(__double2hiint(-0.1), __double2loint(-0.1))": -0.1,
    "__fmaf_rn(4097, 4097, -16785408.f)": 1,
    "__fadd_rn(__fmul_rn(4097, 4097), -16785408.f)": 0,
    "__fdividef(1e38f, 2e38f)": 0,
    "isnan(__powf(-2, 2))": 1,
    "__saturatef(7) + __saturatef(-7)": 1,
    "__float2int_rn(2.5f) + 10 * __float2int_ru(2.5f)": 32,
    "__float2int_rz(1e20f)": 2**31 - 1,
    '__float2uint_rn(-5) + __float2int_rn(nanf(""))': 0,
    "__double2float_rz(1 - 1e-12)": 1 - 2**-24,
    "__popc(0xf0f) + 100 * __ffs(8) + 1000 * __clz(0)": 32408,
    "__brev(0x80000013)": 0xC8000001,
    "__umulhi(0x80000000, 6) + __umul64hi(1ull << 63, 8)": 7,
    "__byte_perm(0x33221100, 0x77665544, 0x0275)": 0x00227755,
    "__funnelshift_l(0x80000000, 1, 1)": 3,
    "(__stcs(out, 4.0), __ldcg(out) + __ldcs(out))": 8,
}

CALLS = "".join(f"out[{index} * blockDim.x] = {name}(x);" for index, name in enumerate(FUNCTIONS))
SOURCE = f"""
template <class T> __device__ void apply(T* out, T x) {{ {CALLS} }}
KERNEL floats(float* out, const float* x) {{ apply(out + threadIdx.x, x[threadIdx.x]); }}
KERNEL doubles(double* out, const double* x) {{ apply(out + threadIdx.x, x[threadIdx.x]); }}
KERNEL expressions(double* out) {{ {"".join(f"*out = {text}; ++out;" for text in EXPRESSIONS)} }}
"""


@pytest.mark.parametrize(("symbol", "dtype"), [("floats", torch.float32), ("doubles", torch.float64)])
def test_functions_agree_with_torch(kernels, symbol, dtype):
    x = torch.tensor([-math.inf, -7.3, -0.6, 0.0, 1e-9, 0.4, 2.5, 11.2, math.inf, math.nan], dtype=dtype)
    out = kernels.run(symbol, x.new_empty(len(FUNCTIONS), len(x)), x, block=len(x))
    expected = {name: function(x.double()).to(dtype) for name, function in FUNCTIONS.items()}
    found = dict(zip(FUNCTIONS, out, strict=True))
    torch.testing.assert_close(found, expected, rtol=64 * torch.finfo(dtype).eps, atol=1e-14, equal_nan=True)


def test_intrinsics(kernels):
    out = kernels.run("expressions", torch.zeros(len(EXPRESSIONS), dtype=torch.float64), block=1)
    assert dict(zip(EXPRESSIONS, out.tolist(), strict=True)) == EXPRESSIONS
