// Every access to memory goes through here. Bounds, alignment and writes to inputs are always checked, so that no
// kernel can harm the process.
#pragma once

#include "races.h"
#include "unwritten.h"

// Some bytes that an instruction may touch.
struct Bytes {
  u8* data;
  u8* doubts = nullptr;
  Cell* cells = nullptr;
  Region* region = nullptr;  // for global memory
  Block* owner = nullptr;    // for shared memory
  u64 size = 0;

  template <class T> Datum get(u64 at = 0) const {
    T value, doubt = 0;
    memcpy(&value, data + at, sizeof value);
    if (doubts) memcpy(&doubt, doubts + at, sizeof doubt);
    return {u64(value), u64(doubt)};
  }

  Datum get(u64 at, int width) const {
    return width == 1 ? get<u8>(at) : width == 2 ? get<u16>(at) : width == 4 ? get<u32>(at) : get<u64>(at);
  }
};

// How an access is made, beyond reading or writing.
struct Manner {
  Access access;
  Background* background = nullptr;  // it goes on until this is waited for
  bool async_proxy = false;
  Who agent = 0;  // the mbarrier on which it completes
};

// "_ZZ6kernelE4tile" is "tile".
inline Word plain_name(Word mangled) {
  for (size_t at = mangled.rfind('E'); at != Word::npos && at; at = mangled.rfind('E', at - 1)) {
    char* name;
    const size_t length = strtoul(mangled.data() + at + 1, &name, 10);
    if (length && name + length <= mangled.data() + mangled.size()) return {name, length};
  }
  return mangled;
}

// Where `address` lies beside the nearest of some ranges, each with a name, a start and a size.
struct Nearest {
  u64 address, size, distance = ~u64(0);
  string text = "outside every tensor and variable";

  void consider(Word name, u64 start, u64 length) {
    const bool before = address < start;
    const u64 gap = before ? start - address : address - std::min(address, start + length);
    if (gap >= distance) return;
    distance = gap;
    const string whole = join({name, ", which has ", length, " bytes"});
    text = before ? join({"from ", gap, " bytes before ", whole}) : join({"at byte ", address - start, " of ", whole});
  }
};

[[noreturn, gnu::noinline]] inline void out_of_bounds(Step& s, int lane, u64 address, u64 size, bool shared,
                                                      Access access) {
  Nearest nearest{address, size};
  if (shared) {
    for (const SharedVariable& each : s.launch.shared) nearest.consider(each.name, each.span.offset, each.span.size);
  } else {
    for (const Region& each : s.launch.regions) nearest.consider(each.name, each.start, each.size);
    if (address < 65536) nearest.text = "through a null pointer";
  }
  bool doubtful = false;
  for (const Operand& operand : s.instruction->operands)
    doubtful |= !operand.written && s.get(operand.slot, lane).doubt;
  const string cause = "\nafter a read of unwritten memory" + trace_at(s.launch, s.launch.unwritten_read);
  fail(s, lane, {"out of bounds: it ", verb(access, false), " ", size, " bytes ", nearest.text}, doubtful ? cause : "");
}

inline bool holds(u64 start, u64 length, u64 address, u64 size) {
  return size <= length && address - start <= length - size;
}

inline const SharedVariable* shared_variable(const Launch& launch, u32 offset, u64 size) {
  for (const SharedVariable& each : launch.shared)
    if (holds(each.span.offset, each.span.size, offset, size)) return &each;
  return nullptr;
}

inline Block& owner_of(Step& s, int lane, u32 address) {
  const u32 rank = address >> RANK_SHIFT;
  if (!rank) return s.block;
  if (rank > s.block.cluster->blocks.size()) out_of_bounds(s, lane, address, 1, true, Access::read);
  Block& owner = s.block.cluster->blocks[rank - 1];
  if (!owner.live_warps)
    fail(s, lane, {"it reaches into the shared memory of block ", owner.place.text(), ", which has ended"});
  return owner;
}

