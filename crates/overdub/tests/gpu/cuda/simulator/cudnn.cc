// libcudnn: its identity and its descriptors.
#include <dlfcn.h>

#include "images.h"

namespace {
// As the real one does, it ends the process if a part that it forwards to can't be found.
void* part(const char* name) {
  std::string file = "libcudnn_" + std::string(name) + ".so." + std::to_string(own_version / 100);
  void* library = dlopen(file.c_str(), RTLD_NOW);
  require(library, file + " can be opened");
  return library;
}

void require_core() {
  if (own_version >= 800) part(own_version >= 900 ? "graph" : "ops_infer");
}

cudnnStatus_t check(const char* name) {
  return *(const int*)dlsym(part(name), "own_version") == own_version
             ? DONE
             : CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH;
}

Number number(cudnnDataType_t type) {
  require(type != CUDNN_DATA_BFLOAT16 || own_version >= 800, "cuDNN 7 gets no bf16");
  return type == CUDNN_DATA_DOUBLE     ? Number::F64
         : type == CUDNN_DATA_HALF     ? Number::F16
         : type == CUDNN_DATA_BFLOAT16 ? Number::Bf16
                                       : Number::F32;
}
}  // namespace

cudnnStatus_t cudnnGetProperty(libraryPropertyType property, int* value) {
  return require_core(),
         *value = property == MAJOR_VERSION   ? own_version / 100
                  : property == MINOR_VERSION ? own_version % 100
                                              : 2,
         DONE;
}

size_t cudnnGetCudartVersion() { return require_core(), own_cuda * 1000; }
const char* cudnnGetErrorString(cudnnStatus_t) { return "CUDNN_STATUS_NOT_SUPPORTED"; }
cudnnStatus_t cudnnOpsVersionCheck() { return check("ops"); }
cudnnStatus_t cudnnCnnVersionCheck() { return check("cnn"); }
cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return *handle = new cudnnContext{}, called(__func__) ? DONE : DECLINED;
}
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, DONE;
}

#define DESCRIPTOR(Kind)                                                               \
  cudnnStatus_t cudnnCreate##Kind##Descriptor(cudnn##Kind##Descriptor_t* descriptor) { \
    if (own_version >= 900) part("ops");                                               \
    return *descriptor = new cudnn##Kind##Struct{}, DONE;                              \
  }                                                                                    \
  cudnnStatus_t cudnnDestroy##Kind##Descriptor(cudnn##Kind##Descriptor_t descriptor) { \
    return delete descriptor, DONE;                                                    \
  }
DESCRIPTOR(Tensor);
DESCRIPTOR(Filter);
DESCRIPTOR(Convolution);

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t descriptor, cudnnDataType_t type,
                                         int rank, const int* shape, const int* strides) {
  return *descriptor = {number(type), rank, filled<5>(shape, rank, 1), filled<5>(strides, rank, 0)},
         DONE;
}

cudnnStatus_t cudnnSetFilterNdDescriptor(cudnnFilterDescriptor_t descriptor, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int rank, const int* shape) {
  *descriptor = {{number(type), rank, filled<5>(shape, rank, 1)}};
  int stride = 1;
  for (int axis : format == CUDNN_TENSOR_NCHW ? Position{4, 3, 2, 1, 0} : Position{1, 4, 3, 2, 0})
    descriptor->strides[axis] = stride, stride *= descriptor->shape[axis];
  return DONE;
}

cudnnStatus_t cudnnSetConvolutionNdDescriptor(cudnnConvolutionDescriptor_t descriptor, int axes,
                                              const int* padding, const int* stride,
                                              const int* dilation, cudnnConvolutionMode_t mode,
                                              cudnnDataType_t compute) {
  require(mode == CUDNN_CROSS_CORRELATION, "a kernel isn't flipped twice");
  descriptor->padding = filled<3>(padding, axes, 0),
  descriptor->stride = filled<3>(stride, axes, 1),
  descriptor->dilation = filled<3>(dilation, axes, 1);
  return descriptor->compute = number(compute), DONE;
}
