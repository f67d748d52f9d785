// Happens-before. Every synchronisation advances one clock, and an access is stamped with its thread and the time.
// A barrier of a whole block or warp just notes the time. Any other passes on Knowledge, a sparse vector clock.
#pragma once

#include "base.h"

using Tick = u32;

// A thread: its block's index, then 10 bits for its index in the block. With AGENT set it is an mbarrier instead,
// which stands for the copies that complete on it.
using Who = u32;
constexpr Who AGENT = 1u << 31;

// How many low bits of a Who are ignored.
enum Level { THREAD = 0, WARP = 5, BLOCK = 10 };

inline u64 key_of(Level level, Who who) { return u64(level) << 32 | who >> level; }

// For some threads, warps and blocks, the time before which their accesses are known to be over. Sorted by key.
using Times = vector<std::pair<u64, Tick>>;
using Knowledge = std::shared_ptr<const Times>;

inline bool covers(const Knowledge& knowledge, Who who, Tick tick) {
  for (const Level level : {WARP, BLOCK, THREAD}) {
    const u64 key = key_of(level, who);
    const auto found = std::lower_bound(knowledge->begin(), knowledge->end(), std::pair<u64, Tick>{key, 0});
    if (found != knowledge->end() && found->first == key && tick < found->second) return true;
  }
  return false;
}

[[gnu::noinline]] inline Knowledge both(const Knowledge& a, const Knowledge& b) {
  if (!a || !b || a == b) return a ? a : b;
  static thread_local Knowledge last_a, last_b, last;  // the lanes of a warp mostly ask for the same
  if (a == last_a && b == last_b) return last;
  if (a == last && (b == last_a || b == last_b)) return last;
  Times sorted(a->size() + b->size()), latest;
  std::merge(a->begin(), a->end(), b->begin(), b->end(), sorted.begin());
  for (size_t i = 0; i < sorted.size(); ++i)
    if (i + 1 == sorted.size() || sorted[i].first != sorted[i + 1].first) latest.push_back(sorted[i]);
  const Knowledge result = latest == *a ? a : latest == *b ? b : std::make_shared<const Times>(std::move(latest));
  last_a = a, last_b = b;
  return last = result;
}

// What a thread knows, and what its fences have made ready to pass on through an atomic: within its block, or to all.
struct Outlook {
  Knowledge known, for_block, for_all;

  void add(const Outlook& other) {
    if (other.known) known = both(known, other.known);
    if (other.for_block) for_block = both(for_block, other.for_block);
    if (other.for_all) for_all = both(for_all, other.for_all);
  }
};

enum class Access : u32 {
  none,
  read,
  write,
  agreed_write,  // several threads wrote the same value
  strong_read,   // volatile, or atomic
  strong_write,
  swap,  // compare-and-swap
};

inline bool writes(Access access) { return access != Access::read && access != Access::strong_read; }
inline bool is_strong(Access access) { return access >= Access::strong_read; }

struct Record {
  Who who;
  Tick tick;
  u32 pc : 26;
  u32 kind : 3;
  u32 pending : 1;      // it runs in the background, and nobody has waited for it
  u32 block_scope : 1;  // it is atomic only within its block
  u32 async_proxy : 1;  // the copy engine or wgmma made it

  Access access() const { return Access(kind); }
};

// The history of a few bytes: the last plain write, and two of the accesses since.
struct Cell {
  Record writer, others[2];
};
