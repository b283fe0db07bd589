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
constexpr Index kTileRows = 8;
using Vector = float __attribute__((vector_size(64)));

inline Vector load_some(const float* from, Index count) {
  return _mm512_maskz_loadu_ps((1U << count) - 1, from);
}

inline void store_some(float* to, Vector value, Index count) {
  _mm512_mask_storeu_ps(to, (1U << count) - 1, value);
}

}  // namespace axonal::avx512

#include "kernels/routines.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
