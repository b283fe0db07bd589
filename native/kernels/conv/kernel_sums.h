// The kernel's gradient, as partial sums (split-K) that the shapes alone decide.
#pragma once

#include "partition.h"

namespace axonal::INSTRUCTION_SET {

// Each part is (taps, depth, filters), and sums some chunks. The first is the result itself.
class KernelSums {
 public:
  KernelSums(const Geometry& g, const ConvPartition& partition, float* result)
      : parts(partition.chunks.count(),
              floor_pow2(std::min({kMaxParts, kMaxFloats / g.weights(),
                                   g.images * g.plane.outputs() / kPartPixels}))),
        size_(g.weights()),
        stride_(round_up(size_, kCacheLine)),
        result_(result),
        others_(result != nullptr ? (parts.count() - 1) * stride_ : 0) {}

  float* operator[](Index part) const {
    assert(result_ != nullptr && part < parts.count());
    return part == 0 ? result_ : others_.data() + (part - 1) * stride_;
  }

  void reduce(const Threads& threads) const {
    if (result_ == nullptr || parts.count() == 1) return;
    const Index work = 32 * size_ * parts.count();
    const Split slices(size_, threads.count_for(work), kCacheLine);
    threads.run(slices.count(), work, [&](Index slice) {
      each_vector(slices[slice].start, slices[slice].end(), [&](Index at, auto lanes) {
        Vector sum = load(result_ + at, lanes);
        for (Index part = 1; part < parts.count(); ++part) sum += load((*this)[part] + at, lanes);
        store(result_ + at, sum, lanes);
      });
    });
  }

  const Split parts;

 private:
  static constexpr Index kMaxParts = 32, kMaxFloats = 1 << 19, kPartPixels = 256;

  Index size_, stride_;
  float* result_;
  Scratch others_;  // (parts - 1, stride)
};

}  // namespace axonal::INSTRUCTION_SET
