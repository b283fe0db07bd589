// The routines for any processor, in vectors of 128 bits: NEON on Arm.
#include "instruction_sets.h"

#define INSTRUCTION_SET portable

namespace axonal::portable {

constexpr Index kLanes = 4;
#ifdef __aarch64__
constexpr Index kMR = 8;  // Rows of a GEMM tile. Arm has 32 registers, and SSE has 16.
#else
constexpr Index kMR = 6;
#endif
using Vector = float __attribute__((vector_size(16)));

inline Vector load_partial(const float* src, Index count) {
  return Vector{count > 0 ? src[0] : 0, count > 1 ? src[1] : 0, count > 2 ? src[2] : 0, 0};
}

inline void store_partial(float* dst, Vector value, Index count) {
  if (count > 0) dst[0] = value[0];
  if (count > 1) dst[1] = value[1];
  if (count > 2) dst[2] = value[2];
}

using Words = std::int32_t __attribute__((vector_size(16)));

inline Vector widen(const std::int8_t* src) {
  return __builtin_convertvector((Words{src[0], src[1], src[2], src[3]}), Vector);
}

inline Vector widen(const BFloat16* src) {
  return (Vector)(Words{src[0].bits, src[1].bits, src[2].bits, src[3].bits} << 16);
}

}  // namespace axonal::portable

#include "kernels/routines.h"
