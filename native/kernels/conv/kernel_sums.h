// The kernel's gradient, in parts that the shapes alone decide.
#pragma once

#include "partition.h"

namespace axonal::INSTRUCTION_SET {

// Each part sums some runs. The first part is the result itself.
class KernelSums {
 public:
  KernelSums(const Geometry& g, const ConvPartition& partition, float* result)
      : parts(partition.runs.count(),
              power_of_two(std::min({kMostParts, kMostValues / g.weights(),
                                     g.images * g.plane.outputs() / kPartPixels}))),
        size_(g.weights()),
        stride_(round_up(size_, 16)),
        result_(result),
        others_(result != nullptr ? (parts.count() - 1) * stride_ : 0) {}

  float* operator[](Index part) const {
    return part == 0 ? result_ : others_.data() + (part - 1) * stride_;
  }

  void add_up(const Threads& threads) const {
    if (result_ == nullptr || parts.count() == 1) return;
    const Index work = 32 * size_ * parts.count();
    const Split pieces(size_, threads.size(work), 16);
    threads.run(pieces.count(), work, [&](Index piece) {
      each_vector(pieces[piece].start, pieces[piece].end(), [&](Index at, auto lanes) {
        Vector sum = load(result_ + at, lanes);
        for (Index part = 1; part < parts.count(); ++part) sum += load((*this)[part] + at, lanes);
        store(result_ + at, sum, lanes);
      });
    });
  }

  const Split parts;

 private:
  static constexpr Index kMostParts = 32, kMostValues = 1 << 19, kPartPixels = 256;

  Index size_, stride_;
  float* result_;
  Scratch others_;
};

}  // namespace axonal::INSTRUCTION_SET
