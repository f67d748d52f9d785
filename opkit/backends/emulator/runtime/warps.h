// Runs one warp. Lanes that a branch has parted are separate paths. The path at the lowest address goes first, which
// mostly brings them together again; where they must be together, those that come first wait.
#pragma once

#include "instructions.h"
#include "specials.h"

constexpr int LOOPS_IN_A_TURN = 1024;

// Runs `work` on the twins, if the warp has any, and then on the registers.
template <class Work> void on_both_files(Step& s, Work work) {
  if (s.warp.twinned) {
    s.files[0] = s.warp.twins.get();
    work();
    s.files[0] = s.warp.registers.get();
  }
  work();
}

inline void run_pure(Step& s) {
  const Opcode& op = s.op();
  if (op.rounding != FE_TONEAREST) fesetround(op.rounding);
  on_both_files(s, [&] { op.run(s); });
  if (op.rounding != FE_TONEAREST) fesetround(FE_TONEAREST);
}

// Runs a warp operation for paths that have met, which may be at different instructions of one kind.
inline void run_together(Step& s, const Path* paths, size_t count) {
  s.group = 0;
  for (size_t i = 0; i < count; ++i) s.group |= paths[i].mask;
  move_to(s, paths[0]);
  const Effect effect = s.op().effect;
  if (effect == Effect::members) {
    on_both_files(s, [&] {
      for (size_t i = 0; i < count; ++i) {
        move_to(s, paths[i]);
        if (s.operand_count() < 3) continue;
        const u64 *values = s.in(1), flip = s.operand(1).negated;
        for (int lane : Lanes{s.mask}) s.offered.lane[lane] = values[lane] ^ flip;
      }
      for (size_t i = 0; i < count; ++i) move_to(s, paths[i]), s.op().run(s);
    });
  } else {
    if (s.group != ALL) fail(s, first_lane(s.group), {s.op().name, " needs all 32 lanes of a warp"});
    effect == Effect::aligned ? run_pure(s) : s.op().run(s);
  }
  if (s.group == s.warp.alive) s.warp.met = ++s.launch.now;
}

inline void join_lanes(Step& s) {
  const u64* given = s.op().effect == Effect::members ? s.in(s.operand_count() - 1) : nullptr;
  Mask needed = 0;
  for (int lane : Lanes{s.mask}) {
    needed |= s.thread(lane).members = given ? given[lane] : ALL;
    if (!has_lane(s.thread(lane).members, lane))
      fail(s, lane, {"its own lane is not in the mask ", hex(u32(given[lane]))});
  }
  const Path path{s.pc, s.mask, Wait::lanes};
  needed & s.warp.alive & ~s.mask ? divert(s, path) : run_together(s, &path, 1);
}

// Finds waiting lanes whose members have all come, and runs their operation.
inline bool complete_meeting(Step& s) {
  Warp& warp = s.warp;
  const vector<Instruction>& code = s.launch.program.code;
  for (const Path& first : warp.paths) {
    const Opcode* op = code[first.pc].opcode;
    for (Mask left = first.wait == Wait::lanes ? first.mask : 0; left;) {
      const Mask members = warp.threads[first_lane(left)].members;
      left &= ~members;
      vector<Path> met;
      Mask present = 0;
      for (const Path& path : warp.paths) {
        if (path.wait != Wait::lanes ||
            (op->effect == Effect::members ? code[path.pc].opcode != op : path.pc != first.pc))
          continue;
        Mask agreeing = 0;
        for (int lane : Lanes{path.mask & members}) agreeing |= Mask(warp.threads[lane].members == members) << lane;
        if (agreeing) met.push_back({path.pc, agreeing}), present |= agreeing;
      }
      if (present != (members & warp.alive)) continue;
      run_together(s, met.data(), met.size());
      for (Path& path : warp.paths) path.mask &= ~present;
      warp.paths.erase(
          std::remove_if(warp.paths.begin(), warp.paths.end(), [](const Path& path) { return !path.mask; }),
          warp.paths.end());
      for (const Path& path : met) add_path(warp, {path.pc + 1, path.mask});
      return true;
    }
  }
  return false;
}

