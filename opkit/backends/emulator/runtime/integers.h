// Integer arithmetic, logic and operations on bits.
#pragma once

#include "lanes.h"

template <class T> using Wide = std::conditional_t<sizeof(T) == 8, std::conditional_t<std::is_signed_v<T>, s128, u128>,
                                                   std::conditional_t<std::is_signed_v<T>, s64, u64>>;

// Sums, low products and logic are the same for every width, since readers ignore the upper bits.
OPERATION(Sum, a + b);
OPERATION(Difference, a - b);
OPERATION(Product, a * b);
OPERATION(ProductSum, a * b + c);
OPERATION(Negation, -a);
OPERATION(And, a & b);
OPERATION(Or, a | b);
OPERATION(Xor, a ^ b);
OPERATION(Not, ~a);
OPERATION(WideProduct, u64(Wide<T>(a) * b));
OPERATION(HighProduct, T(Wide<T>(a) * b >> 8 * sizeof(T)));
OPERATION(Least, a < b ? a : b);
OPERATION(Most, a < b ? b : a);
// A GPU does not trap: a division by zero gives all ones.
OPERATION(Quotient, b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? T(-u64(a)) : T(a / b));
OPERATION(Remainder, b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? T(0) : T(a % b));

template <class Operation, class T = u64> void on_integers(Step& s) {
  const u64 *a = s.in(1), *b = source(s, 2), *c = source(s, 3);
  fill(s, s.operand(0).slot, [=](int lane) { return u64(Operation::of(T(a[lane]), T(b[lane]), T(c[lane]))); });
}

// Calls `choose` with a value of the C++ type for an integer type of 16 bits or more.
template <class Choose> Handler with_integer(const Type& type, Choose choose) {
  if (type.kind == 's') return type.bits == 16 ? choose(s16()) : type.bits == 32 ? choose(s32()) : choose(s64());
  return type.bits == 16 ? choose(u16()) : type.bits == 32 ? choose(u32()) : choose(u64());
}

template <class Operation> Handler by_integer(const Opcode& op) {
  return with_integer(op.type(), [](auto type) -> Handler { return on_integers<Operation, decltype(type)>; });
}

inline void shift_left(Step& s) {
  const u64 *a = s.in(1), *b = s.in(2);
  fill(s, s.operand(0).slot, [=](int lane) { return u32(b[lane]) < 64 ? a[lane] << (b[lane] & 63) : 0; });
}

template <class T> void shift_right(Step& s) {
  const u64 *a = s.in(1), *b = s.in(2);
  constexpr u32 last = 8 * sizeof(T) - 1;
  fill(s, s.operand(0).slot, [=](int lane) {
    const u32 by = b[lane];
    return std::is_unsigned_v<T> && by > last ? 0 : u64(T(a[lane]) >> std::min(by, last));
  });
}

inline Handler choose_shift_right(const Opcode& op) {
  return with_integer(op.type(), [](auto type) -> Handler { return shift_right<decltype(type)>; });
}

inline u64 product_part(const Opcode& op, u64 a, u64 b, bool high) {
  const Type& type = op.type();
  return u64(u128(type.integer(a)) * u128(type.integer(b)) >> (high ? type.bits : 0));
}

// The chains with which long numbers are added: add.cc, addc, sub.cc, subc, mad.cc and madc.
inline void with_carry(Step& s) {
  const Opcode& op = s.op();
  const bool takes = op.base.back() == 'c', gives = op.has("cc"), high = op.has("hi");
  const u64 width = low_bits(op.type().bits);
  u64* carry = s.row(CARRY);
  for (int lane : Lanes{s.mask}) {
    u64 a = s.in(1)[lane], b = s.in(2)[lane];
    if (op.base[0] == 'm') a = product_part(op, a, b, high), b = s.in(3)[lane];
    const u128 right = u128(b & width) + (takes ? carry[lane] & 1 : 0);
    const u128 total = op.base[0] == 's' ? (a & width) - right : (a & width) + right;
    s.in(0)[lane] = total;
    if (gives) carry[lane] = total >> op.type().bits & 1;
  }
}

inline u64 saturated(const Type& type, s128 value) { return std::clamp(value, type.least(), type.most()); }

inline u64 product_24(const Opcode& op, u64 a, u64 b) {
  const auto narrow = [&](u64 x) { return op.type().kind == 's' ? sign_extended(x, 24) : s64(x & 0xffffff); };
  return narrow(a) * narrow(b) >> (op.has("hi") ? 16 : 0);
}

inline u64 distance(s128 a, s128 b) { return a < b ? b - a : a - b; }

