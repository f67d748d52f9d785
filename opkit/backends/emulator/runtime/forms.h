// A row of the instruction tables, and how an opcode is matched against one.
#pragma once

#include "program.h"

using Chooser = Handler (*)(const Opcode&);

// How a form runs: one handler, a function that picks the handler for the opcode's types, or one lane's result.
struct Action {
  Handler handler = nullptr;
  Chooser chooser = nullptr;
  Scalar scalar = nullptr;

  constexpr Action(Handler handler) : handler(handler) {}
  constexpr Action(Chooser chooser) : chooser(chooser) {}
  constexpr Action(Scalar scalar) : scalar(scalar) {}
};

#define LANE(...) Scalar([](const Opcode& op, u64 a, u64 b, u64 c, u64 d) -> u64 { return __VA_ARGS__; })

constexpr int ONLY_90A = -90;

struct Form {
  // The base name, then groups of modifiers. "a|b" needs one of the two, and "a|b?" allows one. Types must come in
  // the pattern's order, and other modifiers in any. A modifier that no group takes refuses the opcode.
  Word pattern;
  // A letter for each operand: d is written, a is read, p is a predicate that may be negated, and m is an address.
  // D and A may be vectors, and X is a vector that is both read and written. Those after "?" may be left out.
  Word operands;
  Action action;
  int arch = 0;  // the least compute capability
  Effect effect = Effect::pure;
};

inline constexpr std::pair<Word, Word> ABBREVIATIONS[] = {
    {"$bits", "b16|b32|b64"},
    {"$int", "s16|s32|s64|u16|u32|u64"},
    {"$anyint", "s8|s16|s32|s64|u8|u16|u32|u64"},
    {"$stored", "b8|b16|b32|b64|s8|s16|s32|s64|u8|u16|u32|u64|f32|f64"},
    {"$half", "f16|f16x2"},
    {"$bfloat", "bf16|bf16x2"},
    {"$round", "rn|rz|rm|rp"},
    {"$whole", "rni|rzi|rmi|rpi"},
    {"$order", "eq|ne|lt|le|gt|ge"},
    {"$compare", "eq|ne|lt|le|gt|ge|equ|neu|ltu|leu|gtu|geu|num|nan"},
    {"$scope", "cta|cluster|gpu|sys"},
    {"$own", "shared|shared::cta"},
    {"$shared", "shared|shared::cta|shared::cluster"},
    {"$evict", "L1::evict_normal|L1::evict_unchanged|L1::evict_first|L1::evict_last|L1::no_allocate"},
    {"$prefetch", "L2::64B|L2::128B|L2::256B"},
    {"$rank", "1d|2d|3d|4d|5d"},
};

// The words that a group allows, with abbreviations written out.
inline vector<Word> choices_of(Word group) {
  vector<Word> choices;
  for (Word word : split(group.substr(0, group.find('?')), '|')) {
    for (const auto& [name, meaning] : ABBREVIATIONS)
      if (word == name) word = meaning;
    for (Word choice : split(word, '|')) choices.push_back(choice);
  }
  return choices;
}

// "m64nNk16" stands for every N that wgmma has.
inline bool allows(Word choice, Word modifier, const Opcode& op) {
  if (choice.substr(0, 5) != "m64nN") return choice == modifier;
  return op.n % 8 == 0 && op.n > 0 && op.n <= 256 && modifier == join({"m64n", op.n, choice.substr(5)});
}

inline bool matches(const Form& form, const Opcode& op) {
  if (form.pattern.substr(0, form.pattern.find(' ')) != op.base) return false;
  const vector<Word> groups = split(form.pattern, ' ');
  vector<Word> left = op.modifiers;
  size_t types = 0;
  for (size_t i = 1; i < groups.size(); ++i) {
    const vector<Word> choices = choices_of(groups[i]);
    const auto allowed = [&](Word word) {
      return std::any_of(choices.begin(), choices.end(), [&](Word choice) { return allows(choice, word, op); });
    };
    bool found;
    if (find_type(choices[0])) {
      types += found = types < op.types.size() && allowed(op.type(types).name);
    } else {
      const auto modifier = std::find_if(left.begin(), left.end(), allowed);
      if ((found = modifier != left.end())) left.erase(modifier);
    }
    if (!found && groups[i].back() != '?') return false;
  }
  return left.empty() && types == op.types.size();
}

// Takes a name apart, and notes what the modifiers that many instructions share mean.
inline Opcode parse_opcode(Word name) {
  Opcode op;
  const vector<Word> words = split(name, '.');
  op.name = name, op.base = words[0];
  for (size_t i = 1; i < words.size(); ++i) {
    if (const Type* type = find_type(words[i])) op.types.push_back(type);
    else op.modifiers.push_back(words[i]);
  }
  for (Word word : op.modifiers) {
    if (word == "global") op.space = Space::global;
    if (word.substr(0, 6) == "shared") op.space = Space::shared;
    if (word == "local" || word == "const" || word.substr(0, 5) == "param") op.space = Space::private_;
    if (word == "v2" || word == "v4" || word == "v8") op.vector_size = word[1] - '0';
    if (word.size() > 3 && word[0] == 'm') sscanf(string(word).c_str(), "m%4dn%4dk%4d", &op.m, &op.n, &op.k);
  }
  op.rounding = op.has("rz") ? FE_TOWARDZERO : op.has("rm") ? FE_DOWNWARD : op.has("rp") ? FE_UPWARD : FE_TONEAREST;
  op.ftz = op.has("ftz"), op.sat = op.has("sat"), op.relu = op.has("relu");
  op.releases = op.has("release") || op.has("acq_rel");
  op.strong = op.releases || op.has("volatile") || op.has("relaxed") || op.has("acquire");
  op.block_scope = op.has("cta");
  op.selects = op.base == "selp";
  return op;
}
