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

// Where a value for one of 32 tokens goes, so that the eight that a lane needs lie side by side.
OPKIT_INLINE unsigned lane_order(unsigned token) { return token / 2 % 4 * 8 + token / 8 * 2 + token % 2; }

// What key_gradients needs of 32 queries: see `QueryValues`. The floats are in `lane_order`. A delta is split into
// three parts, so that the tensor cores can add it. Those are the last rows of a tile of 8.
struct QueryStep {
  static constexpr int parts = 3, first_row = 8 - parts;
  bfloat16 delta[parts * step];
  Real top[step], log_total[step];
};

struct alignas(512) StagedQueries {
  bfloat16 zeros[QueryStep::first_row * step];
  QueryStep queries;

  OPKIT_INLINE const Real* floats() const { return queries.top; }
};

struct StagedKeys {
  Real values[step];  // their biases in `lane_order`, or in every word a bit for each that is masked

  OPKIT_INLINE const Real* floats() const { return values; }
};

// Short of registers, the compilers would work an address out again in each step. After a shuffle they keep it.
OPKIT_INLINE unsigned kept_by_lane(unsigned value) { return __shfl_sync(~0u, value, lane_index()); }
OPKIT_INLINE unsigned kept_by_warp(unsigned same_in_all) { return __shfl_sync(~0u, same_in_all, 0); }

template <class Value> OPKIT_INLINE Value& at_address(unsigned shared) {
  return *static_cast<Value*>(__cvta_shared_to_generic(shared));
}

struct Work {
  const TensorMap *held[2], *streamed[2], *bias;
  int jobs, heads_first;
};

// Held is the number of tensors that are held, and OfRow is what a stage has of each row's streamed tokens.
template <int Held, class OfRow> struct Shared {
  using Staged = OfRow;
  static constexpr int held_count = Held;
  static constexpr bool holds_keys = same_type<Staged, StagedQueries>;

  T held[variant::held_buffers][groups][Held][panels][rows][64 * panel];
  struct alignas(1024) Stage {
    T tiles[2][panels][job_rows][step * panel];
    union {
      Real packed_bias[job_tokens / 16][step / 8 * piece];
      T stored_bias[job_tokens / step][step * step];  // in squares, with queries for rows
    };
    Staged of_rows[job_rows];
    MBarrier full, empty;
  } stage[stages];
  unsigned short ones[Held == 1 ? 16 * panel : 8 * step];  // of T in forward, and of bfloat16 in backward
  Ring<variant::held_buffers> held_rings[groups];
  MBarrier unwatched;  // a job's first step has no stage to release, and arrives here

  OPKIT_INLINE static Shared& get() {
    static_assert(sizeof(Shared) <= variant::shared_bytes);
    return at_address<Shared>(kept_by_warp(shared_address(dynamic_shared<Shared>())));
  }

  // Every reading thread arrives at a barrier itself. That is no slower than one for each warp, and racecheck can
  // follow it.
  OPKIT_INLINE void init(bool with_key_values) {
    if (threadIdx.x == 0) {
      for (auto& each : stage) each.full.init(1 + 32 * with_key_values), each.empty.init(128 * groups);
      for (auto& ring : held_rings) ring.init(128);
      unwatched.init(32);
    }
    const unsigned short one = Held == 1 ? narrow_pair<T>(1, 1) : narrow_pair<bfloat16>(1, 1);
    for (int at = threadIdx.x; at < sizeof ones / sizeof one; at += threads) ones[at] = one;
    if constexpr (holds_keys)
      if (threadIdx.x < QueryStep::first_row * step)
        for (auto& each : stage)
          for (auto& row : each.of_rows) row.zeros[threadIdx.x] = narrow<bfloat16>(0.0f);
    fence_shared();
    __syncthreads();
  }

  OPKIT_INLINE static int held_tokens(const Arguments& p) { return holds_keys ? p.keys : p.queries; }
  OPKIT_INLINE static int streamed_tokens(const Arguments& p) { return holds_keys ? p.queries : p.keys; }
};

