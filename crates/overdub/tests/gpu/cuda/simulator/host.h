// CUDA C on the host, under AddressSanitizer.
#include <cstddef>

struct HostKernel {
  void (*run)(const void* parameters, void* const* pointers);
  size_t parameter_bytes;
  // The number of pointers in each argument after the parameters, and then 0.
  const size_t* arguments;
  bool cooperates;
  const char* name;
};

struct Index {
  unsigned x;
};
extern "C" Index blockIdx, threadIdx;

// Waits for the warp's other threads, and returns a bit for each that has come to the same place.
extern "C" unsigned threads_at(void* place);

// It keeps what g++ makes in the folder $SIMULATED_KERNELS, and adds the source to any file
// $SIMULATED_SOURCES. It is null if the source doesn't compile.
extern "C" const HostKernel* host_compile(const char* source);

extern "C" void host_launch(const HostKernel* kernel, unsigned groups, unsigned group_size,
                            const void* parameters, void* const* pointers);
