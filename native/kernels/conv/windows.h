// Tables of where each window lies, by which a convolution reads images in place.
#pragma once

#include "../vectors.h"
#include "sweep.h"

namespace axonal::INSTRUCTION_SET {

// Both axes together, with offsets in floats. Its `lines` each have `width` destinations.
struct Stencil : Reach {
  Index lines, width;
};

// Some images, or a band of lines of one, ready for the stencils.
struct Piece {
  const float* source;
  Range images, lines;
  Index destination;  // The offset that the stencils' places count from.

  Index pixels(const Stencil& stencil) const {
    const Index left = std::max<Index>(0, stencil.lines - lines.start);
    return images.count * std::min(lines.count, left) * stencil.width;
  }
};

// Where windows overhang the source, each piece is first copied into a frame of zeros.
class Windows {
 public:
  // A source pixel has `channels` values, and a destination pixel has `filters`.
  Windows(Sweep y, Sweep x, Index window_width, Index channels, Index filters, Index most_images)
      : y_(std::move(y)), x_(std::move(x)), channels_(channels), filters_(filters) {
    const Index bytes = 4 * y_.sources * x_.sources * channels;
    const Index bands = std::min(bytes / kBandBytes, y_.length() * x_.length() / kBandPixels);
    band_ = divide_up(y_.length(), std::max<Index>(1, bands));
    images_ = band_ < y_.length() ? 1 : most_images;
    const Range all = y_.span(y_.length());
    columns_ = x_.span(x_.length());
    framed_ = all.start < 0 || all.end() > y_.sources || columns_.start < 0 ||
              columns_.end() > x_.sources;
    lines_ = framed_ ? y_.span(band_) : Range{0, y_.sources};
    if (!framed_) columns_ = {0, x_.sources};
    for (const Reach& down : y_.phases) {
      for (const Reach& across : x_.phases) stencils_.push_back(join(down, across, window_width));
    }
  }

  const std::vector<Stencil>& stencils() const { return stencils_; }
  Index most_pixels() const { return images_ * band_ * x_.length(); }

  // Calls `body(piece)` for the pieces of so many images. Only these channels will be read.
  template <typename Body>
  void each_piece(const float* from, Index images, Range channels, Body body) const {
    const Index line = x_.sources * channels_, framed_image = lines_.count * frame_line();
    const Scratch frame(framed_ ? images_ * framed_image : 0);
    for (Index image = 0; image < images; image += images_) {
      const Range some{image, std::min(images_, images - image)};
      for (Index first = 0; first < y_.length(); first += band_) {
        const Index top = first * y_.source_step;
        const float* source = from + image * y_.sources * line;
        for (Index i = 0; framed_ && i < some.count; ++i) {
          fill(frame.data() + i * framed_image, source + i * y_.sources * line, top, channels);
        }
        const Index above = image * y_.destinations + first * y_.destination_step;
        body(Piece{framed_ ? frame.data() : source + top * line,
                   some,
                   {first, std::min(band_, y_.length() - first)},
                   above * x_.destinations * filters_});
      }
    }
  }

 private:
  static constexpr Index kBandBytes = 96 << 10, kBandPixels = 192;

  Index frame_line() const { return columns_.count * channels_; }

  // Each of `down` in units of `line`, with each of `across` in units of `pixel`.
  static Indices grid(const Indices& down, Index most, Index line, const Indices& across,
                      Index pixel, Index offset = 0) {
    Indices found;
    found.reserve(std::min(most, size_of(down)) * across.size());
    for (Index i = 0; i < std::min(most, size_of(down)); ++i) {
      for (const Index j : across) found.push_back(down[i] * line + j * pixel + offset);
    }
    return found;
  }

  Stencil join(const Reach& down, const Reach& across, Index window_width) const {
    const Index line = x_.destinations * filters_, taps = size_of(down.taps);
    const Index corner = lines_.start * frame_line() + columns_.start * channels_;
    const Indices places = grid(down.places, band_, line, across.places, filters_);
    const Indices starts =
        grid(down.starts, band_, frame_line(), across.starts, channels_, -corner);
    return {{nested(steps(images_, y_.destinations * line), places),
             nested(steps(images_, lines_.count * frame_line()), starts),
             grid(down.taps, taps, frame_line(), across.taps, channels_),
             grid(down.weights, taps, window_width, across.weights, 1)},
            size_of(down.places),
            size_of(across.places)};
  }

  void fill(float* to, const float* image, Index top, Range channels) const {
    const Index before = -columns_.start, inside = std::min(x_.sources, columns_.end());
    for (Index y = top + lines_.start; y < top + lines_.end(); ++y, to += frame_line()) {
      if (y < 0 || y >= y_.sources) {
        clear(to, frame_line());
        continue;
      }
      const float* from = image + y * x_.sources * channels_;
      float* middle = to + before * channels_;
      clear(to, before * channels_);
      if (channels.count == channels_) {
        copy(middle, from, inside * channels_);
      } else {
        for (Index at = channels.start; at < inside * channels_; at += channels_) {
          copy(middle + at, from + at, channels.count);
        }
      }
      clear(middle + inside * channels_, (columns_.end() - inside) * channels_);
    }
  }

  Sweep y_, x_;
  Index channels_, filters_, band_, images_;
  Range lines_, columns_;
  bool framed_;
  std::vector<Stencil> stencils_;
};

enum class Direction { kForward, kBackward };

inline Windows windows_of(const Geometry& g, Direction direction, Index most_images) {
  const auto& [y, x] = g.plane;
  if (direction == Direction::kForward) {
    return {Sweep::forward(y), Sweep::forward(x), x.window, g.channels, g.filters, most_images};
  }
  return {Sweep::backward(y), Sweep::backward(x), x.window, g.filters, g.channels, most_images};
}

}  // namespace axonal::INSTRUCTION_SET
