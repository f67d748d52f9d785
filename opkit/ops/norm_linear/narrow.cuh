// The kernels for up to 16 outputs. Each warp takes tokens on its own, straight from memory into the fragments of TF32
// products, which hold every 16-bit value too. With `exact`, three such products give fp32's accuracy.
//
// The order of a product's depth is free, and so is that of its columns. So a lane takes whole packs of channels, and
// the weights, times the norm's, lie in shared memory as each lane needs them. As in mma.cuh, g = lane / 4, t = lane % 4.
#pragma once

#include <opkit/fragments.cuh>
#include <opkit/projections/operand.cuh>

namespace norm_linear {

using namespace opkit;
using namespace opkit::projections;
using fragments::unrolled;
using variant::exact;
using variant::width;

constexpr int warps = 4, most_outputs = 16;

OPKIT_INLINE unsigned tf32_bits(float value) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

struct Factor {
  unsigned high, low;

  OPKIT_INLINE static Factor of(float value) {
    const unsigned high = tf32_bits(value);
    return {high, __float_as_uint(value - __uint_as_float(high))};
  }
  OPKIT_INLINE static Factor of_weight(float stored) { return exact ? of(stored) : Factor{__float_as_uint(stored)}; }
};

OPKIT_INLINE void multiply(float (&c)[4], const Factor (&a)[4], const Factor (&b)[2]) {
  const unsigned high_a[4] = {a[0].high, a[1].high, a[2].high, a[3].high}, high_b[2] = {b[0].high, b[1].high};
  if constexpr (exact) {
    float part[4] = {};  // the tensor cores truncate their sums, so the long one is kept outside
    mma_tf32(part, {a[0].low, a[1].low, a[2].low, a[3].low}, high_b);
    mma_tf32(part, high_a, {b[0].low, b[1].low});
    mma_tf32(part, high_a, high_b);
    unrolled<4>([&](int i) { c[i] += part[i]; });
  } else {
    mma_tf32(c, high_a, high_b);
  }
}

// A lane's values of one token. 4 lanes share it by t, or 8 by g.
template <int Lanes> struct Share {
  static constexpr int count = width / Lanes, pack = count < pack_size<Storage> ? count : pack_size<Storage>;
  Pack<Storage, pack> packs[count / pack];

  OPKIT_INLINE static int own() { return Lanes == 4 ? threadIdx.x % 4 : threadIdx.x % warp_size / 4; }
  OPKIT_INLINE static int channel(int lane, int i) { return (i / pack * Lanes + lane) * pack + i % pack; }
  OPKIT_INLINE float operator[](int i) const { return packs[i / pack][i % pack]; }

  OPKIT_INLINE void load(const Storage* row, bool exists) {
    unrolled<count / pack>([&](int j) {
      packs[j] = {};
      if (exists) packs[j] = Pack<Storage, pack>::load(row + channel(own(), j * pack));
    });
  }

  OPKIT_INLINE static float mean(float total) {
    unrolled<Lanes / 4 + 1>([&](int i) { total += __shfl_xor_sync(~0u, total, (Lanes == 4 ? 1 : 4) << i); });
    return total * (1.f / width);
  }

  template <class Term> OPKIT_INLINE static float mean_of(Term term) {
    float totals[2] = {};
    unrolled<count>([&](int i) { totals[i % 2] += term(i); });
    return mean(totals[0] + totals[1]);
  }
};

template <int Lanes> struct Token : Share<Lanes> {
  float shift, scale;

  OPKIT_INLINE float centred(int i) const { return (*this)[i] - shift; }

  OPKIT_INLINE void normalize(float eps) {
    shift = this->mean_of([&](int i) { return (*this)[i]; });
    // A constant row must give 0. The sum of equal 16-bit values is exact.
    if (sizeof(Storage) == 4) shift += this->mean_of([&](int i) { return centred(i); });
    scale = rsqrtf(this->mean_of([&](int i) { return centred(i) * centred(i); }) + eps);
  }
};

// Fills shared memory, where `place(index)` gives an entry's output and channel.
template <class Place>
OPKIT_INLINE void fold(float* shared, const AnyView<2>& weight, const AnyView<1>& norm_weight, int outputs, Place place) {
  constexpr int threads = warps * warp_size, batch = width == 16 ? 2 : 8;
#pragma unroll 1
  for (int first = threadIdx.x; first < most_outputs * width; first += batch * threads) {
    Fetched weights[batch], scales[batch];
    unrolled<batch>([&](int i) {
      const int2 at = place(first + i * threads);
      weights[i] = at.x < outputs ? weight.fetch(at.x, at.y) : Fetched::of(0);
      scales[i] = norm_weight ? norm_weight.fetch(at.y) : Fetched::of(1);
    });
    unrolled<batch>([&](int i) {
      const float value = weights[i].value() * scales[i].value();
      shared[first + i * threads] = exact ? value : __uint_as_float(tf32_bits(value));
    });
  }
}

// `work(first token)` for each of the warp's groups of `Count` tokens. The group after it is then on its way to L2.
template <int Count, class Work> OPKIT_INLINE void each_group(const Storage* x, int64 rows, Work work) {
  constexpr int line = 64 / sizeof(Storage);
  const int64 step = int64(gridDim.x) * warps * Count;
  for (int64 first = (blockIdx.x * warps + threadIdx.x / warp_size) * Count; first < rows; first += step) {
    unrolled<(Count * width / line + warp_size - 1) / warp_size>([&](int i) {
      const int offset = (i * warp_size + threadIdx.x % warp_size) * line;
      if (offset < Count * width && first + step + offset / width < rows) prefetch(x + (first + step) * width + offset);
    });
    work(first);
  }
}

// The tokens are a product's rows: g and g + 8 of 16. The norm's scale comes after it.
OPKIT_KERNEL(norm_linear_forward, warps* warp_size, variant::forward_blocks)
(int64 rows, int outputs, const Storage* x, AnyView<1> norm_weight, AnyView<2> weight, float eps, AnyView<1> norm_bias,
 AnyView<1> bias, Operand* out) {
  __shared__ alignas(16) float weights[most_outputs * width], biases[most_outputs];
  const int lane = threadIdx.x % warp_size, g = lane / 4, t = lane % 4;
  fold(weights, weight, norm_weight, outputs, [](int index) {
    const int step = index / 128, lane = index / 4 % warp_size;
    return int2{index / 2 % 2 * 8 + lane / 4, Share<4>::channel(lane % 4, 2 * step + index % 2)};
  });
  const int output = threadIdx.x / 8;
  float total = 0;
  if (norm_bias && output < outputs) {
    constexpr int batch = width == 16 ? 2 : 8;
#pragma unroll 1
    for (int first = threadIdx.x % 8; first < width; first += 8 * batch) {
      Fetched left[batch], right[batch];
      unrolled<batch>([&](int i) { left[i] = weight.fetch(output, first + 8 * i), right[i] = norm_bias.fetch(first + 8 * i); });
      unrolled<batch>([&](int i) { total += left[i].value() * right[i].value(); });
    }
  }
  total = warp_sum<8>(total);
  if (threadIdx.x % 8 == 0) biases[output] = output < outputs ? total + value_or(bias, output, 0) : 0;
  __syncthreads();

  each_group<16>(x, rows, [&](int64 first) {
    Token<4> tokens[2];
    unrolled<2>([&](int half) { tokens[half].load(x + (first + g + 8 * half) * width, first + g + 8 * half < rows); });
    unrolled<2>([&](int half) { tokens[half].normalize(eps); });
    float sums[2][4] = {};
    unrolled<width / 8>([&](int step) {
      const auto own = Pack<float, 4>::load(weights + 4 * (step * warp_size + lane));
      Factor a[4];
      unrolled<4>([&](int i) { a[i] = Factor::of(tokens[i % 2].centred(2 * step + i / 2)); });
      unrolled<2>([&](int n) { multiply(sums[n], a, {Factor::of_weight(own[2 * n]), Factor::of_weight(own[2 * n + 1])}); });
    });
    unrolled<8>([&](int j) {
      const int half = j / 2 % 2, column = j / 4 * 8 + 2 * t + j % 2;
      const int64 token = first + g + 8 * half;
      if (token < rows && column < outputs)
        out[token * outputs + column] = narrow<Operand>(sums[j / 4][j % 4] * tokens[half].scale + biases[column]);
    });
  });
}

// A lane has the tokens 2t and 2t + 1 of 8. They are the columns of the product for x, and the depth of that for the
// weight. Each block leaves its share of the sums for the parameters' gradients, if they are wanted.
OPKIT_KERNEL(norm_linear_backward, warps* warp_size, variant::backward_blocks)
(int64 rows, int outputs, const Storage* x, AnyView<1> norm_weight, AnyView<2> weight, float eps,
 OperandView<2> grad_out, Storage* grad_x, View<float, 3> sums) {
  using Own = Share<8>;
  __shared__ alignas(16) float shared[most_outputs * (width + 1)];
  const int lane = threadIdx.x % warp_size, g = lane / 4, t = lane % 4;
  fold(shared, weight, norm_weight, outputs, [](int index) {
    const int tile = index / 256, lane = index / 4 % warp_size;
    return int2{index / 128 % 2 * 8 + index / 2 % 2 * 4 + lane % 4, Own::channel(lane / 4, 2 * tile + index % 2)};
  });
  __syncthreads();

  float outer[Own::count][4] = {}, totals[2] = {};
  each_group<8>(x, rows, [&](int64 first) {
    const auto grad = [&](int token, int output) {
      return first + token < rows && output < outputs ? widen(grad_out(first + token, output)) : 0.f;
    };
    Token<8> tokens[2];
    unrolled<2>([&](int j) { tokens[j].load(x + (first + 2 * t + j) * width, first + 2 * t + j < rows); });
    float by_output[4], by_token[4];
    unrolled<4>([&](int i) { by_output[i] = grad(2 * t + i / 2, g + i % 2 * 8), by_token[i] = grad(g, 4 * i + t); });
    unrolled<2>([&](int j) {
      tokens[j].normalize(eps);
      if (first + 2 * t + j >= rows) tokens[j].scale = 0;
    });
    const auto normed = [&](int j, int i) { return tokens[j].centred(i) * tokens[j].scale; };

    if (sums) {
      Factor a[4];
      unrolled<4>([&](int i) { a[i] = Factor::of(by_output[i]), totals[i % 2] += by_output[i]; });
      unrolled<Own::count>([&](int i) { multiply(outer[i], a, {Factor::of(normed(0, i)), Factor::of(normed(1, i))}); });
    }
    if (!grad_x) return;
    float of_normed[Own::count / 2][4] = {};
    unrolled<2>([&](int depth) {
      if (8 * depth >= outputs) return;
      const Factor b[2] = {Factor::of(by_token[2 * depth]), Factor::of(by_token[2 * depth + 1])};
      unrolled<Own::count / 2>([&](int tile) {
        const auto own = Pack<float, 4>::load(shared + 4 * ((2 * tile + depth) * warp_size + lane));
        Factor a[4];
        unrolled<4>([&](int i) { a[i] = Factor::of_weight(own[i]); });
        multiply(of_normed[tile], a, b);
      });
    });
    unrolled<2>([&](int j) {
      const auto scaled = [&](int i) { return of_normed[i / 2][i % 2 * 2 + j]; };
      const float mean = Own::mean_of(scaled), along = Own::mean_of([&](int i) { return scaled(i) * normed(j, i); });
      if (first + 2 * t + j >= rows) return;
      unrolled<Own::count / Own::pack>([&](int pack) {
        float values[Own::pack];
        unrolled<Own::pack>([&](int k) {
          const int i = pack * Own::pack + k;
          values[k] = tokens[j].scale * (scaled(i) - mean - normed(j, i) * along);
        });
        Pack<Storage, Own::pack>::of(values).store_global(grad_x + (first + 2 * t + j) * width +
                                                         Own::channel(g, pack * Own::pack));
      });
    });
  });

  if (!sums) return;
  unrolled<2>([&](int half) { totals[half] = warp_sum<4>(totals[half]); });
#pragma unroll 1
  for (int warp = 0; warp < warps; ++warp) {
    __syncthreads();
    if (threadIdx.x / warp_size != warp) continue;
    const auto add = [&](int half, int column, float value) {
      float& place = shared[(g + 8 * half) * (width + 1) + column];
      place = warp ? place + value : value;
    };
    unrolled<4 * Own::count>([&](int j) { add(j / 2 % 2, Own::channel(2 * t + j % 2, j / 4), outer[j / 4][j % 4]); });
    if (t == 0) unrolled<2>([&](int half) { add(half, width, totals[half]); });
  }
  __syncthreads();
  for (int i = threadIdx.x; i < outputs * (width + 1); i += blockDim.x) (&sums(blockIdx.x, 0, 0))[i] = shared[i];
}

}  // namespace norm_linear
