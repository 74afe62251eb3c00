// libcudnn's convolutions. It suggests Winograd's, the FFT, one that races, and a plain one, in
// that order, and measures them the other way round. The first two spread a NaN over the whole
// result, and leave a rounding error in each element.
#include "images.h"

namespace {
enum Pass { FORWARD, INPUT_GRAD, WEIGHT_GRAD };

struct Algorithm {
  const char* name;
  int numbers[3];
  size_t workspace;
  bool is_transform;
};

const Algorithm ALGORITHMS[] = {
    {"winograd",
     {CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED,
      CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD_NONFUSED,
      CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD_NONFUSED},
     1 << 20,
     true},
    {"fft",
     {CUDNN_CONVOLUTION_FWD_ALGO_FFT_TILING, CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT_TILING,
      CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT_TILING},
     1 << 16,
     true},
    {"racing",
     {-1, CUDNN_CONVOLUTION_BWD_DATA_ALGO_0, CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3},
     0,
     false},
    {"plain",
     {CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, CUDNN_CONVOLUTION_BWD_DATA_ALGO_1,
      CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1},
     0,
     false},
};

const Algorithm& numbered(Pass pass, int number) {
  for (auto& algorithm : ALGORITHMS)
    if (algorithm.numbers[pass] == number) return algorithm;
  abort();
}

template <typename Result>
cudnnStatus_t list(const char* function, Pass pass, cudnnMathType_t math, bool is_timed, int room,
                   int* count, Result* results) {
  if (!called(function)) return DECLINED;
  for (int i = *count = 0; i < 4 && *count < room; i++) {
    const Algorithm& algorithm = ALGORITHMS[is_timed ? 3 - i : i];
    if (algorithm.numbers[pass] < 0) continue;
    // It reports the default arithmetic even when it has been told to use no tensor cores.
    results[(*count)++] = {
        decltype(Result::algo)(algorithm.numbers[pass]),
        DONE,
        is_timed ? 1.0f + i : -1,
        algorithm.workspace,
        algorithm.name == std::string("racing") ? CUDNN_NON_DETERMINISTIC : CUDNN_DETERMINISTIC,
        math == CUDNN_TENSOR_OP_MATH ? math : CUDNN_DEFAULT_MATH};
  }
  return DONE;
}

// The tensors are the input, the weight and the output, of which the pass computes one.
cudnnStatus_t convolve(const char* function, cudnnHandle_t handle, Pass pass,
                       std::array<cudnnTensorStruct, 3> tensors, std::array<const void*, 3> data,
                       cudnnConvolutionStruct convolution, int number, void* workspace,
                       size_t bytes) {
  const Algorithm& algorithm = numbered(pass, number);
  Number type = tensors[0].type;
  for (int i = 0; i < 3; i++)
    tensors[i].require_at(data[i]), require(tensors[i].type == type, "the types fit");
  require(convolution.compute == (type == Number::F64 ? type : Number::F32), "sums are wide");
  require(bytes >= algorithm.workspace, "the workspace is large enough"),
      require_on_device(workspace, bytes);
  bool rounds = type == Number::F32 && own_version >= 800 && convolution.math != CUDNN_FMA_MATH;
  std::string details =
      algorithm.name +
      std::string(rounds || convolution.math == CUDNN_TENSOR_OP_MATH ? " tensor_cores" : "");
  if (!called(function, details + (tensors[0].strides[1] == 1 ? " channels_last" : "")))
    return DECLINED;
  enqueue(handle->stream, [=] {
    auto& [x, w, y] = tensors;
    int result = (pass + 2) % 3, a = (result + 1) % 3, b = (result + 2) % 3;
    Number factor = rounds ? Number::Tf32 : type;
    std::vector<double> sums(tensors[result].len());
    convolution.each_product(x, w, y, [&](std::array<size_t, 3> at) {
      sums[at[result]] += load(factor, data[a], at[a]) * load(factor, data[b], at[b]);
    });
    double total = 0;
    for (double sum : sums) total += sum;
    double error = !algorithm.is_transform ? 0 : std::isfinite(total) ? 1e-20 : NAN;
    error += error_of(function);
    for (size_t at = 0; at < sums.size(); at++)
      store(type, (void*)data[result], at, sums[at] + error);
  });
  return DONE;
}
}  // namespace

cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionDescriptor_t convolution, int groups) {
  return convolution->groups = groups, DONE;
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t convolution,
                                          cudnnMathType_t math) {
  require(math != CUDNN_FMA_MATH || own_version >= 800,
          "cuDNN 7 gets only the kinds of arithmetic that it has");
  return convolution->math = math, DONE;
}

cudnnStatus_t cudnnGetConvolutionNdForwardOutputDim(cudnnConvolutionDescriptor_t convolution,
                                                    cudnnTensorDescriptor_t x,
                                                    cudnnFilterDescriptor_t w, int rank,
                                                    int* shape) {
  require(rank == x->rank && rank == w->rank && x->shape[1] == w->shape[1] * convolution->groups,
          "the weight fits the input");
  return shape[0] = x->shape[0], shape[1] = w->shape[0],
         convolution->output(*x, &w->shape[2], shape), DONE;
}

// A pass takes operands `a` and `b` to `c`. `x`, `w` and `y` tell which of those each tensor is.
#define PASS(pass, Name, Short, A, B, C, x, w, y)                                                  \
  cudnnStatus_t cudnnGetConvolution##Name##Algorithm_v7(                                           \
      cudnnHandle_t, cudnn##A##Descriptor_t, cudnn##B##Descriptor_t,                               \
      cudnnConvolutionDescriptor_t convolution, cudnn##C##Descriptor_t, int room, int* count,      \
      cudnnConvolution##Short##AlgoPerf_t* results) {                                              \
    return list(__func__, pass, convolution->math, false, room, count, results);                   \
  }                                                                                                \
  cudnnStatus_t cudnnFindConvolution##Name##AlgorithmEx(                                           \
      cudnnHandle_t handle, cudnn##A##Descriptor_t a, const void* a_data,                          \
      cudnn##B##Descriptor_t b, const void* b_data, cudnnConvolutionDescriptor_t convolution,      \
      cudnn##C##Descriptor_t c, void* c_data, int room, int* count,                                \
      cudnnConvolution##Short##AlgoPerf_t* results, void* workspace, size_t bytes) {               \
    a->require_at(a_data), b->require_at(b_data), c->require_at(c_data),                           \
        require_on_device(workspace, bytes);                                                       \
    return require(!is_capturing(handle->stream), "no measurement is captured"),                   \
           list(__func__, pass, convolution->math, true, room, count, results);                    \
  }                                                                                                \
  cudnnStatus_t cudnnGetConvolution##Name##WorkspaceSize(                                          \
      cudnnHandle_t, cudnn##A##Descriptor_t, cudnn##B##Descriptor_t, cudnnConvolutionDescriptor_t, \
      cudnn##C##Descriptor_t, cudnnConvolution##Short##Algo_t algorithm, size_t* bytes) {          \
    return *bytes = numbered(pass, algorithm).workspace, DONE;                                     \
  }                                                                                                \
  cudnnStatus_t cudnnConvolution##Name(                                                            \
      cudnnHandle_t handle, const void* alpha, cudnn##A##Descriptor_t a, const void* a_data,       \
      cudnn##B##Descriptor_t b, const void* b_data, cudnnConvolutionDescriptor_t convolution,      \
      cudnnConvolution##Short##Algo_t algorithm, void* workspace, size_t bytes, const void* beta,  \
      cudnn##C##Descriptor_t c, void* c_data) {                                                    \
    require_overwrites(a->type, alpha, beta);                                                      \
    return convolve(__func__, handle, pass, {*x, *w, *y}, {x##_data, w##_data, y##_data},          \
                    *convolution, algorithm, workspace, bytes);                                    \
  }

PASS(FORWARD, Forward, Fwd, Tensor, Filter, Tensor, a, b, c)
PASS(INPUT_GRAD, BackwardData, BwdData, Filter, Tensor, Tensor, c, a, b)
PASS(WEIGHT_GRAD, BackwardFilter, BwdFilter, Tensor, Tensor, Filter, a, c, b)
