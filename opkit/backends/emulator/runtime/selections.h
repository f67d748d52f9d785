// Moves, comparisons and choices between two values.
#pragma once

#include "floats.h"

// A plain move, or one that packs or unpacks a vector.
inline void move(Step& s) {
  const vector<Slot>&targets = s.operand(0).parts, &sources = s.operand(1).parts;
  const int bits = s.op().type().bits / std::max(targets.size(), sources.size());
  const u64 *a = s.in(1), offset = s.operand(1).offset;
  if (targets.size() == 1 && sources.size() == 1)
    return fill(s, targets[0], [=](int lane) { return a[lane] + offset; });
  Row whole{};
  const u64 kept = sources.size() == 1 ? ~u64(0) : low_bits(bits);
  for (size_t i = 0; i < sources.size(); ++i) {
    const u64* part = s.row(sources[i]);
    for (int lane = 0; lane < LANES; ++lane) whole.lane[lane] |= (part[lane] & kept) << i * bits;
  }
  for (size_t i = 0; i < targets.size(); ++i)
    fill(s, targets[i], [&](int lane) { return whole.lane[lane] >> i * bits; });
}

inline void select(Step& s) {
  const u64 *a = s.in(1), *b = s.in(2), *c = s.in(3), flip = s.operand(3).negated;
  fill(s, s.operand(0).slot, [=](int lane) {
    const u64 chosen = -((c[lane] ^ flip) & 1);
    return (a[lane] & chosen) | (b[lane] & ~chosen);
  });
}

// A comparison is the set of outcomes for which it holds.
enum Outcome { LESS = 1, EQUAL = 2, MORE = 4, UNORDERED = 8 };

inline int outcomes_of(const Opcode& op) {
  static constexpr std::pair<Word, int> COMPARISONS[] = {
      {"eq", EQUAL}, {"ne", LESS | MORE},  {"lt", LESS},       {"le", LESS | EQUAL},
      {"gt", MORE},  {"ge", MORE | EQUAL}, {"lo", LESS},       {"ls", LESS | EQUAL},
      {"hi", MORE},  {"hs", MORE | EQUAL}, {"nan", UNORDERED}, {"num", LESS | EQUAL | MORE},
  };
  for (Word word : op.modifiers) {
    const bool unordered = word.size() == 3 && word[2] == 'u';
    for (const auto& [name, outcomes] : COMPARISONS)
      if (name == (unordered ? word.substr(0, 2) : word)) return outcomes | (unordered ? UNORDERED : 0);
  }
  return 0;
}

template <class T> bool compares(T a, T b, int outcomes) {
  return outcomes & (a < b ? LESS : a == b ? EQUAL : a > b ? MORE : UNORDERED);
}

// The lanes in which a comparison holds, for value `index` of a packed type.
inline Mask compared(const Step& s, int index) {
  const Type& type = *s.op().types.back();
  Mask truth = 0;
  for (int lane : Lanes{s.mask}) {
    const u64 a = type.part(s.in(1)[lane], index), b = type.part(s.in(2)[lane], index);
    const bool holds = type.is_float()
                           ? compares(operand_value(s.op(), type, a), operand_value(s.op(), type, b), s.op().outcomes)
                           : compares(type.integer(a), type.integer(b), s.op().outcomes);
    truth |= Mask(holds) << lane;
  }
  return truth;
}

inline Mask combined(const Step& s, Mask truth) {
  if (s.operand_count() < 4) return truth;
  return s.op().has("and")  ? truth & s.predicate(3)
         : s.op().has("or") ? truth | s.predicate(3)
                            : truth ^ s.predicate(3);
}

// A second predicate gets the opposite, or the comparison of the second halves.
inline void set_predicates(Step& s) {
  const Mask first = compared(s, 0), second = s.op().type().count == 2 ? compared(s, 1) : ~first;
  const Mask truths[] = {combined(s, first), combined(s, second)};
  const vector<Slot>& targets = s.operand(0).parts;
  for (size_t i = 0; i < targets.size() && i < 2; ++i) fill_predicate(s, targets[i], truths[i]);
}

// The usual case, of one result from two plain values.
template <class T> void set_predicate(Step& s) {
  if (s.operand_count() > 3 || s.operand(0).parts.size() > 1) return set_predicates(s);
  const u64 *a = s.in(1), *b = s.in(2);
  const int outcomes = s.op().outcomes;
  const u64 less = outcomes & 1, equal = outcomes >> 1 & 1, more = outcomes >> 2 & 1, unordered = outcomes >> 3;
  fill(s, s.operand(0).slot, [=](int lane) {
    const T x = from_bits<T>(a[lane]), y = from_bits<T>(b[lane]);
    return (less & (x < y)) | (equal & (x == y)) | (more & (x > y)) | (unordered & ((x != x) | (y != y)));
  });
}

inline Handler choose_comparison(const Opcode& op) {
  const Type& type = op.type();
  if (!type.is_float()) return with_integer(type, [](auto each) -> Handler { return set_predicate<decltype(each)>; });
  return op.ftz || type.bits < 32 ? set_predicates : type.bits == 32 ? set_predicate<float> : set_predicate<double>;
}

// `set`: 1.0 or all ones where the comparison holds.
inline void set_value(Step& s) {
  const Type &to = s.op().type(0), &from = s.op().type(1);
  const int bits = from.count == 2 ? 16 : to.bits;
  const u64 yes = to.is_float() ? encode(to, 1) : low_bits(bits);
  const Mask low = combined(s, compared(s, 0)), high = from.count == 2 ? combined(s, compared(s, 1)) : 0;
  fill(s, s.operand(0).slot, [=](int lane) { return has_lane(low, lane) * yes | has_lane(high, lane) * yes << bits; });
}

inline const Form SELECTION_FORMS[] = {
    {"mov pred|$bits|$int|f32|f64", "DA", move},
    {"selp $bits|$int|f32|f64", "daap", select},
    {"slct $bits|$int|f32|f64 s32", "daaa", LANE(s32(c) >= 0 ? a : b)},
    {"slct ftz? $bits|$int|f32|f64 f32", "daaa", LANE(operand_value(op, op.type(1), c) >= 0 ? a : b)},
    {"setp eq|ne and|or|xor? $bits", "Daa?p", choose_comparison},
    {"setp $order and|or|xor? s16|s32|s64", "Daa?p", choose_comparison},
    {"setp $order|lo|ls|hi|hs and|or|xor? u16|u32|u64", "Daa?p", choose_comparison},
    {"setp $compare and|or|xor? ftz? f32|$half", "Daa?p", choose_comparison},
    {"setp $compare and|or|xor? f64", "Daa?p", choose_comparison},
    {"setp $compare and|or|xor? $bfloat", "Daa?p", choose_comparison, 90},
    {"set $order and|or|xor? u32|s32|f32 $int", "daa?p", set_value},
    {"set $compare and|or|xor? ftz? u32|s32|f32 f32", "daa?p", set_value},
    {"set $compare and|or|xor? u32|s32|f32 f64", "daa?p", set_value},
    {"set $compare and|or|xor? ftz? f16|u16|s16|u32|s32 f16", "daa?p", set_value},
    {"set $compare and|or|xor? ftz? f16x2|u32|s32 f16x2", "daa?p", set_value},
    {"set $compare and|or|xor? bf16|u16|s16|u32|s32 bf16", "daa?p", set_value, 90},
    {"set $compare and|or|xor? bf16x2|u32|s32 bf16x2", "daa?p", set_value, 90},
};
