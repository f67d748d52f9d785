// The forms that are neither lane-wise nor products. Each kernel runs as 2 blocks of 128 threads, and each thread has
// 64 words of `out`. `in` has 4096 random words.
#define T threadIdx.x
#define PUT(value) (*mine++ = (value))
#define START unsigned* mine = out + (blockIdx.x * 128 + T) * 64
#define RUN(...) asm volatile(__VA_ARGS__ : "memory")
#define RESULT(text, ...)                          \
  {                                                \
    unsigned result;                               \
    RUN("{" text "}" : "=r"(result) : __VA_ARGS__); \
    PUT(result);                                   \
  }
#define TRUTH(text, ...) RESULT(".reg .pred p, q;" text "selp.u32 %0, 1, 0, p;", __VA_ARGS__)

__device__ __forceinline__ unsigned shared(const void* address) { return __cvta_generic_to_shared(address); }

__device__ __forceinline__ void wait(const void* barrier, int parity) {
  RUN("{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%0], %1; @!p bra again; }" ::"r"(shared(barrier)), "r"(parity));
}

__device__ __forceinline__ void sync_cluster() { RUN("barrier.cluster.arrive; barrier.cluster.wait;" ::); }

__device__ __forceinline__ void start_barrier(void* barrier, int count) {
  if (T == 0) RUN("mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster; fence.proxy.async;" ::"r"(shared(barrier)), "r"(count));
  sync_cluster();
}

