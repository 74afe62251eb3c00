// cuDNN's objects. A tensor has five axes here, whatever its rank.
#include <cudnn.h>

#include <array>
#include <cmath>
#include <vector>

#include "simulator.h"

using Position = std::array<int, 5>;
using Steps = std::array<int, 3>;

struct cudnnContext {
  CUstream stream;
};

struct cudnnTensorStruct {
  Number type;
  int rank;
  Position shape, strides;

  size_t at(Position position) const {
    size_t sum = 0;
    for (int axis = 0; axis < 5; axis++) sum += size_t(position[axis]) * strides[axis];
    return sum;
  }

  size_t len() const { return size_t(shape[0]) * shape[1] * shape[2] * shape[3] * shape[4]; }

  template <typename Visit>
  void each(Visit visit) const {
    for (size_t number = 0; number < len(); number++) {
      Position position;
      for (size_t axis = 5, rest = number; axis--; rest /= shape[axis])
        position[axis] = rest % shape[axis];
      visit(position);
    }
  }

  void require_at(const void* data) const {
    require(uintptr_t(data) % 16 == 0, "a tensor is aligned");
    require_on_device(data, len() * bytes_of(type));
  }
};

struct cudnnFilterStruct : cudnnTensorStruct {};

struct cudnnConvolutionStruct {
  Steps padding, stride, dilation = {1, 1, 1};
  int groups = 1;
  cudnnMathType_t math = CUDNN_DEFAULT_MATH;
  Number compute;

  void output(const cudnnTensorStruct& x, const int* taps, int* shape) const {
    for (int axis = 0; axis < x.rank - 2; axis++)
      shape[axis + 2] =
          1 + (x.shape[axis + 2] + 2 * padding[axis] - (taps[axis] - 1) * dilation[axis] - 1) /
                  stride[axis];
  }

  // Moves `at` from an output to the input under one of its taps, unless that is padding.
  bool reaches(const cudnnTensorStruct& x, Position& at, const Position& tap) const {
    for (int axis = 2; axis < 5; axis++) {
      at[axis] = at[axis] * stride[axis - 2] + tap[axis] * dilation[axis - 2] - padding[axis - 2];
      if (at[axis] < 0 || at[axis] >= x.shape[axis]) return false;
    }
    return true;
  }

  // Gives the places in the input, the weight and the output of each product that is summed.
  template <typename Visit>
  void each_product(const cudnnTensorStruct& x, const cudnnTensorStruct& w,
                    const cudnnTensorStruct& y, Visit visit) const {
    cudnnTensorStruct filter = w;
    filter.shape[0] = 1;
    std::vector<Position> taps;
    filter.each([&](Position tap) { taps.push_back(tap); });
    y.each([&](Position output) {
      for (Position tap : taps) {
        Position input = output;
        tap[0] = output[1], input[1] = output[1] / (y.shape[1] / groups) * w.shape[1] + tap[1];
        if (reaches(x, input, tap)) visit({x.at(input), w.at(tap), y.at(output)});
      }
    });
  }
};

template <size_t N>
std::array<int, N> filled(const int* values, int count, int filler) {
  require(count == N || count == N - 1, "there are two or three spatial axes");
  std::array<int, N> all;
  for (int i = 0; i < int(N); i++) all[i] = i < count ? values[i] : filler;
  return all;
}

constexpr cudnnStatus_t DONE = CUDNN_STATUS_SUCCESS, DECLINED = CUDNN_STATUS_NOT_SUPPORTED;
