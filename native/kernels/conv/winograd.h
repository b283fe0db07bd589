// Winograd's F(2 x 2, 3 x 3): a tile of 2 by 2 outputs from 16 products in place of 36.
// In the letters of Lavin and Gray (2015), M = V U for each of the 16, where V (tiles, channels) is
// the transformed input and U (channels, filters) is the transformed kernel.
// Larger tiles would save more, but they round worse, and spread a NaN beyond its windows.
#pragma once

#include "winograd_tiles.h"

namespace axonal::INSTRUCTION_SET {

class Winograd final : public ConvAlgorithm {
 public:
  Winograd(const Geometry& g, Direction direction, Index max_images, const float* kernel,
           const Threads& threads)
      : tiles_(g, direction, max_images),
        v_rows_(multiples(tiles_.block_tiles(), tiles_.channels)),
        depth_(multiples(tiles_.channels, 1)) {
    const Index depth = tiles_.channels;
    const Index work = 64 * g.weights();
    for (int p = 0; p < 16; ++p) u_.emplace_back(depth, tiles_.filters);
    const Split blocks = column_blocks(tiles_.filters, threads.count_for(work));
    threads.run(blocks.count(), work, [&](Index block) {
      // The taps are packed into the first nine matrices, and transformed in place, panel by panel.
      const Range columns = blocks[block];
      for (Index j = columns.start; j < columns.end(); j += kNR) {
        const Range panel{j, std::min(kNR, columns.end() - j)};
        float* matrices[16];
        for (int p = 0; p < 16; ++p) matrices[p] = u_[p].at(0, j);
        for (int tap = 0; tap < 9; ++tap) {
          const float* matrix = kernel + tap * g.channels * g.filters;
          direction == Direction::kForward
              ? u_[tap].pack({0, depth}, panel, matrix, g.filters)
              : u_[8 - tap].pack_transposed({0, depth}, panel, matrix, g.filters);
        }
        for (Index at = 0; at < depth * round_up(panel.count, kLanes); at += kLanes) {
          transform_kernel(matrices, at);
        }
      }
    });
  }

  void apply(const float* src, Index images, Range columns, float* dst) const override {
    const Index tiles = tiles_.block_tiles();
    const Index stride = matrix_stride(tiles, columns.count);
    const Scratch m(16 * stride);  // (16, tiles, columns)
    const Indices m_rows = multiples(tiles, columns.count);
    tiles_.each_block(src, images, tiles, [&](const float* v, const auto* corners, Index count) {
      for (int p = 0; p < 16; ++p) {
        gemm({v + p * matrix_stride(tiles, tiles_.channels), v_rows_.data(), depth_.data()}, count,
             u_[p].view().columns(columns), {m.data() + p * stride, m_rows.data()});
      }
      for (Index i = 0; i < count; ++i) {
        each_vector(0, columns.count, [&](Index j, auto lanes) {
          transform_output(m.data() + m_rows[i] + j, stride, dst + columns.start + j, corners[i],
                           lanes);
        });
      }
    });
  }

 private:
  WinogradTiles tiles_;
  Indices v_rows_, depth_;       // The offsets of the tiles and of the channels in V.
  std::vector<PackedMatrix> u_;  // 16 of (channels, filters)
};

// The same steps in reverse: 16 GEMMs dU = V.T dM, and then the kernel's transform.
class WinogradGradient final : public KernelGradient {
 public:
  WinogradGradient(const Geometry& g, Index max_images)
      : tiles_(g, Direction::kForward, max_images),
        v_columns_(multiples(g.channels, 1)),
        depth_(multiples(kTileBlock, g.channels)) {}

  void apply(const float* x, const float* dz, Index images, Range filters, float* d_kernel,
             Write write) const override {
    const Index channels = tiles_.channels;
    const Index stride = matrix_stride(channels, filters.count);
    const Index dm_stride = matrix_stride(kTileBlock, round_up(filters.count, kLanes));
    const Scratch du(16 * stride), dm(16 * dm_stride);  // Each `dm` is packed.
    const Indices du_rows = multiples(channels, filters.count);
    Write du_write = Write::kReplace;
    tiles_.each_block(x, images, kTileBlock, [&](const float* v, const auto* corners, Index count) {
      const PackedView layout(dm.data(), count, filters.count);
      for (Index i = 0; i < count; ++i) {
        each_vector(0, filters.count, [&](Index j, auto lanes) {
          transform_output_gradient(dz + filters.start + j, corners[i], lanes,
                                    dm.data() + layout.offset(i, j), dm_stride);
        });
      }
      for (int p = 0; p < 16; ++p) {
        gemm({v + p * matrix_stride(kTileBlock, channels), v_columns_.data(), depth_.data()},
             channels, PackedView(dm.data() + p * dm_stride, count, filters.count),
             {du.data() + p * stride, du_rows.data()}, du_write);
      }
      du_write = Write::kAdd;
    });
    for (Index c = 0; c < channels; ++c) {
      each_vector(0, filters.count, [&](Index j, auto lanes) {
        transform_kernel_gradient(du.data() + du_rows[c] + j, stride,
                                  d_kernel + c * tiles_.filters + filters.start + j,
                                  channels * tiles_.filters, lanes, write);
      });
    }
  }

 private:
  static constexpr Index kTileBlock = 12 * kMR;

  WinogradTiles tiles_;
  Indices v_columns_, depth_;  // The offsets of the channels and of the tiles in V.
};

}  // namespace axonal::INSTRUCTION_SET
