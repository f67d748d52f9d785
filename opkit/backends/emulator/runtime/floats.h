// Floating-point arithmetic. The host's rounding mode is the instruction's while it runs. An approximate instruction
// gives the correctly rounded result, which is within its promise.
#pragma once

#include "integers.h"

// As IEEE's minimumNumber: a NaN loses, and -0 is less than +0.
template <class T> T lesser(T a, T b) { return a != a || b < a || (a == b && std::signbit(b)) ? b : a; }
template <class T> T greater(T a, T b) { return a != a || b > a || (a == b && !std::signbit(b)) ? b : a; }

OPERATION(Fused, std::fma(a, b, c));
OPERATION(Ratio, a / b);
OPERATION(Magnitude, std::fabs(a));
OPERATION(Lesser, lesser(a, b));
OPERATION(Greater, greater(a, b));
OPERATION(LesserOfThree, lesser(lesser(a, b), c));
OPERATION(GreaterOfThree, greater(greater(a, b), c));
OPERATION(LesserOrNan, a != a || b != b ? T(NAN) : lesser(a, b));
OPERATION(GreaterOrNan, a != a || b != b ? T(NAN) : greater(a, b));
OPERATION(Reciprocal, 1 / a);
OPERATION(Root, std::sqrt(a));
OPERATION(ReciprocalRoot, T(1 / std::sqrt(double(a))));
OPERATION(Exp2, std::exp2(a));
OPERATION(Log2, std::log2(a));
OPERATION(Sine, std::sin(a));
OPERATION(Cosine, std::cos(a));
OPERATION(Tanh, std::tanh(a));
OPERATION(QuickRatio, std::fabs(b) > T(0x1p126) ? a * std::copysign(T(0), b) : a / b);  // its reciprocal is flushed

// What .sat and .relu do to a result.
inline double limited(const Opcode& op, double value) {
  if (op.sat) return value > 0 ? std::min(value, 1.0) : 0;
  return op.relu && value <= 0 ? 0 : value;
}

inline double operand_value(const Opcode& op, const Type& type, u64 bits) {
  return decode(type, op.ftz && type.bits < 64 ? flushed(type, bits) : bits);
}

inline u64 result_bits(const Opcode& op, const Type& type, double value) {
  const u64 bits = encode(type, limited(op, value));
  return op.ftz && type.bits < 64 ? flushed(type, bits) : bits;
}

template <class Operation, class T, bool Flushes> void on_floats(Step& s) {
  const u64 *a = s.in(1), *b = source(s, 2), *c = source(s, 3);
  const auto tidy = [](T x) {
    return Flushes && std::fabs(x) < std::numeric_limits<T>::min() ? std::copysign(T(0), x) : x;
  };
  fill(s, s.operand(0).slot, [=](int lane) {
    const T first = tidy(from_bits<T>(a[lane])), second = tidy(from_bits<T>(b[lane])),
            third = tidy(from_bits<T>(c[lane]));
    T x = tidy(Operation::of(first, second, third));
    // What rounds up to the least normal number is flushed too, unless it would with all 24 bits.
    if (Flushes && std::fabs(x) == T(0x1p-126) &&
        std::fabs(T(Operation::template of<double>(first, second, third) * 0x1p126)) < 1)
      x *= 0;
    return sizeof(T) == 4 && x != x ? NAN32 : to_bits(x);
  });
}

// The 16-bit types, and .sat, by way of fp64.
[[gnu::noinline]] inline void through_doubles(Step& s, double (*operation)(double, double, double)) {
  const Opcode& op = s.op();
  const Type& type = op.type();
  for (int lane : Lanes{s.mask}) {
    u64 packed = 0;
    for (int i = 0; i < type.count; ++i) {
      const auto value = [&](int index) { return operand_value(op, type, type.part(source(s, index)[lane], i)); };
      packed |= result_bits(op, type, operation(value(1), value(2), value(3))) << i * type.bits;
    }
    s.in(0)[lane] = packed;
  }
}

// For factors of up to 24 bits. An inexact result is made odd, so that rounding it again gives what one rounding would.
inline double fused_for_narrowing(double a, double b, double c) {
  const double product = a * b, sum = product + c, rest = sum - product, error = (product - (sum - rest)) + (c - rest);
  return std::isfinite(sum) && error != 0 && !(to_bits(sum) & 1) ? std::nextafter(sum, error * INFINITY) : sum;
}

template <class Operation> Handler by_float(const Opcode& op) {
  if (std::is_same_v<Operation, Fused> && op.rounding == FE_TONEAREST && (op.type().bits < 32 || op.sat))
    return [](Step& s) { through_doubles(s, fused_for_narrowing); };
  if (op.type().bits < 32 || op.sat) return [](Step& s) { through_doubles(s, Operation::template of<double>); };
  if (op.type().bits == 64) return on_floats<Operation, double, false>;
  return op.ftz ? on_floats<Operation, float, true> : on_floats<Operation, float, false>;
}

template <class Two, class Three> void of_two_or_three(Step& s) {
  (s.operand_count() == 3 ? by_float<Two>(s.op()) : by_float<Three>(s.op()))(s);
}

// The approximate fp64 instructions that flush see and give only the upper 32 bits.
inline u64 upper_half(const Type& type, u64 bits) { return flushed(type, bits) >> 32 << 32; }

