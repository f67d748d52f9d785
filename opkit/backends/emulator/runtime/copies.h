// Copies that run in the background: cp.async, bulk copies and tensor copies. Each is made at once, and its bytes
// count as busy until it is waited for. So with checks on, a missing wait is found whichever thread runs first.
#pragma once

#include "mbarriers.h"

inline void copy_async(Step& s) {
  // The fourth operand is the number of bytes to read, a predicate that says to read none, or a cache policy.
  const bool limited = s.operand_count() > 3 + s.op().has("L2::cache_hint");
  for (int lane : s.lanes()) {
    const u32 size = s.in(2)[lane], given = limited ? s.in(3)[lane] : size;
    const u32 present = limited && s.operand(3).is_predicate ? (given & 1 ? 0 : size) : given;
    if ((size != 16 && (s.op().has("cg") || (size != 4 && size != 8))) || present > size)
      fail(s, lane, {s.op().name, " cannot copy ", present, " of ", size, " bytes"});
    u8 data[16] = {}, doubts[16] = {};
    if (present) {
      const Bytes from = reading(s, lane, Space::global, s.address(1, lane), present, size);
      memcpy(data, from.data, present);
      if (from.doubts) memcpy(doubts, from.doubts, present);
    }
    write(s, lane, Space::shared, s.address(0, lane), size, size, data, doubts,
          {Access::write, &s.thread(lane).copies});
  }
}

inline Background& copies_of(Step& s, int lane) {
  return s.op().has("bulk") ? s.thread(lane).bulk_copies : s.thread(lane).copies;
}

inline void commit_copies(Step& s) {
  for (int lane : s.lanes()) ++copies_of(s, lane).group;
}

inline void wait_for_copies(Step& s) {
  if (!s.launch.checked) return;
  if (!s.operand_count()) commit_copies(s);
  for (int lane : s.lanes()) {
    Background& copies = copies_of(s, lane);
    finish(s, copies, first_left(copies, s.operand_count() ? s.in(0)[lane] : 0), s.warp.who + lane, s.warp.who + lane);
  }
}

inline void arrive_after_copies(Step& s) {
  for (int lane : s.lanes()) {
    MemoryBarrier& barrier = memory_barrier(s, lane, shared_address(s, 0, lane));
    finish(s, s.thread(lane).copies, ~0u, s.warp.who + lane, barrier.agent);
    note_copied(s, barrier);
    count_down(s, lane, barrier, s.op().has("noinc"), 0);
  }
}

// One thread's bulk copy, piece by piece. It completes on an mbarrier, or else in the thread's bulk group.
class BulkCopy {
 public:
  BulkCopy(Step& s, int lane, MemoryBarrier* barrier) : s_(s), lane_(lane), barrier_(barrier) {}

  Bytes read(Space space, u64 address, u64 size, u64 align) {
    return reading(s_, lane_, space, address, size, align, manner(Access::read));
  }

  // With `type`, the values are combined with those that are there.
  void put(Space space, u64 address, u64 align, const Bytes& from, const Type* type = nullptr) {
    if (!type)
      return void(write(s_, lane_, space, address, from.size, align, from.data, from.doubts, manner(Access::write)));
    if (from.size % type->bytes()) fail(s_, lane_, {"a bulk reduction needs whole values"});
    const Bytes to = reading(s_, lane_, space, address, from.size, align, manner(Access::strong_write));
    for (u64 at = 0; at < from.size; at += type->bytes()) update(s_, to, at, *type, from.get(at, type->bytes()), {0});
  }

  void complete(u64 bytes) {
    if (barrier_) note_copied(s_, *barrier_), count_down(s_, lane_, *barrier_, 0, bytes);
  }

 private:
  Step& s_;
  int lane_;
  MemoryBarrier* barrier_;

  Manner manner(Access access) {
    return {access, barrier_ ? nullptr : &s_.thread(lane_).bulk_copies, true, barrier_ ? barrier_->agent : 0};
  }
};

// Calls `copy(bulk, target)` for each block that a copy into shared memory goes to.
template <class Copy> void for_each_target(Step& s, int lane, int barrier_index, Copy copy) {
  const u32 target = s.address(0, lane), barrier = s.address(barrier_index, lane);
  const bool multicast = s.op().has("multicast::cluster");
  for (int rank : Lanes{multicast ? u16(s.in(barrier_index + 1)[lane]) : 1u}) {
    BulkCopy bulk(s, lane, &memory_barrier(s, lane, multicast ? in_block(barrier, rank) : barrier));
    copy(bulk, multicast ? u32(in_block(target, rank)) : target);
  }
}