// Runs a path until it parts, jumps, waits, or reaches the path at `stop`.
inline void run_path(Step& s, Path path, u32 stop) {
  Program& program = s.launch.program;
  const bool watches_sums = program.has_wgmma && s.launch.checked;
  for (s.left = 0; !s.left && path.pc != stop; ++path.pc) {
    const Instruction& instruction = program.code[path.pc];
    const Opcode& op = *instruction.opcode;
    s.instruction = &instruction, s.pc = path.pc, s.mask = path.mask;
    if (instruction.guard != NO_SLOT) s.mask &= s.where(instruction.guard) ^ (instruction.guard_negated ? ALL : 0);
    ++program.steps;
    u8& coverage = program.coverage[path.pc];
    if (coverage != (TAKEN | SKIPPED)) {
      const Mask taken = op.selects ? s.mask & s.predicate(3) : s.mask;
      coverage |= (taken ? TAKEN : 0) | (taken != path.mask ? SKIPPED : 0);
    }
    if (!s.mask) continue;
    if (watches_sums) watch_sums(s);
    if (op.effect == Effect::pure) run_pure(s);
    else if (op.effect == Effect::other) op.run(s);
    else join_lanes(s);
  }
  if (const Mask going_on = path.mask & ~s.left) add_path(s.warp, {path.pc, going_on});
}

inline bool run_next_path(Step& s) {
  vector<Path>& paths = s.warp.paths;
  Path* next = nullptr;
  for (Path& path : paths)
    if (path.wait == Wait::none && !path.resting && (!next || path.pc < next->pc)) next = &path;
  if (!next) return false;
  const Path path = *next;
  *next = paths.back(), paths.pop_back();
  u32 stop = ~0u;
  for (const Path& other : paths)
    if (other.wait == Wait::none && other.pc > path.pc) stop = std::min(stop, other.pc);
  run_path(s, path, stop);
  return true;
}

// Gives a warp its turn. Returns whether it did anything.
inline bool run_warp(Launch& launch, Block& block, Warp& warp) {
  if (!warp.alive || warp.arrived) return false;
  Step s(launch, block, warp);
  read_specials(s, true);
  for (Path& path : warp.paths) path.resting = false;
  bool moved = false;
  while (s.loops < LOOPS_IN_A_TURN && (complete_meeting(s) || run_next_path(s))) moved = true;
  if (warp.alive) return arrive(s) || moved;
  block.live_warps &= ~(1u << warp.index);
  for (Barrier& barrier : block.barriers) release_if_complete(launch, block, barrier);
  if (launch.program.cluster.count() > 1) release_if_complete(*block.cluster);
  return true;
}

inline void start_warp(Launch& launch, Block& block, Warp& warp, u32 index) {
  const Program& program = launch.program;
  if (!warp.registers) {
    warp.registers.reset(new Row[program.slots]());
    warp.stacks.reset(new u8[u64(LANES) * program.stack_bytes]);
    if (launch.checked) warp.stack_doubts.reset(new u8[u64(LANES) * program.stack_bytes]);
  }
  warp.index = index, warp.who = block.who + index * LANES;
  warp.alive = low_bits(std::min<u64>(launch.block.count() - index * LANES, LANES));
  warp.paths.assign(1, {0, warp.alive});
  warp.twinned = warp.polled = warp.arrived = false;
  warp.synced = warp.met = warp.cluster_phase = warp.products_done = warp.product_fences = 0;
  warp.products = {};
  if (program.has_wgmma && launch.checked) warp.product_states.assign(program.slots, {});
  for (Slot slot : program.lasting_slots) std::fill_n(warp.registers[slot].lane, LANES, UNWRITTEN);
  Step s(launch, block, warp);
  for (int lane = 0; lane < LANES; ++lane) {
    if (launch.checked) warp.threads[lane] = {};
    warp.threads[lane].calls.clear();
    open_frame(s, lane, 0, program.functions[0]);
  }
  read_specials(s, false);
}
