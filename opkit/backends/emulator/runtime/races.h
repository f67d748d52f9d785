// Finds two accesses to the same bytes, one of them a write, that nothing orders.
#pragma once

#include "machine.h"

// All that these lanes have done or know of.
inline Knowledge history(Step& s, Mask mask) {
  const Tick now = ++s.launch.now;
  const bool whole = mask == s.warp.alive;
  Times own;
  for (int lane : Lanes{whole ? 0 : mask}) own.push_back({key_of(THREAD, s.warp.who + lane), now});
  own.push_back({key_of(WARP, s.warp.who), whole ? now : s.warp.synced});
  own.push_back({key_of(BLOCK, s.warp.who), s.block.synced});
  Knowledge known;
  for (int lane : Lanes{mask}) known = both(known, s.thread(lane).outlook.known);
  return both(known, std::make_shared<const Times>(std::move(own)));
}

inline void learn(Warp& warp, Mask mask, const Knowledge& knowledge) {
  for (int lane : Lanes{knowledge ? mask : 0}) {
    Knowledge& known = warp.threads[lane].outlook.known;
    known = both(known, knowledge);
  }
}

inline Outlook outlook_of(const Warp& warp, Mask mask) {
  Outlook all;
  for (int lane : Lanes{mask}) all.add(warp.threads[lane].outlook);
  return all;
}

// __syncwarp.
inline void order_lanes(Step& s, Mask mask) {
  if (!s.launch.checked) return;
  Outlook all = outlook_of(s.warp, mask);
  if (mask == s.warp.alive) s.warp.synced = s.warp.met = ++s.launch.now;
  else all.known = history(s, mask);
  for (int lane : Lanes{mask}) s.thread(lane).outlook = all;
}

// A fence: a later atomic or volatile store passes on what came before it.
inline void release(Step& s, bool block_scope) {
  if (!s.launch.checked) return;
  const Knowledge past = history(s, s.mask);
  for (int lane : s.lanes()) {
    s.thread(lane).outlook.for_block = past;
    if (!block_scope) s.thread(lane).outlook.for_all = past;
  }
}

// A strong access. Every strong read acquires, since CUDA's own samples put no fence after one.
inline void exchange_knowledge(Step& s, int lane, const u8* address, bool reads, bool stores) {
  Outlook& outlook = s.thread(lane).outlook;
  if (const auto found = s.launch.published.find(address); reads && found != s.launch.published.end()) {
    outlook.known = both(outlook.known, found->second.for_all);
    if (found->second.block == s.block.who) outlook.known = both(outlook.known, found->second.for_block);
  }
  if (stores && outlook.for_block) {
    Published& published = s.launch.published[address];
    published.for_all = both(published.for_all, outlook.for_all);
    published.for_block = both(published.block == s.block.who ? published.for_block : nullptr, outlook.for_block);
    published.block = s.block.who;
  }
}

[[gnu::always_inline]] inline bool is_over(const Step& s, int lane, const Record& earlier) {
  const Who differing = earlier.who ^ (s.warp.who + lane);
  if (earlier.pending) return false;
  if (!differing || (!(differing >> BLOCK) && earlier.tick < s.block.synced)) return true;
  // A shuffle or a matrix instruction does not publish writes, but the reads before it have their values.
  if (!(differing >> WARP) && earlier.tick < (writes(earlier.access()) ? s.warp.synced : s.warp.met)) return true;
  const Knowledge& known = s.thread(lane).outlook.known;
  return known && covers(known, earlier.who, earlier.tick);
}

[[gnu::always_inline]] inline bool conflict(const Record& earlier, const Record& later) {
  const Access a = earlier.access(), b = later.access();
  if (!writes(a) && !writes(b)) return false;
  if (a == Access::agreed_write && !writes(b)) return false;
  // A loop around atomicCAS starts from a plain read, and is right whatever that gives.
  if ((a == Access::swap && b == Access::read) || (a == Access::read && b == Access::swap)) return false;
  const bool out_of_scope = (earlier.block_scope || later.block_scope) && (earlier.who ^ later.who) >> BLOCK;
  return !is_strong(a) || !is_strong(b) || out_of_scope;
}

