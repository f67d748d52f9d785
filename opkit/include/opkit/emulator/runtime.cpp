// Runs a launch: blocks one at a time, and a fiber for each thread that has to wait. The caller holds a lock.
#include "cuda.h"

// This is built like any op.cu, but it is host code.
#undef asm
#undef __asm
#undef __asm__
#undef __noinline__

#include <fenv.h>

#include "block.h"
#include "fiber.h"
#include "watchdog.h"

extern "C" int fflush(void*);

namespace opkit::emulator::runtime {

// opkit/backends/emulator_library.py mirrors these two.
struct Span {
  char* start;
  size_t size;
};

struct Launch {
  const Kernel* kernel;
  const Span* static_shared;  // ends with an empty one
  uint3 grid, block;
  unsigned shared_bytes, argument_bytes;
};

namespace {

constexpr size_t max_argument_bytes = 32764, shared_margin = 64 * 1024;
constexpr size_t max_shared_bytes = 227 * 1024;  // a Hopper GPU's, for tests that raise Emulator.limits
constexpr size_t canary_bytes = 64;

const Launch* launch;
Context* context;
alignas(128) char arguments[max_argument_bytes];
alignas(1024) char shared_arena[shared_margin + max_shared_bytes + shared_margin];
char* const dynamic_shared = shared_arena + shared_margin;

Block block;
unsigned thread_count;
unsigned running;
uint3 thread_index[max_threads];

Fiber host, fibers[max_threads];
Fiber* fiber_of[max_threads];  // null unless the thread has started and not exited
Fiber* spare_fibers[max_threads];
unsigned spare_count, used_count;

char message[4096];

__attribute__((format(printf, 1, 2))) void say(const char* format, ...) {
  size_t length = __builtin_strlen(message);
  __builtin_va_list values;
  __builtin_va_start(values, format);
  __builtin_vsnprintf(message + length, sizeof message - length, format, values);
  __builtin_va_end(values);
}

void say_block() { say("block (%u, %u, %u)", context->block.x, context->block.y, context->block.z); }

void say_thread(unsigned thread) {
  say("thread (%u, %u, %u)", thread_index[thread].x, thread_index[thread].y, thread_index[thread].z);
}

void say_failure(Site site, const char* reason) {
  say_block();
  say(", ");
  say_thread(running);
  say(": %s", reason);
  if (site.file) say(" at %s:%d", site.file, site.line);
}

[[noreturn]] void fail(Site site, const char* reason) {
  say_failure(site, reason);
  fiber_of[running]->switch_to(host);
  __builtin_unreachable();
}

void say_deadlock() {
  // In the order of Meeting.
  static const char* const names[] = {
      "__syncwarp",    "__shfl_sync", "__shfl_up_sync", "__shfl_down_sync", "__shfl_xor_sync",
      "__ballot_sync", "__any_sync",  "__all_sync",     "a warp match",     "a warp reduction",
      "__activemask",  "gather",      "sync",           "__syncthreads"};
  auto alike = [](const Request* a, const Request* b) {
    return a && a->meeting == b->meeting && a->party == b->party && Block::same_site(*a, *b);
  };
  say_block();
  say(": deadlock, at a barrier or warp operation that not all of its threads reach");
  for (unsigned thread = 0; thread < thread_count; ++thread) {
    const Request* request = block.request_of(thread);
    if (!request) continue;
    unsigned first = 0, count = 0;
    while (!alike(block.request_of(first), request)) ++first;
    if (first != thread) continue;
    for (unsigned other = thread; other < thread_count; ++other) count += alike(block.request_of(other), request);
    say("\n  %s:%d: ", request->site.file, request->site.line);
    say_thread(thread);
    say(" and %u more wait in %s", count - 1, names[int(request->meeting)]);
    if (request->meeting < Meeting::active_mask) say(" with mask 0x%08x", request->party);
    if (request->meeting == Meeting::gather) say(", which needs all %u", request->party);
  }
}

void become(unsigned thread) {
  running = thread;
  context->thread = thread_index[thread];
}

void run_threads();

// The fiber to switch to so that `thread` runs; the host's if none can.
Fiber& schedule(int thread) {
  if (thread == Block::nobody) return host;
  become(thread);
  if (!fiber_of[thread]) {
    Fiber* fiber = spare_count ? spare_fibers[--spare_count] : &fibers[used_count++];
    if (!fiber->prepare(run_threads, fiber - fibers)) {
      say_failure({}, "there is no memory for its stack");
      return host;
    }
    fiber_of[thread] = fiber;
  }
  return *fiber_of[thread];
}

// A fiber runs one new thread after another, so a kernel that never waits needs one stack and no switches.
void run_threads() {
  Fiber::arrived();
  Fiber* self = fiber_of[running];
  for (;;) {
    launch->kernel->run(arguments);
    fiber_of[running] = nullptr;
    block.exit(running);
    int next = block.next();
    if (next == Block::nobody || fiber_of[next]) {
      spare_fibers[spare_count++] = self;
      self->switch_to(schedule(next));
    }
    become(next);
    fiber_of[next] = self;
  }
}

void meet(Request* request) {
  if (request->meeting < Meeting::active_mask && !(request->party >> running % 32 & 1))
    fail(request->site, "its own lane is not in the mask");
  Fiber* self = fiber_of[running];
  block.wait(running, request);
  Fiber& next = schedule(block.next());
  if (&next != self) self->switch_to(next);
}

bool canary_is_whole() {
  for (size_t i = 0; i < canary_bytes; ++i)
    if (dynamic_shared[launch->shared_bytes + i] != char(poison)) return false;
  return true;
}

void run_block(bool reversed) {
  // ASan has its own, better guard where the canary would be.
  bool has_canary = !under_asan();
  memset(dynamic_shared, char(poison), launch->shared_bytes + (has_canary ? canary_bytes : 0));
  for (const Span* span = launch->static_shared; span->start; ++span) memset(span->start, char(poison), span->size);

  block.start(thread_count, reversed);
  spare_count = used_count = 0;
  Fiber& first = schedule(block.next());
  if (&first != &host) host.switch_to(first);

  if (*message) return;
  if (!block.finished()) return say_deadlock();
  if (has_canary && !canary_is_whole()) {
    say_block();
    say(": a write past the end of its %u bytes of dynamic shared memory", launch->shared_bytes);
  }
}

void run_grid(bool reversed) {
  uint3 grid = launch->grid;
  auto nth = [&](unsigned i, unsigned count) { return reversed ? count - 1 - i : i; };
  for (unsigned z = 0; z < grid.z; ++z)
    for (unsigned y = 0; y < grid.y; ++y)
      for (unsigned x = 0; x < grid.x; ++x) {
        context->block = {nth(x, grid.x), nth(y, grid.y), nth(z, grid.z)};
        run_block(reversed);
        if (*message) return;
      }
}

void run_grid_within(double seconds, bool reversed) {
  Watchdog watchdog;
  fenv_t float_modes;  // a signal handler resets them, and this one never returns
  fegetenv(&float_modes);
  auto stop = [] { fail({}, "it was still running at the time limit"); };
  if (!watchdog.start(seconds, reinterpret_cast<void*>(launch->kernel->run), stop))
    return say("no timer is available for its time limit");
  run_grid(reversed);
  watchdog.cancel();
  fesetenv(&float_modes);
}

void set_up(const Launch* next, const char* packed) {
  launch = next;
  memcpy(arguments, packed, launch->argument_bytes);
  context = launch->kernel->context;
  *context = {{}, {}, launch->block, launch->grid, dynamic_shared, meet, fail};
  thread_count = 0;
  for (unsigned z = 0; z < launch->block.z; ++z)
    for (unsigned y = 0; y < launch->block.y; ++y)
      for (unsigned x = 0; x < launch->block.x; ++x) thread_index[thread_count++] = {x, y, z};
  // A failed launch leaves threads behind, and so does a fork in the middle of one.
  memset(fiber_of, 0, thread_count * sizeof *fiber_of);
  *message = 0;
  if (under_asan()) {
    __asan_poison_memory_region(shared_arena, sizeof shared_arena);
    __asan_unpoison_memory_region(dynamic_shared, launch->shared_bytes);
  }
}

}  // namespace

// Null, or why the launch failed. `seconds` is the time limit; 0 for none.
extern "C" __attribute__((externally_visible, visibility("default")))
const char* opkit_launch(const Launch* next, const char* packed, bool reversed, double seconds) {
  if (next->argument_bytes > max_argument_bytes) return "its arguments take more than 32764 bytes";
  set_up(next, packed);
  if (seconds > 0) {
    run_grid_within(seconds, reversed);
  } else {
    run_grid(reversed);
  }
  fflush(nullptr);  // the kernel's printf
  if (!*message) return nullptr;
  for (unsigned i = 0; i < used_count; ++i) fibers[i].abandon();
  return message;
}

}  // namespace opkit::emulator::runtime
