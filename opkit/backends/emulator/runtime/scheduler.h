// Runs a launch: one cluster at a time, whose warps take turns. A block that is in no cluster is one by itself.
#pragma once

#include <chrono>

#include "warps.h"

class Scheduler {
 public:
  Launch launch;
  u64 ended = 0;  // clusters

  explicit Scheduler(Launch described) : launch(std::move(described)), total_(clusters_in(launch).count()) {
    const Program& program = launch.program;
    for (const auto& [name, variable] : program.module->variables)
      if (variable.memory && variable.in_use)
        launch.regions.push_back(
            {string(plain_name(name)), variable.address(), variable.size, 1, variable.space == ".global"});
    for (Region& region : launch.regions) {
      if (!launch.checked || !region.writable) continue;
      region.doubts.allocate(region.size), region.cells.allocate((region.size >> program.global_grain) + 1);
      find_unwritten(region);
    }
    for (const SharedVariable& variable : program.shared)
      launch.shared.push_back({plain_name(variable.name), variable.span});
    launch.shared.push_back({"the dynamic shared memory", {program.dynamic_shared_start, launch.dynamic_shared}});
  }

  // Runs for about `seconds`, so that the caller can see to its signals and its time limit.
  Status advance(double seconds) {
    const auto until = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
    while (ended < total_) {
      if (running_.empty()) admit();
      run_round();
      if (std::chrono::steady_clock::now() > until) break;
    }
    return ended < total_ ? Status::running : Status::done;
  }

  // Where the threads of the oldest block are.
  string whereabouts(Word what) const {
    for (const auto& cluster : running_)
      for (const Block& block : cluster->blocks)
        if (block.live_warps) return join({"block ", block.place.text(), ": ", what, threads_of(block)});
    return join({"its grid: ", what});
  }

 private:
  static constexpr size_t MOST_RUNNING = 256;
  static constexpr u64 ROUNDS_BETWEEN_LOOKS = 32;

  u64 total_, admitted_ = 0;
  vector<std::unique_ptr<Cluster>> running_, spare_;
  u64 changes_at_look_ = 0, quiet_looks_ = 0, remembered_state_ = 0;

  void admit() {
    if (spare_.empty()) spare_.push_back(std::make_unique<Cluster>());
    running_.push_back(std::move(spare_.back())), spare_.pop_back();
    Cluster& cluster = *running_.back();
    cluster.place = clusters_in(launch).place_of(launch.reversed ? total_ - 1 - admitted_ : admitted_);
    cluster.started = ++launch.now, cluster.phase = 0;
    cluster.arriving = cluster.completed = nullptr;
    cluster.blocks.resize(launch.program.cluster.count());
    for (u32 rank = 0; rank < cluster.blocks.size(); ++rank) start_block(cluster, rank);
    ++admitted_, ++launch.changes;
  }

  void start_block(Cluster& cluster, u32 rank) {
    const Dim3 &size = launch.program.cluster, &at = cluster.place, inner = size.place_of(rank);
    Block& block = cluster.blocks[rank];
    block.cluster = &cluster, block.rank = rank, block.synced = 0;
    block.place = {at.x * size.x + inner.x, at.y * size.y + inner.y, at.z * size.z + inner.z};
    block.who = (block.place.x + launch.grid.x * (block.place.y + launch.grid.y * block.place.z)) << BLOCK & ~AGENT;
    const u64 bytes = round_up(launch.program.dynamic_shared_start + launch.dynamic_shared, 16);
    if (block.shared.empty() && launch.checked)
      block.doubts.resize(bytes), block.cells.allocate(bytes >> launch.program.shared_grain);
    block.shared.resize(bytes);
    mark_unwritten(block.shared.data(), launch.checked ? block.doubts.data() : nullptr, bytes);
    std::fill_n(&block.shared[GROUP_SCRATCH.offset], GROUP_SCRATCH.size, 0);
    if (launch.checked) std::fill_n(&block.doubts[GROUP_SCRATCH.offset], GROUP_SCRATCH.size, 0);
    std::fill_n(block.barriers, 16, Barrier{});
    block.memory_barriers.clear();
    block.warps.resize((launch.block.count() + LANES - 1) / LANES);
    block.live_warps = low_bits(block.warps.size());
    for (u32 index = 0; index < block.warps.size(); ++index) start_warp(launch, block, block.warps[index], index);
  }