inline const char* verb(Access access, bool past) {
  if (access == Access::strong_write || access == Access::swap) return past ? "updated" : "updates";
  return writes(access) ? (past ? "wrote" : "writes") : past ? "read" : "reads";
}

// One access to the cells of some bytes.
struct Touch {
  Step& s;
  int lane;
  Record record;
  Tick since;  // older records do not count
  bool shared;

  [[noreturn, gnu::noinline]] void report(const Record& earlier, const string& byte, const char* kind,
                                          const char* reason) const {
    string other = thread_name(s.launch, earlier.who);
    if ((earlier.who ^ record.who) >> BLOCK)
      other += " of block " + s.launch.grid.place_of(earlier.who >> BLOCK).text();
    if (earlier.pending || earlier.who & AGENT) other = string(s.launch.program.code[earlier.pc].opcode->name);
    fail(s, lane, {kind, ": it ", verb(record.access(), false), " ", byte},
         join({"\nwhich ", other, " ", verb(earlier.access(), true), reason, trace_at(s.launch, earlier.pc)}));
  }

  bool counts(const Record& earlier) const { return earlier.tick >= since; }

  [[gnu::always_inline]] bool races_with(const Record& earlier) const {
    return counts(earlier) && conflict(earlier, record) && !is_over(s, lane, earlier);
  }

  [[noreturn]] void report_race(const Record& earlier, const string& byte) const {
    if (earlier.pending || earlier.who & AGENT) report(earlier, byte, "a missing wait", " in the background");
    report(earlier, byte, "a race", ", with no barrier or fence between them");
  }

  // The copy engine and wgmma see what a thread stored only after a proxy fence.
  bool lacks_proxy_fence(const Record& writer) const {
    if (!counts(writer) || writer.async_proxy || (writer.who ^ record.who) >> BLOCK) return false;
    const u32 thread = writer.who & low_bits(BLOCK);
    const Tick by_writer = s.block.warps[thread / LANES].threads[thread % LANES].proxy_fenced;
    return std::max(by_writer, s.thread(lane).proxy_fenced) <= writer.tick;
  }

  // `changes` is false for a write of the value that is there already. `byte()` names the cell for a report.
  template <class Name> void apply(Cell& cell, bool changes, Name byte) const {
    if (record.access() == Access::write && !changes && !record.pending && counts(cell.writer) &&
        !cell.writer.pending && !(cell.writer.who & AGENT) && !is_over(s, lane, cell.writer)) {
      cell.writer.kind = u32(Access::agreed_write);
      return;
    }
    if (races_with(cell.writer)) report_race(cell.writer, byte());
    if (shared && record.async_proxy && !writes(record.access()) && lacks_proxy_fence(cell.writer))
      report(cell.writer, byte(), "a missing proxy fence", ", with no fence.proxy.async after that");
    for (const Record& other : cell.others)
      if (races_with(other)) report_race(other, byte());
    if (record.access() == Access::write) {
      cell = {record};
    } else {  // keep the first access that is not over, and the latest
      const Record &first = cell.others[0], &second = cell.others[1];
      const bool spare =
          !counts(first) || (writes(first.access()) <= writes(record.access()) && is_over(s, lane, first));
      if (spare) cell.others[0] = record;
      else if (record.pending || !second.pending || !counts(second)) cell.others[1] = record;
    }
  }
};

// Ends the groups of background work before `group`. From now on its accesses count as those of `who`.
inline void finish(Step& s, Background& work, u32 group, Who starter, Who who) {
  size_t done = 0;
  for (; done < work.started.size() && work.started[done].group < group; ++done) {
    for (u32 i = 0; i < work.started[done].count; ++i) {
      Cell& cell = work.started[done].cells[i];
      for (Record* record : {&cell.writer, &cell.others[0], &cell.others[1]})
        if (record->pending && record->who == starter)
          record->pending = false, record->who = who, record->tick = s.launch.now;
    }
  }
  work.started.erase(work.started.begin(), work.started.begin() + done);
}

// The first group that a wait for all but the `newest` leaves running.
inline u32 first_left(const Background& work, u64 newest) { return work.group - std::min<u64>(newest, work.group); }
