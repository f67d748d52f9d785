// Turns a kernel, and the functions that it reaches, into a Program. What cannot run is refused here, with its line.
#pragma once

#include "instructions.h"
#include "module.h"
#include "registers.h"
#include "specials.h"

class Linker {
 public:
  Linker(Module& module, Program& program) : module_(module), program_(program), in_(module.tokens, 0) {}

  void link(Word kernel) {
    if (!module_.definitions.count(kernel)) invalid({"there is no kernel named ", kernel});
    program_.module = &module_;
    try {
      function_index(kernel);
      read_directives(module_.definitions[kernel]);
      for (current_ = 0; current_ < program_.functions.size(); ++current_) read_function();
    } catch (Fault& fault) {
      fault.message += trace(program_, place_);
      throw;
    }
    program_.dynamic_shared_start = round_up(shared_end_, dynamic_align_);
    if (dynamic_start_ != NO_SLOT) set_constant(dynamic_start_, program_.dynamic_shared_start);
    for (const Function& function : program_.functions) program_.stack_bytes += function.frame_bytes;
    if (!program_.calls.empty()) program_.stack_bytes += RECURSION_BYTES;
    program_.coverage.resize(program_.code.size());
  }

 private:
  static constexpr u32 RESERVED_SHARED = 1024;  // as on a GPU, so that a null pointer is no shared address
  static constexpr u32 SHARED_GAP = 128;        // between variables, so that an overrun hits none
  static constexpr u32 RECURSION_BYTES = 4096;

  struct Symbol {
    Slot slot;
    u32 offset = 0, size = 0;
    bool is_predicate = false;
  };
  struct Scope {
    int parent;
    u32 frame_start;
    std::unordered_map<Word, Symbol> symbols;
    std::unordered_map<Word, Symbol> ranges;       // "%r" with the size 9, for %r<9>
    std::unordered_map<Word, vector<Word>> lists;  // .branchtargets
    std::unordered_map<Word, u32> labels;
  };
  struct Jump {
    u32 pc;
    int scope;
    Word label;
  };

  Module& module_;
  Program& program_;
  Cursor in_;
  std::unordered_map<u64, Slot> constants_;
  std::unordered_map<Word, Symbol> globals_;
  std::unordered_map<u64, u32> place_at_;  // the latest place at each file, line and column
  u32 place_ = 0, shared_end_ = RESERVED_SHARED, dynamic_align_ = 16;
  Slot dynamic_start_ = NO_SLOT;
  // Of the function that is being read:
  u32 current_ = 0, registers_ = 0, frame_end_ = 0;
  vector<Scope> scopes_;
  vector<Jump> jumps_;
  int scope_ = -1;
  bool labelled_ = false;

  Function& function() { return program_.functions[current_]; }

  u32 function_index(Word name) {
    for (u32 i = 0; i < program_.functions.size(); ++i)
      if (program_.functions[i].name == name) return i;
    const bool built_in = !module_.definitions[name].body;
    if (built_in && !is_built_in(name)) not_emulated({"the function ", name});
    program_.functions.push_back({name, CODE_WINDOW + module_.definitions[name].index});
    program_.functions.back().built_in = built_in;
    return program_.functions.size() - 1;
  }

  void set_constant(Slot slot, u64 value) { std::fill_n(program_.constants[slot - CONSTANT].lane, LANES, value); }

  Slot new_constant() { return program_.constants.emplace_back(), CONSTANT + program_.constants.size() - 1; }

  Slot constant(u64 value) {
    const auto [entry, is_new] = constants_.try_emplace(value);
    if (is_new) set_constant(entry->second = new_constant(), value);
    return entry->second;
  }

  Dim3 read_dim3() {
    Dim3 sizes{u32(in_.number())};
    if (in_.take(",")) sizes.y = in_.number();
    if (in_.take(",")) sizes.z = in_.number();
    if (!sizes.count()) invalid({"a kernel's attribute has the size 0"});
    return sizes;
  }