// Goes round the stages. `Ring` would divide in each step, and here one offset finds all that a stage has.
template <class S> struct Turn {
  using Stage = typename S::Stage;
  unsigned bytes = 0, round = 0;  // the bytes from the first stage to this one

  OPKIT_INLINE Stage& in(S& shared) const { return at_address<Stage>(shared_address(shared.stage) + bytes); }

  OPKIT_INLINE void operator++() {
    bytes += sizeof(Stage);
    if (bytes == stages * sizeof(Stage)) bytes = 0, ++round;
  }

  OPKIT_INLINE Stage& when_full(S& shared) const { return in(shared).full.wait(round), in(shared); }

  // In the first round, the wait for the phase -1 ends at once.
  OPKIT_INLINE Stage& when_free(S& shared) const { return in(shared).empty.wait(round - 1), in(shared); }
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

// Jobs count through the held tokens, the rows and the heads in either order, and the batch. Neighbours then stream the
// same tokens or the same bias, so both come from L2. The count is kept as four digits, since divisions would delay
// each job's start.
template <class S, class Visit> OPKIT_INLINE void each_job(const Arguments& p, const Work& work, Visit visit) {
  const unsigned row_jobs = ceil_div(p.rows, job_rows), heads = p.heads;
  const unsigned limits[3] = {unsigned(ceil_div(S::held_tokens(p), job_tokens)), work.heads_first ? heads : row_jobs,
                              work.heads_first ? row_jobs : heads};
  unsigned digits[4] = {blockIdx.x}, steps[4] = {gridDim.x};
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    digits[i + 1] = digits[i] / limits[i], digits[i] %= limits[i];
    steps[i + 1] = steps[i] / limits[i], steps[i] %= limits[i];
  }
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < work.jobs; index += gridDim.x) {
    const int row_job = work.heads_first ? digits[2] : digits[1], head = work.heads_first ? digits[1] : digits[2];
    visit(Job{{int(digits[3]), row_job * job_rows, head}, int(digits[0] * job_tokens)});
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

// One warp. A lane copies a part of a packed bias, and the streamed values of one row.
template <class S, class P> OPKIT_INLINE void load_stages(S& shared, const P& p, const Work& work) {
  const int lane = lane_index(), streamed = S::streamed_tokens(p);
  const bool is_packed = has_packed_bias(p);
  const unsigned bytes = sizeof shared.stage[0].tiles + S::holds_keys * job_rows * sizeof(QueryStep) +
                         (is_packed ? sizeof shared.stage[0].packed_bias : sizeof shared.stage[0].stored_bias);
  Turn<S> turn;
  each_job<S>(p, work, [&](const Job& job) {
    const int group = min(job.token / 16 + lane, (S::held_tokens(p) - 1) / 16);
    const Real* const packed = (p.kind(0) == tiles ? job.start.in(p.bias_1) : job.start.in(p.bias_2)) +
                               int64(group) * packed_row(streamed);
    const auto* const queries = reinterpret_cast<const QueryStep*>(job.slice(p, lane).in(p.streamed_values));
#pragma unroll 1
    for (int token = 0; token < streamed; token += step, ++turn) {
      auto& stage = turn.when_free(shared);
      MBarrier& full = stage.full;
      if (elected()) {
        full.arrive_expecting(bytes);
        job.load(stage.tiles[0], *work.streamed[0], full, token), job.load(stage.tiles[1], *work.streamed[1], full, token);
#pragma unroll
        for (int i = 0; i < (S::holds_keys ? job_tokens / step : 1); ++i)
          if (!is_packed)
            load_box(stage.stored_bias[i], *work.bias, full, job.start.batch, job.start.row, job.start.head,
                     S::holds_keys ? token : job.token, S::holds_keys ? job.token + step * i : token);
      }
      __syncwarp();
      if (is_packed && lane < job_tokens / 16)
        load_bulk(stage.packed_bias[lane], packed + 16 * token, sizeof stage.packed_bias[0], full);
      if constexpr (S::holds_keys)
        if (lane < job_rows) load_bulk(&stage.of_rows[lane].queries, queries + unsigned(token) / step, sizeof(QueryStep), full);
    }
  });
}

template <class P> OPKIT_INLINE bool has_key_bias(const P& p) { return p.kind(0) == per_key || p.kind(1) == per_key; }

template <class S, class P> OPKIT_INLINE bool streams_key_values(const P& p) {
  return !S::holds_keys && (P::may_mask || has_key_bias(p));
}

// The mask, or else the bias that each key has.
template <class P> OPKIT_INLINE auto key_values(const P& p) {
  if constexpr (P::may_mask) return p.mask;
  else return p.kind(0) == per_key ? p.bias_1 : p.bias_2;
}

// One warp. Keys past the end count as kept, since their bias is -inf.
template <class S, class P> OPKIT_INLINE void load_key_values(S& shared, const P& p, const Work& work) {
  const auto view = key_values(p);
  const int lane = lane_index(), given = view ? p.keys : 0;
  Turn<S> turn;
  each_job<S>(p, work, [&](const Job& job) {
    decltype(view.data) own[job_rows];
#pragma unroll
    for (int r = 0; r < job_rows; ++r) {
      own[r] = job.slice(p, r).in(view) + lane;
      asm("" : "+l"(own[r]));  // or the compiler works it out again in each step
    }
#pragma unroll 1
    for (int token = 0; token < p.keys; token += step, ++turn) {
      decltype(+*view.data) values[job_rows];
#pragma unroll
      for (int r = 0; r < job_rows; ++r) values[r] = token + lane < given ? own[r][token] : P::may_mask;
      auto& stage = turn.when_free(shared);
      // Every lane stores the mask's bits. Around a branch between the votes, ptxas 13.0 overwrites the address.
#pragma unroll
      for (int r = 0; r < job_rows; ++r)
        stage.of_rows[r].values[lane_order(lane)] = P::may_mask ? __uint_as_float(__ballot_sync(~0u, !values[r])) : values[r];
      stage.full.arrive();
    }
  });
}

// One warp. A whole job before the tiles have room, ahead(slice, token) can ask L2 for what belongs to a held token.
template <class S, class Ahead>
OPKIT_INLINE void load_held(S& shared, const Arguments& p, const Work& work, Ahead ahead) {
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
