// An implicit im2col: tables of offsets by which a convolution reads NHWC images in place.
// It is like the indirection buffer of Dukhan (2019), split into tables of pixels and of taps.
#pragma once

#include "../vectors.h"
#include "im2col_axis.h"

namespace axonal::INSTRUCTION_SET {

// Both axes together, with offsets in floats. `outputs` and `starts` are (images, rows, width).
struct Phase : Offsets {
  Index rows, width;  // In a whole image. The tables cover only one band.
};

// Some whole images, or some rows of a large one, so that the source stays in cache.
struct Band {
  const float* src;  // NHWC. The phases' `starts` count from here.
  Range images, rows;
  Index dst_offset;  // The phases' `outputs` count from here.

  Index pixels(const Phase& phase) const {
    const Index remaining = std::max<Index>(0, phase.rows - rows.start);
    return images.count * std::min(rows.count, remaining) * phase.width;
  }
};

// Where windows overhang the source, each band is first copied and padded with zeros.
class Im2col {
 public:
  // A source pixel has `channels` values, and a destination pixel has `filters`.
  Im2col(AxisTables y, AxisTables x, Index window_w, Index channels, Index filters,
         Index max_images)
      : y_(std::move(y)), x_(std::move(x)), channels_(channels), filters_(filters) {
    const Index bytes = 4 * y_.src_size * x_.src_size * channels;
    const Index bands = std::min(bytes / kBandBytes, y_.length() * x_.length() / kBandPixels);
    band_rows_ = ceil_div(y_.length(), std::max<Index>(1, bands));
    band_images_ = band_rows_ < y_.length() ? 1 : max_images;
    const Range all = y_.span(y_.length());
    src_x_ = x_.span(x_.length());
    pads_ =
        all.start < 0 || all.end() > y_.src_size || src_x_.start < 0 || src_x_.end() > x_.src_size;
    src_y_ = pads_ ? y_.span(band_rows_) : Range{0, y_.src_size};
    if (!pads_) src_x_ = {0, x_.src_size};
    for (const Offsets& down : y_.phases) {
      for (const Offsets& across : x_.phases) phases_.push_back(combine(down, across, window_w));
    }
  }

  const std::vector<Phase>& phases() const { return phases_; }

  // Calls `body(band)` for each band of `src` (images, h, w, c). Only `channels` will be read.
  template <typename Body>
  void each_band(const float* src, Index images, Range channels, Body body) const {
    assert(images > 0 && channels.end() <= channels_);
    const Index row_stride = x_.src_size * channels_;
    const Index padded_size = src_y_.count * read_stride();
    const Scratch padded(pads_ ? band_images_ * padded_size : 0);
    for (Index image = 0; image < images; image += band_images_) {
      const Range group{image, std::min(band_images_, images - image)};
      for (Index first = 0; first < y_.length(); first += band_rows_) {
        const Index top = first * y_.src_step;
        const float* first_image = src + image * y_.src_size * row_stride;
        for (Index i = 0; pads_ && i < group.count; ++i) {
          copy_padded(padded.data() + i * padded_size, first_image + i * y_.src_size * row_stride,
                      top, channels);
        }
        const Index above = image * y_.dst_size + first * y_.dst_step;
        body(Band{pads_ ? padded.data() : first_image + top * row_stride,
                  group,
                  {first, std::min(band_rows_, y_.length() - first)},
                  above * x_.dst_size * filters_});
      }
    }
  }

 private:
  static constexpr Index kBandBytes = 96 << 10, kBandPixels = 192;

  Index read_stride() const { return src_x_.count * channels_; }

  // `y[i] * row_stride + x[j] * pixel_stride + offset`, for the first `max_rows` of `y`.
  static Indices grid(const Indices& y, Index max_rows, Index row_stride, const Indices& x,
                      Index pixel_stride, Index offset = 0) {
    Indices offsets;
    offsets.reserve(std::min(max_rows, size_of(y)) * x.size());
    for (Index i = 0; i < std::min(max_rows, size_of(y)); ++i) {
      for (const Index j : x) offsets.push_back(y[i] * row_stride + j * pixel_stride + offset);
    }
    return offsets;
  }

  Phase combine(const Offsets& y, const Offsets& x, Index window_w) const {
    const Index row_stride = x_.dst_size * filters_;
    const Index taps = size_of(y.taps);
    const Index corner = src_y_.start * read_stride() + src_x_.start * channels_;
    const Indices outputs = grid(y.outputs, band_rows_, row_stride, x.outputs, filters_);
    const Indices starts = grid(y.starts, band_rows_, read_stride(), x.starts, channels_, -corner);
    return {{outer_sum(multiples(band_images_, y_.dst_size * row_stride), outputs),
             outer_sum(multiples(band_images_, src_y_.count * read_stride()), starts),
             grid(y.taps, taps, read_stride(), x.taps, channels_),
             grid(y.weights, taps, window_w, x.weights, 1)},
            size_of(y.outputs),
            size_of(x.outputs)};
  }

  void copy_padded(float* dst, const float* image, Index top, Range channels) const {
    assert(src_x_.start <= 0 && src_x_.end() > 0);
    const Index pad = -src_x_.start, inside = std::min(x_.src_size, src_x_.end());
    for (Index y = top + src_y_.start; y < top + src_y_.end(); ++y, dst += read_stride()) {
      if (y < 0 || y >= y_.src_size) {
        clear(dst, read_stride());
        continue;
      }
      const float* src = image + y * x_.src_size * channels_;
      float* interior = dst + pad * channels_;
      clear(dst, pad * channels_);
      if (channels.count == channels_) {
        copy(interior, src, inside * channels_);
      } else {
        for (Index at = channels.start; at < inside * channels_; at += channels_) {
          copy(interior + at, src + at, channels.count);
        }
      }
      clear(interior + inside * channels_, (src_x_.end() - inside) * channels_);
    }
  }

  AxisTables y_, x_;
  Index channels_, filters_, band_rows_, band_images_;
  Range src_y_, src_x_;  // The pixels that `Band::src` holds, with any padding.
  bool pads_;
  std::vector<Phase> phases_;
};

enum class Direction { kForward, kBackward };

inline Im2col make_im2col(const Geometry& g, Direction direction, Index max_images) {
  const auto& [y, x] = g.plane;
  if (direction == Direction::kForward) {
    return {forward_tables(y), forward_tables(x), x.window, g.channels, g.filters, max_images};
  }
  return {backward_tables(y), backward_tables(x), x.window, g.filters, g.channels, max_images};
}

}  // namespace axonal::INSTRUCTION_SET
