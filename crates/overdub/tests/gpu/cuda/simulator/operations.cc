// What the operations of a cuDNN graph mean. Each runs in turn, and nothing is fused.
#include "graph.h"

namespace {
#define PORT(name) value_of(descriptor.child(CUDNN_ATTR_OPERATION_##name))
#define KIND(name) CUDNN_BACKEND_OPERATION_##name##_DESCRIPTOR

template <size_t N>
std::array<int, N> padded(const std::vector<int64_t>& values, int filler) {
  return filled<N>(std::vector<int>(values.begin(), values.end()).data(), values.size(), filler);
}

// Indices and booleans are held as floats, which is exact.
Value value_of(const Descriptor& tensor) {
  int64_t kind = tensor.one(CUDNN_ATTR_TENSOR_DATA_TYPE);
  auto& shape = tensor.all(CUDNN_ATTR_TENSOR_DIMENSIONS);
  auto& strides = tensor.all(CUDNN_ATTR_TENSOR_STRIDES);
  require(shape.size() == strides.size(), "each axis has a stride");
  for (int64_t stride : strides) require(stride > 0, "strides are positive");
  return {{kind == CUDNN_DATA_HALF       ? Number::F16
           : kind == CUDNN_DATA_BFLOAT16 ? Number::Bf16
                                         : Number::F32,
           int(shape.size()), padded<5>(shape, 1), padded<5>(strides, 0)},
          tensor.one(CUDNN_ATTR_TENSOR_UNIQUE_ID),
          bool(tensor.one(CUDNN_ATTR_TENSOR_IS_VIRTUAL)),
          bool(tensor.one(CUDNN_ATTR_TENSOR_IS_BY_VALUE)),
          size_t(tensor.one(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT))};
}

// Returns a convolution's input, weight and output.
std::array<Value, 3> images_of(const Operation& operation) {
  auto &a = operation.inputs[0], &b = operation.inputs[1], &c = operation.result;
  if (operation.kind == KIND(CONVOLUTION_FORWARD)) return {a, b, c};
  if (operation.kind == KIND(CONVOLUTION_BACKWARD_DATA)) return {c, a, b};
  return {a, c, b};
}

Operation convolution(Operation operation, const Descriptor& window) {
  require(window.one(CUDNN_ATTR_CONVOLUTION_CONV_MODE) == CUDNN_CROSS_CORRELATION,
          "a kernel isn't flipped twice");
  require(window.one(CUDNN_ATTR_CONVOLUTION_COMP_TYPE) == CUDNN_DATA_FLOAT, "sums are wide");
  auto [x, w, y] = images_of(operation);
  require(window.one(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS) == x.rank - 2, "the window fits");
  auto& own = operation.window;
  own.padding = padded<3>(window.all(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS), 0);
  own.stride = padded<3>(window.all(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES), 1);
  own.dilation = padded<3>(window.all(CUDNN_ATTR_CONVOLUTION_DILATIONS), 1);
  own.groups = x.shape[1] / w.shape[1];
  Steps after = padded<3>(window.all(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS), 0);
  Position shape = {x.shape[0], w.shape[0], 1, 1, 1};
  for (int axis = 0; axis < 3; axis++) x.shape[axis + 2] += after[axis] - own.padding[axis];
  own.output(x, &w.shape[2], shape.data());
  require(shape == y.shape, "the output has the size that the window gives it");
  return operation;
}

Operation pointwise(const Descriptor& descriptor) {
  auto& function = descriptor.child(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
  Operation operation{descriptor.kind,
                      {PORT(POINTWISE_XDESC)},
                      PORT(POINTWISE_YDESC),
                      int(function.one(CUDNN_ATTR_POINTWISE_MODE))};
  if (function.has(CUDNN_ATTR_POINTWISE_AXIS))
    operation.axis = function.one(CUDNN_ATTR_POINTWISE_AXIS);
  for (auto name : {CUDNN_ATTR_OPERATION_POINTWISE_BDESC, CUDNN_ATTR_OPERATION_POINTWISE_TDESC})
    if (descriptor.has(name)) operation.inputs.push_back(value_of(descriptor.child(name)));
  for (auto& input : operation.inputs)
    for (int axis = 0; axis < 5; axis++)
      require(input.rank == operation.result.rank &&
                  (input.shape[axis] == 1 || input.shape[axis] == operation.result.shape[axis]),
              "a pointwise input broadcasts to the output");
  return operation;
}

Operation operation_of(const Descriptor& descriptor) {
  auto kind = descriptor.kind;
#define CONVOLUTION(pass, a, b, c)                                               \
  convolution({kind,                                                             \
               {PORT(CONVOLUTION_##pass##_##a), PORT(CONVOLUTION_##pass##_##b)}, \
               PORT(CONVOLUTION_##pass##_##c)},                                  \
              descriptor.child(CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_CONV_DESC))
  if (kind == KIND(CONVOLUTION_FORWARD)) return CONVOLUTION(FORWARD, X, W, Y);
  if (kind == KIND(CONVOLUTION_BACKWARD_DATA)) return CONVOLUTION(BWD_DATA, W, DY, DX);
  if (kind == KIND(CONVOLUTION_BACKWARD_FILTER)) return CONVOLUTION(BWD_FILTER, X, DY, DW);
  if (kind == KIND(POINTWISE)) return pointwise(descriptor);
  if (kind == KIND(RESHAPE)) return {kind, {PORT(RESHAPE_XDESC)}, PORT(RESHAPE_YDESC)};
  if (kind == KIND(REDUCTION)) {
    auto& reduction = descriptor.child(CUDNN_ATTR_OPERATION_REDUCTION_DESC);
    return {kind,
            {PORT(REDUCTION_XDESC)},
            PORT(REDUCTION_YDESC),
            int(reduction.one(CUDNN_ATTR_REDUCTION_OPERATOR))};
  }
  require(kind == KIND(MATMUL), "the operation is simulated");
  Value a = PORT(MATMUL_ADESC), b = PORT(MATMUL_BDESC), c = PORT(MATMUL_CDESC);
  require(a.rank == 4 && a.shape[3] == b.shape[2] && a.shape[1] % b.shape[1] == 0 &&
              c.shape == Position{a.shape[0], a.shape[1], a.shape[2], b.shape[3], 1},
          "the matrices' shapes fit");
  return {kind, {a, b}, c};
}

double apply(const Operation& operation, const double* x, Position at) {
  switch (operation.mode) {
    case CUDNN_POINTWISE_ADD:
      return x[0] + x[1];
    case CUDNN_POINTWISE_SUB:
      return x[0] - x[1];
    case CUDNN_POINTWISE_MUL:
      return x[0] * x[1];
    case CUDNN_POINTWISE_DIV:
      return x[0] / x[1];
    case CUDNN_POINTWISE_EXP:
      return exp(x[0]);
    case CUDNN_POINTWISE_LOG:
      return log(x[0]);
    case CUDNN_POINTWISE_IDENTITY:
      return x[0];
    case CUDNN_POINTWISE_CMP_GE:
      return x[0] >= x[1];
    case CUDNN_POINTWISE_GEN_INDEX:
      return at.at(operation.axis);
    case CUDNN_POINTWISE_BINARY_SELECT:
      return x[2] ? x[0] : x[1];
    case CUDNN_POINTWISE_RELU_FWD:
      return x[0] < 0 ? 0 : x[0];
    case CUDNN_POINTWISE_SIGMOID_FWD:
      return 1 / (1 + exp(-x[0]));
    case CUDNN_POINTWISE_SWISH_FWD:
      return x[0] / (1 + exp(-x[0]));
    case CUDNN_POINTWISE_GELU_FWD:
      return x[0] * (1 + erf(x[0] / sqrt(2))) / 2;
    case CUDNN_POINTWISE_GELU_APPROX_TANH_FWD:
      return gelu_by_tanh(x[0]);
  }
  return require(false, "the pointwise mode is simulated"), 0;
}

// Returns the position in `part` that stands for this one in `whole`. Along each axis, a position
// of the former stands for a run of the latter's.
size_t shared(const Value& part, const Value& whole, Position at) {
  for (int axis = 0; axis < 5; axis++)
    if (part.shape[axis] != whole.shape[axis]) at[axis] /= whole.shape[axis] / part.shape[axis];
  return part.at(at);
}

// A tensor's elements, at the places that its strides give them.
using Elements = std::vector<double>;

Elements compute(const Operation& operation, const std::vector<const double*>& inputs) {
  auto &a = operation.inputs[0], &b = operation.inputs.back(), &c = operation.result;
  if (operation.kind == KIND(RESHAPE)) return Elements(inputs[0], inputs[0] + a.span());
  Elements result(c.span());
  if (operation.is_convolution()) {
    auto [x, w, y] = images_of(operation);
    // Which of the input, the weight and the output is computed.
    int unknown = c.id == x.id ? 0 : c.id == w.id ? 1 : 2;
    operation.window.each_product(x, w, y, [&](std::array<size_t, 3> at) {
      result[at[unknown]] += inputs[0][at[unknown == 0]] * inputs[1][at[unknown == 2 ? 1 : 2]];
    });
  } else if (operation.kind == KIND(MATMUL)) {
    c.each([&](Position at) {
      const double* row = inputs[0] + a.at({at[0], at[1], at[2]});
      const double* column = inputs[1] + b.at({at[0], at[1] / (c.shape[1] / b.shape[1]), 0, at[3]});
      size_t depth = a.shape[3], along_row = a.strides[3], along_column = b.strides[2];
      double sum = 0;
      for (size_t i = 0; i < depth; i++) sum += row[i * along_row] * column[i * along_column];
      result[c.at(at)] = sum;
    });
  } else if (operation.kind == KIND(REDUCTION)) {
    bool is_max = operation.mode == CUDNN_REDUCE_TENSOR_MAX;
    require(is_max || operation.mode == CUDNN_REDUCE_TENSOR_ADD, "the reduction is simulated");
    result.assign(c.span(), is_max ? -INFINITY : 0);
    a.each([&](Position at) {
      double &total = result[shared(c, a, at)], x = inputs[0][a.at(at)];
      total = is_max ? fmax(total, x) : total + x;
    });
  } else {
    c.each([&](Position at) {
      double x[3];
      for (size_t i = 0; i < inputs.size(); i++)
        x[i] = inputs[i][shared(operation.inputs[i], c, at)];
      result[c.at(at)] = apply(operation, x, at);
    });
  }
  return result;
}
}  // namespace

std::vector<Operation> operations_of(const Descriptor& graph) {
  std::vector<Operation> all;
  for (int64_t operation : graph.all(CUDNN_ATTR_OPERATIONGRAPH_OPS))
    all.push_back(operation_of(*(const Descriptor*)operation));
  return all;
}

void evaluate(const std::vector<Operation>& operations, const std::map<int64_t, void*>& addresses,
              double error) {
  std::map<int64_t, Elements> known;
  for (auto& operation : operations) {
    std::vector<const double*> inputs;
    for (auto& input : operation.inputs) {
      auto [entry, is_new] = known.try_emplace(input.id, input.span());
      Elements& elements = entry->second;
      if (is_new) {
        require(!input.is_virtual, "a virtual tensor is computed before it is read");
        // Every simulated engine uses tensor cores.
        bool rounds = operation.is_convolution() && input.type == Number::F32;
        void* data = addresses.at(input.id);
        for (size_t at = 0; at < elements.size(); at++)
          elements[at] = load(rounds ? Number::Tf32 : input.type, data, at);
      }
      inputs.push_back(elements.data());
    }
    auto& result = operation.result;
    Elements& elements = known[result.id] = compute(operation, inputs);
    for (double& element : elements) {
      float cell;
      store(result.type, &cell, 0, element), element = load(result.type, &cell, 0);
    }
    if (result.is_virtual) continue;
    void* data = addresses.at(result.id);
    result.each([&](Position at) {
      store(result.type, data, result.at(at), elements[result.at(at)] + error);
    });
  }
}
