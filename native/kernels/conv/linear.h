// A dense layer or a convolution, with its epilogue.
#pragma once

#include "partition.h"

namespace axonal::INSTRUCTION_SET {

inline void linear(const Call& call, const Threads& threads) {
  const Geometry g(call);
  Epilogue epilogue(call, g);
  const Shape before{g.images, g.plane.y.outputs, g.plane.x.outputs, g.filters};
  const Shape after{g.images, epilogue.last.y.outputs, epilogue.last.x.outputs, g.filters};
  const float* x = g.read_x(call);
  float* y = call.output("y", after);
  float* saved = call.optional_output("z", before);
  auto* choices = call.optional_output<std::uint8_t>("choices", after);
  const ConvPartition partition(g, threads);
  const auto algorithm = partition.algorithm(Direction::kForward, g.read_kernel(call));

  const auto convolve = [&](const Block& block, float* z) {
    const Index next = block.number + 1, outputs = g.output_values();
    Prefetcher::for_this_thread().schedule(
        {partition.span(epilogue.normalises ? nullptr : epilogue.residual, block.number, outputs),
         partition.span(x, next, g.input_values()),
         partition.span(saved != nullptr ? saved
                        : epilogue.pool  ? nullptr
                                         : y,
                        next, outputs)});
    algorithm->apply(x + block.images.start * g.input_values(), block.images.count, block.columns,
                     z);
  };
  // Gives a block's `y`. Its `z` goes where the gradient needs it, or else where `y` will be.
  const auto finish = [&](const Block& block, bool convolved) {
    const Scratch unpooled(epilogue.pool ? block.images.count * g.output_values() : 0);
    float* active = epilogue.pool ? unpooled.data() : epilogue.before_pool(y, block);
    float* z = saved != nullptr ? epilogue.before_pool(saved, block) : active;
    if (!convolved) convolve(block, z);
    epilogue.activate(block, z, active);
    if (!epilogue.pool) return;
    epilogue.pool->forward(active, block.images.count, block.columns, epilogue.after_pool(y, block),
                           epilogue.after_pool(choices, block));
  };

  if (epilogue.normalises) {
    require(saved != nullptr, "batch norm needs z");
    float* mean = call.output("mean", {g.filters});
    float* mean_remainder = call.output("mean_remainder", {g.filters});
    float* variance = call.output("variance", {g.filters});
    const PixelParts parts = partition.pixel_parts();
    Moments moments(parts.count(), g.filters);
    partition.each_block(g.filters, [&](const Block& block) {
      float* z = epilogue.before_pool(saved, block);
      convolve(block, z);
      parts.each(block.number, block.images.count * epilogue.pixels, [&](Index part, Range pixels) {
        moments.measure(part, z, pixels, block.columns);
      });
    });
    moments.finish(mean, mean_remainder, variance);
    epilogue.normalise_by(mean, mean_remainder, variance);
  }
  partition.each_block(g.filters, [&](const Block& block) { finish(block, epilogue.normalises); });
}

}  // namespace axonal::INSTRUCTION_SET
