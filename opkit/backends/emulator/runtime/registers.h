// Gives each of a function's registers a row. PTX has a new register for nearly every value, and a row for each would
// take megabytes a warp, so values that live between two labels share rows.
#pragma once

#include "program.h"

// Until then a register's slot is this bit and its number.
constexpr Slot VIRTUAL = 1u << 30;
inline bool is_virtual(Slot slot) { return (slot & (CONSTANT | VIRTUAL)) == VIRTUAL; }

template <class Visit> void visit_registers(Instruction& instruction, Visit visit) {
  if (is_virtual(instruction.guard)) visit(instruction.guard, false);
  for (const bool written : {false, true})
    for (Operand& operand : instruction.operands)
      for (Slot& slot : operand.parts)
        if (is_virtual(slot) && written == !operand.read) visit(slot, written);
}

inline void allocate_registers(Program& program, Function& function, u32 count) {
  struct Life {
    u32 stretch = 0, last = 0;  // a stretch of code starts at each label
    bool brief = false;         // it is written before it is read, all within one stretch
    Slot slot = NO_SLOT;
  };
  vector<Life> lives(count);
  u32 stretch = 1;
  for (u32 pc = function.entry; pc < function.end; ++pc) {
    Instruction& instruction = program.code[pc];
    stretch += instruction.has_label;
    visit_registers(instruction, [&](Slot slot, bool written) {
      Life& life = lives[slot - VIRTUAL];
      if (!life.stretch) life.stretch = stretch, life.brief = written && instruction.guard == NO_SLOT;
      life.brief &= life.stretch == stretch;
      life.last = pc;
    });
  }

  function.first_slot = program.slots;
  vector<Slot> unused, ending;
  for (u32 pc = function.entry; pc < function.end; ++pc) {
    visit_registers(program.code[pc], [&](Slot& slot, bool) {
      Life& life = lives[slot - VIRTUAL];
      if (life.slot == NO_SLOT && life.brief && !unused.empty()) life.slot = unused.back(), unused.pop_back();
      if (life.slot == NO_SLOT) {
        life.slot = program.slots++;
        if (!life.brief) program.lasting_slots.push_back(life.slot);
      }
      if (life.brief && life.last == pc) ending.push_back(life.slot), life.brief = false;
      slot = life.slot;
    });
    for (Operand& operand : program.code[pc].operands) operand.slot = operand.parts[0];
    unused.insert(unused.end(), ending.begin(), ending.end());
    ending.clear();
  }
  function.end_slot = program.slots;
}
