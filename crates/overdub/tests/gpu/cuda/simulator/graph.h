// The descriptors of cuDNN's graph API.
#include <map>

#include "images.h"

// A descriptor is its attributes. Each holds its values as 64 bits, whatever their type.
struct Descriptor {
  cudnnBackendDescriptorType_t kind;
  std::map<cudnnBackendAttributeName_t, std::vector<int64_t>> attributes;
  bool is_final = false;

  bool has(cudnnBackendAttributeName_t name) const { return attributes.count(name); }

  const std::vector<int64_t>& all(cudnnBackendAttributeName_t name) const {
    require(has(name), "attribute " + std::to_string(name) + " is set");
    return attributes.at(name);
  }

  int64_t one(cudnnBackendAttributeName_t name) const { return all(name).at(0); }
  const Descriptor& child(cudnnBackendAttributeName_t name) const {
    return *(const Descriptor*)one(name);
  }
};

// A tensor of a graph. Like the legacy API's, it has five axes here.
struct Value : cudnnTensorStruct {
  int64_t id;
  bool is_virtual, is_by_value;
  size_t alignment;

  // The number of elements from the first to the last, with any gaps.
  size_t span() const {
    return at({shape[0] - 1, shape[1] - 1, shape[2] - 1, shape[3] - 1, shape[4] - 1}) + 1;
  }
};

struct Operation {
  cudnnBackendDescriptorType_t kind;
  // A convolution's are its input, its weight and its output, without the one that it computes.
  std::vector<Value> inputs;
  Value result;
  // A pointwise mode or a reduction's operator.
  int mode = -1, axis = -1;
  cudnnConvolutionStruct window;

  bool is_convolution() const {
    return kind == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR ||
           kind == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR ||
           kind == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR;
  }
};

// Reads an operation graph's operations, and checks that their shapes fit.
std::vector<Operation> operations_of(const Descriptor& graph);

// Runs the operations in order. `addresses` has each tensor that isn't virtual, by its id, and
// `error` is added to whatever is stored.
void evaluate(const std::vector<Operation>& operations, const std::map<int64_t, void*>& addresses,
              double error);
