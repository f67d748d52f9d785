// The barriers of a block and of a cluster. Lanes wait until their whole warp is there, and the warp then arrives as
// one, as on a GPU. Threads that have ended count as arrived.
#pragma once

#include "lanes.h"
#include "races.h"

inline void wait_at_barrier(Step& s) { divert(s, {s.pc, s.mask, Wait::barrier}); }

inline void move_to(Step& s, const Path& path) {
  s.pc = path.pc, s.mask = path.mask;
  s.instruction = &s.launch.program.code[path.pc];
}

inline void pass_barrier(Warp& warp) {
  for (Path& path : warp.paths) ++path.pc, path.wait = Wait::none;
  warp.arrived = false;
}

// __syncthreads must be the same one for all threads. Barriers with a number of threads may be met anywhere.
inline void require_same_barrier(Step& s, u32 other_pc) {
  const Instruction& other = s.launch.program.code[other_pc];
  const auto is_loose = [](const Opcode& op) { return op.base == "barrier" && !op.has("aligned"); };
  if (other_pc == s.pc || is_loose(s.op()) || is_loose(*other.opcode)) return;
  if (trace_at(s.launch, other_pc) == trace_at(s.launch, s.pc)) return;  // the compiler has copied it
  fail(s, first_lane(s.mask), {"a divergent barrier: it waits"},
       "\nwhile other threads wait" + trace_at(s.launch, other_pc));
}

inline void release_if_complete(Launch& launch, Block& block, Barrier& barrier) {
  const bool whole = (barrier.warps & block.live_warps) == block.live_warps;
  if (!barrier.warps || (barrier.threads ? u32(lane_count(barrier.warps) * LANES) < barrier.threads : !whole)) return;
  if (!barrier.threads) block.synced = ++launch.now;
  for (int index : Lanes{barrier.warps}) {
    Warp& warp = block.warps[index];
    if (!warp.arrived || warp.barrier != &barrier - block.barriers) continue;  // it only said that it was there
    for (const Path& path : warp.paths) {
      const Instruction& instruction = launch.program.code[path.pc];
      const Opcode& op = *instruction.opcode;
      if (!op.has("red")) continue;
      const u64 result = op.has("popc")  ? barrier.votes
                         : op.has("and") ? barrier.votes == barrier.voters
                                         : barrier.votes > 0;
      for (int lane : Lanes{path.mask}) {
        warp.registers[instruction.operands[0].slot].lane[lane] = result;
        if (warp.twinned) warp.twins[instruction.operands[0].slot].lane[lane] = result;
      }
    }
    if (barrier.outlook.known || barrier.outlook.for_block)
      for (int lane : Lanes{warp.alive}) warp.threads[lane].outlook = barrier.outlook;
    pass_barrier(warp);
  }
  barrier = {};
}

inline void arrive_in_block(Step& s) {
  const bool reduces = s.op().has("red"), counted = s.operand_count() == (reduces ? 4 : 2);
  const int lane = first_lane(s.mask);
  const u32 number = s.in(reduces)[lane], threads = counted ? s.in(reduces + 1)[lane] : 0, pc = s.pc;
  if (number >= 16) fail(s, lane, {"a block has the barriers 0 to 15, and no ", number});
  if (threads % LANES) fail(s, lane, {"a barrier's number of threads must be a multiple of 32, not ", threads});
  Barrier& barrier = s.block.barriers[number];
  if (barrier.warps && !counted) require_same_barrier(s, barrier.pc);
  for (const Path& path : s.warp.paths) {
    move_to(s, path);
    require_same_barrier(s, pc);
    if (s.op().has("red"))
      barrier.votes += lane_count(s.predicate(s.operand_count() - 1) & s.mask), barrier.voters += lane_count(s.mask);
  }
  barrier.warps |= 1u << s.warp.index, barrier.threads = threads, barrier.pc = pc;
  if (s.launch.checked) {
    barrier.outlook.add(outlook_of(s.warp, s.warp.alive));
    if (counted) barrier.outlook.known = both(barrier.outlook.known, history(s, s.warp.alive));
  }
  s.warp.arrived = true, s.warp.barrier = number;
  if (s.op().has("arrive")) pass_barrier(s.warp);
  release_if_complete(s.launch, s.block, barrier);
}

inline void release_if_complete(Cluster& cluster) {
  for (const Block& block : cluster.blocks)
    for (const Warp& warp : block.warps)
      if (warp.alive && warp.cluster_phase <= cluster.phase) return;
  ++cluster.phase;
  cluster.completed = both(cluster.completed, cluster.arriving);
}

// Returns whether the warp could go on.
inline bool meet_cluster(Step& s) {
  Cluster& cluster = *s.block.cluster;
  if (s.op().has("arrive")) {
    if (s.warp.cluster_phase > cluster.phase)
      fail(s, first_lane(s.mask), {"it arrives at its cluster's barrier twice without waiting"});
    if (s.launch.checked)
      cluster.arriving = both(cluster.arriving, s.op().has("relaxed") ? outlook_of(s.warp, s.warp.alive).for_all
                                                                      : history(s, s.warp.alive));
    ++s.warp.cluster_phase;
    release_if_complete(cluster);
  } else {
    if (s.warp.cluster_phase > cluster.phase) return false;
    learn(s.warp, s.warp.alive, cluster.completed);
  }
  pass_barrier(s.warp);
  return true;
}

// For a warp that has nothing left to run. Returns whether that changed anything.
inline bool arrive(Step& s) {
  const vector<Path>& paths = s.warp.paths;
  const auto at_barrier = [](const Path& path) { return path.wait == Wait::barrier; };
  if (s.warp.arrived || paths.empty() || !std::all_of(paths.begin(), paths.end(), at_barrier)) return false;
  move_to(s, paths[0]);
  if (s.op().has("cluster")) return meet_cluster(s);
  arrive_in_block(s);
  return true;
}

inline const Form BARRIER_FORMS[] = {
    {"bar cta? sync", "a?a", wait_at_barrier, 0, Effect::other},
    {"bar cta? arrive", "aa", wait_at_barrier, 0, Effect::other},
    {"bar cta? red popc u32", "dap?p", wait_at_barrier, 0, Effect::other},
    {"bar cta? red and|or pred", "dap?p", wait_at_barrier, 0, Effect::other},
    {"barrier cta? sync aligned?", "a?a", wait_at_barrier, 0, Effect::other},
    {"barrier cta? arrive aligned?", "aa", wait_at_barrier, 0, Effect::other},
    {"barrier cta? red popc aligned? u32", "dap?p", wait_at_barrier, 0, Effect::other},
    {"barrier cta? red and|or aligned? pred", "dap?p", wait_at_barrier, 0, Effect::other},
    {"barrier cluster arrive release|relaxed? aligned?", "", wait_at_barrier, 90, Effect::other},
    {"barrier cluster wait acquire? aligned?", "", wait_at_barrier, 90, Effect::other},
};
