// libcudnn: its identity, its descriptors, pooling and batch norm. With SIMULATED_SLOPPY, those two
// take the short cuts that its documents leave room for.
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

// Gives each output, with the inputs that make it up and the divisor of their sum.
template <typename Visit>
void each_window(const cudnnPoolingStruct& pooling, const cudnnTensorStruct& x, const void* x_data,
                 const cudnnTensorStruct& y, Visit visit) {
  cudnnTensorStruct taps{x.type, 5, {1, 1, pooling.taps[0], pooling.taps[1], pooling.taps[2]}};
  bool is_max =
           pooling.mode == CUDNN_POOLING_MAX || pooling.mode == CUDNN_POOLING_MAX_DETERMINISTIC,
       keeps_nans = pooling.keeps_nans && !is_sloppy();
  y.each([&](Position output) {
    std::vector<size_t> inputs;
    taps.each([&](Position tap) {
      Position at = output;
      if (!pooling.reaches(x, at, tap)) return;
      double value = load(x.type, x_data, x.at(at));
      if (!is_max || inputs.empty())
        inputs.push_back(x.at(at));
      else if (value > load(x.type, x_data, inputs[0]) || (keeps_nans && value != value))
        inputs[0] = x.at(at);
    });
    visit(y.at(output), inputs,
          pooling.mode == CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING ? taps.len() : inputs.size());
  });
}

// The mean of a term over each channel.
template <typename Term>
std::vector<double> means(const cudnnTensorStruct& x, Term term) {
  std::vector<double> sums(x.shape[1]);
  x.each([&](Position at) { sums[at[1]] += term(at[1], x.at(at)); });
  for (double& sum : sums) sum /= x.len() / x.shape[1];
  return sums;
}

