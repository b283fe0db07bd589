// A dense layer or a convolution, with its ending.
#pragma once

#include "division.h"

namespace axonal::INSTRUCTION_SET {

inline void linear(const Call& call, const Threads& threads) {
  const Geometry g(call);
  Ending ending(call, g);
  const Shape before{g.images, g.plane.y.outputs, g.plane.x.outputs, g.filters};
  const Shape after{g.images, ending.last.y.outputs, ending.last.x.outputs, g.filters};
  const float* x = g.read_x(call);
  float* y = call.output("y", after);
  float* saved = call.optional_output("z", before);
  auto* choices = call.optional_output<std::uint8_t>("choices", after);
  const Division division(g, threads);
  const auto map = division.map(Direction::kForward, g.read_kernel(call));

  const auto convolve = [&](const Block& block, float* z) {
    const Index next = block.number + 1, outputs = g.output_values();
    Ahead::own().wish(
        {division.span(ending.normalises ? nullptr : ending.residual, block.number, outputs),
         division.span(x, next, g.input_values()),
         division.span(saved != nullptr ? saved
                       : ending.pool    ? nullptr
                                        : y,
                       next, outputs)});
    map->apply(x + block.images.start * g.input_values(), block.images.count, block.columns, z);
  };
  // Gives a block's `y`. Its `z` goes where the gradient needs it, or else where `y` will be.
  const auto finish = [&](const Block& block, bool convolved) {
    const Scratch unpooled(ending.pool ? block.images.count * g.output_values() : 0);
    float* active = ending.pool ? unpooled.data() : ending.before_pool(y, block);
    float* z = saved != nullptr ? ending.before_pool(saved, block) : active;
    if (!convolved) convolve(block, z);
    ending.activate(block, z, active);
    if (!ending.pool) return;
    ending.pool->forward(active, block.images.count, block.columns, ending.after_pool(y, block),
                         ending.after_pool(choices, block));
  };

  if (ending.normalises) {
    require(saved != nullptr, "batch norm needs z");
    float* mean = call.output("mean", {g.filters});
    float* mean_remainder = call.output("mean_remainder", {g.filters});
    float* variance = call.output("variance", {g.filters});
    const PixelParts parts = division.pixel_parts();
    Moments moments(parts.count(), g.filters);
    division.each_block(g.filters, [&](const Block& block) {
      float* z = ending.before_pool(saved, block);
      convolve(block, z);
      parts.each(block.number, block.images.count * ending.pixels, [&](Index part, Range pixels) {
        moments.measure(part, z, pixels, block.columns);
      });
    });
    moments.finish(mean, mean_remainder, variance);
    ending.normalise_by(mean, mean_remainder, variance);
  }
  division.each_block(g.filters, [&](const Block& block) { finish(block, ending.normalises); });
}

}  // namespace axonal::INSTRUCTION_SET