  void read_directives(const Definition& kernel) {
    for (in_ = {module_.tokens, kernel.directives}; in_.peek() != "{";) {
      const Word word = in_.next();
      if (word == ".maxntid") program_.most_threads = read_dim3().count();
      else if (word == ".reqntid") program_.required_block = read_dim3();
      else if (word == ".reqnctapercluster") program_.cluster = read_dim3();
      else if (word == ".minnctapersm" || word == ".maxnreg" || word == ".maxclusterrank") in_.number();
      else if (word == ".pragma") in_.skip_past(";");
      else if (word != ".explicitcluster") not_emulated({"the directive ", word});
    }
  }

  Span in_frame(const Declared& declared) {
    if (declared.size > 512 * 1024) invalid({"a thread has more than 512 KiB of local memory"});
    const Span span{u32(round_up(frame_end_, declared.align)), u32(declared.size)};
    frame_end_ = span.offset + span.size;
    function().declared_bytes = std::max<u32>(function().declared_bytes, round_up(frame_end_, declared.align));
    function().frame_bytes = round_up(function().declared_bytes, 64);
    scopes_[scope_].symbols[declared.name] = {FRAME, span.offset, span.size};
    return span;
  }

  Symbol in_shared(const Declared& declared) {
    if (declared.unsized) {
      dynamic_align_ = std::max<u64>(dynamic_align_, declared.align);
      if (dynamic_start_ == NO_SLOT) dynamic_start_ = new_constant();
      return {dynamic_start_};
    }
    if (program_.static_shared_bytes + declared.size > 48 * 1024)
      invalid({"its __shared__ variables take more than 48 KiB; use dynamic shared memory"});
    const u32 start = round_up(shared_end_, std::max<u64>(declared.align, 16));
    program_.shared.push_back({declared.name, {start, u32(declared.size)}});
    program_.static_shared_bytes += declared.size;
    shared_end_ = start + declared.size + SHARED_GAP;
    return {constant(start)};
  }

  void read_function() {
    const Definition& definition = module_.definitions[function().name];
    if (function().built_in) return;
    scopes_.assign(1, {-1, 0}), jumps_.clear();
    scope_ = registers_ = frame_end_ = 0;
    for (const Declared& result : definition.results) function().results.push_back(in_frame(result));
    for (const Declared& parameter : definition.parameters) {
      if (current_) {
        function().parameters.push_back(in_frame(parameter));
      } else {
        const u32 offset = round_up(program_.parameter_bytes, parameter.align);
        scopes_[0].symbols[parameter.name] = {constant(PARAMETER_WINDOW + offset)};
        program_.parameter_bytes = offset + parameter.size;
      }
    }
    function().entry = program_.code.size();
    in_ = {module_.tokens, definition.body};
    do read_statement();
    while (scope_ > 0);
    emit({&opcode("ret")});  // a label may be the last thing in a function
    function().end = program_.code.size();
    for (const Jump& jump : jumps_) resolve(jump);
    allocate_registers(program_, function(), registers_);
  }

  void read_statement() {
    if (in_.take("{")) {
      scopes_.push_back({scope_, frame_end_});
      scope_ = scopes_.size() - 1;
    } else if (in_.take("}")) {
      frame_end_ = scopes_[scope_].frame_start;
      scope_ = scopes_[scope_].parent;
    } else if (in_.take(".loc")) read_place();
    else if (in_.take(".pragma")) in_.skip_past(";");
    else if (in_.take(".reg")) read_registers();
    else if (in_.take(".local") || in_.take(".param")) in_frame(read_declared(in_)), in_.expect(";");
    else if (in_.take(".shared")) {
      const Declared declared = read_declared(in_);
      scopes_[scope_].symbols[declared.name] = in_shared(declared);
    } else if (in_.peek(1) == ":") read_label();
    else if (!in_.take(";")) read_instruction();
  }

  void read_place() {
    const auto read_key = [&] {
      const u64 file = in_.number(), line = in_.number(), column = in_.number();
      return file << 48 | line << 16 | (column & 0xffff);
    };
    const auto add = [&](u64 key, u32 caller) {
      program_.places.push_back({u32(key >> 48), u32(key >> 16), caller});
      return place_at_[key] = program_.places.size() - 1;
    };
    const u64 key = read_key();
    u32 caller = 0;
    if (in_.take(",")) {
      in_.skip_past("inlined_at");
      const u64 outer = read_key();
      caller = place_at_.count(outer) ? place_at_[outer] : add(outer, 0);
    }
    if (u32(key >> 16) || caller) place_ = add(key, caller);  // line 0 marks code that the compiler has merged
  }

