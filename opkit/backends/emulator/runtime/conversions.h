// cvt, between any two types.
#pragma once

#include "floats.h"

inline double to_whole(const Opcode& op, double value) {
  for (Word word : op.modifiers) {
    if (word == "rni") return std::nearbyint(value);
    if (word == "rzi") return std::trunc(value);
    if (word == "rmi") return std::floor(value);
    if (word == "rpi") return std::ceil(value);
  }
  return value;
}

inline void between_integers(Step& s) {
  const Type &to = s.op().type(0), &from = s.op().type(1);
  // The narrower type decides how the value is extended, and then the target's, as its register may be wider.
  const u64* a = s.in(1);
  const u64 from_mask = low_bits(from.bits), from_sign = from.kind == 's' ? u64(1) << (from.bits - 1) : 0;
  const u64 to_mask = low_bits(to.bits), to_sign = to.kind == 's' ? u64(1) << (to.bits - 1) : 0;
  fill(s, s.operand(0).slot, [=](int lane) {
    const u64 value = ((a[lane] & from_mask) ^ from_sign) - from_sign;
    return ((value & to_mask) ^ to_sign) - to_sign;
  });
}

inline u64 integer_to_float(const Opcode& op, u64 a, u64, u64, u64) {
  const Type &to = op.type(0), &from = op.type(1);
  const bool is_signed = from.kind == 's';
  const u64 value = from.integer(a);
  if (to.bits == 32) return result_bits(op, to, is_signed ? float(s64(value)) : float(value));  // rounded only once
  return result_bits(op, to, is_signed ? double(s64(value)) : double(value));
}

// It saturates. NaN gives 0, or the top bit alone where either type has 64 bits.
inline u64 float_to_integer(const Opcode& op, u64 a, u64, u64, u64) {
  const Type &to = op.type(0), &from = op.type(1);
  const double value = to_whole(op, operand_value(op, from, a));
  if (value != value) return from.bits == 64 || to.bits == 64 ? u64(to.integer(u64(1) << (to.bits - 1))) : 0;
  if (std::fabs(value) < 0x1p62) return saturated(to, s64(value));
  return saturated(to, s128(std::clamp(value, -0x1p65, 0x1p65)));
}

// Here .ftz applies only to fp32, and a GPU ignores it on the way to fp16.
inline u64 one_float(const Opcode& op, u64 bits) {
  const Type &to = op.type(0), &from = op.type(1);
  const double value =
      to_whole(op, decode(from, op.ftz && from.bits == 32 && to.exponent != 5 ? flushed(from, bits) : bits));
  const u64 result = encode(to, limited(op, value), op.has("satfinite"), op.has("rna"));
  return op.ftz && to.bits == 32 ? flushed(to, result) : result;
}

inline u64 pair_to_pair(const Opcode& op, u64 a, u64, u64, u64) {
  return one_float(op, op.type(1).part(a, 1)) << op.type(0).bits | one_float(op, op.type(1).part(a, 0));
}

inline u64 f32_of(float value) { return value != value ? NAN32 : to_bits(value); }

OPERATION(FromHalf, f32_of(half_value(a)));
OPERATION(FromBfloat16, a << 16);
OPERATION(ToHalf, half_bits(from_bits<float>(a)));
OPERATION(ToBfloat16, bfloat16_bits(from_bits<float>(a)));
OPERATION(ToHalves, ToHalf::of(a, a, a) << 16 | ToHalf::of(b, b, b));
OPERATION(ToBfloat16s, ToBfloat16::of(a, a, a) << 16 | ToBfloat16::of(b, b, b));

// cvt.pack: two saturated integers, under the bits of a third operand.
inline u64 packed_integers(const Opcode& op, u64 a, u64 b, u64 c, u64) {
  const Type& to = op.type(0);
  return c << 2 * to.bits | to.part(saturated(to, s32(a)), 0) << to.bits | to.part(saturated(to, s32(b)), 0);
}

// The first form that fits is taken, so the usual conversions come first, with handlers of their own.
inline const Form CONVERSION_FORMS[] = {
    {"cvt f32 f16", "da", on_integers<FromHalf, u32>},
    {"cvt f32 bf16", "da", on_integers<FromBfloat16, u32>, 80},
    {"cvt rn f16 f32", "da", on_integers<ToHalf, u32>},
    {"cvt rn bf16 f32", "da", on_integers<ToBfloat16, u32>, 80},
    {"cvt rn f16x2 f32", "daa", on_integers<ToHalves, u32>, 80},
    {"cvt rn bf16x2 f32", "daa", on_integers<ToBfloat16s, u32>, 80},
    {"cvt $anyint $anyint", "da", between_integers},
    {"cvt sat $anyint $anyint", "da", LANE(saturated(op.type(0), op.type(1).integer(a)))},
    {"cvt $round ftz? sat? f16|f32|f64 $anyint", "da", integer_to_float},
    {"cvt $round bf16 $anyint", "da", integer_to_float, 90},
    {"cvt $whole ftz? sat? $anyint f16|f32|f64", "da", float_to_integer},
    {"cvt $whole $anyint bf16", "da", float_to_integer, 90},
    {"cvt $round|$whole? ftz? sat? f16|f32|f64 f16|f32|f64", "da", LANE(one_float(op, a))},
    {"cvt rn|rz relu? satfinite? f16|bf16 f32", "da", LANE(one_float(op, a)), 80},
    {"cvt $round|$whole? ftz? bf16 f16|bf16|f32|f64", "da", LANE(one_float(op, a)), 90},
    {"cvt $round? ftz? f16|f32|f64 bf16", "da", LANE(one_float(op, a)), 90},
    {"cvt rna satfinite? tf32 f32", "da", LANE(one_float(op, a)), 80},
    {"cvt rn|rz relu? tf32 f32", "da", LANE(one_float(op, a)), 90},
    {"cvt rn|rz relu? satfinite? f16x2|bf16x2 f32", "daa", LANE(one_float(op, a) << 16 | one_float(op, b)), 80},
    {"cvt rn satfinite relu? e4m3x2|e5m2x2 f32", "daa", LANE(one_float(op, a) << 8 | one_float(op, b)), 89},
    {"cvt rn satfinite relu? e4m3x2|e5m2x2 f16x2", "da", pair_to_pair, 89},
    {"cvt rn relu? f16x2 e4m3x2|e5m2x2", "da", pair_to_pair, 89},
    {"cvt pack sat u16|s16 s32", "daa", packed_integers},
    {"cvt pack sat u8|s8 s32 b32", "daaa", packed_integers},
};
