// Passes over `(pixels, channels)`, and sums for each channel.
#pragma once

#include "ranges.h"
#include "vectors.h"

namespace axonal::INSTRUCTION_SET {

// Calls `body(pixels, j, lanes)` for a few pixels and one vector of channels at a time. So what
// belongs to a channel stays in registers, while memory is still read nearly in order.
template <typename Body>
[[gnu::always_inline]] inline void each_patch(Index pixels, Range columns, Body body) {
  const Index height = columns.count <= 64 ? 32 : 8;
  for (Index first = 0; first < pixels; first += height) {
    const Range some{first, std::min(height, pixels - first)};
    each_vector(columns.start, columns.end(), [&](Index j, auto lanes) { body(some, j, lanes); });
  }
}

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

  void measure(Index part, const float* z, Index pixels, Range columns) {
    if (columns.start == 0) counts_[part] = pixels;
    float* centres = centres_.begin(part, columns);
    float* sums = sums_.begin(part, columns);
    float* squares = squares_.begin(part, columns);
    const Index stride = channels_, samples = std::min<Index>(pixels, 15);
    for (Index i = 0; i < samples; ++i) {
      const float* sample = z + (2 * i + 1) * pixels / (2 * samples) * stride;
      each_vector(columns.start, columns.end(), [&](Index j, auto lanes) {
        add_to(centres + j, load(sample + j, lanes) * (1.F / static_cast<float>(samples)), lanes);
      });
    }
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

  void finish(float* means, float* variances) const {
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
      variances[j] = variance < 0 ? 0 : static_cast<float>(variance);
    }
  }

 private:
  Index channels_;
  Indices counts_;
  ChannelSums centres_, sums_, squares_;
};

}  // namespace axonal::INSTRUCTION_SET
