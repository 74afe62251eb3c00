// The simulated GPUs, as the driver and the other libraries see them.
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "simulator.h"

struct CUctx_st {
  int generation;
  size_t used_bytes;
  std::map<uintptr_t, size_t> allocations;
};

struct CUgraph_st {
  std::vector<std::function<void()>> work;
};

struct CUstream_st {
  CUcontext context;
  std::deque<std::function<void()>> waiting;
  size_t done;
  CUgraph capture;
};

// Every call holds it.
extern std::recursive_mutex machine;

std::vector<CUcontext>& thread_contexts();
CUcontext current();

// Whether an allocation of this size is only an address, because it exceeds SIMULATED_REAL_BYTES.
// Work that touches one is checked and logged but not done, so that a large network runs at once.
bool is_phantom(size_t bytes);
// Whether this thread has used one since it last queued work or left its context.
extern thread_local bool uses_phantom;
