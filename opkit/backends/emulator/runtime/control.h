// Branches, calls, printf and assert.
#pragma once

#include "lanes.h"
#include "memory.h"

// Every loop has a branch that goes back. That is where a warp gives way to others.
inline void jump(Step& s, u32 target, Mask mask) {
  const bool back = target <= s.pc;
  divert(s, {target, mask, Wait::none, back && s.warp.polled});
  if (back) s.warp.polled = false, ++s.loops;
}

inline void branch(Step& s) { jump(s, s.in(0)[0], s.mask); }

inline void branch_by_index(Step& s) {
  const vector<Slot>& targets = s.operand(1).parts;
  for (int lane : s.lanes()) {
    const u32 index = s.in(0)[lane];
    if (index >= targets.size()) fail(s, lane, {"brx.idx has no target ", index});
    jump(s, s.row(targets[index])[0], 1u << lane);
  }
}

inline void end_lanes(Step& s, Mask mask) { s.left |= mask, s.warp.alive &= ~mask; }
inline void exit_threads(Step& s) { end_lanes(s, s.mask); }

inline void open_frame(Step& s, int lane, u32 start, const Function& function) {
  const Program& program = s.launch.program;
  s.put(FRAME, lane, {LOCAL_WINDOW + start});
  s.thread(lane).stack_top = start + function.declared_bytes;
  const u64 at = u64(lane) * program.stack_bytes + start;
  if (function.frame_bytes)
    mark_unwritten(&s.warp.stacks[at], s.launch.checked ? &s.warp.stack_doubts[at] : nullptr, function.frame_bytes);
}

inline void pass_values(Step& s, int lane, u32 from_frame, const vector<Span>& from, u32 to_frame,
                        const vector<Span>& to) {
  for (size_t i = 0; i < from.size() && i < to.size(); ++i) {
    const u32 size = std::min(from[i].size, to[i].size);
    const Bytes source = in_stack(s, lane, from_frame + from[i].offset, size, Access::read);
    overwrite(s, in_stack(s, lane, to_frame + to[i].offset, size, Access::write), source.data, source.doubts);
  }
}

inline u64 value_at(Step& s, int lane, u64 address, int width) {
  return reading(s, lane, Space::generic, address, width, width).get(0, width).value;
}

inline string text_at(Step& s, int lane, u64 address) {
  string text;
  while (const char letter = value_at(s, lane, address++, 1)) text += letter;
  return text;
}

// Each value lies at its natural alignment behind `values`.
inline string formatted(Step& s, int lane, const string& format, u64 values) {
  const auto next = [&](int width) {
    return value_at(s, lane, (values = round_up(values, width) + width) - width, width);
  };
  string text;
  for (size_t at = 0; at < format.size(); ++at) {
    const size_t end = format[at] == '%' ? format.find_first_not_of("-+ #0123456789.hlz", at + 1) : string::npos;
    if (end == string::npos) {
      text += format[at];
      continue;
    }
    const string given = format.substr(at, end - at), flags = given.substr(0, given.find_first_of("hlz"));
    const char kind = format[at = end];
    const auto is_among = [&](Word kinds) { return kinds.find(kind) != Word::npos; };
    char piece[1024] = "%";
    if (is_among("fFeEgGaA")) snprintf(piece, sizeof piece, (flags + kind).c_str(), from_bits<double>(next(8)));
    else if (kind == 's') snprintf(piece, sizeof piece, (flags + kind).c_str(), text_at(s, lane, next(8)).c_str());
    else if (kind == 'p') snprintf(piece, sizeof piece, "%s", hex(next(8)).c_str());
    else if (is_among("diouxX") && given.find_first_of("lz") != string::npos)
      snprintf(piece, sizeof piece, (flags + "ll" + kind).c_str(), static_cast<long long>(next(8)));
    else if (is_among("diouxXc")) snprintf(piece, sizeof piece, (flags + kind).c_str(), int(next(4)));
    text += piece;
  }
  return text;
}

inline bool is_built_in(Word name) { return name == "vprintf" || name == "__assertfail"; }

