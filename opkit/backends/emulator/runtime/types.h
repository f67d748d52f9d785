// PTX's types, and the floating-point formats that C++ lacks.
#pragma once

#include "base.h"

struct Type {
  Word name;
  char kind;  // b, u, s, f, or p for a predicate
  int bits;   // of one value
  int exponent = 0, mantissa = 0;
  int count = 1;  // values that are packed together

  int bytes() const { return bits * count / 8; }
  bool is_float() const { return kind == 'f'; }
  bool is_native() const { return mantissa == 23 || mantissa == 52; }
  bool is_tf32() const { return bits == 32 && mantissa == 10; }
  bool has_infinity() const { return exponent != 4; }
  u64 part(u64 packed, int index) const { return packed >> index * bits & low_bits(bits); }
  s128 integer(u64 value) const {
    return kind == 's' ? s128(sign_extended(value, bits)) : s128(value & low_bits(bits));
  }
  s128 least() const { return kind == 's' ? -(s128(1) << (bits - 1)) : 0; }
  s128 most() const { return low_bits(bits - (kind == 's')); }
};

inline constexpr Type TYPES[] = {
    {"pred", 'p', 1},
    {"b8", 'b', 8},
    {"b16", 'b', 16},
    {"b32", 'b', 32},
    {"b64", 'b', 64},
    {"u8", 'u', 8},
    {"u16", 'u', 16},
    {"u32", 'u', 32},
    {"u64", 'u', 64},
    {"s8", 's', 8},
    {"s16", 's', 16},
    {"s32", 's', 32},
    {"s64", 's', 64},
    {"f32", 'f', 32, 8, 23},
    {"f64", 'f', 64, 11, 52},
    {"tf32", 'f', 32, 8, 10},
    {"f16", 'f', 16, 5, 10},
    {"f16x2", 'f', 16, 5, 10, 2},
    {"bf16", 'f', 16, 8, 7},
    {"bf16x2", 'f', 16, 8, 7, 2},
    {"e4m3", 'f', 8, 4, 3},
    {"e4m3x2", 'f', 8, 4, 3, 2},
    {"e5m2", 'f', 8, 5, 2},
    {"e5m2x2", 'f', 8, 5, 2, 2},
    {"u16x2", 'u', 16, 0, 0, 2},
    {"s16x2", 's', 16, 0, 0, 2},
};

inline const Type* find_type(Word name) {
  for (const Type& type : TYPES)
    if (type.name == name) return &type;
  return nullptr;
}

constexpr u32 NAN32 = 0x7fffffff;  // what every fp32 operation gives for NaN

inline float half_value(u32 bits) {
  const u32 sign = (bits & 0x8000) << 16, magnitude = (bits & 0x7fff) << 13;
  // The product moves the exponent's bias, for subnormals too.
  const float finite = from_bits<float>(sign | magnitude) * 0x1p112f;
  return (bits & 0x7c00) == 0x7c00 ? from_bits<float>(sign | magnitude | 0x7f800000) : finite;
}

inline u32 half_bits(float value) {
  const u32 bits = to_bits(value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  // Adding 0.5 lets the floating-point unit round a subnormal at the right bit.
  const u32 subnormal = to_bits(from_bits<float>(magnitude) + 0.5f) & 0x7ff;
  const u32 normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const u32 rounded = magnitude >= 0x477ff000 ? 0x7c00 : magnitude < 0x38800000 ? subnormal : normal;
  return magnitude > 0x7f800000 ? 0x7fff : sign | rounded;
}

inline u32 bfloat16_bits(float value) {
  const u32 bits = to_bits(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The number that one value of `type` stands for. TF32 ignores its low 13 bits.
inline double decode(const Type& type, u64 bits) {
  if (!type.is_float()) return type.kind == 's' ? double(sign_extended(bits, type.bits)) : bits & low_bits(type.bits);
  if (type.bits == 64) return from_bits<double>(bits);
  if (type.bits == 32) return from_bits<float>(type.is_tf32() ? bits & 0xffffe000 : bits);
  if (type.exponent == 8) return from_bits<float>(bits << 16);
  if (type.exponent == 5) return half_value(bits << (16 - type.bits));
  return (bits & 0x7f) == 0x7f ? NAN : half_value((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
}

// Calls `use` with `decode` for this type. The usual types of products get a version with nothing left to decide.
template <class Use> void with_decoder(const Type& type, Use use) {
  if (type.bits == 32 && type.is_float()) {
    use([kept = type.is_tf32() ? 0xffffe000u : ~0u](u64 bits) -> double { return from_bits<float>(bits & kept); });
  } else if (type.bits == 16 && type.exponent == 8) {
    use([](u64 bits) -> double { return from_bits<float>(bits << 16); });
  } else {
    use([&](u64 bits) { return decode(type, bits); });
  }
}

// Rounds in the host's current mode, or with ties away from zero. `finite` gives the largest number for infinity.
inline u64 encode(const Type& type, double value, bool finite = false, bool ties_away = false) {
  if (type.bits == 64) return to_bits(value);
  if (type.is_native()) return value != value ? NAN32 : to_bits(float(value));
  const int width = type.exponent + type.mantissa, padding = type.bits - 1 - width, bias = low_bits(type.exponent - 1);
  if (value != value) return low_bits(width) << padding;
  const u64 infinity = low_bits(type.exponent) << type.mantissa;
  const u64 most = type.has_infinity() ? infinity - 1 : low_bits(width) - 1;
  const bool negative = std::signbit(value);
  u64 magnitude = infinity + (1 << type.mantissa);
  if (std::isfinite(value)) {
    const int exponent = value == 0 ? 1 - bias : std::max(std::ilogb(value), 1 - bias);
    const double scaled = std::ldexp(value, type.mantissa - exponent);
    const double whole = ties_away ? std::round(scaled) : std::nearbyint(scaled);
    magnitude = (u64(exponent + bias - 1) << type.mantissa) + u64(std::fabs(whole));
  }
  if (magnitude > most) {
    const int mode = fegetround();
    const bool inwards = mode == FE_TOWARDZERO || mode == (negative ? FE_UPWARD : FE_DOWNWARD);
    magnitude = finite || (inwards && std::isfinite(value)) ? most : infinity;
  }
  return (u64(negative) << width | magnitude) << padding;
}

// Zero in place of a subnormal.
inline u64 flushed(const Type& type, u64 bits) {
  const u64 sign = u64(1) << (type.bits - 1), exponent = low_bits(type.exponent) << (type.bits - 1 - type.exponent);
  return bits & exponent ? bits : bits & sign;
}

// Memory and registers that nothing has written hold these two bytes over and over. That is NaN in every float type,
// and an index that lies outside every tensor. watching.py has the same pattern.
constexpr u64 UNWRITTEN = 0xfff5fff5fff5fff5;