inline int leading_zeros(u64 a, int bits) { return (a &= low_bits(bits)) ? __builtin_clzll(a) - (64 - bits) : bits; }

inline u64 highest_bit(const Opcode& op, u64 a) {
  const int bits = op.type().bits, zeros = leading_zeros(op.type().integer(a) < 0 ? ~a : a, bits);
  return zeros == bits ? ~0u : op.has("shiftamt") ? zeros : bits - 1 - zeros;
}

inline u64 reversed_bits(u64 a, int bits) {
  u64 reversed = 0;
  for (int i = 0; i < bits; ++i) reversed = reversed << 1 | (a >> i & 1);
  return reversed;
}

inline u64 nth_set_bit(u32 mask, u32 base, s32 offset) {
  if (!offset) return base < 32 && has_lane(mask, base) ? base : ~0u;
  s64 left = std::abs(s64(offset));
  for (u32 at = base; at < 32; at += offset > 0 ? 1 : -1)
    if (has_lane(mask, at) && !--left) return at;
  return ~0u;
}

inline u64 extract_field(const Type& type, u64 a, u8 start, u8 length) {
  const int inside = std::clamp(type.bits - start, 0, int(length));
  const bool negative = type.kind == 's' && length && a >> std::min(start + length - 1, type.bits - 1) & 1;
  return (inside ? a >> start & low_bits(inside) : 0) | (negative ? ~low_bits(inside) : 0);
}

inline u64 insert_field(u64 field, u64 into, u8 start, u8 length) {
  return start >= 64 ? into : (into & ~(low_bits(length) << start)) | (field & low_bits(length)) << start;
}

// A count of bits, which wraps or stops at 32.
inline u32 amount(const Opcode& op, u32 count) { return op.has("wrap") ? count & 31 : std::min(count, 32u); }

inline u64 extended(const Opcode& op, u64 a, u32 bits) {
  return !bits ? 0 : op.type().kind == 's' ? sign_extended(a, bits) : a & low_bits(bits);
}

inline u64 pair_of(u64 low, u64 high) { return high << 32 | u32(low); }

inline u64 permuted(u64 bytes, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const u8 byte = bytes >> (selectors & 7) * 8;
    result |= u32(u8(selectors & 8 ? s8(byte) >> 7 : byte)) << 8 * i;
  }
  return result;
}

inline u64 looked_up(u64 a, u64 b, u64 c, u64 table) {
  u64 result = 0;
  for (int i = 0; i < 8; ++i)
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}

// dp4a and dp2a: `count` parts of a, times bytes of b.
inline u64 dot(const Opcode& op, u64 a, u64 b, int count) {
  const auto part = [](const Type& type, u64 x, int bits) {
    return type.kind == 's' ? sign_extended(x, bits) : s64(x & low_bits(bits));
  };
  if (op.has("hi")) b >>= 16;
  u64 total = 0;
  for (int i = 0; i < count; ++i)
    total += part(op.type(0), a >> i * 32 / count, 32 / count) * part(op.type(1), b >> i * 8, 8);
  return total;
}

// add, min and max of two 16-bit integers in one register.
inline u64 on_pairs(const Opcode& op, u64 a, u64 b, u64, u64) {
  const Type& type = op.type();
  u64 result = 0;
  for (int i = 0; i < 2; ++i) {
    const s128 x = type.integer(type.part(a, i)), y = type.integer(type.part(b, i));
    const s128 value = op.base == "add" ? x + y : op.base == "min" ? std::min(x, y) : std::max(x, y);
    result |= u64(u16(op.relu && value < 0 ? 0 : value)) << 16 * i;
  }
  return result;
}

// vabsdiff2 and vabsdiff4: the distances between unsigned parts, side by side, or with .add their sum and c.
inline u64 distances(const Opcode& op, u64 a, u64 b, u64 c, u64) {
  const int bits = 32 / (op.base.back() - '0');
  const bool adds = op.has("add");
  u64 result = adds ? c : 0;
  for (int at = 0; at < 32; at += bits)
    result += distance(a >> at & low_bits(bits), b >> at & low_bits(bits)) << (adds ? 0 : at);
  return result;
}

