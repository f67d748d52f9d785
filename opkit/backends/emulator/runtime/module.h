// The top level of a PTX file: its variables, source files and functions. The linker reads the functions' bodies.
#pragma once

#include "program.h"
#include "tokens.h"

// What follows a state space, as in ".align 16 .b8 tile[4096]".
struct Declared {
  Word name;
  const Type* type = nullptr;
  u64 align = 0, size = 0;
  bool unsized = false;
};

inline Declared read_declared(Cursor& in) {
  Declared declared;
  u64 count = 1;
  bool of_pointee = false;
  while (in.peek()[0] == '.') {
    const Word word = in.next().substr(1);
    if (word == "align") {
      const u64 align = in.number();
      if (align > 1 << 20 || align & (align - 1)) invalid({"an alignment is no power of 2 up to 2^20: ", align});
      if (!of_pointee) declared.align = align;
    } else if (word == "attribute") in.skip_past(")");
    else if (word == "ptr") of_pointee = true;
    else if (word == "v2" || word == "v4") count = word[1] - '0';
    else if (const Type* type = find_type(word)) declared.type = type;
    else if (!of_pointee) not_emulated({"a variable declared .", word});
  }
  if (!declared.type) invalid({"the variable ", in.peek(), " has no type"});
  declared.name = in.next();
  declared.size = count * declared.type->bytes();
  declared.align = std::max<u64>({declared.align, declared.size, 1});
  while (in.take("[")) {
    declared.unsized = in.peek() == "]";
    declared.size *= declared.unsized ? 0 : in.number();
    in.expect("]");
  }
  return declared;
}

struct Variable : Declared {
  Word space;
  bool in_use = false;     // a kernel or an initializer names it
  size_t initializer = 0;  // the position of its first token
  std::unique_ptr<u8, void (*)(void*)> memory{nullptr, free};

  u64 address() const { return reinterpret_cast<u64>(memory.get()); }
};

struct Definition {
  Word name;
  u32 index;
  vector<Declared> parameters, results;
  size_t directives = 0, body = 0;  // positions of tokens. One that is only declared has no body.
};

struct Module {
  string text;
  vector<Word> tokens;
  int arch = 0;
  bool arch_specific = false;  // as sm_90a is
  std::unordered_map<u32, string> files;
  std::unordered_map<Word, Variable> variables;
  std::unordered_map<Word, Definition> definitions;
  vector<Word> pointed_to;  // functions that an initializer names
  std::unordered_map<Word, Opcode> opcodes;
  std::deque<Program> programs;

  explicit Module(string ptx) : text(std::move(ptx)), tokens(tokenize(text)) {
    for (Cursor in(tokens, 0); !in.ended();) read_directive(in);
    for (auto& [name, variable] : variables)
      if (variable.initializer) initialize(variable);
  }

 private:
  void read_directive(Cursor& in) {
    const Word word = in.next();
    if (word == ".visible" || word == ".extern" || word == ".weak" || word == ".common") return;
    if (word == ".version" || word == ".address_size") in.next();
    else if (word == ".target") read_target(in);
    else if (word == ".file") read_file(in);
    else if (word == ".section") in.next(), in.skip_braces();
    else if (word == ".pragma") in.skip_past(";");
    else if (word == ".entry" || word == ".func") read_function(in);
    else if (word == ".global" || word == ".const" || word == ".shared") read_variable(in, word);
    else not_emulated({"the directive ", word});
  }

  void read_target(Cursor& in) {
    const string name(in.next());
    arch = atoi(name.c_str() + name.find('_') + 1), arch_specific = name.back() == 'a';
    while (in.take(",")) in.next();
  }

  void read_file(Cursor& in) {
    const u32 number = in.number();
    files[number] = unquoted(in.next());
    while (in.take(",")) in.next();
  }

  static vector<Declared> read_parameters(Cursor& in) {
    vector<Declared> parameters;
    if (!in.take("(")) return parameters;
    for (; !in.take(")"); in.take(",")) {
      in.expect(".param");
      parameters.push_back(read_declared(in));
    }
    return parameters;
  }

  void read_function(Cursor& in) {
    Definition read;
    read.results = read_parameters(in);
    read.name = in.next();
    read.parameters = read_parameters(in);
    read.directives = in.position();
    while (in.peek() != "{" && !in.take(";"))
      if (in.next() == ".pragma") in.skip_past(";");
    if (in.peek() == "{") read.body = in.position(), in.skip_braces();
    const auto known = definitions.find(read.name);
    read.index = known == definitions.end() ? definitions.size() : known->second.index;
    if (read.body || known == definitions.end()) definitions[read.name] = read;
  }

  void read_variable(Cursor& in, Word space) {
    const Declared declared = read_declared(in);
    Variable& variable = variables[declared.name];
    static_cast<Declared&>(variable) = declared;
    variable.space = space;
    if (in.take("=")) variable.initializer = in.position();
    in.skip_past(";");
    if (space == ".shared") return;
    const u64 align = std::max<u64>(variable.align, 16), size = round_up(variable.size + 1, align);
    variable.memory.reset(static_cast<u8*>(aligned_alloc(align, size)));
    if (!variable.memory) throw std::bad_alloc();
    memset(variable.memory.get(), 0, size);
  }

  void initialize(Variable& variable) {
    const u64 width = variable.type->bytes();
    u64 at = 0;
    for (Cursor in(tokens, variable.initializer); !in.take(";");) {
      if (in.take("{") || in.take("}") || in.take(",")) continue;
      const u64 value = read_value(in, variable.type->bits);
      if (at + width > variable.size) not_emulated({"an initializer that is longer than ", variable.name});
      memcpy(variable.memory.get() + at, &value, width);
      at += width;
    }
  }

  // A number, an address, or one byte of an address, as in 0xff00(generic(table) + 8).
  u64 read_value(Cursor& in, int bits) {
    if (in.at_number()) {
      const u64 number = in.number(bits);
      if (!in.take("(")) return number;
      const u64 whole = read_value(in, 64);
      in.expect(")");
      return number ? (whole & number) >> __builtin_ctzll(number) : 0;
    }
    const bool wrapped = in.take("generic") && in.take("(");
    const Word name = in.next();
    if (wrapped) in.expect(")");
    const u64 offset = in.take("+") ? in.number() : 0;
    if (variables.count(name)) return variables[name].in_use = true, variables[name].address() + offset;
    if (!definitions.count(name)) invalid({"an initializer names ", name, ", which is not defined"});
    pointed_to.push_back(name);
    return CODE_WINDOW + definitions[name].index;
  }
};

// The source lines of a place, from the innermost call outwards.
inline vector<string> lines_of(const Program& program, u32 place) {
  vector<string> lines;
  for (; place; place = program.places[place].caller) {
    const Place& at = program.places[place];
    const auto file = program.module->files.find(at.file);
    if (!at.line || file == program.module->files.end()) continue;
    const string line = join({file->second, ":", at.line});
    if (lines.empty() || lines.back() != line) lines.push_back(line);
  }
  return lines;
}

// The same for a message. A long chain keeps its ends, since the author's own lines are there.
inline string trace(const Program& program, u32 place) {
  const vector<string> lines = lines_of(program, place);
  string text;
  for (size_t i = 0; i < lines.size(); ++i)
    if (i < 3 || i + 2 >= lines.size()) text += join({i ? "\n    from " : "\n  at ", lines[i]});
  return text;
}
