// libcublas.
#include <cublas_v2.h>

#include "simulator.h"

struct cublasContext {
  CUstream stream;
};

cublasStatus_t cublasGetProperty(libraryPropertyType property, int* value) {
  return *value = property == MAJOR_VERSION   ? own_version / 100
                  : property == MINOR_VERSION ? own_version % 100
                                              : 1,
         CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return *handle = new cublasContext{},
         called(__func__) ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_ARCH_MISMATCH;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetWorkspace(cublasHandle_t, void* workspace, size_t bytes) {
  return require_on_device(workspace, bytes), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t mode) {
  return own_version >= 1100 && mode == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
             ? CUBLAS_STATUS_SUCCESS
             : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a,
                                          cublasOperation_t op_b, int m, int n, int k,
                                          const void* alpha, const void* a, cudaDataType kind,
                                          int a_lead, long long a_step, const void* b,
                                          cudaDataType b_kind, int b_lead, long long b_step,
                                          const void* beta, void* c, cudaDataType c_kind,
                                          int c_lead, long long c_step, int count,
                                          cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  Number type = kind == CUDA_R_64F    ? Number::F64
                : kind == CUDA_R_16F  ? Number::F16
                : kind == CUDA_R_16BF ? Number::Bf16
                                      : Number::F32;
  bool is_old = own_version < 1100, is_wide = type == Number::F64, is_a_plain = op_a == CUBLAS_OP_N,
       is_b_plain = op_b == CUBLAS_OP_N;
  bool rounds = type == Number::F32 && (is_old ? algorithm == CUBLAS_GEMM_DEFAULT_TENSOR_OP
                                               : compute == CUBLAS_COMPUTE_32F_FAST_TF32);
  int exact = is_old ? int(is_wide ? CUDA_R_64F : CUDA_R_32F)
                     : int(is_wide ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F);
  // The product of 16-bit floats may be written in 32 bits.
  bool promotes = (type == Number::F16 || type == Number::Bf16) && c_kind == CUDA_R_32F;
  Number result = promotes ? Number::F32 : type;
  require(kind == b_kind && (kind == c_kind || promotes) && (compute == exact || rounds) &&
              !(is_old && type == Number::Bf16),
          "the types fit");
  require(a_lead >= (is_a_plain ? m : k) && b_lead >= (is_b_plain ? k : n) && c_lead >= m,
          "columns don't overlap");
  require(m > 0 && n > 0 && k > 0 && count > 0 && count <= 65535, "the sizes are in range");
  require_overwrites(type, alpha, beta);
  bool on_tensor_cores =
      rounds || (type >= Number::F16 && (!is_old || algorithm == CUBLAS_GEMM_DEFAULT_TENSOR_OP));
  if (!called("gemm", on_tensor_cores ? "tensor_cores" : "plain"))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  require_on_device(c, bytes_of(result) * ((count - 1) * c_step + size_t(n - 1) * c_lead + m));
  auto require_factor = [&](const void* data, int rows, int columns, int lead, long long step) {
    require_on_device(data,
                      bytes_of(type) * ((count - 1) * step + size_t(columns - 1) * lead + rows));
  };
  require_factor(a, is_a_plain ? m : k, is_a_plain ? k : m, a_lead, a_step);
  require_factor(b, is_b_plain ? k : n, is_b_plain ? n : k, b_lead, b_step);
  Number factor = rounds ? Number::Tf32 : type;
  enqueue(handle->stream, [=, error = error_of("gemm")] {
    for (long long batch = 0; batch < count; batch++)
      for (size_t column = 0; column < size_t(n); column++)
        for (size_t row = 0; row < size_t(m); row++) {
          double sum = 0;
          for (size_t i = 0; i < size_t(k); i++)
            sum += load(factor, a,
                        batch * a_step + (is_a_plain ? row + i * a_lead : i + row * a_lead)) *
                   load(factor, b,
                        batch * b_step + (is_b_plain ? i + column * b_lead : column + i * b_lead));
          store(result, c, batch * c_step + row + column * c_lead, sum + error);
        }
  });
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                            int m, int n, int k, const void* alpha, const void* a,
                            cudaDataType a_kind, int a_lead, const void* b, cudaDataType b_kind,
                            int b_lead, const void* beta, void* c, cudaDataType c_kind, int c_lead,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, a_kind, a_lead, 0, b,
                                    b_kind, b_lead, 0, beta, c, c_kind, c_lead, 0, 1, compute,
                                    algorithm);
}
