// What CUDA C has beyond C++. It includes no header, so that a kernel compiles quickly.
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

#define MATH(name)     \
  double name(double); \
  float name##f(float)
extern "C" {
MATH(fabs);
MATH(floor);
MATH(sqrt);
MATH(exp);
MATH(log);
MATH(expm1);
MATH(log1p);
MATH(sin);
MATH(cos);
MATH(tanh);
MATH(erf);
double pow(double, double), fmod(double, double);
float powf(float, float), fmodf(float, float);

extern struct Index {
  unsigned x;
} blockIdx, threadIdx;
void __syncthreads();
unsigned threads_at(void* place);
unsigned long long exchange(unsigned members, unsigned long long bits, int lane);
}

#define __activemask() threads_at(__builtin_return_address(0))
#define __ffs __builtin_ffs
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

struct Pointer {
  void* address;
  template <typename T>
  operator T*() {
    return (T*)address;
  }
};
