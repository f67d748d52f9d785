// Loops over the lanes of a warp. They are plain, so that the compiler vectorises them for any host.
#pragma once

#include "forms.h"
#include "machine.h"

[[gnu::noinline]] inline void keep_active(const Step& s, u64* target) {
  for (int lane : Lanes{s.mask}) target[lane] = s.scratch.lane[lane];
}

// Sets a register to `value(lane)`. That is worked out for idle lanes too, so it must be safe on any bits.
template <class Value> [[gnu::always_inline]] inline void fill(Step& s, Slot slot, Value value) {
  u64* const target = s.row(slot);
  u64* const out = s.mask == ALL ? target : s.scratch.lane;
#pragma GCC ivdep
  for (int lane = 0; lane < LANES; ++lane) out[lane] = value(lane);
  if (out != target) keep_active(s, target);
}

inline void fill_predicate(Step& s, Slot slot, Mask truth) {
  fill(s, slot, [=](int lane) { return truth >> lane & 1; });
}

// Operand `index`, or the first source where there is none.
inline const u64* source(const Step& s, int index) { return s.in(index < s.operand_count() ? index : 1); }

// The handler of every form that gives one lane's result.
inline void each_lane(Step& s) {
  const u64 *a = s.in(1), *b = source(s, 2), *c = source(s, 3), *d = source(s, 4);
  u64* out = s.in(0);
  for (int lane : Lanes{s.mask}) out[lane] = s.op().scalar(s.op(), a[lane], b[lane], c[lane], d[lane]);
}

// An operation on up to three values of one type, for the instructions that kernels spend their time in.
#define OPERATION(Name, ...)                                                 \
  struct Name {                                                              \
    template <class T> static auto of(T a, T b, T c) { return __VA_ARGS__; } \
  }

inline void nothing(Step&) {}
