#ifdef __CUDA_ARCH__
#define INLINE __device__ inline __attribute__((always_inline))

INLINE float widen_f16(unsigned bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)bits));
  return x;
}

INLINE unsigned pack_f16(float low, float high) {
  unsigned word;
  asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; "
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(low), "f"(high));
  return word;
}

#if __CUDA_ARCH__ >= 750
#define LOAD_MATRICES(name, modifier)                                                       \
  INLINE Words<4> name(const unsigned short* row) {                                         \
    Words<4> all;                                                                           \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier                                   \
                 ".shared.b16 {%0, %1, %2, %3}, [%4];"                                      \
                 : "=r"(all.words[0]), "=r"(all.words[1]), "=r"(all.words[2]),              \
                   "=r"(all.words[3])                                                       \
                 : "r"((unsigned)__cvta_generic_to_shared(row))                             \
                 : "memory");                                                               \
    return all;                                                                             \
  }
LOAD_MATRICES(load_matrices, "")
LOAD_MATRICES(load_transposed, ".trans")

#define PRODUCT_ARGUMENTS                                                                       \
  float &d0, float &d1, float &d2, float &d3, unsigned a0, unsigned a1, unsigned a2,            \
      unsigned a3, unsigned b0, unsigned b1, float c0, float c1, float c2, float c3
#endif

#if __CUDA_ARCH__ >= 800
INLINE unsigned pack_bf16(float low, float high) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

#define MULTIPLY(type)                                                                      \
  INLINE void multiply_##type(PRODUCT_ARGUMENTS) {                                          \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type                   \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};" \
                 : "=f"(d0), "=f"(d1), "=f"(d2), "=f"(d3)                                   \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "f"(c0), "f"(c1),  \
                   "f"(c2), "f"(c3));                                                       \
  }
MULTIPLY(f16)
MULTIPLY(bf16)
#elif __CUDA_ARCH__ >= 750
// Turing multiplies half of the depth at a time.
INLINE void multiply_f16(PRODUCT_ARGUMENTS) {
  const unsigned halves[2][3] = {{a0, a1, b0}, {a2, a3, b1}};
  d0 = c0, d1 = c1, d2 = c2, d3 = c3;
  for (int i = 0; i < 2; i++)
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3)
        : "r"(halves[i][0]), "r"(halves[i][1]), "r"(halves[i][2]));
}
#endif
#endif
