// What each way to convolve provides. All of it runs on the calling thread, for a few images.
#pragma once

#include "../gemm/product.h"
#include "windows.h"

namespace axonal::INSTRUCTION_SET {

// The convolution, or its transpose, with the kernel made ready for it.
class ConvAlgorithm {
 public:
  virtual ~ConvAlgorithm() = default;

  // Writes these channels of the destination, which start at a strip.
  virtual void apply(const float* from, Index images, Range columns, float* to) const = 0;
};

class KernelGradient {
 public:
  virtual ~KernelGradient() = default;

  // Writes these filters of `sums`, which has the kernel's shape.
  virtual void apply(const float* x, const float* by_z, Index images, Range filters, float* sums,
                     Write write) const = 0;
};

// So many columns, in a block for each of several tasks.
inline Split column_blocks(Index columns, Index wanted) { return {columns, wanted, kStrip}; }

}  // namespace axonal::INSTRUCTION_SET
