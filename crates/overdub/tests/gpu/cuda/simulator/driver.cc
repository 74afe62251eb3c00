// libcuda. SIMULATED_GPUS lists the GPUs' generations, and SIMULATED_MEMORY is the bytes that each
// has.
#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <sstream>

#include "host.h"
#include "state.h"

#define ENTER(failure, ...)       \
  std::lock_guard guard(machine); \
  if (!called(__func__, ##__VA_ARGS__)) return failure
#define ENTER_IN_CONTEXT(...) \
  ENTER(__VA_ARGS__);         \
  current()

struct CUevent_st {
  CUstream stream;
  size_t position;
};
struct CUmod_st {
  const HostKernel* kernel;
  CUcontext context;
};
struct CUgraphExec_st : CUgraph_st {
  bool is_destroyed;
};

namespace {
std::deque<CUctx_st>& gpus() {
  static auto* all = [] {
    auto* all = new std::deque<CUctx_st>;
    std::istringstream list(setting("GPUS"));
    for (int generation; list >> generation;) all->push_back({generation});
    return all;
  }();
  return *all;
}

size_t memory() { return std::stoull(setting("MEMORY")); }

void run_until(CUstream stream, size_t position) {
  require(!stream->capture, "nothing waits for a stream that is being captured");
  for (; stream->done < position; stream->done++)
    stream->waiting.front()(), stream->waiting.pop_front();
}

size_t end_of(CUstream stream) { return stream->done + stream->waiting.size(); }

CUresult copy(void* to, const void* from, size_t bytes, CUstream stream) {
  enqueue(stream, [=] { memcpy(to, from, bytes); });
  return CUDA_SUCCESS;
}

template <typename T, typename U>
CUresult give(T* place, U value) {
  return *place = value, CUDA_SUCCESS;
}
}  // namespace

CUresult cuInit(unsigned) { return gpus().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) {
  return give(version, own_version / 100 * 1000 + own_version % 100 * 10);
}
CUresult cuDeviceGetCount(int* count) { return give(count, gpus().size()); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, memory()); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, &gpus().at(device));
}
CUresult cuCtxPushCurrent(CUcontext context) {
  return thread_contexts().push_back(context), CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  uses_phantom = false;
  return *context = current(), thread_contexts().pop_back(), CUDA_SUCCESS;
}
CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return give(stream, new CUstream_st{current()});
}
CUresult cuEventCreate(CUevent* event, unsigned) {
  return current(), give(event, new CUevent_st{});
}

