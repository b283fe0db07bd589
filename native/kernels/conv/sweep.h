// What a convolution reads and writes along one axis.
#pragma once

#include "geometry.h"

namespace axonal::INSTRUCTION_SET {

// On one axis: the destination `places[i]` is the sum, over `t`, of the source at
// `starts[i] + taps[t]` times the kernel at `weights[t]`.
struct Reach {
  Indices places, starts, taps, weights;
};

// One axis of a convolution, or of its transpose, which gives the input's gradient.
struct Sweep {
  Index sources, destinations, source_step, destination_step;
  std::vector<Reach> phases;

  static Sweep forward(const Axis& axis) {
    Sweep sweep{axis.size, axis.outputs, axis.stride, 1, std::vector<Reach>(1)};
    sweep.phases[0] = {steps(axis.outputs, 1), steps(axis.outputs, axis.stride),
                       steps(axis.window, axis.dilation), steps(axis.window, 1)};
    for (Index& start : sweep.phases[0].starts) start -= axis.before;
    return sweep;
  }

  // With a stride, an input meets only some taps. Those that meet the same ones form a phase.
  static Sweep backward(const Axis& axis) {
    Sweep sweep{axis.outputs, axis.size, 1, axis.stride, {}};
    for (Index first = 0; first < std::min(axis.stride, axis.size); ++first) {
      Reach& phase = sweep.phases.emplace_back();
      for (Index i = first; i < axis.size; i += axis.stride) {
        phase.places.push_back(i);
        phase.starts.push_back((i + axis.before) / axis.stride);
      }
      for (Index t = 0; t < axis.window; ++t) {
        if ((first + axis.before - t * axis.dilation) % axis.stride != 0) continue;
        phase.taps.push_back(-(t * axis.dilation / axis.stride));
        phase.weights.push_back(t);
      }
    }
    return sweep;
  }

  Index length() const { return size_of(phases[0].places); }

  // The sources that the first `count` places of each phase read.
  Range span(Index count) const {
    Index low = 0, high = 0;
    for (const Reach& phase : phases) {
      const Index last = phase.starts[std::min(count, size_of(phase.starts)) - 1];
      for (const Index tap : phase.taps) {
        low = std::min(low, phase.starts[0] + tap);
        high = std::max(high, last + tap);
      }
    }
    return {low, high + 1 - low};
  }
};

}  // namespace axonal::INSTRUCTION_SET
