// How a block of the Hopper kernels divides its work, and the warpgroup that loads for the others.
// A block takes one job after another. In a job, each working warpgroup holds 64 tokens of each of its `rows` rows,
// and the other side's tokens stream past in stages of 32.
#pragma once

#include <opkit/attention/problem.cuh>
#include <opkit/bulk_copy.cuh>
#include <opkit/warp_roles.cuh>
#include <opkit/wgmma.cuh>

namespace opkit::attention::hopper {

constexpr int width = variant::width, rows = variant::rows, stages = variant::stages;
constexpr int token_groups = variant::token_groups, groups = token_groups * variant::row_groups;
constexpr int job_tokens = 64 * token_groups, job_rows = rows * variant::row_groups, threads = 128 * (groups + 1);
constexpr int panel = width < 64 ? width : 64, panels = width / panel;  // a tile's row is at most 128 bytes
constexpr int token_values = 3;  // floats for each query that key_gradients streams: see `QueryValues`

// Where a value for one of 32 tokens goes, so that the eight that a lane needs lie side by side.
OPKIT_INLINE unsigned lane_order(unsigned token) { return token / 2 % 4 * 8 + token / 8 * 2 + token % 2; }

struct Work {
  const TensorMap *held[2], *streamed[2], *bias;
  int jobs;
};

// Held is the number of tensors that are held. Keys are streamed unless they are held.
template <int Held, bool HoldsKeys> struct Shared {
  static constexpr int held_count = Held;
  static constexpr bool holds_keys = HoldsKeys;

  T held[variant::held_buffers][groups][Held][panels][rows][64 * panel];
  struct Stage {
    T tiles[2][panels][job_rows][step * panel];
    union {
      Real packed_bias[job_tokens / 16][step / 8 * piece];
      T stored_bias[job_tokens / step][step * step];  // in squares, with queries for rows
    };
  } stage[stages];
  T ones[16 * panel];
  // For streamed queries, their `token_values`. For keys, their biases, or the mask as bits.
  alignas(16) Real values[stages][job_rows][HoldsKeys ? token_values * step : step];
  Ring<stages> ring;
  Ring<variant::held_buffers> held_rings[groups];

  OPKIT_INLINE static Shared& get() {
    static_assert(sizeof(Shared) <= variant::shared_bytes);
    return *dynamic_shared<Shared>();
  }
  OPKIT_INLINE static int held_tokens(const Arguments& p) { return HoldsKeys ? p.keys : p.queries; }
  OPKIT_INLINE static int streamed_tokens(const Arguments& p) { return HoldsKeys ? p.queries : p.keys; }
};

// The first row and held token of a job, or of one warpgroup's part in it.
struct Job {
  Slice start;
  int token;

  OPKIT_INLINE Job of_group(int group) const {
    return {{start.batch, start.row + group / token_groups * rows, start.head}, token + group % token_groups * 64};
  }

  // A row past the end stands for the last one. Its tiles are zeros.
  OPKIT_INLINE Slice slice(const Arguments& p, int r) const {
    return {start.batch, min(start.row + r, p.rows - 1), start.head};
  }

  template <class Panel>
  OPKIT_INLINE void load(Panel (&tiles)[panels], const TensorMap& map, MBarrier& barrier, int first) const {
#pragma unroll
    for (int i = 0; i < panels; ++i)
      load_box(tiles[i], map, barrier, start.batch, start.row, start.head, first, i * panel);
  }
};

// Jobs count through the held tokens, the rows, the heads and the batch. Neighbours then stream the same tokens or the
// same bias, so both come from L2. The count is kept as four digits, since divisions would delay each job's start.
template <class S, class Visit> OPKIT_INLINE void each_job(const Arguments& p, const Work& work, Visit visit) {
  const unsigned limits[3] = {unsigned(ceil_div(S::held_tokens(p), job_tokens)), unsigned(ceil_div(p.rows, job_rows)),
                              unsigned(p.heads)};
  unsigned digits[4] = {blockIdx.x}, steps[4] = {gridDim.x};
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    digits[i + 1] = digits[i] / limits[i], digits[i] %= limits[i];
    steps[i + 1] = steps[i] / limits[i], steps[i] %= limits[i];
  }
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < work.jobs; index += gridDim.x) {
    visit(Job{{int(digits[3]), int(digits[1] * job_rows), int(digits[2])}, int(digits[0] * job_tokens)});
    digits[3] += steps[3];
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      digits[i] += steps[i];
      if (digits[i] >= limits[i]) digits[i] -= limits[i], ++digits[i + 1];
    }
  }
}

// Otherwise the bias of tiles has q's dtype, and is read as it is stored.
template <class P> OPKIT_INLINE bool has_packed_bias(const P& p) {
  return p.kind(0) == tiles ? bool(p.bias_1) : bool(p.bias_2);
}