inline const Form INTEGER_FORMS[] = {
    {"add $int", "daa", on_integers<Sum>},
    {"sub $int", "daa", on_integers<Difference>},
    {"add sat s32", "daa", LANE(saturated(op.type(), s64(s32(a)) + s32(b)))},
    {"sub sat s32", "daa", LANE(saturated(op.type(), s64(s32(a)) - s32(b)))},
    {"mul lo s16|u16|s32|u32", "daa", on_integers<Product, u32>},
    {"mul lo s64|u64", "daa", on_integers<Product>},
    {"mul hi $int", "daa", by_integer<HighProduct>},
    {"mul wide s16|u16|s32|u32", "daa", by_integer<WideProduct>},
    {"mad lo s16|u16|s32|u32", "daaa", on_integers<ProductSum, u32>},
    {"mad lo s64|u64", "daaa", on_integers<ProductSum>},
    {"mad hi $int", "daaa", LANE(product_part(op, a, b, true) + c)},
    {"mad wide s16|u16|s32|u32", "daaa", LANE(product_part(op, a, b, false) + c)},
    {"mul24 lo|hi s32|u32", "daa", LANE(product_24(op, a, b))},
    {"mad24 lo|hi s32|u32", "daaa", LANE(product_24(op, a, b) + c)},
    {"add cc s32|u32|s64|u64", "daa", with_carry},
    {"sub cc s32|u32|s64|u64", "daa", with_carry},
    {"mad lo|hi cc s32|u32|s64|u64", "daaa", with_carry},
    {"addc cc? s32|u32|s64|u64", "daa", with_carry},
    {"subc cc? s32|u32|s64|u64", "daa", with_carry},
    {"madc lo|hi cc? s32|u32|s64|u64", "daaa", with_carry},
    {"div $int", "daa", by_integer<Quotient>},
    {"rem $int", "daa", by_integer<Remainder>},
    {"neg s16|s32|s64", "da", on_integers<Negation>},
    {"abs s16|s32|s64", "da", LANE(distance(op.type().integer(a), 0))},
    {"sad $int", "daaa", LANE(distance(op.type().integer(a), op.type().integer(b)) + c)},
    {"min $int", "daa", by_integer<Least>},
    {"max $int", "daa", by_integer<Most>},
    {"min relu s32", "daa", LANE(std::max(std::min(s32(a), s32(b)), 0)), 90},
    {"max relu s32", "daa", LANE(std::max({s32(a), s32(b), 0})), 90},
    {"add u16x2|s16x2", "daa", on_pairs, 90},
    {"min u16x2", "daa", on_pairs, 90},
    {"max u16x2", "daa", on_pairs, 90},
    {"min relu? s16x2", "daa", on_pairs, 90},
    {"max relu? s16x2", "daa", on_pairs, 90},
    {"vabsdiff2 add? u32 u32 u32", "daaa", distances},
    {"vabsdiff4 add? u32 u32 u32", "daaa", distances},
    {"dp4a s32|u32 s32|u32", "daaa", LANE(dot(op, a, b, 4) + c)},
    {"dp2a lo|hi s32|u32 s32|u32", "daaa", LANE(dot(op, a, b, 2) + c)},

    {"and pred|$bits", "daa", on_integers<And>},
    {"or pred|$bits", "daa", on_integers<Or>},
    {"xor pred|$bits", "daa", on_integers<Xor>},
    {"not pred|$bits", "da", on_integers<Not>},
    {"cnot $bits", "da", LANE(!op.type().part(a, 0))},
    {"lop3 b32", "daaaa", LANE(looked_up(a, b, c, d))},
    {"shl $bits", "daa", shift_left},
    {"shr $bits|$int", "daa", choose_shift_right},
    {"shf l wrap|clamp b32", "daaa", LANE(pair_of(a, b) << amount(op, c) >> 32)},
    {"shf r wrap|clamp b32", "daaa", LANE(pair_of(a, b) >> amount(op, c))},
    {"prmt b32", "daaa", LANE(permuted(pair_of(a, b), c))},
    {"popc b32|b64", "da", LANE(__builtin_popcountll(op.type().part(a, 0)))},
    {"clz b32|b64", "da", LANE(leading_zeros(a, op.type().bits))},
    {"bfind shiftamt? s32|u32|s64|u64", "da", LANE(highest_bit(op, a))},
    {"fns b32", "daaa", LANE(nth_set_bit(a, b, c))},
    {"brev b32|b64", "da", LANE(reversed_bits(a, op.type().bits))},
    {"bfe s32|u32|s64|u64", "daaa", LANE(extract_field(op.type(), a, b, c))},
    {"bfi b32|b64", "daaaa", LANE(insert_field(a, b, c, d))},
    {"bmsk wrap|clamp b32", "daa", LANE(low_bits(amount(op, b)) << amount(op, a))},
    {"szext wrap|clamp s32|u32", "daa", LANE(extended(op, a, amount(op, b)))},
};
