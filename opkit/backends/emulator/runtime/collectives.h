// Operations across the lanes of a warp. warps.h brings the lanes together, and fills `group` and `offered`.
#pragma once

#include "accesses.h"

// The lanes that take part with this one.
inline Mask peers(const Step& s, int lane) { return s.thread(lane).members & s.group; }

inline void shuffle(Step& s) {
  const Opcode& op = s.op();
  const char mode = op.has("bfly") ? 'b' : op.has("idx") ? 'i' : op.has("up") ? 'u' : 'd';
  const u64 *b = s.in(2), *c = s.in(3);
  const vector<Slot>& targets = s.operand(0).parts;
  for (int lane : Lanes{s.mask}) {
    const int by = b[lane] & 31, segment = c[lane] >> 8 & 31, start = lane & segment,
              bound = start | (c[lane] & 31 & ~segment);
    int from = mode == 'b' ? lane ^ by : mode == 'i' ? start | (by & ~segment) : mode == 'u' ? lane - by : lane + by;
    const bool inside = mode == 'u' ? from >= bound : from <= bound;
    if (!inside) from = lane;
    s.row(targets[0])[lane] = has_lane(peers(s, lane), from) ? s.offered.lane[from] : ~u64(0);  // undefined on a GPU
    if (targets.size() > 1) s.row(targets[1])[lane] = inside;
  }
}

inline void vote(Step& s) {
  const Opcode& op = s.op();
  const char mode = op.has("ballot") ? 'b' : op.has("all") ? 'a' : op.has("any") ? 'y' : 'u';
  Mask truth = 0;
  for (int lane : Lanes{s.group}) truth |= Mask(s.offered.lane[lane] & 1) << lane;
  for (int lane : Lanes{s.mask}) {
    const Mask voters = peers(s, lane), yes = truth & voters;
    s.in(0)[lane] = mode == 'b' ? yes : mode == 'a' ? yes == voters : mode == 'y' ? yes != 0 : !yes || yes == voters;
  }
}

inline void match(Step& s) {
  const bool all = s.op().has("all");
  const vector<Slot>& targets = s.operand(0).parts;
  for (int lane : Lanes{s.mask}) {
    Mask same = 0;
    for (int other : Lanes{peers(s, lane)})
      same |= Mask(!s.op().type().part(s.offered.lane[other] ^ s.offered.lane[lane], 0)) << other;
    s.row(targets[0])[lane] = all && same != peers(s, lane) ? 0 : same;
    if (targets.size() > 1) s.row(targets[1])[lane] = same == peers(s, lane);
  }
}

inline void reduce(Step& s) {
  Mask reduced = 0;
  u64 total = 0;
  for (int lane : Lanes{s.mask}) {
    if (peers(s, lane) != reduced) {
      reduced = peers(s, lane), total = s.offered.lane[first_lane(reduced)];
      for (int other : Lanes{reduced & (reduced - 1)})
        total = updated(s.op(), s.op().type(), total, s.offered.lane[other], 0, false);
    }
    s.in(0)[lane] = total;
  }
}

inline void elect(Step& s) {
  const Slot* targets = parts(s, 0, 2);
  for (int lane : Lanes{s.mask}) {
    const int leader = first_lane(peers(s, lane));
    s.row(targets[0])[lane] = leader, s.row(targets[1])[lane] = lane == leader;
  }
}

inline void sync_lanes(Step& s) {
  for (Mask left = s.mask; left;) {
    const Mask together = peers(s, first_lane(left));
    order_lanes(s, together);
    left &= ~together;
  }
}

inline void active_mask(Step& s) {
  fill(s, s.operand(0).slot, [mask = s.mask](int) { return mask; });
}

inline const Form COLLECTIVE_FORMS[] = {
    {"shfl sync up|down|bfly|idx b32", "Daaaa", shuffle, 0, Effect::members},
    {"vote sync all|any|uni pred", "dpa", vote, 0, Effect::members},
    {"vote sync ballot b32", "dpa", vote, 0, Effect::members},
    {"match any|all sync b32|b64", "Daa", match, 0, Effect::members},
    {"redux sync add|min|max u32|s32", "daa", reduce, 80, Effect::members},
    {"redux sync and|or|xor b32", "daa", reduce, 80, Effect::members},
    {"elect sync", "Da", elect, 90, Effect::members},
    {"bar warp sync", "a", sync_lanes, 0, Effect::members},
    {"activemask b32", "d", active_mask},
};
