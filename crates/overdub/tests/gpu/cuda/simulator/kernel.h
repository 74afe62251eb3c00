// What CUDA C has beyond C++. It includes no header, so that a kernel compiles quickly.
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

#define MATH(name)     \
  double name(double); \
  float name##f(float)
extern "C" {
MATH(fabs);
MATH(floor);
MATH(sqrt);
MATH(exp);
MATH(exp2);
MATH(log);
MATH(expm1);
MATH(log1p);
MATH(sin);
MATH(cos);
MATH(tanh);
MATH(erf);
double pow(double, double), fmod(double, double), fmax(double, double);
float powf(float, float), fmodf(float, float), fmaxf(float, float);

extern struct Index {
  unsigned x;
} blockIdx, threadIdx;
void __syncthreads();
unsigned threads_at(void* place);
unsigned long long exchange(unsigned members, unsigned long long bits, int lane);

// The instructions that kernels reach through inline PTX, which are in instructions.cc.
float widen_f16(unsigned bits);
unsigned pack_f16(float low, float high), pack_bf16(float low, float high);
void ldmatrix(unsigned words[4], const unsigned short* row, bool is_transposed);
void mma(float* const sums[4], const unsigned factors[6], bool is_bf16);
}

#define load_matrices(row) matrices<Words<4>>(row, false)
#define load_transposed(row) matrices<Words<4>>(row, true)
template <typename Words>
Words matrices(const unsigned short* row, bool is_transposed) {
  Words all;
  return ldmatrix(all.words, row, is_transposed), all;
}

#define multiply_f16 multiply<false>
#define multiply_bf16 multiply<true>
template <bool is_bf16>
void multiply(float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1, unsigned a2,
              unsigned a3, unsigned b0, unsigned b1, float c0, float c1, float c2, float c3) {
  float* sums[] = {&(d0 = c0), &(d1 = c1), &(d2 = c2), &(d3 = c3)};
  unsigned factors[] = {a0, a1, a2, a3, b0, b1};
  mma(sums, factors, is_bf16);
}

#define __activemask() threads_at(__builtin_return_address(0))
#define __ffs __builtin_ffs
#define __fdividef(a, b) ((a) / (b))
#define __float_as_int(x) __builtin_bit_cast(int, float(x))
#define __int_as_float(x) __builtin_bit_cast(float, int(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, double(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))

template <typename T>
T __shfl_sync(unsigned members, T x, int lane) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &x, sizeof x);
  bits = exchange(members, bits, lane);
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}
template <typename T>
T __shfl_xor_sync(unsigned members, T x, int bit) {
  return __shfl_sync(members, x, (threadIdx.x % 32) ^ bit);
}

// Threads take turns, so these need no lock.
template <typename T>
T replace(T* place, T value) {
  T old = *place;
  *place = value;
  return old;
}
inline int atomicAdd(int* place, int x) { return replace(place, int(unsigned(*place) + x)); }
inline float atomicAdd(float* place, float x) { return replace(place, *place + x); }
inline int atomicMin(int* place, int x) { return replace(place, x < *place ? x : *place); }
inline int atomicMax(int* place, int x) { return replace(place, x > *place ? x : *place); }

// A pointer, or a table of pointers, as whichever type the kernel takes.
struct Argument {
  void* const* first;
  template <typename T>
  operator T() {
    return *(T*)first;
  }
};
