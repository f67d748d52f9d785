// Written by `python -m scripts.write_dtypes` from opkit/core/declare/dtypes.py.
#pragma once

namespace opkit {

enum class DType : long long {
  f16 = 0,
  bf16 = 1,
  f32 = 2,
  f64 = 3,
  i32 = 4,
  i64 = 5,
  boolean = 6,
  i8 = 7,
  u8 = 8,
  i16 = 9,
  e4m3 = 10,
  e5m2 = 11,
};

// What a slot of a family's kernel holds: a tensor of some dtype, a number, or nothing.
enum class Kind : int {
  f16 = 0,
  bf16 = 1,
  f32 = 2,
  f64 = 3,
  i32 = 4,
  i64 = 5,
  boolean = 6,
  i8 = 7,
  u8 = 8,
  i16 = 9,
  e4m3 = 10,
  e5m2 = 11,
  immediate = 12,
  absent = 13,
};

}  // namespace opkit
