// The im2col of one axis: which pixels a convolution reads and writes.
#pragma once

#include "geometry.h"

namespace axonal::INSTRUCTION_SET {

// The destination at `outputs[i]` is the sum, over `t`, of the source at
// `starts[i] + taps[t]` times the kernel at `weights[t]`.
struct Offsets {
  Indices outputs, starts, taps, weights;  // The first two are (pixels), and the others (taps).
};

// One axis of a convolution, or of its transpose, which gives the input's gradient.
struct AxisTables {
  Index src_size, dst_size, src_step, dst_step;  // A step is between a phase's outputs.
  std::vector<Offsets> phases;

  Index length() const { return size_of(phases[0].outputs); }

  // The source pixels that the first `count` outputs of each phase read, widened to include 0.
  Range span(Index count) const {
    Index low = 0, high = 0;
    for (const Offsets& phase : phases) {
      const Index last = phase.starts[std::min(count, size_of(phase.starts)) - 1];
      for (const Index tap : phase.taps) {
        low = std::min(low, phase.starts[0] + tap);
        high = std::max(high, last + tap);
      }
    }
    return {low, high + 1 - low};
  }
};

inline AxisTables forward_tables(const Axis& axis) {
  AxisTables tables{axis.size, axis.outputs, axis.stride, 1, std::vector<Offsets>(1)};
  tables.phases[0] = {multiples(axis.outputs, 1), multiples(axis.outputs, axis.stride),
                      multiples(axis.window, axis.dilation), multiples(axis.window, 1)};
  for (Index& start : tables.phases[0].starts) start -= axis.pad;
  return tables;
}

// With a stride, an input meets only some taps. Inputs that meet the same ones form a phase.
inline AxisTables backward_tables(const Axis& axis) {
  AxisTables tables{axis.outputs, axis.size, 1, axis.stride, {}};
  for (Index first = 0; first < std::min(axis.stride, axis.size); ++first) {
    Offsets& phase = tables.phases.emplace_back();
    for (Index i = first; i < axis.size; i += axis.stride) {
      phase.outputs.push_back(i);
      phase.starts.push_back((i + axis.pad) / axis.stride);
    }
    for (Index t = 0; t < axis.window; ++t) {
      if ((first + axis.pad - t * axis.dilation) % axis.stride != 0) continue;
      phase.taps.push_back(-(t * axis.dilation / axis.stride));
      phase.weights.push_back(t);
    }
  }
  return tables;
}

}  // namespace axonal::INSTRUCTION_SET