CUresult cuGetErrorName(CUresult status, const char** name) {
#define NAME(code) \
  if (status == code) return give(name, #code)
  NAME(CUDA_ERROR_NO_DEVICE);
  NAME(CUDA_ERROR_OUT_OF_MEMORY);
  NAME(CUDA_ERROR_INVALID_IMAGE);
  NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
  return *name = nullptr, CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice device) {
  return snprintf(name, len, "Simulated %d", gpus().at(device).generation), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
    return give(value, gpus().at(device).generation / 10);
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    return give(value, gpus().at(device).generation % 10);
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER_IN_CONTEXT(CUDA_ERROR_ILLEGAL_ADDRESS);
  return run_until(stream, end_of(stream)), CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  require(!stream->capture, "no upload is captured");
  return give(event, CUevent_st{stream, end_of(stream)});
}

CUresult cuEventQuery(CUevent event) {
  ENTER(CUDA_ERROR_UNKNOWN);
  return !event->stream || event->stream->done >= event->position ? CUDA_SUCCESS
                                                                  : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  ENTER(CUDA_ERROR_UNKNOWN);
  if (event->stream) run_until(event->stream, event->position);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  ENTER_IN_CONTEXT(CUDA_ERROR_OUT_OF_MEMORY, std::to_string(bytes));
  if (bytes > memory() - current()->used_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  // Real memory starts as NaNs, so that reading what was never written shows.
  *address = CUdeviceptr(is_phantom(bytes)
                             ? mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                             : memset(memalign(256, bytes), 0xff, bytes));
  current()->allocations[*address] = bytes, current()->used_bytes += bytes;
  return CUDA_SUCCESS;
}

// It doesn't wait, so the sanitizer catches any work that still uses the memory.
CUresult cuMemFree(CUdeviceptr address) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  size_t bytes = current()->allocations.at(address);
  current()->used_bytes -= bytes, current()->allocations.erase(address);
  is_phantom(bytes) ? void(munmap((void*)address, bytes)) : free((void*)address);
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  ENTER_IN_CONTEXT(CUDA_ERROR_OUT_OF_MEMORY);
  return give(address, malloc(bytes));
}

CUresult cuMemFreeHost(void* address) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  return free(address), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  ENTER(CUDA_ERROR_UNKNOWN, std::to_string(bytes));
  return require_on_device((void*)to, bytes), copy((void*)to, from, bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER(CUDA_ERROR_UNKNOWN);
  return require_on_device((void*)from, bytes), copy(to, (void*)from, bytes, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER(CUDA_ERROR_UNKNOWN, std::to_string(bytes));
  return require_on_device((void*)to, bytes), require_on_device((void*)from, bytes),
         copy((void*)to, (void*)from, bytes, stream);
}

// An image is a line of `sm` or `compute`, a generation and NVRTC's version, and then the source.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  char kind[8];
  int generation, version, start;
  require(sscanf((const char*)image, "%7s %d %d%n", kind, &generation, &version, &start) == 3,
          "an image is NVRTC's");
  ENTER_IN_CONTEXT(CUDA_ERROR_INVALID_IMAGE, kind + ("_" + std::to_string(generation)));
  bool is_cubin = kind == std::string("sm");
  if (generation > current()->generation ||
      (is_cubin && generation / 10 != current()->generation / 10))
    return CUDA_ERROR_NO_BINARY_FOR_GPU;
  if (is_cubin ? version / 100 > own_version / 100 : version > own_version)
    return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  return give(module, new CUmod_st{host_compile((const char*)image + start + 1), current()});
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return module->kernel && name == std::string(module->kernel->name)
             ? give(function, CUfunction(module))
             : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned groups, unsigned groups_y, unsigned groups_z,
                        unsigned size, unsigned size_y, unsigned size_z, unsigned, CUstream stream,
                        void** arguments, void**) {
  ENTER(CUDA_ERROR_ILLEGAL_ADDRESS);
  const HostKernel* kernel = CUmodule(function)->kernel;
  require(CUmodule(function)->context == current(), "the module is the current context's");
  require(groups && size <= 1024 && groups_y * groups_z * size_y * size_z == 1,
          "the grid is within the limits");
  std::vector<char> parameters((char*)arguments[0], (char*)arguments[0] + kernel->parameter_bytes);
  std::vector<void*> pointers;
  for (size_t i = 0; kernel->arguments[i]; i++)
    std::copy_n((void**)arguments[i + 1], kernel->arguments[i], std::back_inserter(pointers));
  for (void* pointer : pointers) require_on_device(pointer, 1);
  require((parameters.size() + 7) / 8 + pointers.size() <= 512, "the arguments fit 4 KiB");
  enqueue(stream, [=] { host_launch(kernel, groups, size, parameters.data(), pointers.data()); });
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  ENTER_IN_CONTEXT(CUDA_ERROR_UNKNOWN);
  require(!stream->capture, "captures don't nest");
  return give(&stream->capture, new CUgraph_st);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  std::lock_guard guard(machine);
  *graph = stream->capture, stream->capture = nullptr;
  return called(__func__) ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  ENTER_IN_CONTEXT(CUDA_ERROR_OUT_OF_MEMORY);
  return give(executable, new CUgraphExec_st{*graph});
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  ENTER(CUDA_ERROR_UNKNOWN);
  enqueue(stream, [=] {
    require(!executable->is_destroyed, "a graph outlives its launch");
    for (auto& work : executable->work) work();
  });
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  ENTER(CUDA_ERROR_UNKNOWN);
  return give(&executable->is_destroyed, true);
}
