// The PTX instructions that kernels use, with the layouts that NVIDIA's PTX ISA gives under
// "Warp Level Matrix Multiply-Accumulate Instructions".
#include "host.h"
#include "simulator.h"

namespace {
unsigned pack(Number type, float low, float high) {
  unsigned word;
  return store(type, &word, 0, low), store(type, &word, 1, high), word;
}

// Runs `step` once the whole warp has arrived, on what each of its lanes has brought.
template <typename T, typename Step>
void with_whole_warp(const T* brought, Step step) {
  static const T* all[1024];
  unsigned lane = threadIdx.x % 32;
  all[threadIdx.x] = brought;
  require(threads_at(all) == ~0u, "a whole warp runs a matrix instruction");
  step(&all[threadIdx.x - lane], lane / 4, lane % 4 * 2);
  threads_at(all);
}
}  // namespace

extern "C" {
float widen_f16(unsigned bits) { return load(Number::F16, &bits, 0); }
unsigned pack_f16(float low, float high) { return pack(Number::F16, low, high); }
unsigned pack_bf16(float low, float high) { return pack(Number::Bf16, low, high); }

// Lane 8m + r points to row r of the 8 × 8 matrix m. Each lane gets two neighbours from each
// matrix.
void ldmatrix(unsigned words[4], const unsigned short* row, bool is_transposed) {
  require(uintptr_t(row) % 16 == 0, "the rows of a matrix are aligned");
  with_whole_warp(row, [&](const unsigned short* const* rows, unsigned i, unsigned j) {
    for (unsigned m = 0; m < 4; m++) {
      auto at = [&](unsigned j) { return is_transposed ? rows[8 * m + j][i] : rows[8 * m + i][j]; };
      words[m] = at(j) | unsigned(at(j + 1)) << 16;
    }
  });
}

// It adds the product of A, which is 16 × 16, and B, which is 16 × 8. A lane's factors are four
// words of A and two of B.
void mma(float* const sums[4], const unsigned factors[6], bool is_bf16) {
  Number type = is_bf16 ? Number::Bf16 : Number::F16;
  with_whole_warp(factors, [&](const unsigned* const* lanes, unsigned row, unsigned column) {
    for (unsigned sum = 0; sum < 4; sum++) {
      unsigned i = row + sum / 2 * 8, j = column + sum % 2;
      for (unsigned k = 0; k < 16; k++)
        *sums[sum] += load(type, &lanes[i % 8 * 4 + k % 8 / 2][i / 8 + k / 8 * 2], k % 2) *
                      load(type, &lanes[j * 4 + k % 8 / 2][4 + k / 8], k % 2);
    }
  });
}
}