inline u32 bulk_size(Step& s, int lane) {
  const u32 size = s.in(2)[lane];
  if (size % 16) fail(s, lane, {"a bulk copy's size must be a multiple of 16 bytes, not ", size});
  return size;
}

inline void bulk_to_shared(Step& s) {
  const Space from = s.op().has("global") ? Space::global : Space::shared;
  for (int lane : s.lanes()) {
    const u32 size = bulk_size(s, lane);
    for_each_target(s, lane, 3, [&](BulkCopy& bulk, u32 target) {
      if (size) bulk.put(Space::shared, target, 16, bulk.read(from, s.address(1, lane), size, 16));
      bulk.complete(size);
    });
  }
}

inline void bulk_to_global(Step& s) {
  for (int lane : s.lanes()) {
    BulkCopy bulk(s, lane, nullptr);
    if (const u32 size = bulk_size(s, lane))
      bulk.put(Space::global, s.address(0, lane), 16, bulk.read(Space::shared, s.address(1, lane), size, 16),
               s.op().types.empty() ? nullptr : &s.op().type());
  }
}

inline void store_async(Step& s) {
  for (int lane : s.lanes()) {
    Packed packed(s, 1, lane);
    MemoryBarrier& barrier = memory_barrier(s, lane, s.address(2, lane));
    write(s, lane, Space::shared, s.address(0, lane), packed.size, packed.size, packed.data, packed.doubts,
          {Access::write, nullptr, true, barrier.agent});
    BulkCopy(s, lane, &barrier).complete(packed.size);
  }
}

// The driver's CUtensorMap is opaque, so the emulator has its own 128 bytes. tensor_maps.py writes them.
struct TensorMap {
  static constexpr u32 MARK = 0x70616d74;
  u64 address, strides[5];  // in bytes, innermost first
  u32 mark, rank, swizzle, sizes[5], box[5];
  char type[8];
};

// Rows of `width` bytes exchange their 16-byte packs, by bits 7 and up of the address.
inline u32 swizzled(u32 address, u32 width) {
  return width > 16 ? address ^ (address >> 7 & (width / 16 - 1)) << 4 : address;
}

// Calls `visit(offset in the box, global address or 0, size)` for the pieces of a box, which cross no 16-byte pack.
template <class Visit> u64 for_each_piece(Step& s, int lane, int index, const TensorMap& map, Visit visit) {
  const Slot* corner = parts(s, index, map.rank + 1) + 1;
  const u64 width = map.strides[0], row_bytes = map.box[0] * width;
  const s64 first = s32(s.row(corner[0])[lane]);
  if (first * s64(width) % 16)
    fail(s, lane, {"misaligned: a tensor copy must start at a multiple of 16 bytes in its rows"});
  u64 rows = 1;
  for (u32 axis = 1; axis < map.rank; ++axis) rows *= map.box[axis];
  for (u64 row = 0; row < rows; ++row) {
    u64 start = map.address, rest = row;
    bool inside = true;
    for (u32 axis = 1; axis < map.rank; rest /= map.box[axis++]) {
      const s64 at = s32(s.row(corner[axis])[lane]) + s64(rest % map.box[axis]);
      inside &= at >= 0 && at < map.sizes[axis];
      start += at * map.strides[axis];
    }
    for (u64 at = 0; at < row_bytes; at += 16) {
      const s64 column = first * s64(width) + s64(at);
      const u64 present = inside && column >= 0 ? std::clamp<s64>(map.sizes[0] * width - column, 0, 16) : 0;
      if (present) visit(row * row_bytes + at, start + column, present);
      if (present < 16) visit(row * row_bytes + at + present, 0, 16 - present);
    }
  }
  return rows * row_bytes;
}

inline TensorMap tensor_map(Step& s, int lane, int index, u32 tile) {
  TensorMap map;
  memcpy(&map, reading(s, lane, Space::generic, s.address(index, lane), 128, 64).data, sizeof map);
  map.type[7] = 0;
  bool valid =
      map.mark == TensorMap::MARK && map.rank >= 1 && map.rank <= 5 && find_type(map.type) && map.strides[0] <= 8;
  for (u32 axis = 0; valid && axis < map.rank; ++axis) valid = map.box[axis] >= 1 && map.box[axis] <= 256;
  if (!valid) fail(s, lane, {"a tensor copy was given something that is no tensor map"});
  if (!s.op().has(join({map.rank, "d"})))
    fail(s, lane, {s.op().name, " was given a tensor map with ", map.rank, " axes"});
  if (tile % 128) fail(s, lane, {"misaligned: the tile of a tensor copy must start at a multiple of 128 bytes"});
  return map;
}

