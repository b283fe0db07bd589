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
constexpr Index kTileRows = 6;
using Vector = float __attribute__((vector_size(32)));

inline __m256i first_lanes(Index count) {
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)), lanes);
}

inline Vector load_some(const float* from, Index count) {
  return _mm256_maskload_ps(from, first_lanes(count));
}

inline void store_some(float* to, Vector value, Index count) {
  _mm256_maskstore_ps(to, first_lanes(count), value);
}

}  // namespace axonal::avx2

#include "kernels/routines.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
