// Splits PTX into words, strings and punctuation, and reads numbers.
#pragma once

#include "base.h"

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

inline bool in_word(char c) {
  return is_digit(c) || ((c | 32) >= 'a' && (c | 32) <= 'z') || c == '_' || c == '$' || c == '%' || c == '.';
}

// A word keeps its dots, as in "ld.shared::cta.u32". One that starts with a dot ends at the next, as in ".reg.b32".
inline vector<Word> tokenize(Word text) {
  vector<Word> tokens;
  const auto past = [&](Word mark, size_t from) { return std::min(text.find(mark, from), text.size()) + mark.size(); };
  for (size_t at = 0, end; at < text.size(); at = end) {
    const char first = text[at];
    end = at + 1;
    if (u8(first) <= ' ') continue;
    if (text.substr(at, 2) == "//" || text.substr(at, 2) == "/*") {
      end = past(text[at + 1] == '/' ? "\n" : "*/", at + 2);
      continue;
    }
    if (first == '"') {
      while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
      ++end;
    } else if (in_word(first)) {
      while (end < text.size()) {
        if (text.substr(end, 2) == "::") end += 2;
        else if (in_word(text[end]) && !(first == '.' && text[end] == '.')) ++end;
        else break;
      }
    }
    tokens.push_back(text.substr(at, end - at));
  }
  return tokens;
}

// A string token without its quotes and escapes.
inline string unquoted(Word token) {
  string text;
  for (size_t at = 1; at + 1 < token.size(); ++at) {
    if (token[at] != '\\') text += token[at];
    else if (is_digit(token[++at])) text += char(strtol(string(token.substr(at, 3)).c_str(), nullptr, 8)), at += 2;
    else text += token[at] == 'n' ? '\n' : token[at] == 't' ? '\t' : token[at];
  }
  return text;
}

class Cursor {
 public:
  Cursor(const vector<Word>& tokens, size_t at) : tokens_(&tokens), at_(at) {}

  size_t position() const { return at_; }
  bool ended() const { return at_ >= tokens_->size(); }
  Word peek(int ahead = 0) const { return at_ + ahead < tokens_->size() ? (*tokens_)[at_ + ahead] : " "; }
  bool at_number() const { return is_digit(peek()[0]) || peek() == "-"; }

  Word next() {
    if (ended()) invalid({"the PTX ends too early"});
    return (*tokens_)[at_++];
  }

  bool take(Word token) { return peek() == token && ++at_; }

  void expect(Word token) {
    if (!take(token)) not_emulated({"PTX with `", peek(), "` where `", token, "` was expected"});
  }

  void skip_past(Word token) {
    while (next() != token) {
    }
  }

  void skip_braces() {
    expect("{");
    for (int depth = 1; depth;) {
      const Word token = next();
      depth += (token == "{") - (token == "}");
    }
  }

  // The bits of a literal. One with a fraction becomes a float of `float_bits` bits.
  u64 number(int float_bits = 64) {
    const bool negative = take("-");
    const string token(next());
    if (!is_digit(token[0])) not_emulated({"PTX with `", token, "` where a number was expected"});
    const char mark = token[0] == '0' ? token[1] | 32 : 0;
    if (mark == 'f') return strtoull(token.c_str() + 2, nullptr, 16) ^ u64(negative) << 31;
    if (mark == 'd' || token.find('.') != string::npos) {
      double value = mark == 'd' ? from_bits<double>(strtoull(token.c_str() + 2, nullptr, 16)) : atof(token.c_str());
      if (negative) value = -value;
      return float_bits == 32 ? to_bits(float(value)) : to_bits(value);
    }
    const u64 value = mark == 'b' ? strtoull(token.c_str() + 2, nullptr, 2) : strtoull(token.c_str(), nullptr, 0);
    return negative ? -value : value;
  }

 private:
  const vector<Word>* tokens_;
  size_t at_;
};
