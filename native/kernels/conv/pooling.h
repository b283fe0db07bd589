// Max pooling of a few images. Among ties, the first is chosen.
#pragma once

#include "../vectors.h"
#include "geometry.h"

namespace axonal::INSTRUCTION_SET {

class Pool {
 public:
  Pool(Plane plane, Index channels) : plane(plane), channels_(channels) {
    require(plane.taps() <= 256, "a pool's window is too large for a byte");
  }

  // `choices`, unless it is null, gets the tap that held each maximum.
  void forward(const float* from, Index images, Range columns, float* to,
               std::uint8_t* choices) const {
    each_window(images, [&](Index out, const Tap* taps, const Tap* end) {
      each_vector(columns.start, columns.end(), [&](Index j, auto lanes) {
        Vector best = splat(-kInfinity);
        Integers choice = Integers{} + (taps < end ? taps->number : 0);
        for (const Tap* tap = taps; tap < end; ++tap) {
          const Vector value = load(from + tap->at + j, lanes);
          choice = value > best ? Integers{} + tap->number : choice;
          best = value == value ? larger(value, best) : value;  // NOLINT: a test for NaN.
        }
        store(to + out + j, best, lanes);
        if (choices != nullptr) store_bytes(choices + out + j, choice, lanes);
      });
    });
  }

  void backward(const float* by_output, const std::uint8_t* choices, Index images, Range columns,
                float* to) const {
    const bool tiled = tiles(plane.y) && tiles(plane.x);  // Then each input is written once.
    for (Index at = 0; !tiled && at < images * plane.inputs() * channels_; at += channels_) {
      each_vector(columns.start, columns.end(),
                  [&](Index j, auto lanes) { store(to + at + j, Vector{}, lanes); });
    }
    each_window(images, [&](Index out, const Tap* taps, const Tap* end) {
      each_vector(columns.start, columns.end(), [&](Index j, auto lanes) {
        const Vector grad = load(by_output + out + j, lanes);
        const Integers choice = load_bytes(choices + out + j, lanes);
        for (const Tap* tap = taps; tap < end; ++tap) {
          const Vector share = choice == tap->number ? grad : Vector{};
          tiled ? store(to + tap->at + j, share, lanes) : add_to(to + tap->at + j, share, lanes);
        }
      });
    });
  }

  const Plane plane;

 private:
  struct Tap {
    Index at;
    std::int32_t number;
  };

  static bool tiles(const Axis& axis) {
    return axis.window == axis.stride && axis.before == 0 &&
           axis.outputs * axis.window == axis.size;
  }

  // Calls `body(offset of the output, taps, end of taps)` with the taps that lie inside the image.
  template <typename Body>
  void each_window(Index images, Body body) const {
    const Axis y = plane.y, x = plane.x;
    std::array<Tap, 256> taps;
    for (Index image = 0, out = 0; image < images; ++image) {
      for (Index top = -y.before; top < y.outputs * y.stride - y.before; top += y.stride) {
        for (Index left = -x.before; left < x.outputs * x.stride - x.before; left += x.stride) {
          Tap* end = taps.data();
          for (Index i = std::max<Index>(0, -top); i < std::min(y.window, y.size - top); ++i) {
            const Index line = (image * y.size + top + i) * x.size + left;
            for (Index j = std::max<Index>(0, -left); j < std::min(x.window, x.size - left); ++j) {
              *end++ = {(line + j) * channels_, static_cast<std::int32_t>(i * x.window + j)};
            }
          }
          body(out, taps.data(), end);
          out += channels_;
        }
      }
    }
  }

  Index channels_;
};

}  // namespace axonal::INSTRUCTION_SET
