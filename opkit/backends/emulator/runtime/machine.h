// The state of a launch: its memory, clusters, blocks and warps, and what a handler sees of them.
#pragma once

#include <sys/mman.h>

#include "clocks.h"
#include "module.h"

// Zeros that take memory only where they are touched.
template <class T> class Sparse {
 public:
  void allocate(u64 count) {
    const u64 bytes = (count + 1) * sizeof(T);
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    memory_.reset(static_cast<T*>(start), [bytes](T* memory) { munmap(memory, bytes); });
  }
  T* get() const { return memory_.get(); }

 private:
  std::shared_ptr<T> memory_;
};

// A tensor or a variable. With checks on, one that can be written also has doubts (unwritten.h) and cells (races.h).
struct Region {
  string name;
  u64 start = 0, size = 0;
  u32 item_size = 1;
  bool writable = false;
  Sparse<u8> doubts;
  Sparse<Cell> cells;
  u64 doubted_start = ~u64(0), doubted_end = 0;  // the offsets between which doubtful values were stored
  u32 doubted_read = 0, doubted_store = 0;       // the instructions that did it
};

enum class Wait : u8 { none, lanes, barrier };

// Lanes of a warp that are at the same instruction.
struct Path {
  u32 pc;
  Mask mask;
  Wait wait = Wait::none;
  bool resting = false;  // it polls, so the warp's other paths go first
};

// A register's value, and the bits in which its twin differs (unwritten.h).
struct Datum {
  u64 value, doubt = 0;
};

struct Activation {
  u32 function, call_pc;
  vector<Datum> saved;  // the registers of an outer call of the same function
};

// Background work of one kind that a thread or warp has started, in the groups that it has committed.
struct Background {
  struct Work {
    Cell* cells;
    u32 count, group;
  };
  vector<Work> started;
  u32 group = 0;
};

struct Thread {
  Outlook outlook;
  Background copies, bulk_copies;
  Tick proxy_fenced = 0;
  Mask members = 0;  // of the warp operation that it waits at
  u32 stack_top = 0;
  vector<Activation> calls;
};

// What products.h knows of a register.
struct ProductState {
  u32 busy_until = 0;  // one more than the group of the wgmma that writes it
  u32 started_at = 0;
  u32 fences_before_write = 0;
};

struct Warp {
  u32 index;
  Who who;  // of lane 0
  Mask alive;
  vector<Path> paths;
  std::unique_ptr<Row[]> registers, twins;
  bool twinned, polled, arrived;
  std::unique_ptr<u8[]> stacks, stack_doubts;
  Thread threads[LANES];
  Tick synced, met;  // its last __syncwarp, and its last operation of all lanes together
  int barrier;       // at which it has arrived
  u32 cluster_phase;
  Background products;
  u32 products_done, product_fences;
  vector<ProductState> product_states;
};

struct Barrier {
  u32 warps = 0;    // one bit for each that has arrived
  u32 threads = 0;  // that it waits for; 0 means all
  u32 votes = 0, voters = 0;
  u32 pc = 0;
  Outlook outlook;
};

struct MemoryBarrier {
  s64 expected, pending, bytes = 0;
  u64 phase = 0;
  Who agent;
  Knowledge arriving, completed;
};

struct Cluster;

struct Block {
  Cluster* cluster;
  Dim3 place;
  u32 rank, live_warps;
  Who who;
  vector<Warp> warps;
  vector<u8> shared, doubts;
  Sparse<Cell> cells;
  Barrier barriers[16];
  std::unordered_map<u32, MemoryBarrier> memory_barriers;
  Tick synced;
};

struct Cluster {
  Dim3 place;
  vector<Block> blocks;
  Tick started;  // older records in shared memory are those of an earlier block
  u32 phase;
  Knowledge arriving, completed;
};

// What has been passed on through one address.
struct Published {
  Knowledge for_all, for_block;
  Who block = 0;
};