void require_norm(cudnnBatchNormMode_t mode, const cudnnTensorStruct& x,
                  const cudnnTensorStruct& channels, std::vector<const void*> vectors) {
  require(mode == CUDNN_BATCHNORM_SPATIAL && channels.rank == x.rank &&
              channels.shape == Position{1, x.shape[1], 1, 1, 1},
          "there is a value a channel");
  require(channels.type == (x.type == Number::F64 ? x.type : Number::F32), "statistics are wide");
  for (const void* data : vectors) channels.require_at(data);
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
DESCRIPTOR(Pooling);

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

cudnnStatus_t cudnnSetPoolingNdDescriptor(cudnnPoolingDescriptor_t pooling, cudnnPoolingMode_t mode,
                                          cudnnNanPropagation_t nans, int axes, const int* taps,
                                          const int* padding, const int* stride) {
  return *pooling = {{filled<3>(padding, axes, 0), filled<3>(stride, axes, 1)},
                     filled<3>(taps, axes, 1),
                     mode,
                     nans == CUDNN_PROPAGATE_NAN},
         DONE;
}

cudnnStatus_t cudnnGetPoolingNdForwardOutputDim(cudnnPoolingDescriptor_t pooling,
                                                cudnnTensorDescriptor_t x, int rank, int* shape) {
  require(rank == x->rank, "the output has the input's rank");
  return shape[0] = x->shape[0], shape[1] = x->shape[1],
         pooling->output(*x, pooling->taps.data(), shape), DONE;
}

cudnnStatus_t cudnnPoolingForward(cudnnHandle_t handle, cudnnPoolingDescriptor_t pooling,
                                  const void* alpha, cudnnTensorDescriptor_t x, const void* x_data,
                                  const void* beta, cudnnTensorDescriptor_t y, void* y_data) {
  require_overwrites(x->type, alpha, beta), x->require_at(x_data), y->require_at(y_data);
  if (!called(__func__, "channels=" + std::to_string(x->shape[1]))) return DECLINED;
  enqueue(handle->stream, [=, pooling = *pooling, x = *x, y = *y] {
    each_window(pooling, x, x_data, y, [&](size_t output, auto& inputs, double divisor) {
      double sum = 0;
      for (size_t at : inputs) sum += load(x.type, x_data, at);
      store(y.type, y_data, output, sum / divisor);
    });
  });
  return DONE;
}

cudnnStatus_t cudnnPoolingBackward(cudnnHandle_t handle, cudnnPoolingDescriptor_t pooling,
                                   const void* alpha, cudnnTensorDescriptor_t y, const void* y_data,
                                   cudnnTensorDescriptor_t dy, const void* dy_data,
                                   cudnnTensorDescriptor_t x, const void* x_data, const void* beta,
                                   cudnnTensorDescriptor_t dx, void* dx_data) {
  require_overwrites(x->type, alpha, beta), y->require_at(y_data), dy->require_at(dy_data),
      x->require_at(x_data), dx->require_at(dx_data);
  require(x->strides == dx->strides && y->strides == dy->strides,
          "a gradient has its tensor's layout");
  if (!called(__func__, pooling->mode == CUDNN_POOLING_MAX ? "racing" : "")) return DECLINED;
  enqueue(handle->stream, [=, pooling = *pooling, x = *x, y = *y] {
    std::vector<double> sums(x.len());
    each_window(pooling, x, x_data, y, [&](size_t output, auto& inputs, double divisor) {
      for (size_t at : inputs) sums[at] += load(y.type, dy_data, output) / divisor;
    });
    for (size_t at = 0; at < sums.size(); at++) store(x.type, dx_data, at, sums[at]);
  });
  return DONE;
}

cudnnStatus_t cudnnBatchNormalizationForwardTraining(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, const void* alpha, const void* beta,
    cudnnTensorDescriptor_t x, const void* x_data, cudnnTensorDescriptor_t y, void* y_data,
    cudnnTensorDescriptor_t channels, const void* weight, const void* bias, double,
    void* running_mean, void* running_variance, double epsilon, void* mean_data,
    void* factor_data) {
  require_overwrites(x->type, alpha, beta), x->require_at(x_data), y->require_at(y_data);
  require_norm(mode, *x, *channels, {weight, bias, mean_data, factor_data});
  require(!running_mean && !running_variance, "no running statistics are asked for");
  if (!called(__func__, "channels=" + std::to_string(x->shape[1]))) return DECLINED;
  enqueue(handle->stream, [=, x = *x, y = *y, wide = channels->type] {
    auto value = [&](size_t at) { return load(x.type, x_data, at); };
    auto mean = means(x, [&](int, size_t at) { return value(at); });
    auto variance = means(x, [&](int c, size_t at) {
      return is_sloppy() ? float(value(at) * value(at)) - float(mean[c] * mean[c])
                         : pow(value(at) - mean[c], 2);
    });
    x.each([&](Position at) {
      double factor = 1 / sqrt(variance[at[1]] + epsilon);
      store(wide, mean_data, at[1], mean[at[1]]), store(wide, factor_data, at[1], factor);
      store(y.type, y_data, y.at(at),
            (value(x.at(at)) - mean[at[1]]) * factor * load(wide, weight, at[1]) +
                load(wide, bias, at[1]));
    });
  });
  return DONE;
}

cudnnStatus_t cudnnBatchNormalizationBackward(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, const void* alpha, const void* beta,
    const void* channel_alpha, const void* channel_beta, cudnnTensorDescriptor_t x,
    const void* x_data, cudnnTensorDescriptor_t dy, const void* dy_data, cudnnTensorDescriptor_t dx,
    void* dx_data, cudnnTensorDescriptor_t channels, const void* weight, void* dw_data,
    void* db_data, double, const void* mean, const void* factor) {
  require_overwrites(x->type, alpha, beta),
      require_overwrites(x->type, channel_alpha, channel_beta);
  x->require_at(x_data), dy->require_at(dy_data), dx->require_at(dx_data);
  require_norm(mode, *x, *channels, {weight, dw_data, db_data, mean, factor});
  require(x->strides == dx->strides && x->strides == dy->strides,
          "a gradient has its tensor's layout");
  if (!called(__func__, "channels=" + std::to_string(x->shape[1]))) return DECLINED;
  enqueue(handle->stream, [=, x = *x, wide = channels->type] {
    auto unit = [&](int c, size_t at) {
      return (load(x.type, x_data, at) - load(wide, mean, c)) * load(wide, factor, c);
    };
    auto dw = means(x, [&](int c, size_t at) { return load(x.type, dy_data, at) * unit(c, at); });
    auto db = means(x, [&](int, size_t at) { return load(x.type, dy_data, at); });
    x.each([&](Position position) {
      size_t c = position[1], at = x.at(position), count = x.len() / x.shape[1];
      store(wide, dw_data, c, dw[c] * count), store(wide, db_data, c, db[c] * count);
      store(x.type, dx_data, at,
            (load(x.type, dy_data, at) - unit(c, at) * dw[c] - db[c]) * load(wide, weight, c) *
                load(wide, factor, c));
    });
  });
  return DONE;
}
