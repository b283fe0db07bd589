// How a convolution is computed: by which method, and in which tasks.
#pragma once

#include "convolution.h"
#include "depthwise.h"
#include "epilogue.h"
#include "winograd.h"

namespace axonal::INSTRUCTION_SET {

inline bool by_winograd(const Geometry& g) {
  // Its transforms, of the images and of the kernel, must be small beside the products.
  return winograd_covers(g) && std::min(g.channels, g.filters) >= 16 &&
         g.images * g.plane.outputs() >= 256;
}

// The batch in runs of whole images. A task takes a run through as much of the work as it can.
class ConvPartition {
 public:
  ConvPartition(const Geometry& g, const Threads& threads)
      : work(g.images * g.plane.outputs() * (g.plane.taps() * g.depth() + kEndingWork) *
             round_up(g.filters, kLanes)),
        runs(g.images, power_of_two(g.images * g.plane.outputs() / run_pixels(g)) *
                           (g.plane.outputs() >= run_pixels(g) ? 2 : 1)),
        g_(g),
        threads_(threads) {}

  // Calls `task(block)` for each run, or for blocks of its columns if the runs are too few.
  template <typename Task>
  void each_block(Index columns, Task task) const {
    const Split blocks = blocks_for(runs.count(), columns);
    threads_.run(runs.count() * blocks.count(), work, [&](Index i) {
      const Index run = i / blocks.count();
      task(Block{run, runs[run], blocks[i % blocks.count()]});
    });
  }

  // The part of an array of the whole batch that belongs to a run, if both exist.
  Prefetcher::Span span(const float* array, Index run, Index image_values) const {
    if (array == nullptr || run >= runs.count()) return {};
    const Range values = runs[run].times(image_values);
    return {array + values.start, values.count};
  }

  PixelParts pixel_parts() const { return {runs.count(), runs.longest() * g_.plane.outputs()}; }

  Split blocks_for(Index tasks, Index columns) const {
    return column_blocks(columns, divide_up(threads_.size(work), tasks));
  }

  std::unique_ptr<ConvAlgorithm> algorithm(Direction direction, const float* kernel) const {
    if (g_.depthwise) return std::make_unique<Depthwise>(g_, direction, runs.longest(), kernel);
    if (by_winograd(g_)) {
      return std::make_unique<Winograd>(g_, direction, runs.longest(), kernel, threads_);
    }
    return std::make_unique<Convolution>(g_, direction, runs.longest(), kernel, threads_);
  }

  std::unique_ptr<KernelGradient> kernel_gradient() const {
    if (g_.depthwise) return std::make_unique<DepthwiseGradient>(g_, runs.longest());
    if (by_winograd(g_)) return std::make_unique<WinogradGradient>(g_, runs.longest());
    return std::make_unique<ConvolutionGradient>(g_, runs.longest());
  }

  const Index work;
  const Split runs;

 private:
  static constexpr Index kEndingWork = 16;

  // A run reads the whole kernel, which its pixels must repay.
  static Index run_pixels(const Geometry& g) { return by_winograd(g) ? 256 : 128; }

  const Geometry& g_;
  const Threads& threads_;
};

}  // namespace axonal::INSTRUCTION_SET