struct Launch {
  Program& program;
  Dim3 grid, block;
  u32 dynamic_shared, multiprocessors;
  bool checked, reversed;
  vector<u8> parameters;
  vector<Region> regions;
  vector<SharedVariable> shared;
  Region* last_region = nullptr;
  Span last_shared{0, 0};
  Tick now = 1;
  u32 agents = 0;
  u64 changes = 0, rounds = 0;  // stores that changed memory; turns that every warp has had
  bool polled_global = false;
  u32 unwritten_read = 0;  // the instruction that last read what nothing had written
  std::unordered_map<const u8*, Published> published;
};

// One instruction for some lanes of a warp.
struct Step {
  Launch& launch;
  Block& block;
  Warp& warp;
  Row* files[2];  // the registers, which are the twins in a second run, and the constants
  const Instruction* instruction = nullptr;
  u32 pc = 0;
  Mask mask = 0;
  Mask left = 0;   // lanes that do not go on to the next instruction
  Mask group = 0;  // of a warp operation: all the lanes that take part
  int loops = 0;   // backward jumps in this turn
  Row offered;     // what each lane brings to a warp operation
  Row scratch;

  Step(Launch& launch, Block& block, Warp& warp)
      : launch(launch), block(block), warp(warp), files{warp.registers.get(), launch.program.constants.data()} {}

  const Opcode& op() const { return *instruction->opcode; }
  const Operand& operand(int index) const { return instruction->operands[index]; }
  int operand_count() const { return instruction->operands.size(); }
  u64* row(Slot slot) const { return files[slot >> 31][slot & ~CONSTANT].lane; }
  u64* in(int index) const { return row(operand(index).slot); }
  u64 address(int index, int lane) const { return in(index)[lane] + operand(index).offset; }
  Thread& thread(int lane) const { return warp.threads[lane]; }
  Lanes lanes() const { return {mask, launch.reversed}; }  // in the order in which they reach memory

  Mask where(Slot slot) const {
    const u64* values = row(slot);
    Mask found = 0;
    for (int lane = 0; lane < LANES; ++lane) found |= Mask(values[lane] & 1) << lane;
    return found;
  }
  Mask predicate(int index) const { return where(operand(index).slot) ^ (operand(index).negated ? ALL : 0); }

  Datum get(Slot slot, int lane) const {
    const u64 value = row(slot)[lane];
    return {value, warp.twinned && slot < CONSTANT ? value ^ warp.twins[slot].lane[lane] : 0};
  }
  void put(Slot slot, int lane, Datum datum) const {
    warp.registers[slot].lane[lane] = datum.value;
    if (warp.twinned) warp.twins[slot].lane[lane] = datum.value ^ datum.doubt;
  }
};

inline void add_path(Warp& warp, Path path) {
  for (Path& other : warp.paths) {
    if (other.pc == path.pc && other.wait == path.wait) {
      other.mask |= path.mask, other.resting |= path.resting;
      return;
    }
  }
  warp.paths.push_back(path);
}

// Sends lanes elsewhere than to the next instruction.
inline void divert(Step& s, Path path) { s.left |= path.mask, add_path(s.warp, path); }

inline string thread_name(const Launch& launch, Who who) {
  return join({"thread ", launch.block.place_of(who & low_bits(BLOCK)).text()});
}

inline string trace_at(const Launch& launch, u32 pc) { return trace(launch.program, launch.program.code[pc].place); }

// Ends the launch. `more` follows the instruction's source lines.
[[noreturn, gnu::noinline]] inline void fail(const Step& s, int lane, Pieces what, const string& more = "") {
  const string thread = thread_name(s.launch, s.warp.who + lane), lines = trace_at(s.launch, s.pc);
  throw Fault{Status::failed, join({"block ", s.block.place.text(), ", ", thread, ": ", join(what), lines, more})};
}

// The parts of a vector operand, which must number `count`.
inline const Slot* parts(const Step& s, int index, size_t count) {
  const vector<Slot>& found = s.operand(index).parts;
  if (found.size() != count)
    fail(s, first_lane(s.mask),
         {s.op().name, " needs ", count, " registers in operand ", index + 1, ", not ", found.size()});
  return found.data();
}
