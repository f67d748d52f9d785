// A kernel that is ready to run: its instructions, with every name resolved.
#pragma once

#include "types.h"

struct Step;
struct Opcode;

using Handler = void (*)(Step&);
using Scalar = u64 (*)(const Opcode&, u64 a, u64 b, u64 c, u64 d);  // one lane's result

enum class Effect {
  pure,     // it reads and writes only registers
  other,    // memory or control
  members,  // the lanes of a mask, which is the last operand, do it together
  aligned,  // all 32 lanes do it together, and it touches only registers
  aligned_access,
};

enum class Space { generic, global, shared, private_ };  // the last is for locals, parameters and constants

// A name such as "add.rn.f32", taken apart.
struct Opcode {
  Word name, base;
  vector<Word> modifiers;
  vector<const Type*> types;
  int form = 0;   // its row in the tables
  Word operands;  // as in Form
  Handler run = nullptr;
  Scalar scalar = nullptr;
  Effect effect = Effect::pure;
  Space space = Space::generic;
  int rounding = FE_TONEAREST, vector_size = 1;
  int m = 0, n = 0, k = 0;  // of a matrix instruction
  int outcomes = 0;         // of a comparison
  bool ftz = false, sat = false, relu = false;
  bool strong = false, releases = false, block_scope = false;
  bool selects = false;

  const Type& type(int index = 0) const { return *types[index]; }
  bool has(Word modifier) const { return std::find(modifiers.begin(), modifiers.end(), modifier) != modifiers.end(); }
};

// The number of a register's row. Constants have rows too, which all warps share.
using Slot = u32;
constexpr Slot CONSTANT = 1u << 31, NO_SLOT = ~0u;
constexpr Slot SINK = 0, CARRY = 1, FRAME = 2, FIRST_FREE_SLOT = 3;

struct Operand {
  Slot slot = NO_SLOT;  // the first part
  bool negated = false, read = true, written = false, is_predicate = false;
  s64 offset = 0;
  vector<Slot> parts;  // several for {a, b}, a|b and [map, {x, y}]
};

struct Instruction {
  const Opcode* opcode;
  Slot guard = NO_SLOT;
  bool guard_negated = false, has_label = false;
  u32 place = 0;
  u32 call = 0;  // in Program::calls
  vector<Operand> operands;
};

// A source line, and the line that it was inlined at. Place 0 is unknown.
struct Place {
  u32 file = 0, line = 0, caller = 0;
};

struct Span {
  u32 offset, size;
};

struct Function {
  Word name;
  u64 address = 0;
  u32 entry = 0, end = 0, frame_bytes = 0, declared_bytes = 0;  // the last is without the frame's padding
  Slot first_slot = 0, end_slot = 0;
  vector<Span> parameters, results;  // in its frame
  bool built_in = false;
};

struct Call {
  u32 caller;
  vector<Span> arguments, results;  // in the caller's frame
};

// Addresses that no host memory has. In generic addresses, the top 16 bits say which memory is meant.
constexpr u64 SHARED_WINDOW = u64(0xfff1) << 48, LOCAL_WINDOW = u64(0xfff2) << 48;
constexpr u64 PARAMETER_WINDOW = u64(0xfff3) << 48, CODE_WINDOW = u64(0xfff4) << 48;
inline u64 window_of(u64 address) { return address >> 48 << 48; }

// The top byte of a shared address is 0 for the thread's own block, and else one more than a rank in the cluster.
constexpr int RANK_SHIFT = 24;

struct SharedVariable {
  Word name;
  Span span;
};

struct Dim3 {
  u32 x = 1, y = 1, z = 1;

  u64 count() const { return u64(x) * y * z; }
  u32 operator[](int axis) const { return axis == 0 ? x : axis == 1 ? y : z; }
  Dim3 place_of(u64 index) const {
    return index < x ? Dim3{u32(index), 0, 0} : Dim3{u32(index % x), u32(index / x % y), u32(index / x / y)};
  }
  string text() const { return join({"(", x, ", ", y, ", ", z, ")"}); }
};

struct Special;
struct Module;

// What coverage records of an instruction. A selection counts as skipped where its predicate is false.
constexpr u8 TAKEN = 1, SKIPPED = 2;

// The part of the GPU's own shared memory in which cooperative groups keep tiles of several warps. It starts as zeros.
constexpr Span GROUP_SCRATCH{256, 288};

struct Program {
  Module* module;
  vector<Instruction> code;
  vector<u8> coverage;
  u64 steps = 0;  // instructions that warps have run, over all launches
  vector<Place> places{1};
  vector<Row> constants;
  vector<Function> functions;  // the kernel is the first
  vector<Call> calls;
  vector<std::pair<Slot, const Special*>> specials;
  vector<Slot> lasting_slots;  // those that may be read before they are written
  Slot slots = FIRST_FREE_SLOT;
  vector<SharedVariable> shared;
  u32 static_shared_bytes = 0, dynamic_shared_start = 0, parameter_bytes = 0, stack_bytes = 0;
  u32 most_threads = 1024;
  Dim3 cluster, required_block{0, 0, 0};
  int shared_grain = 2, global_grain = 2;  // log2 of the narrowest store, which is how finely races are tracked
  bool has_wgmma = false;
};
