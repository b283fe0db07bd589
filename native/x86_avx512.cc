// The routines for x86-64 processors with AVX-512.
#include "instruction_sets.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push( \
    __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
#endif

#define INSTRUCTION_SET avx512

namespace axonal::avx512 {

constexpr Index kLanes = 16;
constexpr Index kMR = 8;  // Rows of a GEMM tile: 16 accumulators in 32 registers.
using Vector = float __attribute__((vector_size(64)));

inline Vector load_partial(const float* src, Index count) {
  return _mm512_maskz_loadu_ps((1U << count) - 1, src);
}

inline void store_partial(float* dst, Vector value, Index count) {
  _mm512_mask_storeu_ps(dst, (1U << count) - 1, value);
}

inline Vector widen(const std::int8_t* src) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)src)));
}

inline Vector widen(const BFloat16* src) {
  const __m512i halves = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)src));
  return _mm512_castsi512_ps(_mm512_slli_epi32(halves, 16));
}

}  // namespace axonal::avx512

#include "kernels/routines.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
