// All the instruction tables. An opcode that fits no row is refused.
#pragma once

#include "barriers.h"
#include "collectives.h"
#include "control.h"
#include "conversions.h"
#include "products.h"
#include "selections.h"

inline const vector<const Form*>& all_forms() {
  static const vector<const Form*> forms = [] {
    vector<const Form*> all;
    const auto add = [&](const auto& table) {
      for (const Form& form : table) all.push_back(&form);
    };
    add(INTEGER_FORMS), add(FLOAT_FORMS), add(SELECTION_FORMS), add(CONVERSION_FORMS), add(ACCESS_FORMS);
    add(COLLECTIVE_FORMS), add(BARRIER_FORMS), add(MBARRIER_FORMS), add(COPY_FORMS), add(MATRIX_FORMS);
    add(PRODUCT_FORMS), add(CONTROL_FORMS);
    return all;
  }();
  return forms;
}

inline Opcode decode_opcode(Word name, const Module& module) {
  Opcode op = parse_opcode(name);
  const auto& forms = all_forms();
  const auto found = std::find_if(forms.begin(), forms.end(), [&](const Form* form) { return matches(*form, op); });
  if (found == forms.end()) not_emulated({"the instruction ", name});
  const Form& form = **found;
  if (form.arch == ONLY_90A ? module.arch != 90 || !module.arch_specific : module.arch < form.arch)
    invalid({name, " needs compute_", std::abs(form.arch), form.arch == ONLY_90A ? "a" : " or later",
             ", but it is built for compute_", module.arch});
  op.form = found - forms.begin();
  op.operands = form.operands, op.effect = form.effect, op.scalar = form.action.scalar;
  op.outcomes = outcomes_of(op);
  op.run = form.action.chooser ? form.action.chooser(op) : op.scalar ? each_lane : form.action.handler;
  return op;
}