template <class Operation> u64 on_upper_half(const Opcode& op, u64 a, u64, u64, u64) {
  const double value = Operation::of(from_bits<double>(upper_half(op.type(), a)), 0.0, 0.0);
  return value != value ? u64(NAN32) << 32 : upper_half(op.type(), to_bits(value));
}

inline bool is_of_class(const Opcode& op, u64 bits) {
  const double value = decode(op.type(), bits);
  const bool subnormal = value != 0 && decode(op.type(), flushed(op.type(), bits)) == 0;
  if (op.has("finite")) return std::isfinite(value);
  if (op.has("infinite")) return std::isinf(value);
  if (op.has("normal")) return std::isfinite(value) && !subnormal;
  return op.has("subnormal") ? subnormal : op.has("number") == (value == value);
}

inline u64 with_sign_of(const Type& type, u64 sign, u64 magnitude) {
  return (magnitude & low_bits(type.bits - 1)) | (sign & ~low_bits(type.bits - 1));
}

inline const Form FLOAT_FORMS[] = {
    {"add $round? ftz? sat? f32", "daa", by_float<Sum>},
    {"add $round? f64", "daa", by_float<Sum>},
    {"add rn? ftz? sat? $half", "daa", by_float<Sum>},
    {"add rn? $bfloat", "daa", by_float<Sum>, 90},
    {"sub $round? ftz? sat? f32", "daa", by_float<Difference>},
    {"sub $round? f64", "daa", by_float<Difference>},
    {"sub rn? ftz? sat? $half", "daa", by_float<Difference>},
    {"sub rn? $bfloat", "daa", by_float<Difference>, 90},
    {"mul $round? ftz? sat? f32", "daa", by_float<Product>},
    {"mul $round? f64", "daa", by_float<Product>},
    {"mul rn? ftz? sat? $half", "daa", by_float<Product>},
    {"mul rn? $bfloat", "daa", by_float<Product>, 90},
    {"fma $round ftz? sat? f32", "daaa", by_float<Fused>},
    {"fma $round f64", "daaa", by_float<Fused>},
    {"fma rn ftz? sat? $half", "daaa", by_float<Fused>},
    {"fma rn ftz? relu $half", "daaa", by_float<Fused>, 80},
    {"fma rn relu? $bfloat", "daaa", by_float<Fused>, 80},
    {"mad $round ftz? sat? f32", "daaa", by_float<Fused>},
    {"mad $round f64", "daaa", by_float<Fused>},
    {"div $round|full ftz? f32", "daa", by_float<Ratio>},
    {"div approx ftz? f32", "daa", by_float<QuickRatio>},
    {"div $round f64", "daa", by_float<Ratio>},
    {"neg ftz? f32|$half", "da", by_float<Negation>},
    {"neg f64", "da", by_float<Negation>},
    {"neg $bfloat", "da", by_float<Negation>, 80},
    {"abs ftz? f32|$half", "da", by_float<Magnitude>},
    {"abs f64", "da", by_float<Magnitude>},
    {"abs $bfloat", "da", by_float<Magnitude>, 80},
    {"min ftz? f32", "daa?a", of_two_or_three<Lesser, LesserOfThree>},
    {"min f64", "daa", by_float<Lesser>},
    {"min ftz? $half", "daa", by_float<Lesser>, 80},
    {"min $bfloat", "daa", by_float<Lesser>, 80},
    {"min ftz? NaN f32|$half", "daa", by_float<LesserOrNan>, 80},
    {"min NaN $bfloat", "daa", by_float<LesserOrNan>, 80},
    {"max ftz? f32", "daa?a", of_two_or_three<Greater, GreaterOfThree>},
    {"max f64", "daa", by_float<Greater>},
    {"max ftz? $half", "daa", by_float<Greater>, 80},
    {"max $bfloat", "daa", by_float<Greater>, 80},
    {"max ftz? NaN f32|$half", "daa", by_float<GreaterOrNan>, 80},
    {"max NaN $bfloat", "daa", by_float<GreaterOrNan>, 80},
    {"rcp $round|approx ftz? f32", "da", by_float<Reciprocal>},
    {"rcp $round f64", "da", by_float<Reciprocal>},
    {"rcp approx ftz f64", "da", on_upper_half<Reciprocal>},
    {"sqrt $round|approx ftz? f32", "da", by_float<Root>},
    {"sqrt $round f64", "da", by_float<Root>},
    {"rsqrt approx ftz? f32", "da", by_float<ReciprocalRoot>},
    {"rsqrt approx f64", "da", by_float<ReciprocalRoot>},
    {"rsqrt approx ftz f64", "da", on_upper_half<ReciprocalRoot>},
    {"ex2 approx ftz? f32", "da", by_float<Exp2>},
    {"ex2 approx $half", "da", by_float<Exp2>},
    {"ex2 approx ftz $bfloat", "da", by_float<Exp2>, 90},
    {"lg2 approx ftz? f32", "da", by_float<Log2>},
    {"sin approx ftz? f32", "da", by_float<Sine>},
    {"cos approx ftz? f32", "da", by_float<Cosine>},
    {"tanh approx f32|$half", "da", by_float<Tanh>},
    {"tanh approx $bfloat", "da", by_float<Tanh>, 90},
    {"copysign f32|f64", "daa", LANE(with_sign_of(op.type(), a, b))},
    {"testp finite|infinite|number|notanumber|normal|subnormal f32|f64", "da", LANE(is_of_class(op, a))},
};
