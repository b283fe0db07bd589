// Images cut into tiles, and transformed for Winograd's products.
#pragma once

#include "algorithm.h"
#include "winograd_transforms.h"

namespace axonal::INSTRUCTION_SET {

// The tiles of some images, each of which reads 4 by 4 source pixels.
class Tiles {
 public:
  // A tile's four destinations, as offsets in floats, or -1 beyond the image's edge.
  using Corners = std::array<Index, 4>;

  Tiles(const Geometry& g, Direction direction, Index most_images)
      : forward_(direction == Direction::kForward),
        channels(forward_ ? g.channels : g.filters),
        filters(forward_ ? g.filters : g.channels),
        height_(forward_ ? g.plane.y.outputs : g.plane.y.size),
        width_(forward_ ? g.plane.x.outputs : g.plane.x.size),
        windows_(sweep(g.plane.y), sweep(g.plane.x), 4, channels, filters, most_images) {}

  // Calls `body(transformed, corners, count)` for runs of at most `most` tiles. The value of tile
  // `i` for product `p` and channel `c` is `transformed[p * spacing(most, channels) + i * channels
  // + c]`.
  template <typename Body>
  void each_run(const float* from, Index images, Index most, Body body) const {
    const Stencil& stencil = windows_.stencils()[0];
    const Index apart = spacing(most, channels);
    const Scratch transformed(16 * apart);
    std::vector<Corners> corners;
    windows_.each_piece(from, images, {0, channels}, [&](const Piece& piece) {
      locate(piece, corners);
      const Split runs = Split::at_most(most, piece.pixels(stencil), kTileRows);
      for (Index run = 0; run < runs.count(); ++run) {
        const Range tiles = runs[run];
        for (Index i = 0; i < tiles.count; ++i) {
          const float* tile = piece.source + stencil.starts[tiles.start + i];
          float* to = transformed.data() + i * channels;
          each_vector(0, channels, [&, line = stencil.taps[4]](Index c, auto lanes) {
            transform_input(tile + c, line, channels, to + c, apart, lanes);
          });
        }
        body(transformed.data(), corners.data() + tiles.start, tiles.count);
      }
    });
  }

  // An odd number of cache lines, or the 16 matrices would compete for the same cache sets.
  static Index spacing(Index rows, Index columns) { return round_up(rows * columns, 32) + 16; }

  // A multiple of `kTileRows`: few enough to stay in cache, and enough to repay reading the kernel.
  Index run_length() const {
    const bool large = channels * filters > Index{64} * 64;
    return round_up(large ? 64 : std::max<Index>(16, 256 / (channels + filters)), kTileRows);
  }

 private:
  const bool forward_;

 public:
  const Index channels, filters;

 private:
  Sweep sweep(const Axis& axis) const {
    if (forward_) return Sweep::forward({axis.size, 4, 2, 1, axis.before, (axis.outputs + 1) / 2});
    return Sweep::forward({axis.outputs, 4, 2, 1, 2 - axis.before, (axis.size + 1) / 2});
  }

  void locate(const Piece& piece, std::vector<Corners>& corners) const {
    corners.clear();
    for (Index image = piece.images.start; image < piece.images.end(); ++image) {
      for (Index y = 2 * piece.lines.start; y < 2 * piece.lines.end(); y += 2) {
        for (Index x = 0; x < width_; x += 2) {
          const Index at = ((image * height_ + y) * width_ + x) * filters,
                      under = at + width_ * filters;
          const bool wide = x + 1 < width_, high = y + 1 < height_;
          corners.push_back({at, wide ? at + filters : -1, high ? under : -1,
                             wide && high ? under + filters : -1});
        }
      }
    }
  }

  Index height_, width_;
  Windows windows_;
};

}  // namespace axonal::INSTRUCTION_SET