__device__ __forceinline__ void expect(void* barrier, int bytes) {
  RUN("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared(barrier)), "r"(bytes));
}

__constant__ unsigned table[4] = {3, 1, 4, 1};

KERNEL moves(unsigned* out, const unsigned* in) {
  START;
  __shared__ unsigned tile[128];
  unsigned own[4] = {};
  RESULT(".reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, a};", "r"(in[T]));
  RESULT(".reg .b16 a, b, c; mov.b64 {a, b, _, c}, %1; mov.b32 %0, {c, a};", "l"(((const long long*)in)[T]));
  RESULT("ld.global.s8 %0, [%1+1];", "l"(in + T));
  RESULT("ld.global.nc.L1::no_allocate.L2::128B.s16 %0, [%1+2];", "l"(in + T));
  RESULT(".reg .b8 a, b, c, d; ld.v4.u8 {a, b, c, d}, [%1]; mov.b32 %0, {d, c, b, a};", "l"(in + T));
  RESULT("ldu.global.u32 %0, [%1];", "l"(in));
  RESULT(".reg .b64 p; createpolicy.fractional.L2::evict_last.b64 p, 1.0; prefetch.global.L2 [%1];"
         "ld.global.L2::cache_hint.u32 %0, [%1], p;", "l"(in + T));
  RESULT("st.release.gpu.u32 [%1], %2; membar.gl; fence.sc.cta; fence.acquire.gpu; ld.acquire.gpu.u32 %0, [%1];", "l"(tile + T), "r"(in[T]));
  RUN("st.global.cs.v2.u16 [%0], {%1, %2};" ::"l"(mine++), "h"(short(T)), "h"(short(-7)));
  PUT(table[in[T] % 4]);
  const void* places[] = {in, tile, own, table};
  for (const void* place : places) {
    TRUTH("isspacep.global p, %1;", "l"(place));
    TRUTH("isspacep.shared p, %1;", "l"(place));
    TRUTH("isspacep.local p, %1;", "l"(place));
    TRUTH("isspacep.const p, %1;", "l"(place));
  }
}

#define SHUFFLE(mode)                                                                                     \
  for (int width = 32; width > 1; width /= 4) {                                                           \
    const unsigned bounds = (32 - width) << 8 | (mode[0] == 'u' ? 0 : 31);                                \
    RESULT("shfl.sync." mode ".b32 %0, %1, %2, %3, -1;", "r"(in[T]), "r"(in[T + 128] % 40), "r"(bounds)); \
    TRUTH("shfl.sync." mode ".b32 %0|p, %1, %2, %3, -1;", "r"(in[T]), "r"(in[T + 128] % 40), "r"(bounds)); \
  }

KERNEL warps(unsigned* out, const unsigned* in) {
  START;
  SHUFFLE("up") SHUFFLE("down") SHUFFLE("bfly") SHUFFLE("idx");
  const unsigned team = 0xfu << (T & 28), bit = in[T] % 4 != 0;
  TRUTH("setp.ne.u32 q, %1, 0; vote.sync.all.pred p, q, %2;", "r"(bit), "r"(team));
  TRUTH("setp.ne.u32 q, %1, 0; vote.sync.any.pred p, !q, %2;", "r"(bit), "r"(team));
  TRUTH("setp.ne.u32 q, %1, 0; vote.sync.uni.pred p, q, %2;", "r"(bit), "r"(team));
  PUT(__ballot_sync(~0u, bit));
  PUT(__match_any_sync(~0u, in[T] % 5));
  RESULT(".reg .pred p; match.all.sync.b64 %0|p, %1, %2;", "l"((long long)bit << 40), "r"(team));
  PUT(__reduce_add_sync(team, in[T])), PUT(__reduce_min_sync(~0u, int(in[T]))), PUT(__reduce_max_sync(~0u, in[T]));
  PUT(__reduce_and_sync(team, in[T])), PUT(__reduce_or_sync(team, in[T])), PUT(__reduce_xor_sync(~0u, in[T]));
  __syncwarp();
  TRUTH("elect.sync _|p, -1;", "n"(0));
  PUT(__activemask());
  RESULT("mov.u32 %0, %%lanemask_lt;", "n"(0));
  RESULT("mov.u32 %0, %%lanemask_ge;", "n"(0));
  if (T % 2) PUT(__shfl_xor_sync(~0u, in[T], 1) + 1);  // lanes may meet at different instructions
  else PUT(__shfl_xor_sync(~0u, T, 1) * 3);
}

KERNEL barriers(unsigned* out, const unsigned* in) {
  START;
  __shared__ unsigned tile[128];
  PUT(__syncthreads_count(in[T] % 3)), PUT(__syncthreads_and(T < 200)), PUT(__syncthreads_or(T == 77));
  RESULT(".reg .pred p; setp.lt.u32 p, %1, 40; barrier.red.popc.u32 %0, %2, 64, !p;", "r"(T), "r"(1 + T / 64));
  TRUTH("setp.eq.u32 q, %1, 3; barrier.red.or.pred p, %2, 64, q;", "r"(T), "r"(1 + T / 64));
  tile[T] = in[T];
  if (T < 32) RUN("bar.arrive 3, 64;" ::);
  else if (T < 64) RUN("bar.sync 3, 64;" ::);
  else if (T < 96) RUN("barrier.arrive 4, 64;" ::);
  else RUN("barrier.sync 4, 64;" ::);
  if (T & 32) PUT(tile[T ^ 33]);
}

__device__ __noinline__ unsigned fibonacci(unsigned n) { return n < 2 ? n : fibonacci(n - 1) + 2 * fibonacci(n - 2); }
__device__ __noinline__ unsigned doubled(unsigned n) { return 2 * n; }
__device__ unsigned (*functions[])(unsigned) = {fibonacci, doubled};

KERNEL control(unsigned* out, const unsigned* in) {
  START;
  RUN("griddepcontrol.wait; nanosleep.u32 10;" ::);
  PUT(functions[in[T] % 2](T % 9));
  RESULT("targets: .branchtargets one, two; brx.idx %1, targets; one: mov.u32 %0, 5; bra end; two: mov.u32 %0, 7; end:", "r"(in[T] % 2));
  if (in[T] == 1 && in[T + 1] == 1) __trap();
  if (T % 3) RUN("exit;" ::);
  PUT(1);
}

KERNEL __launch_bounds__(128, 1) registers(unsigned* out, const unsigned* in) {
  START;
  RUN("setmaxnreg.dec.sync.aligned.u32 24;" ::);
  PUT(in[T]);
}

KERNEL matrices(unsigned* out, const unsigned* in) {
  START;
  __shared__ uint4 tile[128];
  tile[T] = ((const uint4*)in)[T];
  __syncthreads();
  const unsigned row = shared(tile + (T * 5 + 3) % 32 + T / 32 * 32);
  unsigned* r = mine;
  RUN("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(r[0]) : "r"(row));
  RUN("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];" : "=r"(r[1]), "=r"(r[2]) : "r"(row));
  RUN("ldmatrix.sync.aligned.m8n8.x4.b16 {%0, %1, %2, %3}, [%4];" : "=r"(r[3]), "=r"(r[4]), "=r"(r[5]), "=r"(r[6]) : "l"(tile + T));
  RUN("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(r[7]) : "r"(in[T]));
  __syncthreads();
  RUN("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(T));
  __syncthreads();
  RUN("stmatrix.sync.aligned.m8n8.x1.shared.b16 [%0], {%1};" ::"r"(row), "r"(r[7]));
  __syncthreads();
  *(uint4*)(r + 8) = tile[T];
}

KERNEL copies(unsigned* out, const unsigned* in) {
  START;
  __shared__ uint4 tile[4][128];
  __shared__ unsigned long long barrier;
  if (T == 0) RUN("mbarrier.init.shared.b64 [%0], 128;" ::"r"(shared(&barrier)));
  tile[1][T] = {};
  __syncthreads();
  RUN("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.commit_group;" ::"r"(shared(tile[0] + T)), "l"(in + 4 * T), "r"(T % 5 * 4));
  RUN("cp.async.ca.shared.global [%0], [%1], 8; cp.async.commit_group; cp.async.wait_group 1;" ::"r"(shared(tile[1] + T)), "l"(in + 2 * T));
  ((uint4*)mine)[0] = tile[0][T];
  RUN("{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 16, p; cp.async.wait_all; }" ::"r"(shared(tile[2] + T)), "l"(in + 4 * T), "r"(T % 2));
  RUN("cp.async.cg.shared.global [%0], [%1], 16; cp.async.mbarrier.arrive.shared.b64 [%2];" ::"r"(shared(tile[3] + T)), "l"(in + 4 * T), "r"(shared(&barrier)));
  RUN("{ .reg .b64 state; .reg .pred p; mbarrier.arrive.shared.b64 state, [%0];"
      "again: mbarrier.test_wait.shared.b64 p, [%0], state; @!p bra again; }" ::"r"(shared(&barrier)));
  for (int i = 1; i < 4; ++i) ((uint4*)mine)[i] = tile[i][127 - T];
  __syncthreads();
  if (T == 0) RUN("mbarrier.inval.shared.b64 [%0];" ::"r"(shared(&barrier)));
}

KERNEL __cluster_dims__(2) phases(unsigned* out, const unsigned* in) {
  START;
  __shared__ unsigned long long barrier;
  start_barrier(&barrier, 3);
  if (T) return;
#define THEN(text) TRUTH(".reg .b64 s;" text "mbarrier.test_wait.parity.shared.b64 p, [%1], 0;", "r"(shared(&barrier)))
  THEN("mbarrier.arrive.noComplete.shared.b64 s, [%1], 1;");
  THEN("mbarrier.expect_tx.relaxed.cta.shared.b64 [%1], 48; mbarrier.arrive_drop.shared.b64 s, [%1];");
  THEN("mbarrier.arrive.shared.b64 s, [%1];");
  THEN("mbarrier.complete_tx.relaxed.cta.shared.b64 [%1], 48;");
  THEN("mbarrier.arrive.shared.b64 s, [%1];");
  THEN("mbarrier.arrive.shared.b64 s, [%1];");
}

KERNEL __cluster_dims__(2) clusters(unsigned* out, const unsigned* in) {
  START;
  __shared__ uint4 tile[4][128];
  __shared__ unsigned long long barrier;
  unsigned rank, other_tile, other_barrier;
  RUN("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank) :);
  RUN("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(other_tile) : "r"(shared(tile)), "r"(rank ^ 1));
  RUN("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(other_barrier) : "r"(shared(&barrier)), "r"(rank ^ 1));
  tile[0][T] = ((const uint4*)in)[T + 128 * rank];
  RUN("fence.proxy.async;" ::);
  start_barrier(&barrier, 1);
  RESULT("getctarank.shared::cluster.u32 %0, %1;", "r"(other_tile));
  RESULT("ld.shared::cluster.u32 %0, [%1];", "r"(other_tile + 16 * T));
  RESULT(".reg .b64 a; mapa.u64 a, %1, %2; ld.u32 %0, [a+4];", "l"(tile[0] + T), "r"(rank ^ 1));
  RESULT("mov.u32 %0, %%cluster_nctarank;", "n"(0));
  RUN("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %1, %2}, [%3];" ::"r"(other_tile + 2048 + 16 * T), "r"(T), "r"(rank), "r"(other_barrier));
  if (T == 0) {
    expect(&barrier, 3 * 2048);
    RUN("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], 2048, [%2];" ::"r"(other_tile + 4096), "r"(shared(tile)), "r"(other_barrier));
    RUN("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], 1024, [%2], %3;" ::"r"(shared(tile[3] + 64 * rank)), "l"(in + 512 * rank), "r"(shared(&barrier)), "h"(short(3)));
  }
  wait(&barrier, 0);
  for (int i = 1; i < 4; ++i) ((uint4*)mine)[i] = tile[i][T];
  sync_cluster();
}

KERNEL __cluster_dims__(2) bulk(unsigned* out, const unsigned* in) {
  __shared__ uint4 tile[128];
  __shared__ unsigned long long barrier;
  start_barrier(&barrier, 1);
  if (T) return;
  out += blockIdx.x * 4096;
  expect(&barrier, 2048);
  RUN("cp.async.bulk.prefetch.L2.global [%0], 2048;" ::"l"(in));
  RUN("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 2048, [%2];" ::"r"(shared(tile)), "l"(in), "r"(shared(&barrier)));
  wait(&barrier, 0);
  RUN("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 2048; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::"l"(out), "r"(shared(tile)));
  RUN("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%0], [%1], 512;" ::"l"(out), "r"(shared(tile + 1)));
  RUN("cp.reduce.async.bulk.global.shared::cta.bulk_group.min.s32 [%0], [%1], 512;" ::"l"(out + 256), "r"(shared(tile)));
  RUN("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::);
}

// `maps` describes the tensors `from` and `to`, each [3, 10, 36], in boxes of [2, 8, width]. The boxes hang over edges.
KERNEL __cluster_dims__(2) tensors(unsigned* out, const char* maps, const float* from, float* to, int width) {
  __shared__ __align__(1024) unsigned tile[2][512];
  __shared__ unsigned long long barrier;
  start_barrier(&barrier, 1);
  if (T == 0) {
    expect(&barrier, 2 * 64 * width);
    RUN("prefetch.tensormap [%0]; cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {0, 0, 0}];" ::"l"(maps));
    RUN("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared(tile)), "l"(maps), "r"(blockIdx.x ? -4 : 28), "r"(5), "r"(2 * blockIdx.x), "r"(shared(&barrier)));
    if (blockIdx.x) RUN("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {4, -1, 1}], [%2], %3;" ::"r"(shared(tile[1])), "l"(maps), "r"(shared(&barrier)), "h"(short(3)));
  }
  wait(&barrier, 0);
  for (int i = T; i < 16 * width; i += 128) out[blockIdx.x * 1024 + i] = tile[0][i], out[blockIdx.x * 1024 + 512 + i] = tile[1][i];
  if (T == 0) {
    if (blockIdx.x) RUN("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {24, 4, 2}], [%1];" ::"l"(maps + 128), "r"(shared(tile[1])));
    else RUN("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {8, 3, 0}], [%1];" ::"l"(maps + 128), "r"(shared(tile[1])));
    RUN("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::);
  }
  sync_cluster();
}
