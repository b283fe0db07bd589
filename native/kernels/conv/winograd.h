// Winograd's F(2 x 2, 3 x 3): a tile of 2 by 2 outputs from 16 products in place of 36.
//
// Larger tiles would save more, but they round worse, and spread a NaN beyond its windows.
#pragma once

#include "winograd_tiles.h"

namespace axonal::INSTRUCTION_SET {

inline bool winograd_covers(const Geometry& g) {
  const auto fits = [](const Axis& axis) {
    return axis.window == 3 && axis.stride == 1 && axis.dilation == 1 && axis.outputs > 1;
  };
  return fits(g.plane.y) && fits(g.plane.x) && !g.depthwise;
}

class Winograd final : public ConvAlgorithm {
 public:
  Winograd(const Geometry& g, Direction direction, Index most_images, const float* kernel,
           const Threads& threads)
      : tiles_(g, direction, most_images),
        rows_(steps(tiles_.run_length(), tiles_.channels)),
        depth_(steps(tiles_.channels, 1)) {
    const Index depth = tiles_.channels, work = 64 * g.weights();
    for (int p = 0; p < 16; ++p) kernels_.emplace_back(depth, tiles_.filters);
    const Split blocks = column_blocks(tiles_.filters, threads.size(work));
    threads.run(blocks.count(), work, [&](Index block) {
      // The taps are packed into the first nine matrices, and transformed in place, strip by strip.
      const Range columns = blocks[block];
      for (Index j = columns.start; j < columns.end(); j += kStrip) {
        const Range strip{j, std::min(kStrip, columns.end() - j)};
        float* places[16];
        for (int p = 0; p < 16; ++p) places[p] = kernels_[p].at(0, j);
        for (int tap = 0; tap < 9; ++tap) {
          const float* matrix = kernel + tap * g.channels * g.filters;
          direction == Direction::kForward
              ? kernels_[tap].fill({0, depth}, strip, matrix, g.filters)
              : kernels_[8 - tap].fill_transposed({0, depth}, strip, matrix, g.filters);
        }
        for (Index at = 0; at < depth * round_up(strip.count, kLanes); at += kLanes) {
          transform_kernel(places, at);
        }
      }
    });
  }

  void apply(const float* from, Index images, Range columns, float* to) const override {
    const Index most = tiles_.run_length(), apart = Tiles::spacing(most, columns.count);
    const Scratch products(16 * apart);
    const Indices places = steps(most, columns.count);
    tiles_.each_run(from, images, most, [&](const float* left, const auto* corners, Index count) {
      for (int p = 0; p < 16; ++p) {
        multiply({left + p * Tiles::spacing(most, tiles_.channels), rows_.data(), depth_.data()},
                 count, kernels_[p].panel().columns(columns),
                 {products.data() + p * apart, places.data()});
      }
      for (Index i = 0; i < count; ++i) {
        each_vector(0, columns.count, [&](Index j, auto lanes) {
          transform_output(products.data() + places[i] + j, apart, to + columns.start + j,
                           corners[i], lanes);
        });
      }
    });
  }

 private:
  Tiles tiles_;
  Indices rows_, depth_;
  std::vector<Packed> kernels_;
};

// The same steps in reverse: 16 products summed over the tiles, then the kernel's transform.
class WinogradGradient final : public KernelGradient {
 public:
  WinogradGradient(const Geometry& g, Index most_images)
      : tiles_(g, Direction::kForward, most_images),
        channels_(steps(g.channels, 1)),
        depth_(steps(kRun, g.channels)) {}

  void apply(const float* x, const float* by_z, Index images, Range filters, float* sums,
             Write write) const override {
    const Index channels = tiles_.channels, apart = Tiles::spacing(channels, filters.count);
    const Index width = round_up(filters.count, kLanes), grads_apart = Tiles::spacing(kRun, width);
    const Scratch products(16 * apart), grads(16 * grads_apart);
    const Indices places = steps(channels, filters.count);
    Write adding = Write::kReplace;
    tiles_.each_run(x, images, kRun, [&](const float* left, const auto* corners, Index count) {
      const Panel layout(grads.data(), count, filters.count);
      for (Index i = 0; i < count; ++i) {
        each_vector(0, filters.count, [&](Index j, auto lanes) {
          transform_output_gradient(by_z + filters.start + j, corners[i], lanes,
                                    grads.data() + layout.offset(i, j), grads_apart);
        });
      }
      for (int p = 0; p < 16; ++p) {
        multiply({left + p * Tiles::spacing(kRun, channels), channels_.data(), depth_.data()},
                 channels, Panel(grads.data() + p * grads_apart, count, filters.count),
                 {products.data() + p * apart, places.data()}, adding);
      }
      adding = Write::kAdd;
    });
    for (Index c = 0; c < channels; ++c) {
      each_vector(0, filters.count, [&](Index j, auto lanes) {
        transform_kernel_gradient(products.data() + places[c] + j, apart,
                                  sums + c * tiles_.filters + filters.start + j,
                                  channels * tiles_.filters, lanes, write);
      });
    }
  }

 private:
  static constexpr Index kRun = 12 * kTileRows;

  Tiles tiles_;
  Indices channels_, depth_;
};

}  // namespace axonal::INSTRUCTION_SET
