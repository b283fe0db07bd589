// The sizes of a layer that slides a window over `(images, height, width, channels)`.
#pragma once

#include "ranges.h"

namespace axonal::INSTRUCTION_SET {

// Output `o` reads input `o * stride + t * dilation - before` through tap `t`.
struct Axis {
  Index size, window, stride, dilation, before, outputs;
};

// From an option of five numbers for each axis, starting at `first`.
inline Axis read_axis(const Indices& numbers, Index first, Index size) {
  const Index* n = numbers.data() + first;
  const Axis axis{size, n[0], n[1], n[2], n[3], n[4]};
  require(std::min({axis.window, axis.stride, axis.dilation, axis.outputs}) > 0,
          "a window, stride, dilation or output is empty");
  return axis;
}

struct Plane {
  Axis y, x;

  static Plane read(const Call& call, std::string_view option, Index height, Index width) {
    const Indices numbers = call.options(option, 10);
    return {read_axis(numbers, 0, height), read_axis(numbers, 5, width)};
  }

  Index inputs() const { return y.size * x.size; }
  Index outputs() const { return y.outputs * x.outputs; }
  Index taps() const { return y.window * x.window; }
};

// A dense layer is a convolution over images of one pixel.
struct Geometry {
  Index images, channels, filters;
  bool depthwise;
  Plane plane;

  explicit Geometry(const Call& call)
      : images(call.size("x", 0)),
        channels(call.size("x", 3)),
        filters(call.size("kernel", 3)),
        depthwise(call.flag("depthwise")),
        plane(Plane::read(call, "windows", call.size("x", 1), call.size("x", 2))) {
    require(!depthwise || channels == filters, "a depthwise kernel needs a filter per channel");
  }

  Index depth() const { return depthwise ? 1 : channels; }
  Index weights() const { return plane.taps() * depth() * filters; }
  Index input_values() const { return plane.inputs() * channels; }
  Index output_values() const { return plane.outputs() * filters; }
};

}  // namespace axonal::INSTRUCTION_SET
