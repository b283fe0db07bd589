// The routines for x86-64 processors with AVX2.
#include "instruction_sets.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define INSTRUCTION_SET avx2

namespace axonal::avx2 {

constexpr Index kLanes = 8;
constexpr Index kMR = 6;  // Rows of a GEMM tile: 12 accumulators in 16 registers.
using Vector = float __attribute__((vector_size(32)));

inline __m256i lane_mask(Index count) {
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)), lanes);
}

inline Vector load_partial(const float* src, Index count) {
  return _mm256_maskload_ps(src, lane_mask(count));
}

inline void store_partial(float* dst, Vector value, Index count) {
  _mm256_maskstore_ps(dst, lane_mask(count), value);
}

inline Vector widen(const std::int8_t* src) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)src)));
}

inline Vector widen(const BFloat16* src) {
  const __m256i halves = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)src));
  return _mm256_castsi256_ps(_mm256_slli_epi32(halves, 16));
}

}  // namespace axonal::avx2

#include "kernels/routines.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