inline Bytes in_shared(Step& s, int lane, u32 address, u64 size, Access access) {
  Launch& launch = s.launch;
  Block& owner = owner_of(s, lane, address);
  const u32 offset = address & low_bits(RANK_SHIFT);
  if (!holds(launch.last_shared.offset, launch.last_shared.size, offset, size)) {
    const SharedVariable* variable = shared_variable(launch, offset, size);
    if (!variable) out_of_bounds(s, lane, offset, size, true, access);
    launch.last_shared = variable->span;
  }
  if (!launch.checked) return {&owner.shared[offset], nullptr, nullptr, nullptr, &owner, size};
  Cell* cells = owner.cells.get() + (offset >> launch.program.shared_grain);
  return {&owner.shared[offset], &owner.doubts[offset], cells, nullptr, &owner, size};
}

inline Bytes in_global(Step& s, int lane, u64 address, u64 size, Access access) {
  Region* region = s.launch.last_region;
  if (!region || !holds(region->start, region->size, address, size)) {
    region = nullptr;
    for (Region& each : s.launch.regions)
      if (holds(each.start, each.size, address, size)) region = &each;
    if (!region) out_of_bounds(s, lane, address, size, false, access);
    s.launch.last_region = region;
  }
  if (writes(access) && !region->writable) fail(s, lane, {"it writes to ", region->name, ", which it may only read"});
  u8* data = reinterpret_cast<u8*>(address);
  if (!region->cells.get()) return {data, nullptr, nullptr, region, nullptr, size};
  const int grain = s.launch.program.global_grain;
  Cell* cells = region->cells.get() + ((address >> grain) - (region->start >> grain));
  return {data, region->doubts.get() + (address - region->start), cells, region, nullptr, size};
}

inline Bytes in_stack(Step& s, int lane, u64 offset, u64 size, Access access) {
  if (!holds(0, s.thread(lane).stack_top, offset, size))
    fail(s, lane, {"out of bounds: it ", verb(access, false), " outside the thread's own arrays"});
  offset += u64(lane) * s.launch.program.stack_bytes;
  return {&s.warp.stacks[offset],
          s.launch.checked ? &s.warp.stack_doubts[offset] : nullptr,
          nullptr,
          nullptr,
          nullptr,
          size};
}

[[noreturn, gnu::noinline]] inline void misaligned(Step& s, int lane, const Bytes& bytes, u64 address, u64 align) {
  const Word name = bytes.region ? Word(bytes.region->name) : bytes.owner ? "shared memory" : "the thread's own memory";
  fail(s, lane,
       {"misaligned: an address in ", name, " must be a multiple of ", align, ", and is ", address % align,
        " past one"});
}

[[gnu::always_inline]] inline Bytes locate(Step& s, int lane, Space space, u64 address, u64 size, u64 align,
                                           Access access) {
  const u64 window = space == Space::global ? 0 : window_of(address);
  Bytes bytes;
  if (space == Space::shared || window == SHARED_WINDOW) {
    bytes = in_shared(s, lane, address, size, access);
  } else if (window == LOCAL_WINDOW) {
    bytes = in_stack(s, lane, address - window, size, access);
  } else if (window == PARAMETER_WINDOW) {
    if (writes(access) || !holds(window, s.launch.parameters.size(), address, size))
      fail(s, lane, {"out of bounds: it ", writes(access) ? "writes to" : "reads past", " the kernel's parameters"});
    bytes = {&s.launch.parameters[address - window], nullptr, nullptr, nullptr, nullptr, size};
  } else {
    bytes = in_global(s, lane, address, size, access);
  }
  if (address & (align - 1)) misaligned(s, lane, bytes, address, align);
  return bytes;
}

inline string name_of_byte(const Launch& launch, const Bytes& bytes, u64 index) {
  if (bytes.region)
    return join({"byte ", reinterpret_cast<u64>(bytes.data) - bytes.region->start + index, " of ", bytes.region->name});
  const u32 offset = bytes.data - bytes.owner->shared.data();
  const SharedVariable& variable = *shared_variable(launch, offset, bytes.size);
  return join({"byte ", offset - variable.span.offset + index, " of ", variable.name});
}

