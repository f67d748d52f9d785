// Integer names, bit casts, masks of lanes, and the one exception.
#pragma once

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <unordered_map>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using u128 = unsigned __int128;
using s128 = __int128;
using std::string;
using std::vector;
using Word = std::string_view;

using Mask = u32;  // one bit for each lane of a warp
constexpr int LANES = 32;
constexpr Mask ALL = ~0u;

// One register of a warp. Whatever reads a lane narrows it to its own type, so the upper bits may hold anything.
struct alignas(32) Row {
  u64 lane[LANES];
};

template <class T> T from_bits(u64 bits) {
  if constexpr (std::is_floating_point_v<T>) {
    const std::conditional_t<sizeof(T) == 4, u32, u64> narrow = bits;
    T value;
    memcpy(&value, &narrow, sizeof value);
    return value;
  } else {
    return T(bits);
  }
}

template <class T> u64 to_bits(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    std::conditional_t<sizeof(T) == 4, u32, u64> bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
  } else {
    return u64(value);
  }
}

inline u64 low_bits(u64 count) { return count >= 64 ? ~u64(0) : (u64(1) << count) - 1; }
inline s64 sign_extended(u64 value, int bits) { return s64(value << (64 - bits)) >> (64 - bits); }
inline u64 round_up(u64 value, u64 step) { return (value + step - 1) / step * step; }
inline int first_lane(Mask mask) { return __builtin_ctz(mask); }
inline int lane_count(Mask mask) { return __builtin_popcount(mask); }
inline bool has_lane(Mask mask, int lane) { return mask >> lane & 1; }

// `for (int lane : Lanes{mask})` visits the lanes of a mask.
struct Lanes {
  Mask left;
  bool reversed = false;

  Lanes begin() const { return *this; }
  Lanes end() const { return {0}; }
  bool operator!=(const Lanes&) const { return left; }
  int operator*() const { return reversed ? 31 - __builtin_clz(left) : first_lane(left); }
  void operator++() { left &= ~(1u << **this); }
};

// A part of a message: text or a number.
struct Piece {
  Word text;
  s64 number = 0;
  bool is_number = false;

  Piece(const char* text) : text(text) {}
  Piece(const string& text) : text(text) {}
  Piece(Word text) : text(text) {}
  template <class T, class = std::enable_if_t<std::is_integral_v<T>>> Piece(T number)
      : number(number), is_number(true) {}
};
using Pieces = std::initializer_list<Piece>;

[[gnu::noinline]] inline string join(Pieces pieces) {
  string text;
  for (const Piece& piece : pieces) text += piece.is_number ? std::to_string(piece.number) : string(piece.text);
  return text;
}

inline string hex(u64 value) {
  char text[20];
  snprintf(text, sizeof text, "0x%llx", static_cast<unsigned long long>(value));
  return text;
}

inline vector<Word> split(Word text, char separator) {
  vector<Word> words;
  for (size_t start = 0, end; start < text.size(); start = end + 1) {
    end = std::min(text.find(separator, start), text.size());
    words.push_back(text.substr(start, end - start));
  }
  return words;
}

// What the C interface returns. library.py has the same numbers.
enum class Status { done, running, failed, not_emulated, invalid };

struct Fault {
  Status status;
  string message;
};

[[noreturn, gnu::noinline]] inline void not_emulated(Pieces what) { throw Fault{Status::not_emulated, join(what)}; }
[[noreturn, gnu::noinline]] inline void invalid(Pieces why) { throw Fault{Status::invalid, join(why)}; }