inline void call_built_in(Step& s, int lane, const Call& call, Word name) {
  const u64 frame = s.row(FRAME)[lane];
  const auto argument = [&](size_t index) {
    return index < call.arguments.size() ? value_at(s, lane, frame + call.arguments[index].offset, 8) : 0;
  };
  const string first = text_at(s, lane, argument(0));
  if (name == "__assertfail") fail(s, lane, {"assert(", first, ") failed"});
  fputs(formatted(s, lane, first, argument(1)).c_str(), stdout), fflush(stdout);
  for (const Span& result : call.results) write_value(s, lane, Space::generic, frame + result.offset, 4, {0});
}

inline u32 function_at(Step& s, int lane, u64 address) {
  const Program& program = s.launch.program;
  for (u32 index = 1; index < program.functions.size(); ++index)
    if (program.functions[index].address == address) return index;
  fail(s, lane, {"it calls ", hex(address), ", which is no function"});
}

inline void call_function(Step& s) {
  const Program& program = s.launch.program;
  const Call& call = program.calls[s.instruction->call];
  for (int lane : s.lanes()) {
    const u32 index = function_at(s, lane, s.in(0)[lane]);
    const Function& callee = program.functions[index];
    if (callee.built_in) {
      call_built_in(s, lane, call, callee.name);
      continue;
    }
    Thread& thread = s.thread(lane);
    const u32 outer = s.row(FRAME)[lane], inner = outer + program.functions[call.caller].frame_bytes;
    if (inner + callee.frame_bytes > program.stack_bytes || thread.calls.size() > 1000)
      fail(s, lane, {"its calls overflow the stack"});
    Activation activation{index, s.pc};
    if (std::any_of(thread.calls.begin(), thread.calls.end(),
                    [&](const Activation& each) { return each.function == index; }))
      for (Slot slot = callee.first_slot; slot < callee.end_slot; ++slot) activation.saved.push_back(s.get(slot, lane));
    thread.calls.push_back(std::move(activation));
    open_frame(s, lane, inner, callee);
    pass_values(s, lane, outer, call.arguments, inner, callee.parameters);
    jump(s, callee.entry, 1u << lane);
  }
}

inline void return_from_function(Step& s) {
  const Program& program = s.launch.program;
  if (s.pc < program.functions[0].end) return exit_threads(s);
  for (int lane : s.lanes()) {
    Thread& thread = s.thread(lane);
    const Activation& activation = thread.calls.back();
    const Function& callee = program.functions[activation.function];
    const Call& call = program.calls[program.code[activation.call_pc].call];
    const u32 inner = s.row(FRAME)[lane], outer = inner - program.functions[call.caller].frame_bytes;
    pass_values(s, lane, inner, callee.results, outer, call.results);
    for (size_t i = 0; i < activation.saved.size(); ++i) s.put(callee.first_slot + i, lane, activation.saved[i]);
    s.put(FRAME, lane, {LOCAL_WINDOW + outer});
    thread.stack_top = outer + program.functions[call.caller].declared_bytes;
    divert(s, {activation.call_pc + 1, 1u << lane});
    thread.calls.pop_back();
  }
}

inline void trap(Step& s) { fail(s, *s.lanes(), {"it called __trap()"}); }
inline void sleep_a_while(Step& s) { s.warp.polled = true; }

// The letter l stands for a label. The linker reads the operands of a call itself.
inline const Form CONTROL_FORMS[] = {
    {"bra uni?", "l", branch, 0, Effect::other},
    {"brx idx uni?", "al", branch_by_index, 0, Effect::other},
    {"call uni?", "", call_function, 0, Effect::other},
    {"ret uni?", "", return_from_function, 0, Effect::other},
    {"exit", "", exit_threads, 0, Effect::other},
    {"trap", "", trap, 0, Effect::other},
    {"nanosleep u32", "a", sleep_a_while, 0, Effect::other},
    {"griddepcontrol launch_dependents|wait", "", nothing, 90},  // launches never overlap here
};
