// The steps around cuBLAS's products, for any width and dtype. Rows are contiguous.
#pragma once

#include <opkit/projections/rows.cuh>

#include "dropout.cuh"

namespace gated_linear {

// A thread has one byte.
OPKIT_KERNEL(gated_linear_draw)(int64 rows, int width, const int64* key, Real p, unsigned char* bits) {
  const int64 byte = int64(blockIdx.x) * blockDim.x + threadIdx.x, pitch = (width + 7) / 8;
  if (byte >= rows * pitch) return;
  const int64 first = byte / pitch * width + byte % pitch * 8;
  unsigned kept = 0;
  for (int64 group = first / 4; 4 * group < first + 8; ++group) {
    const auto noise = four_uniform<Real>(*key, group);
#pragma unroll
    for (int i = 0; i < 4; ++i) kept |= unsigned(noise[i] >= p) << (4 * group + i + 4 - first);
  }
  bits[byte] = kept >> 4;
}

OPKIT_KERNEL(gated_linear_gate)(int64 rows, int hidden, const Operand* gate, const Operand* values, Operand* gated) {
  const Row row(hidden);
  if (row.index >= rows) return;
  const int64 start = row.index * hidden;
  row.each([&](int h) { return sigmoid(widen(gate[start + h])) * widen(values[start + h]); },
           [&](int h, Real value) { gated[start + h] = narrow<Operand>(value); });
}

// `of_gated` holds the gradient of the gated values, and gets those themselves.
OPKIT_KERNEL(gated_linear_gate_backward)
(int64 rows, int hidden, const Operand* gate, const Operand* values, Operand* of_gated, Operand* grad_gate,
 Operand* grad_values) {
  const Row row(hidden);
  if (row.index >= rows) return;
  const int64 start = row.index * hidden;
  struct Read {
    Real gate, value, grad;
  };
  row.each([&](int h) { return Read{widen(gate[start + h]), widen(values[start + h]), widen(of_gated[start + h])}; },
           [&](int h, Read read) {
             const Real opened = sigmoid(read.gate), grad = read.grad * opened;
             if (grad_gate) grad_gate[start + h] = narrow<Operand>(grad * read.value * (1 - opened));
             if (grad_values) grad_values[start + h] = narrow<Operand>(grad);
             of_gated[start + h] = narrow<Operand>(opened * read.value);
           });
}

// out = dropout(in + bias) + residual
template <class In, class Out>
OPKIT_INLINE void drop(int64 rows, int width, Dropout<int64> dropout, const In* in, const Real* bias,
                       const Storage* residual, Out* out) {
  const Row row(width);
  if (row.index >= rows) return;
  const int64 start = row.index * width;
  const unsigned char* const bits = dropout.bits ? dropout.at(row.index, 0, width) : nullptr;
  row.each(
      [&](int c) {
        const Real update = widen(in[start + c]) + (bias ? bias[c] : 0);
        return (bits ? dropout(update, bits[c / 8], c % 8) : update) + (residual ? widen(residual[start + c]) : 0);
      },
      [&](int c, Real value) { out[start + c] = narrow<Out>(value); });
}

OPKIT_KERNEL(gated_linear_finish)
(int64 rows, int width, const unsigned char* bits, int64 inner, int64 span, Real scale, const Operand* product,
 const Real* bias, const Storage* residual, Storage* out) {
  drop(rows, width, {bits, inner, span, scale}, product, bias, residual, out);
}

OPKIT_KERNEL(gated_linear_finish_backward)
(int64 rows, int width, const unsigned char* bits, int64 inner, int64 span, Real scale, const Storage* grad_out,
 Operand* grad) {
  drop(rows, width, {bits, inner, span, scale}, grad_out, nullptr, nullptr, grad);
}

}  // namespace gated_linear
