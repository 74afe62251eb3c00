// A group's threads are coroutines. Each runs until it must wait for others, and the last goes
// first, so that a missing barrier shows.
#include "host.h"

#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <ucontext.h>
#include <unistd.h>

#include <fstream>

#include "state.h"

Index blockIdx, threadIdx;

namespace {
enum class Wait { Nothing, Group, Subgroup, Exchange, Ended };

struct Thread {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(512 << 10);
  Wait wait;
  void* place;
  unsigned members, lane;
  unsigned long long given, received;
};

ucontext_t scheduler;
std::deque<Thread> threads;
std::function<void()> body;

Thread& wait_for(Wait wait) {
  Thread& thread = threads[threadIdx.x];
  thread.wait = wait;
  swapcontext(&thread.context, &scheduler);
  return thread;
}

// Lets those go on that have met in one warp, and tells whether there were any.
bool release_warp(unsigned first, unsigned count) {
  std::vector<Thread*> met;
  for (unsigned lane = 0; lane < count; lane++) {
    Thread& thread = threads[first + lane];
    if (thread.wait != Wait::Subgroup && thread.wait != Wait::Exchange) continue;
    unsigned alike = 0;
    for (unsigned other = 0; other < count; other++)
      alike |= unsigned(threads[first + other].wait == thread.wait &&
                        threads[first + other].place == thread.place)
               << other;
    if (thread.wait == Wait::Exchange)
      require((thread.members & ~alike) == 0 && thread.members >> thread.lane & 1,
              "every member takes part in a shuffle");
    thread.received = thread.wait == Wait::Subgroup ? alike : threads[first + thread.lane].given;
    met.push_back(&thread);
  }
  for (Thread* thread : met) thread->wait = Wait::Nothing;
  return !met.empty();
}

void run_group(unsigned size) {
  if (threads.size() < size) threads.resize(size);
  for (unsigned number = 0; number < size; number++) {
    Thread& thread = threads[number];
    // The last thread on this stack never returned, so its outermost frames' guards are still
    // there.
    __asan_unpoison_memory_region(&thread.stack.back() - 4095, 4096);
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
    makecontext(&thread.context, [] { body(), wait_for(Wait::Ended); }, 0);
    // The sanitizer would otherwise forget the stack's guards at each switch.
    thread.context.uc_stack.ss_size = 0;
    thread.wait = Wait::Nothing;
  }
  for (;;) {
    for (unsigned number = size; number--;)
      if (threads[number].wait == Wait::Nothing)
        threadIdx.x = number, swapcontext(&scheduler, &threads[number].context);
    bool goes_on = false;
    for (unsigned first = 0; first < size; first += 32)
      goes_on |= release_warp(first, std::min(32u, size - first));
    if (goes_on) continue;
    for (unsigned number = 1; number < size; number++)
      require(threads[number].wait == threads[0].wait &&
                  (threads[0].wait == Wait::Ended || threads[number].place == threads[0].place),
              "every thread of a group reaches a barrier");
    if (threads[0].wait == Wait::Ended) return;
    for (unsigned number = 0; number < size; number++) threads[number].wait = Wait::Nothing;
  }
}
}  // namespace

extern "C" void __syncthreads() {
  threads[threadIdx.x].place = __builtin_return_address(0);
  wait_for(Wait::Group);
}

extern "C" unsigned threads_at(void* place) {
  threads[threadIdx.x].place = place;
  return wait_for(Wait::Subgroup).received;
}

extern "C" unsigned long long exchange(unsigned members, unsigned long long bits, int lane) {
  Thread& thread = threads[threadIdx.x];
  thread.members = members, thread.given = bits, thread.lane = lane;
  return wait_for(Wait::Exchange).received;
}

const HostKernel* host_compile(const char* text) {
  std::string source = text, arguments, counts;
  {
    std::lock_guard guard(machine);
    std::ofstream(setting("SOURCES"), std::ios::app) << source << '\0';
  }
  // An argument is a pointer, or `Table<type, count>`.
  size_t start = source.rfind(' ', source.find("_kernel(")) + 1, pointers = 0;
  std::string name = source.substr(start, source.find('(', start) - start);
  std::string signature = source.substr(start, source.find('{', start) - start);
  for (size_t at = 0; (at = signature.find_first_of("*<", at + 1)) != std::string::npos;) {
    size_t count = signature[at] == '*' ? 1 : atoi(&signature[signature.find(',', at) + 1]);
    arguments += ", Argument{pointers + " + std::to_string(pointers) + "}";
    counts += std::to_string(count) + ", ", pointers += count;
  }
  bool cooperates = source.find("__syncthreads") != std::string::npos ||
                    source.find("__shfl") != std::string::npos;
  source += "static void run(const void* parameters, void* const* pointers) { " + name +
            "(*(Parameters*)parameters" + arguments + "); }\n";
  source += "static const unsigned long counts[] = {" + counts + "0};\n";
  source +=
      "struct HostKernel { decltype(&run) entry; unsigned long bytes; const void* counts; "
      "bool cooperates; const char* name; } host_kernel = {run, sizeof(Parameters), counts, " +
      std::to_string(cooperates) + ", \"" + name + "\"};\n";

  std::string path =
      setting("KERNELS") + "/" + std::to_string(std::hash<std::string>()(source)) + ".so";
  if (access(path.c_str(), F_OK)) {
    std::string draft = path + "." + std::to_string(gettid());
    std::ofstream(draft + ".cc") << source;
    std::string command =
        "env -u LD_PRELOAD g++ -pipe -w -fsanitize=address,alignment "
        "-fsanitize-undefined-trap-on-error -fPIC -shared -nostdlib -include '" SOURCES
        "/kernel.h' '" +
        draft + ".cc' '" + setting("KERNELS") + "/../libsimulator.so' -o '" + draft + "'";
    if (system(command.c_str())) return nullptr;
    unlink((draft + ".cc").c_str());
    rename(draft.c_str(), path.c_str());
  }
  void* library = dlopen(path.c_str(), RTLD_NOW);
  require(library, library ? "" : dlerror());
  return (const HostKernel*)dlsym(library, "host_kernel");
}

void host_launch(const HostKernel* kernel, unsigned groups, unsigned group_size,
                 const void* parameters, void* const* pointers) {
  std::lock_guard guard(machine);
  body = [=] { kernel->run(parameters, pointers); };
  for (blockIdx.x = groups; blockIdx.x--;) {
    if (kernel->cooperates)
      run_group(group_size);
    else
      for (threadIdx.x = group_size; threadIdx.x--;) kernel->run(parameters, pointers);
  }
}
