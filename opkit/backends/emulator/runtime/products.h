// wgmma. Each warp of the group works out its own 16 rows at once. With checks on, its tiles and its sums then count
// as busy until it waits.
#pragma once

#include "copies.h"
#include "matrices.h"

// An operand in shared memory, as a descriptor names it.
struct Tile {
  u32 start, leading, stride, swizzle;
  bool transposed;  // the depth is its outer axis

  Tile(Step& s, u64 descriptor, bool transposed) : transposed(transposed) {
    start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4,
    stride = (descriptor >> 32 & 0x3fff) << 4;
    swizzle = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;
    if (descriptor >> 49 & 7) not_emulated({"a wgmma descriptor with a base offset", trace_at(s.launch, s.pc)});
  }

  // The address of byte `inner` of line `outer`, where 8 lines lie together.
  u32 address(u32 outer, u32 inner) const {
    const bool exchanged = transposed && swizzle == 16;
    const u32 across = exchanged ? stride : leading, down = exchanged ? leading : stride;
    return swizzled(start + outer % 8 * swizzle + outer / 8 * down + inner % swizzle + inner / swizzle * across,
                    swizzle);
  }

  // Reads `count` rows from `first` into `matrices[twin][row * row_step + depth * depth_step]`.
  void read(Step& s, const Type& type, int first, int count, double* const matrices[2], int row_step,
            int depth_step) const {
    const int width = type.bytes(), pack = 16 / width, depths = s.op().k;
    const Manner manner{Access::read, &s.warp.products, true};
    for (int outer = 0; outer < (transposed ? depths : count); ++outer) {
      for (int inner = 0; inner < (transposed ? count : depths); inner += pack) {
        const u32 at = transposed ? address(outer, (first + inner) * width) : address(first + outer, inner * width);
        const Bytes bytes = reading(s, 0, Space::shared, at, 16, 16, manner);
        const int start = transposed ? inner * row_step + outer * depth_step : outer * row_step + inner * depth_step;
        with_decoder(type, [&](auto number) {
          for (int i = 0; i < pack; ++i) {
            const int place = start + i * (transposed ? row_step : depth_step);
            const Datum datum = bytes.get(i * width, width);
            matrices[0][place] = number(datum.value), matrices[1][place] = number(datum.value ^ datum.doubt);
          }
        });
      }
    }
  }
};

inline void claim_sums(Step& s, const vector<Slot>& sums, bool adds) {
  Warp& warp = s.warp;
  for (Slot slot : sums) {
    ProductState& state = warp.product_states[slot];
    if (!warp.product_fences || (adds && state.fences_before_write == warp.product_fences))
      fail(s, 0, {"a missing fence: wgmma.fence must come between writing a product's registers and starting it"});
    state = {warp.products.group + 1, s.pc, 0};
  }
}

// The operands are d, a, b and whether to add. Floats then have the signs of a and b, and 16-bit ones end with whether
// a, if it is a tile, and b are transposed.
inline void start_product(Step& s) {
  const Opcode& op = s.op();
  const bool a_is_tile = s.operand(1).parts.size() == 1, is_float = op.type(1).is_float(),
             has_order = op.type(1).bits == 16;
  const int count = 4 + 2 * is_float + (has_order ? 1 + a_is_tile : 0);
  if (s.operand_count() != count) fail(s, 0, {op.name, " needs ", count, " operands, not ", s.operand_count()});
  if (s.launch.block.count() < (s.warp.index / 4 + 1) * 4 * LANES)
    fail(s, 0, {"wgmma needs all four warps of a warpgroup"});
  const Fragment a = Fragment::operand(op.type(1), 16, op.k), d = Fragment::sums(op.type(0), 16, op.n);
  const Slot* targets = parts(s, 0, d.registers());
  const bool adds = s.in(3)[0] & 1, negated = is_float && (s32(s.in(4)[0]) < 0) != (s32(s.in(5)[0]) < 0);
  if (s.launch.checked) claim_sums(s, s.operand(0).parts, adds);

  static thread_local vector<double> memory(2 * 16 * 32 + 2 * 32 * 256 + 16 * 256);
  double *const left[] = {&memory[0], &memory[512]}, *const right[] = {&memory[1024], &memory[1024 + 8192]};
  double* const sums = &memory[1024 + 2 * 8192];
  if (a_is_tile) Tile(s, s.in(1)[0], has_order && s.in(6)[0]).read(s, a.type, s.warp.index % 4 * 16, 16, left, op.k, 1);
  Tile(s, s.in(2)[0], has_order && s.in(count - 1)[0]).read(s, op.type(2), 0, op.n, right, 1, op.n);
  for (int twin = s.warp.twinned; twin >= 0; --twin) {
    s.files[0] = twin ? s.warp.twins.get() : s.warp.registers.get();
    if (!a_is_tile) a.read(s, parts(s, 1, a.registers()), left[twin], op.k, 1);
    for (int i = 0; negated && i < 16 * op.k; ++i) left[twin][i] = -left[twin][i];
    adds ? d.read(s, targets, sums, op.n, 1) : void(std::fill_n(sums, 16 * op.n, 0.0));
    multiply_add(sums, left[twin], right[twin], 16, op.n, op.k);
    d.write(s, targets, sums);
  }
}

