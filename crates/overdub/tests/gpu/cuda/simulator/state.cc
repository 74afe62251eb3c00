#include "state.h"

#include <fcntl.h>
#include <unistd.h>

#include <utility>

std::recursive_mutex machine;

thread_local bool uses_phantom;

void require(bool holds, const std::string& rule) {
  if (holds) return;
  fprintf(stderr, "the simulator requires that %s\n", rule.c_str());
  abort();
}

std::string setting(const char* name) {
  const char* value = getenv((std::string("SIMULATED_") + name).c_str());
  return value ? value : "";
}

bool called(const char* function, const std::string& details) {
  static int log = open(setting("LOG").c_str(), O_WRONLY | O_APPEND | O_CREAT, 0600);
  static std::string failures = " " + setting("FAILURES") + " ";
  std::string line = std::string(function) + " " + details + "\n";
  require(write(log, line.data(), line.size()) > 0, "its log can be written");
  return failures.find(" " + std::string(function) + " ") == std::string::npos;
}

std::vector<CUcontext>& thread_contexts() {
  thread_local auto* stack = new std::vector<CUcontext>;
  return *stack;
}

CUcontext current() {
  require(!thread_contexts().empty(), "a context is current");
  return thread_contexts().back();
}

void enqueue(CUstream stream, std::function<void()> work) {
  std::lock_guard guard(machine);
  require(stream && stream->context == current(), "the stream is the current context's");
  if (std::exchange(uses_phantom, false)) return;
  if (stream->capture)
    stream->capture->work.push_back(work);
  else
    stream->waiting.push_back(work);
}

bool is_capturing(CUstream stream) {
  std::lock_guard guard(machine);
  return stream->capture;
}

void require_on_device(const void* address, size_t bytes) {
  std::lock_guard guard(machine);
  auto& all = current()->allocations;
  auto next = all.upper_bound(uintptr_t(address));
  bool is_inside =
      next != all.begin() && (--next, uintptr_t(address) + bytes <= next->first + next->second);
  require(is_inside, "memory is within one allocation of the current context");
  uses_phantom |= is_phantom(next->second);
}

bool is_phantom(size_t bytes) {
  static std::string most = setting("REAL_BYTES");
  return !most.empty() && bytes > std::stoull(most);
}
