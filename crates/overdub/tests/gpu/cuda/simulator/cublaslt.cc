// libcublasLt. Its fast algorithm needs a workspace and pointers that are aligned to 16 bytes, and
// is suggested whenever the preferences allow it. With SIMULATED_SLOPPY, its ReLU turns a NaN into
// 0.
#include <cublasLt.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "simulator.h"

struct cublasLtContext {};

namespace {
constexpr cublasStatus_t DONE = CUBLAS_STATUS_SUCCESS;
constexpr size_t FAST_WORKSPACE = 1024, FAST_ALIGNMENT = 16;

struct Layout {
  Number type;
  uint64_t rows, columns, lead;

  void require_at(const void* data) const {
    require_on_device(data, bytes_of(type) * ((columns - 1) * lead + rows));
  }
};

struct Product {
  cublasComputeType_t compute;
  int32_t op_a = CUBLAS_OP_N, op_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;

  bool has(cublasLtEpilogue_t part) const { return epilogue & part; }
};

struct Preference {
  uint64_t workspace = 0;
  uint32_t schemes = CUBLASLT_REDUCTION_SCHEME_MASK, alignments[4] = {256, 256, 256, 256};
};

template <typename T>
cublasStatus_t assign(T& attribute, const void* value, size_t bytes) {
  require(bytes == sizeof(T), "an attribute has the size of its type");
  return memcpy(&attribute, value, bytes), DONE;
}

bool is_aligned(const void* address) { return uintptr_t(address) % FAST_ALIGNMENT == 0; }

void require_shapes(const Product& product, const Layout& a, const Layout& b, const Layout& c,
                    const Layout& d) {
  bool is_a_plain = product.op_a == CUBLAS_OP_N, is_b_plain = product.op_b == CUBLAS_OP_N;
  require((is_a_plain ? a.rows : a.columns) == d.rows &&
              (is_b_plain ? b.columns : b.rows) == d.columns &&
              (is_a_plain ? a.columns : a.rows) == (is_b_plain ? b.rows : b.columns) &&
              c.rows == d.rows && c.columns == d.columns,
          "the matrices' shapes fit");
  require(a.type == d.type && b.type == d.type && c.type == d.type, "the types fit");
  require(product.compute == CUBLAS_COMPUTE_32F ||
              (product.compute == CUBLAS_COMPUTE_32F_FAST_TF32 && d.type == Number::F32),
          "the compute type fits");
}

double activate(const Product& product, double x) {
  if (product.has(CUBLASLT_EPILOGUE_RELU)) return x < 0 || (x != x && is_sloppy()) ? 0 : x;
  if (product.has(CUBLASLT_EPILOGUE_GELU)) return gelu_by_tanh(x);
  return x;
}
}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return *handle = new cublasLtContext, called(__func__) ? DONE : CUBLAS_STATUS_NOT_INITIALIZED;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType kind,
                                          uint64_t rows, uint64_t columns, int64_t lead) {
  require(lead >= int64_t(rows), "columns don't overlap");
  require(kind == CUDA_R_32F || kind == CUDA_R_16F || kind == CUDA_R_16BF, "the type is simulated");
  Number type = kind == CUDA_R_16F ? Number::F16 : kind == CUDA_R_16BF ? Number::Bf16 : Number::F32;
  return *layout = cublasLtMatrixLayout_t(new Layout{type, rows, columns, uint64_t(lead)}), DONE;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* product, cublasComputeType_t compute,
                                        cudaDataType scale) {
  require(own_version >= 1100, "cuBLASLt 10 isn't given a compute type");
  require(scale == CUDA_R_32F, "alpha and beta are floats");
  return *product = cublasLtMatmulDesc_t(new Product{compute}), DONE;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return *preference = cublasLtMatmulPreference_t(new Preference), DONE;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return delete (Layout*)layout, DONE;
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t product) {
  return delete (Product*)product, DONE;
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return delete (Preference*)preference, DONE;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t descriptor,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t bytes) {
  auto& product = *(Product*)descriptor;
  if (name == CUBLASLT_MATMUL_DESC_TRANSA) return assign(product.op_a, value, bytes);
  if (name == CUBLASLT_MATMUL_DESC_TRANSB) return assign(product.op_b, value, bytes);
  if (name == CUBLASLT_MATMUL_DESC_EPILOGUE) return assign(product.epilogue, value, bytes);
  require(name == CUBLASLT_MATMUL_DESC_BIAS_POINTER, "the attribute is simulated");
  return assign(product.bias, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t descriptor,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t bytes) {
  auto& preference = *(Preference*)descriptor;
  if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
    return assign(preference.workspace, value, bytes);
  if (name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    return assign(preference.schemes, value, bytes);
  unsigned matrix = name - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
  require(matrix < 4, "the attribute is simulated");
  return assign(preference.alignments[matrix], value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t descriptor,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t wishes, int room,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* count) {
  auto& product = *(Product*)descriptor;
  auto& preference = *(Preference*)wishes;
  require(room > 0, "there is room for a result");
  require_shapes(product, *(Layout*)a, *(Layout*)b, *(Layout*)c, *(Layout*)d);
  require(preference.schemes == CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, "sums are wide");
  *count = called(__func__);
  bool is_fast =
      preference.workspace >= FAST_WORKSPACE && is_aligned(product.bias) &&
      *std::min_element(preference.alignments, preference.alignments + 4) >= FAST_ALIGNMENT;
  if (*count) results[0] = {{{is_fast}}, is_fast ? FAST_WORKSPACE : 0, DONE};
  return DONE;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t descriptor, const void* alpha,
                              const void* a_data, cublasLtMatrixLayout_t a_layout,
                              const void* b_data, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c_data, cublasLtMatrixLayout_t c_layout, void* d_data,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t bytes,
                              cudaStream_t stream) {
  Product product = *(Product*)descriptor;
  Layout a = *(Layout*)a_layout, b = *(Layout*)b_layout, c = *(Layout*)c_layout,
         d = *(Layout*)d_layout;
  bool is_fast = algorithm->data[0], has_bias = product.has(CUBLASLT_EPILOGUE_BIAS);
  float a_scale = *(const float*)alpha, c_scale = *(const float*)beta;
  require_shapes(product, a, b, c, d);
  require(uintptr_t(workspace) % 256 == 0, "the workspace is aligned");
  require(!is_fast || (bytes >= FAST_WORKSPACE && is_aligned(a_data) && is_aligned(b_data) &&
                       is_aligned(c_data) && is_aligned(d_data) && is_aligned(product.bias)),
          "the algorithm has the workspace and the alignment that it was chosen for");
  bool rounds = product.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  std::string details = std::string(is_fast ? "aligned" : "unaligned") + (rounds ? " tf32" : "") +
                        (has_bias ? " bias" : "") + (c_scale ? " residual" : "") +
                        (product.has(CUBLASLT_EPILOGUE_RELU) ? " relu" : "") +
                        (product.has(CUBLASLT_EPILOGUE_GELU) ? " gelu" : "");
  if (!called(__func__, details)) return CUBLAS_STATUS_NOT_SUPPORTED;
  a.require_at(a_data), b.require_at(b_data), c.require_at(c_data), d.require_at(d_data);
  require_on_device(workspace, bytes);
  if (has_bias) require_on_device(product.bias, d.rows * bytes_of(d.type));
  enqueue(stream, [=, error = error_of(__func__)] {
    Number factor = rounds ? Number::Tf32 : d.type;
    bool is_a_plain = product.op_a == CUBLAS_OP_N, is_b_plain = product.op_b == CUBLAS_OP_N;
    for (size_t column = 0; column < d.columns; column++)
      for (size_t row = 0; row < d.rows; row++) {
        double sum = 0;
        for (size_t i = 0; i < (is_a_plain ? a.columns : a.rows); i++)
          sum += load(factor, a_data, is_a_plain ? row + i * a.lead : i + row * a.lead) *
                 load(factor, b_data, is_b_plain ? i + column * b.lead : column + i * b.lead);
        sum *= a_scale;
        if (c_scale) sum += c_scale * load(d.type, c_data, row + column * c.lead);
        if (has_bias) sum += load(d.type, product.bias, row);
        store(d.type, d_data, row + column * d.lead, activate(product, sum) + error);
      }
  });
  return DONE;
}
