// What the simulated libraries share. They are built against NVIDIA's headers, compute on the host,
// and end the process when they are used in a way that NVIDIA's documents forbid.
#include <cuda.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>

// The file's own, which version.cc gives it: its version as 100 × major + minor, and its CUDA's.
extern "C" const int own_version, own_cuda;

void require(bool holds, const std::string& rule);

// A setting, from the variable SIMULATED_<name>.
std::string setting(const char* name);

// Adds a line to the file $SIMULATED_LOG. It is false if SIMULATED_FAILURES names the function.
bool called(const char* function, const std::string& details = "");

// Whether routines take the short cuts that their documents leave room for.
inline bool is_sloppy() { return !setting("SLOPPY").empty(); }

// What a function adds to each result: nothing, unless SIMULATED_WRONG names it.
inline double error_of(const std::string& function) {
  return (" " + setting("WRONG") + " ").find(" " + function + " ") != std::string::npos ? 100 : 0;
}

// Checks that the stream's context is current. The work is done only when something waits for it.
void enqueue(CUstream stream, std::function<void()> work);
bool is_capturing(CUstream stream);

// Checks that the bytes lie in one allocation of the current context.
void require_on_device(const void* address, size_t bytes);

// An element type, which is read and written as a double.
enum class Number { F64, F32, Tf32, F16, Bf16 };

inline size_t bytes_of(Number type) {
  return type == Number::F64 ? 8 : type >= Number::F16 ? 2 : 4;
}

// To the nearest float without its low bits, and to the even of two that are as near.
inline uint32_t rounded(float value, int dropped) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  if (value != value) return 0x7fc00000;
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped << dropped;
}

inline double load(Number type, const void* start, size_t at) {
  if (type == Number::F64) return ((const double*)start)[at];
  if (type == Number::F32) return ((const float*)start)[at];
  if (type == Number::F16) return ((const _Float16*)start)[at];
  uint32_t bits = type == Number::Tf32 ? rounded(((const float*)start)[at], 13)
                                       : uint32_t(((const uint16_t*)start)[at]) << 16;
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

inline void store(Number type, void* start, size_t at, double value) {
  if (type == Number::F64)
    ((double*)start)[at] = value;
  else if (type == Number::F16)
    ((_Float16*)start)[at] = value;
  else if (type == Number::Bf16)
    ((uint16_t*)start)[at] = rounded(value, 16) >> 16;
  else
    ((float*)start)[at] = value;
}

inline double gelu_by_tanh(double x) {
  return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
}

// Checks that a result replaces what was there, which is all that is simulated.
inline void require_overwrites(Number type, const void* alpha, const void* beta) {
  Number scalar = type == Number::F64 ? type : Number::F32;
  require(load(scalar, alpha, 0) == 1 && load(scalar, beta, 0) == 0, "alpha is 1 and beta is 0");
}
