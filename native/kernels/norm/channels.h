// Passes over `(pixels, channels)`, and sums for each channel.
#pragma once

#include "../ranges.h"
#include "../vectors.h"

namespace axonal::INSTRUCTION_SET {

// Calls `body(pixels, j, lanes)` for a few pixels and one vector of channels at a time. So what
// belongs to a channel stays in registers, while memory is still read nearly in order.
template <typename Body>
[[gnu::always_inline]] inline void each_patch(Range pixels, Range columns, Body body) {
  const Index height = columns.count <= 64 ? 32 : 8;
  for (Index first = pixels.start; first < pixels.end(); first += height) {
    const Range some{first, std::min(height, pixels.end() - first)};
    each_vector(columns.start, columns.end(), [&](Index j, auto lanes) { body(some, j, lanes); });
  }
}

// The parts in which each block's pixels are summed. A float32 sum gathers rounding error with
// every term, so large images get several parts, which are then added in float64.
class PixelParts {
 public:
  PixelParts(Index blocks, Index most_pixels)
      : blocks_(blocks), per_block_(divide_up(most_pixels, kMostPixels)) {}

  Index count() const { return blocks_ * per_block_; }

  // Calls `body(part, pixels of the part)` for a block that has so many pixels.
  template <typename Body>
  void each(Index block, Index pixels, Body body) const {
    for (Index i = 0, start = 0; i < per_block_; ++i) {
      const Index end = pixels * (i + 1) / per_block_;
      body(block * per_block_ + i, Range{start, end - start});
      start = end;
    }
  }

 private:
  static constexpr Index kMostPixels = 1024;

  Index blocks_, per_block_;
};

// A sum for each channel, in parts that tasks fill on their own.
class ChannelSums {
 public:
  ChannelSums(Index parts, Index channels)
      : parts_(parts),
        channels_(channels),
        stride_(round_up(channels, 16)),
        sums_(parts * stride_) {}

  // A part, with these channels set to 0.
  float* begin(Index part, Range columns) const {
    clear(sums_.data() + part * stride_ + columns.start, columns.count);
    return sums_.data() + part * stride_;
  }

  const float* operator[](Index part) const { return sums_.data() + part * stride_; }

  void total(float* to) const {
    std::vector<double> totals(channels_);
    for (Index part = 0; part < parts_; ++part) {
      for (Index j = 0; j < channels_; ++j) totals[j] += (*this)[part][j];
    }
    for (Index j = 0; j < channels_; ++j) to[j] = static_cast<float>(totals[j]);
  }

 private:
  Index parts_, channels_, stride_;
  Scratch sums_;
};

// Each channel's mean and variance. A part's sums are taken around a value near its mean, since
// plain sums of squares would lose every digit on data far from zero.
class Moments {
 public:
  Moments(Index parts, Index channels)
      : channels_(channels),
        counts_(parts),
        centres_(parts, channels),
        sums_(parts, channels),
        squares_(parts, channels) {}

  void measure(Index part, const float* z, Range pixels, Range columns) {
    if (columns.start == 0) counts_[part] = pixels.count;
    float* centres = centres_.begin(part, columns);
    float* sums = sums_.begin(part, columns);
    float* squares = squares_.begin(part, columns);
    const Index stride = channels_;
    choose_centres(z, pixels, columns, centres);
    each_patch(pixels, columns, [&](Range some, Index j, auto lanes) {
      const Vector centre = load(centres + j, lanes);
      Vector sum{}, square{};
      for (Index i = some.start; i < some.end(); ++i) {
        const Vector value = load(z + i * stride + j, lanes) - centre;
        sum += value;
        square += value * value;
      }
      add_to(sums + j, sum, lanes);
      add_to(squares + j, square, lanes);
    });
  }

  // A mean's remainder is what rounding it to float32 left out.
  void finish(float* means, float* mean_remainders, float* variances) const {
    std::vector<double> sums(channels_), squares(channels_);
    double all = 0;
    for (Index part = 0; part < static_cast<Index>(counts_.size()); ++part) {
      const auto count = static_cast<double>(counts_[part]);
      all += count;
      for (Index j = 0; j < channels_; ++j) {
        const double moved = static_cast<double>(centres_[part][j]) - centres_[0][j];
        sums[j] += sums_[part][j] + count * moved;
        squares[j] += squares_[part][j] + moved * (2 * sums_[part][j] + count * moved);
      }
    }
    for (Index j = 0; j < channels_; ++j) {
      const double mean = sums[j] / all, variance = squares[j] / all - mean * mean;
      means[j] = static_cast<float>(centres_[0][j] + mean);
      mean_remainders[j] = static_cast<float>(centres_[0][j] + mean - means[j]);
      variances[j] = variance < 0 ? 0 : static_cast<float>(variance);
    }
  }

 private:
  // The mean of a few evenly spaced pixels, or 0 if that lies within their standard deviation.
  // Subtracting a centre so near 0 would gain nothing, and would round most values the same way.
  void choose_centres(const float* z, Range pixels, Range columns, float* centres) const {
    constexpr Index kSamples = 15;
    const float* samples[kSamples];
    for (Index i = 0; i < kSamples; ++i) {
      samples[i] = z + (pixels.start + (2 * i + 1) * pixels.count / (2 * kSamples)) * channels_;
    }
    each_vector(columns.start, columns.end(), [&](Index j, auto lanes) {
      Vector sum{}, squares{};
      for (const float* sample : samples) {
        const Vector value = load(sample + j, lanes);
        sum += value;
        squares += value * value;
      }
      const Vector mean = sum * (1.F / kSamples);
      const Vector variance = squares * (1.F / kSamples) - mean * mean;
      store(centres + j, mean * mean < variance ? Vector{} : mean, lanes);
    });
  }

  Index channels_;
  Indices counts_;
  ChannelSums centres_, sums_, squares_;
};

}  // namespace axonal::INSTRUCTION_SET