  void read_registers() {
    const Word type = in_.next();
    if (!find_type(type.substr(1))) not_emulated({"a register declared ", type});
    do {
      const Word name = in_.next();
      if (in_.take("<"))
        scopes_[scope_].ranges[name] = {NO_SLOT, 0, u32(in_.number()), type == ".pred"}, in_.expect(">");
      else scopes_[scope_].symbols[name] = {VIRTUAL + registers_++, 0, 0, type == ".pred"};
    } while (in_.take(","));
    in_.expect(";");
  }

  void read_label() {
    const Word name = in_.next();
    in_.expect(":");
    if (in_.take(".callprototype")) {
      in_.skip_past(";");
    } else if (in_.take(".branchtargets")) {
      do scopes_[scope_].lists[name].push_back(in_.next());
      while (in_.take(","));
    } else {
      if (!scopes_[scope_].labels.emplace(name, program_.code.size()).second)
        invalid({"the label ", name, " is defined twice; put inline PTX that has labels in braces"});
      labelled_ = true;
    }
  }

  void resolve(const Jump& jump) {
    Instruction& instruction = program_.code[jump.pc];
    for (int at = jump.scope; at >= 0; at = scopes_[at].parent) {
      Scope& scope = scopes_[at];
      if (scope.labels.count(jump.label))
        return instruction.operands.back().parts.push_back(constant(scope.labels[jump.label]));
      if (scope.lists.count(jump.label)) {
        for (Word label : scope.lists[jump.label]) resolve({jump.pc, jump.scope, label});
        return;
      }
    }
    place_ = instruction.place;
    invalid({"the label ", jump.label, " is not defined"});
  }

  Symbol look_up(Word name) {
    const Word prefix = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (int at = scope_; at >= 0; at = scopes_[at].parent) {
      Scope& scope = scopes_[at];
      if (const auto found = scope.symbols.find(name); found != scope.symbols.end()) return found->second;
      const auto range = scope.ranges.find(prefix);
      if (range != scope.ranges.end() && strtoull(name.data() + prefix.size(), nullptr, 10) < range->second.size)
        return scope.symbols[name] = {VIRTUAL + registers_++, 0, 0, range->second.is_predicate};
    }
    if (!globals_.count(name)) globals_.emplace(name, global(name));
    return globals_[name];
  }

  Symbol global(Word name) {
    if (name == "_") return {SINK};
    if (name == "WARP_SZ") return {constant(LANES)};
    if (name == "%reserved_smem_offset_1") {
      program_.shared.push_back({"the scratch memory of cooperative groups", GROUP_SCRATCH});
      return {constant(GROUP_SCRATCH.offset)};
    }
    if (const Special* special = find_special(name)) {
      program_.specials.push_back({program_.slots, special});
      return {program_.slots++};
    }
    if (module_.definitions.count(name)) return {constant(program_.functions[function_index(name)].address)};
    if (!module_.variables.count(name)) {
      if (name[0] == '%' || !in_word(name[0])) not_emulated({"the operand ", name});
      invalid({name, " is not defined"});
    }
    Variable& variable = module_.variables[name];
    variable.in_use = true;
    return variable.space == ".shared" ? in_shared(variable) : Symbol{constant(variable.address())};
  }

  const Opcode& opcode(Word name) {
    if (!module_.opcodes.count(name)) module_.opcodes.emplace(name, decode_opcode(name, module_));
    return module_.opcodes[name];
  }

  void read_part(Operand& operand, int float_bits) {
    if (in_.at_number()) return operand.parts.push_back(constant(in_.number(float_bits)));
    const Symbol symbol = look_up(in_.next());
    operand.parts.push_back(symbol.slot);
    operand.offset += symbol.offset, operand.is_predicate = symbol.is_predicate;
    if (in_.take("+") || in_.peek() == "-") operand.offset += in_.number();
  }

