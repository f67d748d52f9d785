// The registers that tell a thread where it is.
#pragma once

#include "machine.h"

struct Special {
  Word name;
  u64 (*value)(const Step& s, int lane);
  bool ticks = false;  // it is read again at each of the warp's turns
};

inline Dim3 clusters_in(const Launch& launch) {
  const Dim3 &grid = launch.grid, &cluster = launch.program.cluster;
  return {grid.x / cluster.x, grid.y / cluster.y, grid.z / cluster.z};
}

#define SPECIAL(...) [](const Step& s, int lane) -> u64 { return __VA_ARGS__; }
#define AXES(name, ...) \
  {name ".x", SPECIAL((__VA_ARGS__).x)}, {name ".y", SPECIAL((__VA_ARGS__).y)}, { name ".z", SPECIAL((__VA_ARGS__).z) }

inline const Special SPECIALS[] = {
    AXES("%tid", s.launch.block.place_of(s.warp.index* LANES + lane)),
    AXES("%ntid", s.launch.block),
    AXES("%ctaid", s.block.place),
    AXES("%nctaid", s.launch.grid),
    AXES("%clusterid", s.block.cluster->place),
    AXES("%nclusterid", clusters_in(s.launch)),
    AXES("%cluster_ctaid", s.launch.program.cluster.place_of(s.block.rank)),
    AXES("%cluster_nctaid", s.launch.program.cluster),
    {"%cluster_ctarank", SPECIAL(s.block.rank)},
    {"%cluster_nctarank", SPECIAL(s.launch.program.cluster.count())},
    {"%is_explicit_cluster", SPECIAL(s.launch.program.cluster.count() > 1)},
    {"%laneid", SPECIAL(lane)},
    {"%warpid", SPECIAL(s.warp.index)},
    {"%nwarpid", SPECIAL(64)},
    {"%smid", SPECIAL((s.block.who >> BLOCK) % s.launch.multiprocessors)},
    {"%nsmid", SPECIAL(s.launch.multiprocessors)},
    {"%lanemask_eq", SPECIAL(1u << lane)},
    {"%lanemask_lt", SPECIAL(low_bits(lane))},
    {"%lanemask_le", SPECIAL(low_bits(lane + 1))},
    {"%lanemask_gt", SPECIAL(~low_bits(lane + 1))},
    {"%lanemask_ge", SPECIAL(~low_bits(lane))},
    {"%dynamic_smem_size", SPECIAL(s.launch.dynamic_shared)},
    {"%total_smem_size", SPECIAL(s.launch.dynamic_shared + s.launch.program.static_shared_bytes)},
    // Cooperative groups look here for the workspace of a cooperative launch, which opkit does not make.
    {"%envreg1", SPECIAL(0)},
    {"%envreg2", SPECIAL(0)},
    {"%clock", SPECIAL(s.launch.rounds * 1000), true},
    {"%clock64", SPECIAL(s.launch.rounds * 1000), true},
    {"%globaltimer", SPECIAL(s.launch.rounds * 1000), true},
};

#undef AXES
#undef SPECIAL

inline const Special* find_special(Word name) {
  for (const Special& special : SPECIALS)
    if (special.name == name) return &special;
  return nullptr;
}

inline void read_specials(Step& s, bool only_ticking) {
  for (const auto& [slot, special] : s.launch.program.specials)
    for (int lane = 0; lane < LANES && (special->ticks || !only_ticking); ++lane)
      s.put(slot, lane, {special->value(s, lane)});
}
