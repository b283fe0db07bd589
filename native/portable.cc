// The routines for any processor, in vectors of 128 bits: NEON on Arm.
#include "instruction_sets.h"

#define INSTRUCTION_SET portable

namespace axonal::portable {

constexpr Index kLanes = 4;
#ifdef __aarch64__
constexpr Index kTileRows = 8;
#else
constexpr Index kTileRows = 6;
#endif
using Vector = float __attribute__((vector_size(16)));

inline Vector load_some(const float* from, Index count) {
  return Vector{count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}

inline void store_some(float* to, Vector value, Index count) {
  if (count > 0) to[0] = value[0];
  if (count > 1) to[1] = value[1];
  if (count > 2) to[2] = value[2];
}

}  // namespace axonal::portable

#include "kernels/routines.h"
