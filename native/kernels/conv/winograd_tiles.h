// Images cut into tiles, and transformed for Winograd's GEMMs.
#pragma once

#include "algorithm.h"
#include "winograd_transforms.h"

namespace axonal::INSTRUCTION_SET {

inline bool winograd_supports(const Geometry& g) {
  const auto fits = [](const Axis& axis) {
    return axis.window == 3 && axis.stride == 1 && axis.dilation == 1 && axis.outputs > 1;
  };
  return fits(g.plane.y) && fits(g.plane.x) && !g.depthwise;
}

// An odd number of cache lines, or the 16 matrices would compete for the same cache sets.
inline Index matrix_stride(Index rows, Index columns) { return round_up(rows * columns, 32) + 16; }

// The tiles of some images, each of which reads 4 by 4 source pixels.
class WinogradTiles {
 public:
  // A tile's four destinations, as offsets in floats, or -1 beyond the image's edge.
  using Corners = std::array<Index, 4>;

  WinogradTiles(const Geometry& g, Direction direction, Index max_images)
      : forward(direction == Direction::kForward),
        channels(forward ? g.channels : g.filters),
        filters(forward ? g.filters : g.channels),
        height_(forward ? g.plane.y.outputs : g.plane.y.size),
        width_(forward ? g.plane.x.outputs : g.plane.x.size),
        im2col_(tile_axis(g.plane.y), tile_axis(g.plane.x), 4, channels, filters, max_images) {
    assert(winograd_supports(g));
  }

  // Calls `body(v, corners, count)` for blocks of at most `max_tiles` tiles. `v` holds 16 matrices
  // of (count, channels), which are `matrix_stride(max_tiles, channels)` apart.
  template <typename Body>
  void each_block(const float* src, Index images, Index max_tiles, Body body) const {
    assert(max_tiles % kMR == 0);  // Or a block, rounded up to `kMR`, would overrun `v`.
    const Phase& phase = im2col_.phases()[0];
    const Index stride = matrix_stride(max_tiles, channels);
    const Scratch v(16 * stride);
    std::vector<Corners> corners;
    im2col_.each_band(src, images, {0, channels}, [&](const Band& band) {
      locate(band, corners);
      const Split blocks = Split::at_most(max_tiles, band.pixels(phase), kMR);
      for (Index block = 0; block < blocks.count(); ++block) {
        const Range tiles = blocks[block];
        for (Index i = 0; i < tiles.count; ++i) {
          const float* tile = band.src + phase.starts[tiles.start + i];
          float* dst = v.data() + i * channels;
          each_vector(0, channels, [&, row_stride = phase.taps[4]](Index c, auto lanes) {
            transform_input(tile + c, row_stride, channels, dst + c, stride, lanes);
          });
        }
        body(v.data(), corners.data() + tiles.start, tiles.count);
      }
    });
  }

  // A multiple of `kMR`: few enough to stay in cache, and enough to amortise reading the kernel.
  Index block_tiles() const {
    const bool large = channels * filters > Index{64} * 64;
    return round_up(large ? 64 : std::max<Index>(16, 256 / (channels + filters)), kMR);
  }

  const bool forward;
  const Index channels, filters;

 private:
  AxisTables tile_axis(const Axis& axis) const {
    if (forward) return forward_tables({axis.size, 4, 2, 1, axis.pad, (axis.outputs + 1) / 2});
    return forward_tables({axis.outputs, 4, 2, 1, 2 - axis.pad, (axis.size + 1) / 2});
  }

  void locate(const Band& band, std::vector<Corners>& corners) const {
    corners.clear();
    for (Index image = band.images.start; image < band.images.end(); ++image) {
      for (Index y = 2 * band.rows.start; y < 2 * band.rows.end(); y += 2) {
        for (Index x = 0; x < width_; x += 2) {
          const Index at = ((image * height_ + y) * width_ + x) * filters;
          const Index below = at + width_ * filters;
          const bool wide = x + 1 < width_, high = y + 1 < height_;
          corners.push_back({at, wide ? at + filters : -1, high ? below : -1,
                             wide && high ? below + filters : -1});
        }
      }
    }
  }

  Index height_, width_;
  Im2col im2col_;
};

}  // namespace axonal::INSTRUCTION_SET