// Holds an access against the history of its bytes. `incoming` is what a write will put there.
[[gnu::noinline]] inline void track(Step& s, int lane, const Bytes& bytes, Manner manner,
                                    const u8* incoming = nullptr) {
  Launch& launch = s.launch;
  const int grain = bytes.owner ? launch.program.shared_grain : launch.program.global_grain;
  Record record{s.warp.who + lane,  launch.now,        s.pc, u32(manner.access), !!manner.background,
                s.op().block_scope, manner.async_proxy};
  const Touch touch{s, lane, record, bytes.owner ? s.block.cluster->started : 1, !!bytes.owner};
  const u64 width = 1 << grain, count = (bytes.size + width - 1) >> grain;
  const auto same = [](const Cell& a, const Cell& b) { return !memcmp(&a, &b, sizeof(Cell)); };
  Cell before;
  bool changed = false;
  for (u64 i = 0; i < count; ++i) {
    Cell& cell = bytes.cells[i];
    bool changes = !incoming;
    for (u64 at = i * width; !changes && at < std::min(bytes.size, (i + 1) * width); ++at)
      changes = incoming[at] != bytes.data[at];
    if (i && changes == changed && same(cell, before)) {  // neighbours mostly have one history
      cell = bytes.cells[i - 1];
      continue;
    }
    before = cell, changed = changes;
    touch.apply(cell, changes, [&] { return name_of_byte(launch, bytes, i * width); });
    if (!manner.agent) continue;
    if (manner.access == Access::write) cell.writer.who = manner.agent;
    for (Record& other : cell.others)
      if (other.pc == s.pc && other.who == record.who) other.who = manner.agent;
  }
  if (!manner.background) return;
  if (manner.background->started.size() > 1 << 20)
    fail(s, lane, {"it starts background work without end, and never waits"});
  manner.background->started.push_back({bytes.cells, u32(count), manner.background->group});
}

[[gnu::always_inline]] inline Bytes reading(Step& s, int lane, Space space, u64 address, u64 size, u64 align,
                                            Manner manner = {Access::read}) {
  const Bytes bytes = locate(s, lane, space, address, size, align, manner.access);
  if (bytes.cells) track(s, lane, bytes, manner);
  if (bytes.doubts && any_doubt(bytes.doubts, size)) note_doubtful_read(s, bytes.data, bytes.doubts, size);
  return bytes;
}

// Puts values and their doubts, if any, into bytes that were located.
inline void overwrite(Step& s, const Bytes& bytes, const void* data, const void* doubts) {
  s.launch.changes += memcmp(bytes.data, data, bytes.size) != 0;
  memmove(bytes.data, data, bytes.size);
  if (!bytes.doubts) return;
  doubts ? memmove(bytes.doubts, doubts, bytes.size) : memset(bytes.doubts, 0, bytes.size);
  if (bytes.region && doubts && any_doubt(bytes.doubts, bytes.size))
    note_doubtful_store(s, *bytes.region, reinterpret_cast<u64>(bytes.data) - bytes.region->start, bytes.size);
}

[[gnu::always_inline]] inline Bytes write(Step& s, int lane, Space space, u64 address, u64 size, u64 align,
                                          const void* data, const void* doubts, Manner manner = {Access::write}) {
  const Bytes bytes = locate(s, lane, space, address, size, align, manner.access);
  if (bytes.cells) track(s, lane, bytes, manner, static_cast<const u8*>(data));
  overwrite(s, bytes, data, doubts);
  return bytes;
}

inline void write_value(Step& s, int lane, Space space, u64 address, int width, Datum datum,
                        Manner manner = {Access::write}) {
  write(s, lane, space, address, width, width, &datum.value, &datum.doubt, manner);
}
