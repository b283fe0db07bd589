// The arrays of `y = ((x * x_scale) @ kernel) * scale + bias`.
#pragma once

#include "../ranges.h"
#include "../vectors.h"

namespace axonal::INSTRUCTION_SET {

template <typename Weight>
struct Product {
  explicit Product(const Call& call)
      : is_transposed(call.flag("transposed")),
        rows(call.rows("x")),
        depth(call.dim("x", -1)),
        width(call.dim("y", -1)),
        x(call.input("x", {rows, depth})),
        kernel(is_transposed ? call.input<Weight>("kernel", {width, depth})
                             : call.input<Weight>("kernel", {depth, width})),
        x_scale(call.optional_input("x_scale", {depth})),
        scale(call.optional_input("scale", {width})),
        bias(call.optional_input("bias", {width})),
        y(call.output("y", {rows, width})) {}

  // A byte that comes from memory costs about as much as 16 multiply-adds.
  Index work() const { return depth * width * (rows + 16 * static_cast<Index>(sizeof(Weight))); }

  // Scales a block of `y`, which holds the sums, and adds the bias.
  void finish(Range some_rows, Range columns) const {
    if (scale == nullptr && bias == nullptr) return;
    for (Index row = some_rows.start; row < some_rows.end(); ++row) {
      float* sums = y + row * width;
      each_vector(columns.start, columns.end(), [&](Index j, auto lanes) {
        const Vector scaled = load(sums + j, lanes) * load_or(1, scale, j, lanes);
        store(sums + j, scaled + load_or(0, bias, j, lanes), lanes);
      });
    }
  }

  const bool is_transposed;  // Whether `kernel` is (width, depth), as an embedding's table is.
  const Index rows, depth, width;
  const float* x;
  const Weight* const kernel;
  const float *const x_scale, *const scale, *const bias;  // Any may be null.
  float* const y;
};

}  // namespace axonal::INSTRUCTION_SET