  Operand read_operand(const Opcode& op, char letter) {
    Operand operand;
    const int float_bits = op.types.empty() ? 64 : op.types.back()->bits;
    const auto read_vector = [&] {
      do read_part(operand, float_bits);
      while (in_.take(","));
      in_.expect("}");
    };
    operand.negated = letter == 'p' && in_.take("!");
    if (letter == 'm') {
      in_.expect("[");
      read_part(operand, 64);
      if (in_.take(",")) in_.expect("{"), read_vector();
      in_.expect("]");
    } else if (in_.take("{")) {
      read_vector();
    } else {
      do read_part(operand, float_bits);
      while (in_.take("|"));
    }
    operand.written = letter == 'd' || letter == 'D' || letter == 'X';
    operand.read = !operand.written || letter == 'X';
    if (operand.parts.size() > 1 && Word("dap").find(letter) != Word::npos) not_emulated({op.name, " with a vector"});
    if (operand.offset && letter != 'm' && op.base != "mov" && op.base != "cvta")
      not_emulated({op.name, " with an offset"});
    for (Slot slot : operand.parts)
      if (operand.written && slot != SINK && !is_virtual(slot)) invalid({op.name, " must write to a register"});
    return operand;
  }

  void read_operands(Instruction& instruction) {
    const Opcode& op = *instruction.opcode;
    bool optional = false;
    for (const char letter : op.operands) {
      optional |= letter == '?';
      if (letter == '?' || (optional && in_.peek() == ";")) continue;
      if (in_.peek() == ";") invalid({op.name, " has too few operands"});
      if (!instruction.operands.empty()) in_.expect(",");
      if (letter == 'l') {  // a label, which may come later
        jumps_.push_back({u32(program_.code.size()), scope_, in_.next()});
        instruction.operands.emplace_back();
      } else {
        instruction.operands.push_back(read_operand(op, letter));
      }
    }
    if (in_.peek() == ",") not_emulated({op.name, " with more than ", instruction.operands.size(), " operands"});
  }

  vector<Span> read_call_list() {
    vector<Span> spans;
    for (; !in_.take(")"); in_.take(",")) {
      const Symbol symbol = look_up(in_.next());
      if (symbol.slot != FRAME) not_emulated({"a call that passes registers"});
      spans.push_back({symbol.offset, symbol.size});
    }
    return spans;
  }

  void read_call(Instruction& instruction) {
    Call call{current_};
    if (in_.take("(")) call.results = read_call_list(), in_.expect(",");
    instruction.operands.push_back(read_operand(*instruction.opcode, 'a'));
    if (in_.take(",") && in_.take("(")) call.arguments = read_call_list();
    while (in_.peek() != ";") in_.next();  // the prototype of a call through a pointer
    if (is_virtual(instruction.operands[0].parts[0]))
      for (Word name : module_.pointed_to)
        if (module_.definitions[name].body) function_index(name);
    instruction.call = program_.calls.size();
    program_.calls.push_back(call);
  }

  void read_instruction() {
    Instruction instruction;
    if (in_.take("@")) {
      instruction.guard_negated = in_.take("!");
      instruction.guard = look_up(in_.next()).slot;
    }
    const Opcode& op = *(instruction.opcode = &opcode(in_.next()));
    op.base == "call" ? read_call(instruction) : read_operands(instruction);
    in_.expect(";");
    note_stores(op);
    program_.has_wgmma |= op.base == "wgmma";
    emit(std::move(instruction));
  }

  void emit(Instruction instruction) {
    instruction.place = place_, instruction.has_label = labelled_;
    labelled_ = false;
    program_.code.push_back(std::move(instruction));
  }

  void note_stores(const Opcode& op) {
    if (op.base == "cp" && op.has("tensor") && op.has("bulk_group")) program_.global_grain = 0;
    if (op.base != "st" && op.base != "atom" && op.base != "red" && !op.has("store")) return;
    const int grain = __builtin_ctz(op.type().bytes() * op.vector_size);
    if (op.space == Space::generic || op.space == Space::shared)
      program_.shared_grain = std::min(program_.shared_grain, grain);
    if (op.space == Space::generic || op.space == Space::global)
      program_.global_grain = std::min(program_.global_grain, grain);
  }
};
