// Loads, stores, atomics, fences and conversions between address spaces.
#pragma once

#include "floats.h"
#include "memory.h"

// A loop around a strong read may be waiting for another thread, which must then get its turn.
inline void after_strong(Step& s, int lane, const Bytes& bytes, bool reads, bool stores) {
  s.warp.polled |= reads;
  s.launch.polled_global |= reads && bytes.region;
  if (bytes.cells) exchange_knowledge(s, lane, bytes.data, reads, stores);
}

// The usual load: every lane reads, within bounds, from one tensor that has no history to keep. Else it does nothing.
template <class T> bool load_unwatched(Step& s, const Slot* targets, int count) {
  const int lane = first_lane(s.mask);
  const u64 size = count * sizeof(T), *bases = s.in(1), offset = s.operand(1).offset;
  if (s.warp.twinned || s.op().space == Space::shared || window_of(bases[lane] + offset)) return false;
  const Region& region = *in_global(s, lane, bases[lane] + offset, size, Access::read).region;
  if (region.cells.get()) return false;
  for (int each : Lanes{s.mask})
    if (!holds(region.start, region.size, bases[each] + offset, size) || (bases[each] + offset) & (size - 1)) return false;
  for (int each : Lanes{s.mask}) {
    const Bytes bytes{reinterpret_cast<u8*>(bases[each] + offset)};
    for (int i = 0; i < count; ++i) s.warp.registers[targets[i]].lane[each] = bytes.get<T>(i * sizeof(T)).value;
  }
  return true;
}

template <class T> void load(Step& s) {
  const Opcode& op = s.op();
  const int count = op.vector_size, size = count * sizeof(T);
  const Slot* targets = parts(s, 0, count);
  if (op.space == Space::private_ && s.operand(1).slot >= CONSTANT) {  // a parameter is the same for all lanes
    const Bytes bytes = reading(s, first_lane(s.mask), op.space, s.address(1, 0), size, size);
    if (!s.warp.twinned) {
      for (int i = 0; i < count; ++i)
        fill(s, targets[i], [value = bytes.get<T>(i * sizeof(T)).value](int) { return value; });
      return;
    }
  }
  if (!op.strong && load_unwatched<T>(s, targets, count)) return;
  const Manner manner{op.strong ? Access::strong_read : Access::read};
  for (int lane : s.lanes()) {
    const Bytes bytes = reading(s, lane, op.space, s.address(1, lane), size, size, manner);
    for (int i = 0; i < count; ++i) s.put(targets[i], lane, bytes.get<T>(i * sizeof(T)));
    if (op.strong) after_strong(s, lane, bytes, true, false);
  }
}

inline Handler choose_load(const Opcode& op) {
  if (op.type().bits == 8) return op.type().kind == 's' ? load<s8> : load<u8>;
  return with_integer(op.type(), [](auto type) -> Handler { return load<decltype(type)>; });
}

// The registers of a vector operand, as they lie in memory.
struct Packed {
  u8 data[64 + 8], doubts[64 + 8];
  int size = 0;

  Packed(const Step& s, int index, int lane) {
    const Slot* sources = parts(s, index, s.op().vector_size);
    for (int i = 0; i < s.op().vector_size; ++i, size += s.op().type().bytes()) {
      const Datum datum = s.get(sources[i], lane);
      memcpy(data + size, &datum.value, 8), memcpy(doubts + size, &datum.doubt, 8);
    }
  }
};

inline void store(Step& s) {
  const Opcode& op = s.op();
  if (op.releases) release(s, op.block_scope);
  const Manner manner{op.strong ? Access::strong_write : Access::write};
  for (int lane : s.lanes()) {
    const Packed packed(s, 1, lane);
    const Bytes bytes =
        write(s, lane, op.space, s.address(0, lane), packed.size, packed.size, packed.data, packed.doubts, manner);
    if (op.strong) after_strong(s, lane, bytes, false, true);
  }
}

