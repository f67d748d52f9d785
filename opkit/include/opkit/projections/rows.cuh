// For the kernels between cuBLAS's products, in which a warp takes a row of any width.
#pragma once

#include <opkit/projections/operand.cuh>

namespace opkit::projections {

struct Row {
  int64 index;
  int width;

  OPKIT_INLINE explicit Row(int width)
      : index((int64(blockIdx.x) * blockDim.x + threadIdx.x) / warp_size), width(width) {}

  // `use(column, read(column))` for each column. Four reads come first, since no load can pass a store.
  template <class Read, class Use> OPKIT_INLINE void each(Read read, Use use) const {
    for (int first = threadIdx.x % warp_size; first < width; first += 4 * warp_size) {
      decltype(read(0)) values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = read(first + i * warp_size < width ? first + i * warp_size : first);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (first + i * warp_size < width) use(first + i * warp_size, values[i]);
    }
  }

  template <class Term> OPKIT_INLINE Real mean(Term term) const {
    Real total = 0;
    each(term, [&](int, Real value) { total += value; });
    return warp_sum(total) / width;
  }
};

struct NormedRow {
  const Storage* x;
  Real mean = 0, scale = 1;

  OPKIT_INLINE NormedRow(const Storage* rows, Row row, Real eps) : x(rows + row.index * row.width) {
    mean = row.mean(*this);
    mean += row.mean(*this);  // takes out the rounding error, so a constant row gives 0
    scale = rsqrt(row.mean([&](int column) { return (*this)(column) * (*this)(column); }) + eps);
  }

  OPKIT_INLINE Real operator()(int column) const { return (widen(x[column]) - mean) * scale; }
};

}  // namespace opkit::projections
