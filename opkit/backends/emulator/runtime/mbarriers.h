// Barriers in shared memory, which count arrivals and the bytes of bulk copies.
#pragma once

#include "accesses.h"

constexpr s64 MOST_COUNT = (1 << 20) - 1;

inline u32 shared_address(Step& s, int index, int lane) {
  const u64 address = s.address(index, lane);
  if (s.op().space != Space::shared && window_of(address) != SHARED_WINDOW)
    fail(s, lane, {"an mbarrier must lie in shared memory"});
  return address;
}

// Its use counts as a read, so that one which races with the initialisation is found.
inline MemoryBarrier& memory_barrier(Step& s, int lane, u32 address) {
  const Bytes bytes = locate(s, lane, Space::shared, address, 8, 8, Access::strong_read);
  if (bytes.cells) track(s, lane, bytes, {Access::strong_read});
  const auto found = bytes.owner->memory_barriers.find(address & low_bits(RANK_SHIFT));
  if (found == bytes.owner->memory_barriers.end()) fail(s, lane, {"it uses an mbarrier that has not been initialised"});
  return found->second;
}

inline void count_down(Step& s, int lane, MemoryBarrier& barrier, s64 arrivals, s64 bytes) {
  ++s.launch.changes;
  barrier.pending -= arrivals, barrier.bytes -= bytes;
  if (barrier.pending < 0)
    fail(s, lane, {"an mbarrier gets more than the ", barrier.expected, " arrivals that it expects"});
  if (barrier.pending || barrier.bytes) return;
  ++barrier.phase;
  barrier.pending = barrier.expected;
  barrier.completed = barrier.arriving;
}

// Whoever sees the barrier's phase end may rely on what has been copied for it so far.
inline void note_copied(Step& s, MemoryBarrier& barrier) {
  if (s.launch.checked)
    barrier.arriving =
        both(barrier.arriving, std::make_shared<const Times>(Times{{key_of(THREAD, barrier.agent), ++s.launch.now}}));
}

inline void initialize_barrier(Step& s) {
  for (int lane : s.lanes()) {
    const u32 address = shared_address(s, 0, lane), count = s.in(1)[lane];
    if (count < 1 || count > MOST_COUNT) fail(s, lane, {"an mbarrier cannot expect ", count, " arrivals"});
    write_value(s, lane, Space::shared, address, 8, {count});
    const Who agent = AGENT | ++s.launch.agents << BLOCK;
    s.block.memory_barriers[address & low_bits(RANK_SHIFT)] = {count, count, 0, 0, agent};
  }
}

inline void invalidate_barrier(Step& s) {
  for (int lane : s.lanes()) s.block.memory_barriers.erase(shared_address(s, 0, lane) & low_bits(RANK_SHIFT));
}

inline void arrive_at_barrier(Step& s) {
  const Opcode& op = s.op();
  const bool expects = op.has("expect_tx"), drops = op.has("arrive_drop");
  const Knowledge past = s.launch.checked && !op.has("relaxed") ? history(s, s.mask) : nullptr;
  for (int lane : s.lanes()) {
    MemoryBarrier& barrier = memory_barrier(s, lane, shared_address(s, 1, lane));
    const s64 given = s.operand_count() > 2 ? u32(s.in(2)[lane]) : 1, arrivals = expects ? 1 : given;
    const u64 phase = barrier.phase;
    barrier.arriving = both(barrier.arriving, past ? past : s.thread(lane).outlook.for_block);
    if (drops) barrier.expected -= arrivals;
    count_down(s, lane, barrier, arrivals, expects ? -given : 0);
    s.put(s.operand(0).slot, lane, {phase});
  }
}

inline void count_bytes(Step& s) {
  for (int lane : s.lanes()) {
    const s64 bytes = u32(s.in(1)[lane]);
    count_down(s, lane, memory_barrier(s, lane, shared_address(s, 0, lane)), 0,
               s.op().has("expect_tx") ? -bytes : bytes);
  }
}

inline void test_barrier(Step& s) {
  const bool parity = s.op().has("parity");
  for (int lane : s.lanes()) {
    const MemoryBarrier& barrier = memory_barrier(s, lane, shared_address(s, 1, lane));
    const u64 asked = s.in(2)[lane];
    const bool over = parity ? (barrier.phase ^ asked) & 1 : barrier.phase > asked;
    if (over) learn(s.warp, 1u << lane, barrier.completed);
    s.warp.polled |= !over;
    s.put(s.operand(0).slot, lane, {over});
  }
}

inline const Form MBARRIER_FORMS[] = {
    {"mbarrier init $own? b64", "ma", initialize_barrier, 80, Effect::other},
    {"mbarrier inval $own? b64", "m", invalidate_barrier, 80, Effect::other},
    {"mbarrier arrive|arrive_drop noComplete? release? cta? $own? b64", "dm?a", arrive_at_barrier, 80, Effect::other},
    {"mbarrier arrive|arrive_drop expect_tx? release|relaxed? cta|cluster? $shared? b64", "dm?a", arrive_at_barrier, 90,
     Effect::other},
    {"mbarrier expect_tx|complete_tx relaxed? cta|cluster? $shared? b64", "ma", count_bytes, 90, Effect::other},
    {"mbarrier test_wait parity? acquire? cta|cluster? $own? b64", "dma", test_barrier, 80, Effect::other},
    {"mbarrier try_wait parity? acquire? cta|cluster? $own? b64", "dma?a", test_barrier, 90, Effect::other},
};
