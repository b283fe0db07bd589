// A convolution in which each channel has its own filter, so that the lanes never mix.
#pragma once

#include "algorithm.h"

namespace axonal::INSTRUCTION_SET {

// Calls `body(first, count)` for tiles of pixels, with `count` as a constant.
template <typename Body>
void each_tile(Index pixels, Body body) {
  Index first = 0;
  for (; first + 8 <= pixels; first += 8) body(first, std::integral_constant<int, 8>{});
  for (; first < pixels; ++first) body(first, std::integral_constant<int, 1>{});
}

class Depthwise final : public ConvAlgorithm {
 public:
  Depthwise(const Geometry& g, Direction direction, Index most_images, const float* kernel)
      : channels_(g.channels), kernel_(kernel), windows_(windows_of(g, direction, most_images)) {}

  void apply(const float* from, Index images, Range columns, float* to) const override {
    windows_.each_piece(from, images, columns, [&](const Piece& piece) {
      for (const Stencil& stencil : windows_.stencils()) {
        each_tile(piece.pixels(stencil), [&](Index first, auto count) {
          each_vector(columns.start, columns.end(), [&](Index j, auto lanes) {
            Vector sums[count()] = {};
            for (std::size_t t = 0; t < stencil.taps.size(); ++t) {
              const Vector weight = load(kernel_ + stencil.weights[t] * channels_ + j, lanes);
              const Index tap = stencil.taps[t] + j;
              for (int i = 0; i < count; ++i) {
                sums[i] += weight * load(piece.source + (stencil.starts[first + i] + tap), lanes);
              }
            }
            for (int i = 0; i < count; ++i) {
              store(to + piece.destination + stencil.places[first + i] + j, sums[i], lanes);
            }
          });
        });
      }
    });
  }

 private:
  Index channels_;
  const float* kernel_;
  Windows windows_;
};

class DepthwiseGradient final : public KernelGradient {
 public:
  DepthwiseGradient(const Geometry& g, Index most_images)
      : g_(g), windows_(windows_of(g, Direction::kForward, most_images)) {}

  void apply(const float* x, const float* by_z, Index images, Range filters, float* sums,
             Write write) const override {
    const Stencil& stencil = windows_.stencils()[0];
    const Index taps = g_.plane.taps(), channels = g_.channels;
    for (Index t = 0; write == Write::kReplace && t < taps; ++t) {
      clear(sums + t * channels + filters.start, filters.count);
    }
    windows_.each_piece(x, images, filters, [&](const Piece& piece) {
      each_tile(piece.pixels(stencil), [&](Index first, auto count) {
        each_vector(filters.start, filters.end(), [&](Index j, auto lanes) {
          Vector grads[count()];
          for (int i = 0; i < count; ++i) {
            grads[i] = load(by_z + piece.destination + (first + i) * channels + j, lanes);
          }
          for (Index t = 0; t < taps; ++t) {
            const Index tap = stencil.taps[t] + j;
            Vector sum{};
            for (int i = 0; i < count; ++i) {
              sum += grads[i] * load(piece.source + (stencil.starts[first + i] + tap), lanes);
            }
            add_to(sums + t * channels + j, sum, lanes);
          }
        });
      });
    });
  }

 private:
  Geometry g_;
  Windows windows_;
};

}  // namespace axonal::INSTRUCTION_SET
