// An interpreter of PTX, behind the C interface that library.py calls.
//
//   Loading       tokens, module, linker, registers; they make a program
//   Running       scheduler, warps, specials; machine has the state
//   Instructions  forms, lanes, and the tables that instructions.h lists
//   Checks        memory, races with clocks, unwritten
#include "linker.h"
#include "scheduler.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

thread_local string answer;

// Runs `work` in the default floating-point environment, which a program may have changed, and lets nothing escape.
template <class Work> Status guarded(Work work) {
  fenv_t environment;
  fegetenv(&environment), fesetenv(FE_DFL_ENV);
  Status status = Status::failed;
  try {
    status = work();
  } catch (const Fault& fault) {
    status = fault.status, answer = fault.message;
  } catch (const std::exception& error) {
    answer = join({"the emulator, which ran out of memory (", error.what(), ")"});
  }
  fesetenv(&environment);
  return status;
}

}  // namespace

// library.py mirrors these three.
struct KernelFacts {
  Program* program;
  u8* coverage;
  u64* steps;
  u32 instructions, static_shared, parameter_bytes, most_threads;
  Dim3 cluster, required_block;
};

struct GivenRegion {
  const char* name;
  u64 start, size;
  u32 item_size, writable;
};

struct GivenLaunch {
  Dim3 grid, block;
  u32 dynamic_shared, multiprocessors, checked, reversed, region_count;
  const GivenRegion* regions;
  const u8* parameters;
};

// The text that goes with this thread's last call.
EXPORT const char* opkit_answer() { return answer.c_str(); }

EXPORT Status opkit_load(const char* ptx, Module** module) {
  return guarded([&] { return *module = new Module(ptx), Status::done; });
}

EXPORT void opkit_unload(Module* module) { delete module; }

EXPORT Status opkit_link(Module* module, const char* symbol, KernelFacts* facts) {
  return guarded([&] {
    Program& p = module->programs.emplace_back();
    const auto kernel = module->definitions.find(symbol);
    Linker(*module, p).link(kernel == module->definitions.end() ? symbol : kernel->first);
    *facts = {&p,
              p.coverage.data(),
              &p.steps,
              u32(p.code.size()),
              p.static_shared_bytes,
              p.parameter_bytes,
              p.most_threads,
              p.cluster,
              p.required_block};
    return Status::done;
  });
}

// A line for each instruction, with tabs between: its opcode, its form, whether it has a guard, where it jumps to or
// -1, and its source lines.
EXPORT Status opkit_list(const Program* program) {
  return guarded([&] {
    answer.clear();
    for (const Instruction& each : program->code) {
      const s64 target = each.opcode->base == "bra" ? program->constants[each.operands[0].slot - CONSTANT].lane[0] : -1;
      answer += join({each.opcode->name, "\t", each.opcode->form, "\t", each.guard != NO_SLOT, "\t", target});
      for (const string& line : lines_of(*program, each.place)) answer += "\t" + line;
      answer += "\n";
    }
    return Status::done;
  });
}

// A line for each row of the instruction tables: its pattern written out, its operands, its architecture and its
// effect.
EXPORT Status opkit_forms() {
  return guarded([&] {
    answer.clear();
    for (const Form* form : all_forms()) {
      for (Word group : split(form->pattern, ' ')) {
        for (Word choice : choices_of(group)) answer += join({choice, "|"});
        answer.pop_back();
        answer += group.back() == '?' ? "? " : " ";
      }
      answer += join({"\t", form->operands, "\t", form->arch, "\t", int(form->effect), "\n"});
    }
    return Status::done;
  });
}

EXPORT Status opkit_start(Program* program, const GivenLaunch* given, Scheduler** scheduler) {
  return guarded([&] {
    Launch launch{*program,         given->grid,      given->block, given->dynamic_shared, given->multiprocessors,
                  !!given->checked, !!given->reversed};
    launch.parameters.assign(given->parameters, given->parameters + program->parameter_bytes);
    for (u32 i = 0; i < given->region_count; ++i) {
      const GivenRegion& region = given->regions[i];
      launch.regions.push_back({region.name, region.start, region.size, region.item_size, !!region.writable});
    }
    *scheduler = new Scheduler(std::move(launch));
    return Status::done;
  });
}

// When it is done, the answer has a record for each region that got values from unwritten memory: its index, a tab and
// the source lines, ended by a form feed.
EXPORT Status opkit_advance(Scheduler* scheduler, double seconds) {
  return guarded([&] {
    if (scheduler->advance(seconds) == Status::running) return Status::running;
    answer.clear();
    Launch& launch = scheduler->launch;
    for (size_t i = 0; i < launch.regions.size(); ++i) {
      Region& region = launch.regions[i];
      if (forget_doubtful(region))
        answer += join({i, "\t", trace_at(launch, region.doubted_read), "\nand what came of it was stored",
                        trace_at(launch, region.doubted_store), "\f"});
    }
    return Status::done;
  });
}

EXPORT u64 opkit_clusters_ended(const Scheduler* scheduler) { return scheduler->ended; }

EXPORT Status opkit_whereabouts(const Scheduler* scheduler, const char* what) {
  return guarded([&] { return answer = scheduler->whereabouts(what), Status::done; });
}

EXPORT void opkit_end(Scheduler* scheduler) { delete scheduler; }