// What an atomic operation leaves in memory. An fp32 addition in global memory flushes subnormals.
inline u64 updated(const Opcode& op, const Type& type, u64 old, u64 b, u64 c, bool global) {
  if (type.is_float()) {
    const auto tidy = [&](u64 bits) { return global && type.bits == 32 ? flushed(type, bits) : bits; };
    u64 packed = 0;
    for (int i = 0; i < type.count; ++i) {
      const double x = decode(type, tidy(type.part(old, i))), y = decode(type, tidy(type.part(b, i)));
      packed |= tidy(encode(type, op.has("add")   ? x + y
                                  : op.has("min") ? lesser(x, y)
                                                  : greater(x, y)))
                << i * type.bits;
    }
    return packed;
  }
  const s128 x = type.integer(old), y = type.integer(b);
  if (op.has("add")) return x + y;
  if (op.has("cas")) return x == y ? c : old;
  if (op.has("min")) return std::min(x, y);
  if (op.has("max")) return std::max(x, y);
  if (op.has("inc")) return x >= y ? 0 : x + 1;
  if (op.has("dec")) return x == 0 || x > y ? y : x - 1;
  return op.has("and") ? x & y : op.has("or") ? x | y : op.has("xor") ? x ^ y : y;
}

// Updates the value at `offset` in some bytes, and returns the old one.
inline Datum update(Step& s, Bytes bytes, u64 offset, const Type& type, Datum b, Datum c) {
  const Datum old = bytes.get(offset, type.bytes());
  const u64 value = updated(s.op(), type, old.value, b.value, c.value, bytes.region);
  u64 doubt = old.doubt | b.doubt | c.doubt;
  if (doubt)
    doubt = value ^ updated(s.op(), type, old.value ^ old.doubt, b.value ^ b.doubt, c.value ^ c.doubt, bytes.region);
  bytes.data += offset, bytes.size = type.bytes();
  if (bytes.doubts) bytes.doubts += offset;
  overwrite(s, bytes, &value, &doubt);
  return old;
}

// atom, and red, which returns nothing.
inline void atomic(Step& s) {
  const Opcode& op = s.op();
  const int returns = op.base == "atom", count = op.vector_size, width = op.type().bytes();
  const bool swaps = op.has("cas");
  const Slot *values = parts(s, returns + 1, count), *targets = returns ? parts(s, 0, count) : nullptr;
  if (op.releases) release(s, op.block_scope);
  for (int lane : s.lanes()) {
    const Manner manner{swaps ? Access::swap : Access::strong_write};
    const Bytes bytes = reading(s, lane, op.space, s.address(returns, lane), count * width, count * width, manner);
    if (!bytes.region && !bytes.owner) fail(s, lane, {"an atomic operation needs global or shared memory"});
    for (int i = 0; i < count; ++i) {
      const Datum replacement = swaps ? s.get(s.operand(3).slot, lane) : Datum{0};
      const Datum old = update(s, bytes, i * width, op.type(), s.get(values[i], lane), replacement);
      if (returns) s.put(targets[i], lane, old);
    }
    after_strong(s, lane, bytes, returns, true);
  }
}

inline void fence(Step& s) { release(s, s.op().block_scope); }

inline void proxy_fence(Step& s) {
  ++s.launch.now;
  for (int lane : s.lanes()) s.thread(lane).proxy_fenced = s.launch.now;
}

// Only a shared address differs from its generic form.
inline void convert_address(Step& s) {
  const bool shared = s.op().space == Space::shared;
  const u64 *a = s.in(1), offset = s.operand(1).offset;
  const u64 kept = shared ? low_bits(32) : ~u64(0), window = shared && !s.op().has("to") ? SHARED_WINDOW : 0;
  fill(s, s.operand(0).slot, [=](int lane) { return ((a[lane] + offset) & kept) | window; });
}

inline void is_in_space(Step& s) {
  const Opcode& op = s.op();
  for (int lane : s.lanes()) {
    const u64 address = s.in(1)[lane], window = window_of(address), rank = u32(address) >> RANK_SHIFT;
    bool constant = false;
    for (const auto& [name, variable] : s.launch.program.module->variables)
      constant |= variable.space == ".const" && holds(variable.address(), variable.size, address, 1);
    const bool reachable = op.has("shared::cluster") || !rank || rank == s.block.rank + 1;
    s.in(0)[lane] = op.space == Space::shared ? window == SHARED_WINDOW && reachable
                    : op.has("local")         ? window == LOCAL_WINDOW
                    : op.has("const")         ? constant
                                              : !window && !constant;
  }
}

inline void rank_of_address(Step& s) {
  const u64 *a = s.in(1), own = s.block.rank;
  fill(s, s.operand(0).slot,
       [=](int lane) { return u32(a[lane]) >> RANK_SHIFT ? (u32(a[lane]) >> RANK_SHIFT) - 1 : own; });
}

