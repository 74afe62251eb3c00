// libnccl, for one rank of a job whose others all hold the same values as it does.
#include <nccl.h>
#include <unistd.h>

#include "simulator.h"

struct ncclComm {
  int size;
};

ncclResult_t ncclGetVersion(int* version) {
  return *version = NCCL_VERSION(own_version / 100, own_version % 100, 1), ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t) { return "unhandled system error"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  for (int i = 0; i < NCCL_UNIQUE_ID_BYTES; i++) id->internal[i] = i;
  return called(__func__) ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int size, ncclUniqueId id, int rank) {
  for (int i = 0; i < NCCL_UNIQUE_ID_BYTES; i++) require(id.internal[i] == i, "the id is rank 0's");
  while (setting("ABSENT_RANK") == "1") pause();
  *communicator = new ncclComm{size};
  std::string details = std::to_string(rank) + " of " + std::to_string(size);
  return called(__func__, details) ? ncclSuccess : ncclSystemError;
}

template <typename T>
void multiply(const void* from, void* to, size_t count, int times, cudaStream_t stream) {
  require_on_device(from, count * sizeof(T));
  require_on_device(to, count * sizeof(T));
  enqueue(stream, [=] {
    for (size_t i = 0; i < count; i++) ((T*)to)[i] = ((const T*)from)[i] * times;
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t communicator, cudaStream_t stream) {
  require(operation == ncclSum, "it is a sum");
  if (!called(__func__)) return ncclSystemError;
  auto run = type == ncclFloat32   ? multiply<float>
             : type == ncclFloat64 ? multiply<double>
             : type == ncclInt64   ? multiply<int64_t>
                                   : nullptr;
  require(run, "the type is simulated");
  return run(from, to, count, communicator->size, stream), ncclSuccess;
}
