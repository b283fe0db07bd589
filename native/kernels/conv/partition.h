// How a convolution is computed: by which algorithm, and in which tasks.
#pragma once

#include "convolution.h"
#include "depthwise.h"
#include "epilogue.h"
#include "winograd.h"

namespace axonal::INSTRUCTION_SET {

inline bool uses_winograd(const Geometry& g) {
  // Its transforms, of the images and of the kernel, must be small beside the GEMMs.
  return winograd_supports(g) && std::min(g.channels, g.filters) >= 16 &&
         g.images * g.plane.outputs() >= 256;
}

// The batch in chunks of whole images. A task takes a chunk through as much of the work as it can.
class ConvPartition {
 public:
  ConvPartition(const Geometry& g, const Threads& threads)
      : work(g.images * g.plane.outputs() * (g.plane.taps() * g.depth() + kEpilogueWork) *
             round_up(g.filters, kLanes)),
        chunks(g.images, floor_pow2(g.images * g.plane.outputs() / chunk_pixels(g)) *
                             (g.plane.outputs() >= chunk_pixels(g) ? 2 : 1)),
        g_(g),
        threads_(threads) {}

  // Calls `task(block)` for each chunk, or for blocks of its columns if the chunks are too few.
  template <typename Task>
  void each_block(Index columns, Task task) const {
    const Split blocks = blocks_for(chunks.count(), columns);
    threads_.run(chunks.count() * blocks.count(), work, [&](Index i) {
      const Index chunk = i / blocks.count();
      task(Block{chunk, chunks[chunk], blocks[i % blocks.count()]});
    });
  }

  // The part of an array of the whole batch that belongs to a chunk, if both exist.
  Prefetcher::Span span(const float* array, Index chunk, Index image_values) const {
    if (array == nullptr || chunk >= chunks.count()) return {};
    const Range images = chunks[chunk];
    return {array + images.start * image_values, images.count * image_values};
  }

  PixelParts pixel_parts() const { return {chunks.count(), chunks.longest() * g_.plane.outputs()}; }

  Split blocks_for(Index tasks, Index columns) const {
    return column_blocks(columns, ceil_div(threads_.count_for(work), tasks));
  }

  std::unique_ptr<ConvAlgorithm> algorithm(Direction direction, const float* kernel) const {
    if (g_.depthwise) return std::make_unique<Depthwise>(g_, direction, chunks.longest(), kernel);
    if (uses_winograd(g_)) {
      return std::make_unique<Winograd>(g_, direction, chunks.longest(), kernel, threads_);
    }
    return std::make_unique<GemmConv>(g_, direction, chunks.longest(), kernel, threads_);
  }

  std::unique_ptr<KernelGradient> kernel_gradient() const {
    if (g_.depthwise) return std::make_unique<DepthwiseGradient>(g_, chunks.longest());
    if (uses_winograd(g_)) return std::make_unique<WinogradGradient>(g_, chunks.longest());
    return std::make_unique<GemmConvGradient>(g_, chunks.longest());
  }

  const Index work;  // In multiply-adds.
  const Split chunks;

 private:
  static constexpr Index kEpilogueWork = 16;

  // Each chunk reads the whole kernel, so it needs enough pixels to amortise that.
  static Index chunk_pixels(const Geometry& g) { return uses_winograd(g) ? 256 : 128; }

  const Geometry& g_;
  const Threads& threads_;
};

}  // namespace axonal::INSTRUCTION_SET