inline u64 in_block(u64 address, u64 rank) {
  return (address & ~(u64(0xff) << RANK_SHIFT)) | u64(u8(rank + 1)) << RANK_SHIFT;
}

inline void zero_result(Step& s) {
  fill(s, s.operand(0).slot, [](int) { return 0; });
}

#define ATOMIC "relaxed|acquire|release|acq_rel? $scope? global|$shared? L2::cache_hint? "

// Cache hints and prefetches change no result.
inline const Form ACCESS_FORMS[] = {
    {"ld weak|volatile|relaxed|acquire? $scope? global|local|const|param|param::entry|param::func|$shared? "
     "ca|cg|cs|lu|cv? nc? $evict? L2::cache_hint? $prefetch? v2|v4|v8? $stored",
     "Dm?a", choose_load, 0, Effect::other},
    {"ldu global? v2|v4? $stored", "Dm", choose_load, 0, Effect::other},
    {"st weak|volatile|relaxed|release? $scope? global|local|param|param::func|$shared? wb|cg|cs|wt? $evict? "
     "L2::cache_hint? v2|v4|v8? $stored",
     "mA?a", store, 0, Effect::other},
    {"atom " ATOMIC "and|or|xor|exch b32|b64", "dma?a", atomic, 0, Effect::other},
    {"atom " ATOMIC "cas $bits", "dmaa", atomic, 0, Effect::other},
    {"atom " ATOMIC "add|min|max u32|s32|u64|s64", "dma?a", atomic, 0, Effect::other},
    {"atom " ATOMIC "inc|dec u32", "dma?a", atomic, 0, Effect::other},
    {"atom " ATOMIC "add f32|f64", "dma?a", atomic, 0, Effect::other},
    {"atom " ATOMIC "add noftz $half", "dma?a", atomic, 0, Effect::other},
    {"atom " ATOMIC "add noftz $bfloat", "dma?a", atomic, 90, Effect::other},
    {"atom " ATOMIC "add v2|v4 f32", "DmA?a", atomic, 90, Effect::other},
    {"atom " ATOMIC "add|min|max noftz v2|v4|v8 $half|$bfloat", "DmA?a", atomic, 90, Effect::other},
    {"red " ATOMIC "and|or|xor b32|b64", "ma?a", atomic, 0, Effect::other},
    {"red " ATOMIC "add|min|max u32|s32|u64|s64", "ma?a", atomic, 0, Effect::other},
    {"red " ATOMIC "inc|dec u32", "ma?a", atomic, 0, Effect::other},
    {"red " ATOMIC "add f32|f64", "ma?a", atomic, 0, Effect::other},
    {"red " ATOMIC "add noftz $half", "ma?a", atomic, 0, Effect::other},
    {"red " ATOMIC "add noftz $bfloat", "ma?a", atomic, 90, Effect::other},
    {"red " ATOMIC "add v2|v4 f32", "mA?a", atomic, 90, Effect::other},
    {"red " ATOMIC "add|min|max noftz v2|v4|v8 $half|$bfloat", "mA?a", atomic, 90, Effect::other},
    {"membar cta|gl|sys", "", fence, 0, Effect::other},
    {"fence sc|acq_rel|release? $scope", "", fence, 0, Effect::other},
    {"fence acquire $scope", "", nothing, 90},
    {"fence mbarrier_init release cluster", "", fence, 90, Effect::other},
    {"fence proxy async global|shared::cta|shared::cluster?", "", proxy_fence, 90, Effect::other},
    {"cvta to? global|local|const|param|$shared u64", "da", convert_address},
    {"isspacep global|local|const|$shared", "da", is_in_space},
    {"mapa shared::cluster? u32|u64", "daa", LANE(in_block(a, b)), 90},
    {"getctarank shared::cluster? u32|u64", "da", rank_of_address, 90},
    {"prefetch global|local? L1|L2|L2::evict_last|L2::evict_normal", "m", nothing},
    {"prefetch const|param? tensormap", "m", nothing, 90},
    {"createpolicy fractional L2::evict_last|L2::evict_normal|L2::evict_first|L2::evict_unchanged "
     "L2::evict_first|L2::evict_unchanged? b64",
     "d?a", zero_result, 80},
};

#undef ATOMIC
