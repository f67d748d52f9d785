// Follows what comes from unwritten memory. Reading it is no fault, since a struct's padding is copied and the rim of
// a tile is masked later. So each such byte has a twin with another value, and a warp that loads one runs every
// instruction twice from then on. A value depends on unwritten memory exactly where it differs from its twin.
// Memory keeps that difference, which is called its doubt.
#pragma once

#include "machine.h"

constexpr u64 MOST_SCANNED = u64(1) << 28;  // bytes of a tensor; watching.py fills no larger one

inline u8 unwritten_byte(u64 address) { return UNWRITTEN >> address % 2 * 8; }

// The twins are numbers of both signs: large enough to win a minimum or maximum, which drops a NaN, and small enough
// that arithmetic on them stays finite.
inline u8 unwritten_doubt(u64 address) { return unwritten_byte(address) ^ (address & 8 ? 0xc2 : 0x42); }

// `data` must be aligned to 16 bytes, and `size` a multiple of that.
inline void mark_unwritten(u8* data, u8* doubts, u64 size) {
  u8 pattern[16], pattern_doubts[16];
  for (int i = 0; i < 16; ++i) pattern[i] = unwritten_byte(i), pattern_doubts[i] = unwritten_doubt(i);
  for (u64 at = 0; at < size; at += 16) memcpy(data + at, pattern, 16);
  for (u64 at = 0; doubts && at < size; at += 16) memcpy(doubts + at, pattern_doubts, 16);
}

// torch may write between two launches, so in a tensor only the pattern tells what is unwritten.
inline void find_unwritten(Region& region) {
  const u64 width = region.item_size == 1 ? 4 : std::min<u64>(region.item_size, 8);
  if (region.size > MOST_SCANNED) return;
  for (u64 at = round_up(region.start, width); at + width <= region.start + region.size; at += width) {
    const u8* item = reinterpret_cast<const u8*>(at);
    if (item[0] != unwritten_byte(0) || memcmp(item, &UNWRITTEN, width)) continue;
    for (u64 i = at; i < at + width; ++i) region.doubts.get()[i - region.start] = unwritten_doubt(i);
  }
}

inline bool any_doubt(const u8* doubts, u64 size) {
  u32 any = 0, word;
  u64 at = 0;
  for (; at + 4 <= size; at += 4) memcpy(&word, doubts + at, 4), any |= word;
  for (; at < size; ++at) any |= doubts[at];
  return any;
}

[[gnu::noinline]] inline void note_doubtful_read(Step& s, const u8* data, const u8* doubts, u64 size) {
  for (u64 i = 0; i < size; ++i) {
    const u64 address = reinterpret_cast<u64>(data + i);
    if (data[i] == unwritten_byte(address) && doubts[i] == unwritten_doubt(address)) s.launch.unwritten_read = s.pc;
  }
  Warp& warp = s.warp;
  if (warp.twinned) return;
  if (!warp.twins) warp.twins.reset(new Row[s.launch.program.slots]);
  std::copy_n(warp.registers.get(), s.launch.program.slots, warp.twins.get());
  warp.twinned = true;
}

inline void note_doubtful_store(Step& s, Region& region, u64 offset, u64 size) {
  if (!region.doubted_end) region.doubted_read = s.launch.unwritten_read, region.doubted_store = s.pc;
  region.doubted_start = std::min(region.doubted_start, offset);
  region.doubted_end = std::max(region.doubted_end, offset + size);
}

// At the end of a launch, a doubtful element becomes an unwritten one again. Returns whether there was any.
inline bool forget_doubtful(Region& region) {
  bool any = false;
  const u64 width = region.item_size, end = std::min(round_up(region.doubted_end, width), region.size / width * width);
  for (u64 at = region.doubted_start / width * width; at < end; at += width) {
    if (!any_doubt(region.doubts.get() + at, width)) continue;
    for (u64 i = region.start + at; i < region.start + at + width; ++i) *reinterpret_cast<u8*>(i) = unwritten_byte(i);
    any = true;
  }
  return any;
}