  template <class Items> auto& in_order(Items& items, size_t index) const {
    return items[launch.reversed ? items.size() - 1 - index : index];
  }

  void run_round() {
    const u64 changes = launch.changes;
    launch.polled_global = false;
    bool moved = false;
    for (size_t at = 0; at < running_.size(); ++at) {
      bool alive = false;
      for (size_t rank = 0; rank < running_[at]->blocks.size(); ++rank) {
        Block& block = in_order(running_[at]->blocks, rank);
        for (size_t index = 0; index < block.warps.size(); ++index)
          moved |= run_warp(launch, block, in_order(block.warps, index));
        alive |= block.live_warps != 0;
      }
      if (alive) continue;
      spare_.push_back(std::move(running_[at])), running_.erase(running_.begin() + at--);
      ++ended, ++launch.changes;
    }
    if (!moved) throw Fault{Status::failed, whereabouts("a deadlock: no thread can go on")};
    // Blocks that wait for a flag in global memory may be waiting for one that has not started.
    if (launch.polled_global && launch.changes == changes && admitted_ < total_ && running_.size() < MOST_RUNNING)
      admit();
    if (++launch.rounds % ROUNDS_BETWEEN_LOOKS == 0) look_for_endless_loop();
  }

  // With memory unchanged, a state that comes again will come for ever. This is Brent's search for a cycle.
  void look_for_endless_loop() {
    if (launch.changes != changes_at_look_) {
      changes_at_look_ = launch.changes, quiet_looks_ = 0;
      return;
    }
    const u64 state = hash_of_state();
    if (quiet_looks_++ && state == remembered_state_) throw Fault{Status::failed, whereabouts("an endless loop")};
    if (!(quiet_looks_ & (quiet_looks_ - 1))) remembered_state_ = state;
  }

  u64 hash_of_state() const {
    u64 hash = 0;
    const auto add = [&](u64 value) { hash = (hash ^ hash >> 29 ^ value) * 0x9e3779b97f4a7c15; };
    for (const auto& cluster : running_) {
      for (const Block& block : cluster->blocks) {
        for (const Warp& warp : block.warps) {
          for (const Path& path : warp.paths) add(pair_of(path.pc, path.mask));
          for (Slot slot = 0; warp.alive && slot < launch.program.slots; ++slot)
            for (u64 value : warp.registers[slot].lane) add(value);
        }
      }
    }
    return hash;
  }

  string threads_of(const Block& block) const {
    struct Party {
      string doing;
      Who first;
      int count;
    };
    vector<Party> parties;
    for (const Warp& warp : block.warps) {
      for (const Path& path : warp.paths) {
        const Opcode& op = *launch.program.code[path.pc].opcode;
        string doing = path.wait == Wait::none ? "running" : join({"waiting in ", op.name});
        if (path.wait == Wait::lanes) doing += " for the lanes " + hex(warp.threads[first_lane(path.mask)].members);
        doing += trace_at(launch, path.pc);
        auto party =
            std::find_if(parties.begin(), parties.end(), [&](const Party& each) { return each.doing == doing; });
        if (party == parties.end()) party = parties.insert(party, {doing, ~0u, 0});
        party->first = std::min(party->first, warp.who + first_lane(path.mask)), party->count += lane_count(path.mask);
      }
    }
    std::sort(parties.begin(), parties.end(), [](const Party& a, const Party& b) { return a.first < b.first; });
    string text;
    for (size_t i = 0; i < parties.size() && i < 4; ++i) {
      const Party& party = parties[i];
      text += join({"\n", thread_name(launch, party.first),
                    party.count > 1 ? join({" and ", party.count - 1, " more are "}) : " is ", party.doing});
    }
    return text;
  }
};