inline void fence_products(Step& s) { ++s.warp.product_fences; }
inline void commit_products(Step& s) { ++s.warp.products.group; }

inline void wait_for_products(Step& s) {
  Warp& warp = s.warp;
  warp.products_done = std::max(warp.products_done, first_left(warp.products, s.in(0)[0]));
  finish(s, warp.products, warp.products_done, warp.who, warp.who);
}

// Goes before every other instruction of a kernel that has wgmma. A move passes its source's state on, because the
// assembler gives both the same register.
inline void watch_sums(Step& s) {
  Warp& warp = s.warp;
  const vector<Operand>& operands = s.instruction->operands;
  if (s.op().base == "wgmma") return;
  if (s.op().base == "mov" && operands[0].parts.size() == 1 && operands[1].parts.size() == 1) {
    warp.product_states[operands[0].slot] =
        operands[1].slot < CONSTANT ? warp.product_states[operands[1].slot] : ProductState{};
    return;
  }
  for (const Operand& operand : operands) {
    for (Slot slot : operand.parts)
      if (operand.read && slot < CONSTANT && warp.product_states[slot].busy_until > warp.products_done)
        fail(s, first_lane(s.mask), {"a missing wait: it uses a sum"},
             "\nwhich wgmma is still working on" + trace_at(s.launch, warp.product_states[slot].started_at));
  }
  for (const Operand& operand : operands)
    for (Slot slot : operand.parts)
      if (operand.written) warp.product_states[slot] = {0, 0, warp.product_fences};
}

#define WGMMA "wgmma mma_async sync aligned "

inline const Form PRODUCT_FORMS[] = {
    {WGMMA "m64nNk16 f32|f16 f16 f16", "XAaaaaa?a", start_product, ONLY_90A, Effect::aligned_access},
    {WGMMA "m64nNk16 f32 bf16 bf16", "XAaaaaa?a", start_product, ONLY_90A, Effect::aligned_access},
    {WGMMA "m64nNk8 f32 tf32 tf32", "XAaaaa", start_product, ONLY_90A, Effect::aligned_access},
    {WGMMA "m64nNk32 f32|f16 e4m3|e5m2 e4m3|e5m2", "XAaaaa", start_product, ONLY_90A, Effect::aligned_access},
    {WGMMA "m64nNk32 satfinite? s32 s8|u8 s8|u8", "XAaa", start_product, ONLY_90A, Effect::aligned_access},
    {"wgmma fence sync aligned", "", fence_products, ONLY_90A, Effect::aligned_access},
    {"wgmma commit_group sync aligned", "", commit_products, ONLY_90A, Effect::aligned_access},
    {"wgmma wait_group sync aligned", "a", wait_for_products, ONLY_90A, Effect::aligned_access},
    {"setmaxnreg inc|dec sync aligned u32", "a", nothing, ONLY_90A, Effect::aligned},
};

#undef WGMMA
