// Passes over `(pixels, channels)`, and sums for each channel.
#pragma once

#include "../ranges.h"
#include "../vectors.h"

namespace axonal::INSTRUCTION_SET {

// Calls `body(pixels, j, lanes)` for a few pixels and one vector of channels at a time. So what
// belongs to a channel stays in registers, while memory is still read nearly in order.
template <typename Body>
[[gnu::always_inline]] inline void each_pixel_tile(Range pixels, Range columns, Body body) {
  const Index tile_pixels = columns.count <= 64 ? 32 : 8;
  for (Index first = pixels.start; first < pixels.end(); first += tile_pixels) {
    const Range tile{first, std::min(tile_pixels, pixels.end() - first)};
    each_vector(columns.start, columns.end(), [&](Index j, auto lanes) { body(tile, j, lanes); });
  }
}

// The parts in which each chunk's pixels are summed. A float32 sum gathers rounding error with
// every term, so large images get several parts, which are then added in float64.
class PixelParts {
 public:
  PixelParts(Index chunks, Index max_pixels)
      : chunks_(chunks), per_chunk_(ceil_div(max_pixels, kMaxPixels)) {}

  Index count() const { return chunks_ * per_chunk_; }

  // Calls `body(part, pixels of the part)` for each part of a chunk.
  template <typename Body>
  void each(Index chunk, Index pixels, Body body) const {
    assert(chunk < chunks_ && pixels <= per_chunk_ * kMaxPixels);
    for (Index i = 0, start = 0; i < per_chunk_; ++i) {
      const Index end = pixels * (i + 1) / per_chunk_;
      body(chunk * per_chunk_ + i, Range{start, end - start});
      start = end;
    }
  }

 private:
  static constexpr Index kMaxPixels = 1024;

  Index chunks_, per_chunk_;
};

// A sum for each channel, as (parts, channels). Tasks fill the parts on their own.
class ChannelSums {
 public:
  ChannelSums(Index parts, Index channels)
      : parts_(parts),
        channels_(channels),
        stride_(round_up(channels, kCacheLine)),
        sums_(parts * stride_) {}

  // A part, with these channels set to 0.
  float* zeroed(Index part, Range columns) const {
    assert(part < parts_ && columns.end() <= channels_);
    clear(sums_.data() + part * stride_ + columns.start, columns.count);
    return sums_.data() + part * stride_;
  }

  const float* operator[](Index part) const { return sums_.data() + part * stride_; }

  void reduce(float* dst) const {
    std::vector<double> totals(channels_);
    for (Index part = 0; part < parts_; ++part) {
      for (Index j = 0; j < channels_; ++j) totals[j] += (*this)[part][j];
    }
    for (Index j = 0; j < channels_; ++j) dst[j] = static_cast<float>(totals[j]);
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

  void accumulate(Index part, const float* z, Range pixels, Range columns) {
    if (columns.start == 0) counts_[part] = pixels.count;
    float* centres = centres_.zeroed(part, columns);
    float* sums = sums_.zeroed(part, columns);
    float* squares = squares_.zeroed(part, columns);
    const Index stride = channels_;
    choose_centres(z, pixels, columns, centres);
    each_pixel_tile(pixels, columns, [&](Range tile, Index j, auto lanes) {
      const Vector centre = load(centres + j, lanes);
      Vector sum{}, square{};
      for (Index i = tile.start; i < tile.end(); ++i) {
        const Vector value = load(z + i * stride + j, lanes) - centre;
        sum += value;
        square += value * value;
      }
      add_to(sums + j, sum, lanes);
      add_to(squares + j, square, lanes);
    });
  }

  // Each is (channels). A mean's remainder is what rounding it to float32 left out.
  void finish(float* means, float* mean_remainders, float* variances) const {
    std::vector<double> sums(channels_), squares(channels_);
    double total_count = 0;
    for (Index part = 0; part < static_cast<Index>(counts_.size()); ++part) {
      const auto count = static_cast<double>(counts_[part]);
      total_count += count;
      for (Index j = 0; j < channels_; ++j) {
        const double delta = static_cast<double>(centres_[part][j]) - centres_[0][j];
        sums[j] += sums_[part][j] + count * delta;
        squares[j] += squares_[part][j] + delta * (2 * sums_[part][j] + count * delta);
      }
    }
    for (Index j = 0; j < channels_; ++j) {
      const double mean = sums[j] / total_count, variance = squares[j] / total_count - mean * mean;
      means[j] = static_cast<float>(centres_[0][j] + mean);
      mean_remainders[j] = static_cast<float>(centres_[0][j] + mean - means[j]);
      variances[j] = variance < 0 ? 0 : static_cast<float>(variance);
    }
  }

 private:
  // The mean of a few evenly spaced pixels, or 0 if that lies within their standard deviation.
  // Subtracting a centre so near 0 would gain nothing, and would round most values the same way.
  void choose_centres(const float* z, Range pixels, Range columns, float* centres) const {
    assert(pixels.count > 0);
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
  Indices counts_;  // The pixels in each part.
  ChannelSums centres_, sums_, squares_;
};

}  // namespace axonal::INSTRUCTION_SET
