// The tensor-core instructions of one warp: mma, WMMA, and the loads and stores of their fragments. A product is
// summed in fp64 and rounded once.
#pragma once

#include "accesses.h"

// How a matrix lies in the registers of a warp. Each lane holds runs of neighbours in a row, four lanes share a row,
// and further registers go down by 8 rows, and then to the right. The right operand of a product is held transposed.
struct Fragment {
  const Type& type;
  int rows, columns, run;

  static Fragment operand(const Type& type, int rows, int depth) {
    return {type, rows, depth, std::max(32 / type.bits, 1)};
  }
  static Fragment sums(const Type& type, int rows, int columns) { return {type, rows, columns, 2}; }

  int per_register() const { return std::max(32 / type.bits, 1); }
  int registers() const { return rows * columns / LANES / per_register(); }

  // Calls `visit(register, part of it, row, column)` with the place of lane 0's value. WMMA's fp16 operands have
  // registers to spare, which repeat.
  template <class Visit> void for_each(int count, Visit visit) const {
    for (int i = 0, parts = per_register(); i < count * parts; ++i)
      visit(i / parts, i % parts, i / run % (rows / 8) * 8, (i / run / (rows / 8) * 4 * run + i % run) % columns);
  }

  // Into `matrix[row * row_step + column * column_step]`.
  void read(const Step& s, const Slot* slots, double* matrix, int row_step, int column_step) const {
    with_decoder(type, [&](auto number) {
      for_each(registers(), [&](int index, int part, int row, int column) {
        const u64* values = s.row(slots[index]);
        const int shift = part * type.bits, right = run * column_step;
        double* line = matrix + row * row_step + column * column_step;
        for (int lane = 0; lane < LANES; lane += 4, line += row_step)
          for (int i = 0; i < 4; ++i) line[i * right] = number(values[lane + i] >> shift);
      });
    });
  }

  void write(const Step& s, const Slot* slots, const double* matrix) const {
    const bool is_fp32 = type.mantissa == 23, saturates = !type.is_float() && s.op().has("satfinite");
    for_each(registers(), [&](int index, int part, int row, int column) {
      u64* targets = s.row(slots[index]);
      for (int lane = 0; lane < LANES; ++lane) {
        const double value = matrix[(row + lane / 4) * columns + column + lane % 4 * run];
        if (is_fp32) {
          targets[lane] = value != value ? NAN32 : to_bits(float(value));
          continue;
        }
        const u64 bits = type.is_float() ? encode(type, value) : saturates ? saturated(type, s64(value)) : s64(value);
        targets[lane] = part ? targets[lane] | bits << part * type.bits : bits;
      }
    });
  }
};

// c (m x n) += a (m x k) b (k x n), where m and n are multiples of 8. Four rows at a time keep the host's units busy.
inline void multiply_add(double* __restrict c, const double* __restrict a, const double* __restrict b, int m, int n,
                         int k) {
  for (int row = 0; row < m; row += 4) {
    for (int start = 0; start < n; start += 8) {
      double sums[4][8];
      for (int r = 0; r < 4; ++r) memcpy(sums[r], c + (row + r) * n + start, sizeof sums[r]);
      for (int depth = 0; depth < k; ++depth) {
#pragma GCC unroll 4
        for (int r = 0; r < 4; ++r) {
#pragma GCC unroll 8
          for (int i = 0; i < 8; ++i) sums[r][i] = std::fma(a[(row + r) * k + depth], b[depth * n + start + i], sums[r][i]);
        }
      }
      for (int r = 0; r < 4; ++r) memcpy(c + (row + r) * n + start, sums[r], sizeof sums[r]);
    }
  }
}

// mma and wmma.mma. The types are those of d, a, b and c, but WMMA leaves out a and b for fp16.
inline void product(Step& s) {
  const Opcode& op = s.op();
  const bool implied = op.types.size() == 2;
  static const Type& half = *find_type("f16");
  const Fragment a = Fragment::operand(implied ? half : op.type(1), op.m, op.k),
                 b = Fragment::operand(implied ? half : op.type(2), op.n, op.k);
  const Fragment c = Fragment::sums(*op.types.back(), op.m, op.n), d = Fragment::sums(op.type(0), op.m, op.n);
  double left[512], right[512], sums[256];
  a.read(s, parts(s, 1, implied ? 8 : a.registers()), left, op.k, 1);
  b.read(s, parts(s, 2, implied ? 8 : b.registers()), right, 1, op.n);
  c.read(s, parts(s, 3, c.registers()), sums, op.n, 1);
  multiply_add(sums, left, right, op.m, op.n, op.k);
  d.write(s, parts(s, 0, d.registers()), sums);
}