// What lies outside the tensor is read as zeros, and is not written.
inline void tensor_to_shared(Step& s) {
  static u8 zeros[16];
  for (int lane : s.lanes()) {
    const TensorMap map = tensor_map(s, lane, 1, s.address(0, lane));
    for_each_target(s, lane, 2, [&](BulkCopy& bulk, u32 tile) {
      bulk.complete(for_each_piece(s, lane, 1, map, [&](u32 offset, u64 global, u64 size) {
        const Bytes from =
            global ? bulk.read(Space::global, global, size, 1) : Bytes{zeros, nullptr, nullptr, nullptr, nullptr, size};
        bulk.put(Space::shared, swizzled(tile + offset, map.swizzle), 1, from);
      }));
    });
  }
}

inline void tensor_to_global(Step& s) {
  for (int lane : s.lanes()) {
    const u32 tile = s.address(1, lane);
    const TensorMap map = tensor_map(s, lane, 0, tile);
    const Type* combined = s.op().has("reduce") ? find_type(map.type) : nullptr;
    BulkCopy bulk(s, lane, nullptr);
    for_each_piece(s, lane, 0, map, [&](u32 offset, u64 global, u64 size) {
      if (global)
        bulk.put(Space::global, global, 1, bulk.read(Space::shared, swizzled(tile + offset, map.swizzle), size, 1),
                 combined);
    });
  }
}

#define ON_BARRIER "mbarrier::complete_tx::bytes "
#define TO_GLOBAL "global shared::cta bulk_group L2::cache_hint? "

inline const Form COPY_FORMS[] = {
    {"cp async ca|cg $own global L2::cache_hint? $prefetch?", "mma?aa", copy_async, 80, Effect::other},
    {"cp async commit_group", "", commit_copies, 80, Effect::other},
    {"cp async wait_group", "a", wait_for_copies, 80, Effect::other},
    {"cp async wait_all", "", wait_for_copies, 80, Effect::other},
    {"cp async mbarrier arrive noinc? $own? b64", "m", arrive_after_copies, 80, Effect::other},
    {"cp async bulk commit_group", "", commit_copies, 90, Effect::other},
    {"cp async bulk wait_group read?", "a", wait_for_copies, 90, Effect::other},
    {"cp async bulk shared::cta|shared::cluster global " ON_BARRIER "L2::cache_hint?", "mmam?a", bulk_to_shared, 90,
     Effect::other},
    {"cp async bulk shared::cluster global " ON_BARRIER "multicast::cluster L2::cache_hint?", "mmama?a", bulk_to_shared,
     90, Effect::other},
    {"cp async bulk shared::cluster shared::cta mbarrier::complete_tx::bytes", "mmam", bulk_to_shared, 90,
     Effect::other},
    {"cp async bulk " TO_GLOBAL, "mma?a", bulk_to_global, 90, Effect::other},
    {"cp reduce async bulk " TO_GLOBAL "add|min|max noftz? s32|u32|u64|s64|f32|f64|f16|bf16", "mma?a", bulk_to_global,
     90, Effect::other},
    {"cp async bulk prefetch L2 global L2::cache_hint?", "ma?a", nothing, 90},
    {"cp async bulk tensor $rank shared::cta|shared::cluster global tile? " ON_BARRIER "L2::cache_hint?", "mmm?a",
     tensor_to_shared, 90, Effect::other},
    {"cp async bulk tensor $rank shared::cluster global tile? " ON_BARRIER "multicast::cluster L2::cache_hint?",
     "mmma?a", tensor_to_shared, 90, Effect::other},
    {"cp async bulk tensor $rank " TO_GLOBAL "tile?", "mm?a", tensor_to_global, 90, Effect::other},
    {"cp reduce async bulk tensor $rank " TO_GLOBAL "add|min|max tile?", "mm?a", tensor_to_global, 90, Effect::other},
    {"cp async bulk prefetch tensor $rank L2 global tile? L2::cache_hint?", "m?a", nothing, 90},
    {"st async weak? shared::cluster? " ON_BARRIER "v2|v4? b32|b64|u32|u64|s32|s64|f32|f64", "mAm", store_async, 90,
     Effect::other},
};

#undef ON_BARRIER
#undef TO_GLOBAL
