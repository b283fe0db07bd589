// A dense layer or a convolution, with its epilogue.
#pragma once

#include "partition.h"

namespace axonal::INSTRUCTION_SET {

inline void linear(const Call& call, const Threads& threads) {
  const Geometry g(call);
  Epilogue epilogue(call, g);
  const Shape z_shape{g.images, g.plane.y.outputs, g.plane.x.outputs, g.filters};
  const Shape y_shape{g.images, epilogue.y_plane.y.outputs, epilogue.y_plane.x.outputs, g.filters};
  const float* x = g.read_x(call);
  float* y = call.output("y", y_shape);
  float* z_out = call.optional_output("z", z_shape);
  float* derivative = call.optional_output("derivative", z_shape);
  auto* argmax = call.optional_output<std::uint8_t>("choices", y_shape);
  const ConvPartition partition(g, threads);
  const auto algorithm = partition.algorithm(Direction::kForward, g.read_kernel(call));

  const auto convolve = [&](const Block& block, float* z) {
    const Index next = block.chunk + 1;
    const Index outputs = g.output_values();
    Prefetcher::for_this_thread().schedule(
        {partition.span(epilogue.normalises ? nullptr : epilogue.residual, block.chunk, outputs),
         partition.span(x, next, g.input_values()),
         partition.span(z_out != nullptr || epilogue.pool ? z_out : y, next, outputs)});
    algorithm->apply(x + block.images.start * g.input_values(), block.images.count, block.columns,
                     z);
  };
  // Writes a block's `y`. Its `z` goes where the gradient needs it, or else where `y` will be.
  const auto finish = [&](const Block& block, bool convolved) {
    const Scratch unpooled(epilogue.pool ? block.images.count * g.output_values() : 0);
    float* activated = epilogue.pool ? unpooled.data() : epilogue.before_pool(y, block);
    float* z = z_out != nullptr ? epilogue.before_pool(z_out, block) : activated;
    if (!convolved) convolve(block, z);
    epilogue.activate(block, z, activated, epilogue.before_pool(derivative, block));
    if (!epilogue.pool) return;
    epilogue.pool->forward(activated, block.images.count, block.columns,
                           epilogue.after_pool(y, block), epilogue.after_pool(argmax, block));
  };

  if (epilogue.normalises) {
    require(z_out != nullptr, "batch norm needs z");
    float* mean = call.output("mean", {g.filters});
    float* mean_remainder = call.output("mean_remainder", {g.filters});
    float* variance = call.output("variance", {g.filters});
    const PixelParts parts = partition.pixel_parts();
    Moments moments(parts.count(), g.filters);
    partition.each_block(g.filters, [&](const Block& block) {
      float* z = epilogue.before_pool(z_out, block);
      convolve(block, z);
      parts.each(block.chunk, block.images.count * epilogue.pixels, [&](Index part, Range pixels) {
        moments.accumulate(part, z, pixels, block.columns);
      });
    });
    moments.finish(mean, mean_remainder, variance);
    epilogue.normalise_by(mean, mean_remainder, variance);
  }
  partition.each_block(g.filters, [&](const Block& block) { finish(block, epilogue.normalises); });
}

}  // namespace axonal::INSTRUCTION_SET
