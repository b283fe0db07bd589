// Max pooling of a few NHWC images. Among ties, the first is chosen.
#pragma once

#include "../vectors.h"
#include "geometry.h"

namespace axonal::INSTRUCTION_SET {

class MaxPool {
 public:
  MaxPool(Plane plane, Index channels) : plane(plane), channels_(channels) {
    require(plane.taps() <= 256, "a pool's window is too large for a byte");
  }

  // `argmax`, unless it is null, has the shape of `dst` and gets the tap that held each maximum.
  void forward(const float* src, Index images, Range columns, float* dst,
               std::uint8_t* argmax) const {
    each_window(images, [&](Index out, const Tap* taps, const Tap* end) {
      each_vector(columns.start, columns.end(), [&](Index j, auto lanes) {
        Vector best = splat(-kInfinity);
        IntVector best_tap = IntVector{} + (taps < end ? taps->index : 0);
        for (const Tap* tap = taps; tap < end; ++tap) {
          const Vector value = load(src + tap->at + j, lanes);
          best_tap = value > best ? IntVector{} + tap->index : best_tap;
          best = value == value ? max(value, best) : value;  // NOLINT: a test for NaN.
        }
        store(dst + out + j, best, lanes);
        if (argmax != nullptr) store_bytes(argmax + out + j, best_tap, lanes);
      });
    });
  }

  void backward(const float* dy, const std::uint8_t* argmax, Index images, Range columns,
                float* dst) const {
    const bool once = covers_once(plane.y) && covers_once(plane.x);  // Then no input needs zeroing.
    for (Index at = 0; !once && at < images * plane.inputs() * channels_; at += channels_) {
      each_vector(columns.start, columns.end(),
                  [&](Index j, auto lanes) { store(dst + at + j, Vector{}, lanes); });
    }
    each_window(images, [&](Index out, const Tap* taps, const Tap* end) {
      each_vector(columns.start, columns.end(), [&](Index j, auto lanes) {
        const Vector grad = load(dy + out + j, lanes);
        const IntVector best_tap = load_bytes(argmax + out + j, lanes);
        for (const Tap* tap = taps; tap < end; ++tap) {
          const Vector share = best_tap == tap->index ? grad : Vector{};
          once ? store(dst + tap->at + j, share, lanes) : add_to(dst + tap->at + j, share, lanes);
        }
      });
    });
  }

  const Plane plane;

 private:
  struct Tap {
    Index at;            // Its offset in the input.
    std::int32_t index;  // Its place in the window, row-major.
  };

  static bool covers_once(const Axis& axis) {
    return axis.window == axis.stride && axis.pad == 0 && axis.outputs * axis.window == axis.size;
  }

  // Calls `body(offset of the output, taps, end of taps)` with the taps that lie inside the image.
  template <typename Body>
  void each_window(Index images, Body body) const {
    const Axis y = plane.y, x = plane.x;
    assert(y.dilation == 1 && x.dilation == 1);
    std::array<Tap, 256> taps;
    for (Index image = 0, out = 0; image < images; ++image) {
      for (Index top = -y.pad; top < y.outputs * y.stride - y.pad; top += y.stride) {
        for (Index left = -x.pad; left < x.outputs * x.stride - x.pad; left += x.stride) {
          Tap* end = taps.data();
          for (Index i = std::max<Index>(0, -top); i < std::min(y.window, y.size - top); ++i) {
            const Index row = (image * y.size + top + i) * x.size + left;
            for (Index j = std::max<Index>(0, -left); j < std::min(x.window, x.size - left); ++j) {
              *end++ = {(row + j) * channels_, static_cast<std::int32_t>(i * x.window + j)};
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
