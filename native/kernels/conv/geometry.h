// The sizes of a layer that slides a window over `(images, height, width, channels)`.
#pragma once

#include "../ranges.h"

namespace axonal::INSTRUCTION_SET {

// Output `o` reads input `o * stride + t * dilation - pad` through tap `t`.
struct Axis {
  Index size, window, stride, dilation, pad, outputs;  // `pad` is the padding before the input.
};

struct Plane {
  Axis y, x;  // Height and width.

  static Plane read(const Call& call, std::string_view option) {
    const Indices n = call.options(option, 12);
    const Plane plane{{n[0], n[1], n[2], n[3], n[4], n[5]}, {n[6], n[7], n[8], n[9], n[10], n[11]}};
    for (const Axis& axis : {plane.y, plane.x}) {
      require(std::min({axis.size, axis.window, axis.stride, axis.dilation, axis.outputs}) > 0,
              "a size, window, stride or dilation is 0");
    }
    return plane;
  }

  Index inputs() const { return y.size * x.size; }
  Index outputs() const { return y.outputs * x.outputs; }
  Index taps() const { return y.window * x.window; }
};

// A dense layer is a convolution over images of one pixel.
struct Geometry {
  Plane plane;
  Index images, channels, filters;  // `channels` of the input, and `filters` of the output.
  bool depthwise;

  explicit Geometry(const Call& call)
      : plane(Plane::read(call, "windows")),
        images(ceil_div(call.rows("x"), plane.inputs())),
        channels(call.dim("x", -1)),
        filters(call.dim("kernel", -1)),
        depthwise(call.flag("depthwise")) {
    require(!depthwise || channels == filters, "a depthwise kernel needs a filter per channel");
  }

  const float* read_x(const Call& call) const {
    return call.input("x", {images, plane.y.size, plane.x.size, channels});
  }
  const float* read_kernel(const Call& call) const {
    return call.input("kernel", {plane.y.window, plane.x.window, depth(), filters});
  }

  Index depth() const { return depthwise ? 1 : channels; }
  Index weights() const { return plane.taps() * depth() * filters; }
  Index input_values() const { return plane.inputs() * channels; }
  Index output_values() const { return plane.outputs() * filters; }
};

}  // namespace axonal::INSTRUCTION_SET