// wmma.load and wmma.store.
inline void move_fragment(Step& s) {
  const Opcode& op = s.op();
  const Type& type = op.type();
  const bool stores = op.has("store"), is_b = op.has("b"), is_operand = is_b || op.has("a");
  const Fragment fragment =
      is_operand ? Fragment::operand(type, is_b ? op.n : op.m, op.k) : Fragment::sums(type, op.m, op.n);
  const int count = is_operand && type.name == "f16" ? 8 : fragment.registers(), width = type.bytes();
  const Slot* slots = parts(s, stores, count);
  const bool along_rows = op.has("row") != is_b;
  const u64 start = s.address(!stores, 0);
  const u64 pitch = s.operand_count() > 2 ? u32(s.in(2)[0]) : along_rows ? fragment.columns : fragment.rows;
  if (start % 16 || pitch * width % 16)
    fail(s, 0, {"misaligned: a WMMA matrix and each of its rows must start at a multiple of 16 bytes"});
  fragment.for_each(count, [&](int index, int part, int first_row, int first_column) {
    for (int lane = 0; lane < LANES; ++lane) {
      const int row = first_row + lane / 4, column = first_column + lane % 4 * fragment.run, shift = part * type.bits;
      const u64 address = start + (along_rows ? row * pitch + column : column * pitch + row) * width;
      const Datum held = stores || part ? s.get(slots[index], lane) : Datum{0};
      if (stores) {
        write_value(s, lane, op.space, address, width, {held.value >> shift, held.doubt >> shift});
      } else {
        const Datum loaded = reading(s, lane, op.space, address, width, width).get(0, width);
        s.put(slots[index], lane, {held.value | loaded.value << shift, held.doubt | loaded.doubt << shift});
      }
    }
  });
  if (stores) order_lanes(s, ALL);  // which lane holds which value is not specified, so no kernel could say more
}

// Matrices of 8 x 8 16-bit values. Lane 8i + r names row r of matrix i.
inline int matrix_count(const Opcode& op) { return op.has("x4") ? 4 : op.has("x2") ? 2 : 1; }

// Where the value `part` of a lane's register lies in such a matrix.
inline int place_in_matrix(bool transposed, int lane, int part) {
  const int row = lane / 4, column = lane % 4 * 2 + part;
  return transposed ? column * 8 + row : row * 8 + column;
}

inline void load_matrices(Step& s) {
  const int count = matrix_count(s.op());
  const bool transposed = s.op().has("trans");
  const Slot* targets = parts(s, 0, count);
  u16 values[4 * 64], doubts[4 * 64] = {};
  for (int lane = 0; lane < 8 * count; ++lane) {
    const Bytes row = reading(s, lane, Space::shared, s.address(1, lane), 16, 16);
    memcpy(values + 8 * lane, row.data, 16);
    if (row.doubts) memcpy(doubts + 8 * lane, row.doubts, 16);
  }
  for (int i = 0; i < count; ++i) {
    for (int lane = 0; lane < LANES; ++lane) {
      const int low = 64 * i + place_in_matrix(transposed, lane, 0),
                high = 64 * i + place_in_matrix(transposed, lane, 1);
      s.put(targets[i], lane, {values[low] | u64(values[high]) << 16, doubts[low] | u64(doubts[high]) << 16});
    }
  }
}

inline void store_matrices(Step& s) {
  const int count = matrix_count(s.op());
  const bool transposed = s.op().has("trans");
  const Slot* sources = parts(s, 1, count);
  u16 values[4 * 64], doubts[4 * 64];
  for (int i = 0; i < 2 * count; ++i) {
    for (int lane = 0; lane < LANES; ++lane) {
      const Datum datum = s.get(sources[i / 2], lane);
      const int at = i / 2 * 64 + place_in_matrix(transposed, lane, i % 2);
      values[at] = datum.value >> i % 2 * 16, doubts[at] = datum.doubt >> i % 2 * 16;
    }
  }
  for (int lane = 0; lane < 8 * count; ++lane)
    write(s, lane, Space::shared, s.address(0, lane), 16, 16, values + 8 * lane, doubts + 8 * lane);
}

