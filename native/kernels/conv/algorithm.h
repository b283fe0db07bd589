// What each convolution algorithm provides. All of it runs on the calling thread, for a few images.
#pragma once

#include "../gemm/gemm.h"
#include "im2col.h"

namespace axonal::INSTRUCTION_SET {

// The convolution, or its transpose, with the kernel packed for it.
class ConvAlgorithm {
 public:
  virtual ~ConvAlgorithm() = default;

  // `src` and `dst` are NHWC. It writes the channels `columns` of `dst`, which are whole panels.
  virtual void apply(const float* src, Index images, Range columns, float* dst) const = 0;
};

class KernelGradient {
 public:
  virtual ~KernelGradient() = default;

  // `x` and `dz` are NHWC. It writes these filters of `d_kernel` (taps, depth, filters).
  virtual void apply(const float* x, const float* dz, Index images, Range filters, float* d_kernel,
                     Write write) const = 0;
};

// The columns in blocks of whole panels, one for each task.
inline Split column_blocks(Index columns, Index wanted) { return {columns, wanted, kNR}; }

}  // namespace axonal::INSTRUCTION_SET
