// A convolution in which each channel has its own filter, so that the lanes never mix.
#pragma once

#include "algorithm.h"

namespace axonal::INSTRUCTION_SET {

class Depthwise final : public ConvAlgorithm {
 public:
  Depthwise(const Geometry& g, Direction direction, Index max_images, const float* kernel)
      : channels_(g.channels), kernel_(kernel), im2col_(make_im2col(g, direction, max_images)) {}

  void apply(const float* src, Index images, Range columns, float* dst) const override {
    im2col_.each_band(src, images, columns, [&](const Band& band) {
      for (const Phase& phase : im2col_.phases()) {
        each_tile<8>({0, band.pixels(phase)}, [&](Index first, auto count) {
          each_vector(columns.start, columns.end(), [&](Index j, auto lanes) {
            Vector acc[count()] = {};
            for (std::size_t t = 0; t < phase.taps.size(); ++t) {
              const Vector weight = load(kernel_ + phase.weights[t] * channels_ + j, lanes);
              const Index tap = phase.taps[t] + j;
              for (int i = 0; i < count; ++i) {
                acc[i] += weight * load(band.src + (phase.starts[first + i] + tap), lanes);
              }
            }
            for (int i = 0; i < count; ++i) {
              store(dst + band.dst_offset + phase.outputs[first + i] + j, acc[i], lanes);
            }
          });
        });
      }
    });
  }

 private:
  Index channels_;
  const float* kernel_;  // (taps, channels)
  Im2col im2col_;
};

class DepthwiseGradient final : public KernelGradient {
 public:
  DepthwiseGradient(const Geometry& g, Index max_images)
      : g_(g), im2col_(make_im2col(g, Direction::kForward, max_images)) {}

  void apply(const float* x, const float* dz, Index images, Range filters, float* d_kernel,
             Write write) const override {
    const Phase& phase = im2col_.phases()[0];
    const Index taps = g_.plane.taps(), channels = g_.channels;
    for (Index t = 0; write == Write::kReplace && t < taps; ++t) {
      clear(d_kernel + t * channels + filters.start, filters.count);
    }
    im2col_.each_band(x, images, filters, [&](const Band& band) {
      each_tile<8>({0, band.pixels(phase)}, [&](Index first, auto count) {
        each_vector(filters.start, filters.end(), [&](Index j, auto lanes) {
          Vector grads[count()];
          for (int i = 0; i < count; ++i) {
            grads[i] = load(dz + band.dst_offset + (first + i) * channels + j, lanes);
          }
          for (Index t = 0; t < taps; ++t) {
            const Index tap = phase.taps[t] + j;
            Vector sum{};
            for (int i = 0; i < count; ++i) {
              sum += grads[i] * load(band.src + (phase.starts[first + i] + tap), lanes);
            }
            add_to(d_kernel + t * channels + j, sum, lanes);
          }
        });
      });
    });
  }

 private:
  Geometry g_;
  Im2col im2col_;
};

}  // namespace axonal::INSTRUCTION_SET