// One warp. Each lane copies a part of the bias, and the streamed values of one row.
template <class S, class P> OPKIT_INLINE void load_stages(const P& p, const Work& work) {
  S& shared = S::get();
  const int lane = lane_index(), streamed = S::streamed_tokens(p);
  const bool is_packed = has_packed_bias(p);
  const unsigned bytes = sizeof shared.stage[0].tiles + S::holds_keys * sizeof shared.values[0] +
                         (is_packed ? sizeof shared.stage[0].packed_bias : sizeof shared.stage[0].stored_bias);
  unsigned turn = 0;
  each_job<S>(p, work, [&](const Job& job) {
    const int group = min(job.token / 16 + lane, (S::held_tokens(p) - 1) / 16), held = job.token + step * lane;
    const Real* const packed = (p.kind(0) == tiles ? job.start.in(p.bias_1) : job.start.in(p.bias_2)) +
                               int64(group) * packed_row(streamed);
    const Real* const values = job.slice(p, lane).in(p.streamed_values);
#pragma unroll 1
    for (int token = 0; token < streamed; token += step, ++turn) {
      const unsigned at = shared.ring.stage(turn);
      auto& stage = shared.stage[at];
      MBarrier& full = shared.ring.full[at];
      if (elected()) {
        shared.ring.claim(turn, bytes);
        job.load(stage.tiles[0], *work.streamed[0], full, token), job.load(stage.tiles[1], *work.streamed[1], full, token);
      }
      __syncwarp();
      if (is_packed) {
        if (lane < job_tokens / 16) load_bulk(stage.packed_bias[lane], packed + 16 * token, sizeof stage.packed_bias[0], full);
      } else if (lane < job_tokens / step) {
        load_box(stage.stored_bias[lane], *work.bias, full, job.start.batch, job.start.row, job.start.head,
                 S::holds_keys ? token : held, S::holds_keys ? held : token);
      }
      if (S::holds_keys && lane < job_rows)
        load_bulk(shared.values[at][lane], values + token_values * token, sizeof shared.values[0][0], full);
    }
  });
}

template <class P> OPKIT_INLINE bool has_key_bias(const P& p) { return p.kind(0) == per_key || p.kind(1) == per_key; }

template <class S, class P> OPKIT_INLINE bool streams_key_values(const P& p) {
  return !S::holds_keys && (P::may_mask || has_key_bias(p));
}

// One warp. Keys past the end count as kept, since their bias is -inf.
template <class S, class P> OPKIT_INLINE void load_key_values(const P& p, const Work& work) {
  S& shared = S::get();
  const int lane = lane_index();
  unsigned turn = 0;
  each_job<S>(p, work, [&](const Job& job) {
#pragma unroll 1
    for (int token = 0; token < p.keys; token += step, ++turn) {
      KeyValues keys[job_rows];
#pragma unroll
      for (int r = 0; r < job_rows; ++r) keys[r].load(p, job.slice(p, r), token + lane);
      const unsigned at = shared.ring.stage(turn);
      if (turn >= stages) shared.ring.empty[at].wait(turn / stages - 1);
#pragma unroll
      for (int r = 0; r < job_rows; ++r) {
        // Every lane stores the mask's bits. Around a branch between the votes, ptxas 13.0 overwrites the address.
        const Real value = P::may_mask ? __uint_as_float(keys[r].kept_bits(p)) : keys[r].bias[0] + keys[r].bias[1];
        shared.values[at][r][lane_order(lane)] = value;
      }
      __syncwarp();
      if (lane == 0) shared.ring.full[at].arrive();
    }
  });
}

// One warp. A whole job before the tiles have room, ahead(slice, token) can ask L2 for what belongs to a held token.
template <class S, class Ahead>
OPKIT_INLINE void load_held(const Arguments& p, const Work& work, Ahead ahead) {
  S& shared = S::get();
  unsigned turn = 0;
  each_job<S>(p, work, [&](const Job& job) {
    const int end = min(job.token + job_tokens, S::held_tokens(p));
#pragma unroll 1
    for (int r = 0; r < (turn > 0 ? job_rows : 0); ++r)
#pragma unroll 1
      for (int token = job.token + lane_index(); token < end; token += 32) ahead(job.slice(p, r), token);
    if (elected()) {
#pragma unroll 1
      for (int group = 0; group < groups; ++group) {
        auto& tiles = shared.held[shared.held_rings[0].stage(turn)][group];
        MBarrier& full = shared.held_rings[group].claim(turn, sizeof tiles);
        const Job part = job.of_group(group);
#pragma unroll
        for (int which = 0; which < S::held_count; ++which) part.load(tiles[which], *work.held[which], full, part.token);
      }
    }
    __syncwarp();
    ++turn;
  });
}

}  // namespace opkit::attention::hopper