inline void transpose_matrix(Step& s) {
  u16 values[64];
  for (int i = 0; i < 64; ++i) values[i] = s.in(1)[i / 2] >> i % 2 * 16;
  fill(s, s.operand(0).slot, [&](int lane) {
    return values[place_in_matrix(true, lane, 0)] | u64(values[place_in_matrix(true, lane, 1)]) << 16;
  });
}

#define MMA "mma sync aligned row col "
#define WMMA "wmma mma sync aligned row|col row|col "
#define WMMA_SHAPES "m16n16k16|m8n32k16|m32n8k16 "
#define WMMA_MOVE "sync aligned row|col global|$own? "

inline const Form MATRIX_FORMS[] = {
    {MMA "m16n8k8 f32|f16 f16 f16 f32|f16", "DAAA", product, 75, Effect::aligned},
    {MMA "m16n8k16 f32|f16 f16 f16 f32|f16", "DAAA", product, 80, Effect::aligned},
    {MMA "m16n8k8|m16n8k16 f32 bf16 bf16 f32", "DAAA", product, 80, Effect::aligned},
    {MMA "m16n8k4|m16n8k8 f32 tf32 tf32 f32", "DAAA", product, 80, Effect::aligned},
    {MMA "m8n8k4 rn? f64 f64 f64 f64", "DAAA", product, 80, Effect::aligned},
    {MMA "m16n8k4|m16n8k8|m16n8k16 rn? f64 f64 f64 f64", "DAAA", product, 90, Effect::aligned},
    {MMA "m8n8k16 satfinite? s32 s8|u8 s8|u8 s32", "DAAA", product, 75, Effect::aligned},
    {MMA "m16n8k16|m16n8k32 satfinite? s32 s8|u8 s8|u8 s32", "DAAA", product, 80, Effect::aligned},
    {MMA "m16n8k32 f32 e4m3|e5m2 e4m3|e5m2 f32", "DAAA", product, 89, Effect::aligned},
    {WMMA WMMA_SHAPES "f32|f16 f32|f16", "DAAA", product, 0, Effect::aligned},
    {WMMA WMMA_SHAPES "satfinite? s32 s8|u8 s8|u8 s32", "DAAA", product, 0, Effect::aligned},
    {WMMA WMMA_SHAPES "f32 bf16 bf16 f32", "DAAA", product, 80, Effect::aligned},
    {WMMA "m16n16k8 f32 tf32 tf32 f32", "DAAA", product, 80, Effect::aligned},
    {WMMA "m8n8k4 rn? f64 f64 f64 f64", "DAAA", product, 80, Effect::aligned},
    {"wmma load a|b " WMMA_MOVE WMMA_SHAPES "f16|bf16|s8|u8", "Dm?a", move_fragment, 0, Effect::aligned_access},
    {"wmma load a|b " WMMA_MOVE "m16n16k8 tf32", "Dm?a", move_fragment, 80, Effect::aligned_access},
    {"wmma load a|b|c " WMMA_MOVE "m8n8k4 f64", "Dm?a", move_fragment, 80, Effect::aligned_access},
    {"wmma load c " WMMA_MOVE "m16n16k8|" WMMA_SHAPES "f16|f32|s32", "Dm?a", move_fragment, 0, Effect::aligned_access},
    {"wmma store d " WMMA_MOVE "m16n16k8|" WMMA_SHAPES "f16|f32|s32", "mA?a", move_fragment, 0, Effect::aligned_access},
    {"wmma store d " WMMA_MOVE "m8n8k4 f64", "mA?a", move_fragment, 80, Effect::aligned_access},
    {"ldmatrix sync aligned m8n8 x1|x2|x4 trans? $own? b16", "Dm", load_matrices, 75, Effect::aligned_access},
    {"stmatrix sync aligned m8n8 x1|x2|x4 trans? $own? b16", "mA", store_matrices, 90, Effect::aligned_access},
    {"movmatrix sync aligned m8n8 trans b16", "da", transpose_matrix, 75, Effect::aligned},
};

#undef MMA
#undef WMMA
#undef WMMA_SHAPES
#undef WMMA_MOVE
