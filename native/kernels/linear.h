// The routines for a dense layer or a convolution, with its ending.
#pragma once

#include "division.h"
#include "ending_gradient.h"

namespace axonal::INSTRUCTION_SET {

inline const float* read_x(const Call& call, const Geometry& g) {
  return call.input("x", {g.images, g.plane.y.size, g.plane.x.size, g.channels});
}

inline const float* read_kernel(const Call& call, const Geometry& g) {
  return call.input("kernel", {g.plane.y.window, g.plane.x.window, g.depth(), g.filters});
}

inline void linear(const Call& call, const Threads& threads) {
  const Geometry g(call);
  Ending ending(call, g);
  const Shape before{g.images, g.plane.y.outputs, g.plane.x.outputs, g.filters};
  const Shape after{g.images, ending.last.y.outputs, ending.last.x.outputs, g.filters};
  const float* x = read_x(call, g);
  float* y = call.output("y", after);
  float* saved = call.optional_output("z", before);
  auto* choices = call.optional_output<std::uint8_t>("choices", after);
  const Division division(g, threads);
  const auto map = division.map(Direction::kForward, read_kernel(call, g));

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
    float* variance = call.output("variance", {g.filters});
    Moments moments(division.runs.count(), g.filters);
    division.each_block(g.filters, [&](const Block& block) {
      float* z = ending.before_pool(saved, block);
      convolve(block, z);
      moments.measure(block.number, z, block.images.count * ending.pixels, block.columns);
    });
    moments.finish(mean, variance);
    ending.normalise_by(mean, variance);
  }
  division.each_block(g.filters, [&](const Block& block) { finish(block, ending.normalises); });
}

// The kernel's gradient, in parts that each sum some runs. The first part is the result itself.
class KernelSums {
 public:
  KernelSums(const Geometry& g, const Division& division, float* result)
      : parts(division.runs.count(),
              power_of_two(std::min({kMostParts, kMostValues / g.weights(),
                                     g.images * g.plane.outputs() / kPartPixels}))),
        size_(g.weights()),
        stride_(round_up(size_, 16)),
        result_(result),
        others_(result != nullptr ? (parts.count() - 1) * stride_ : 0) {}

  float* operator[](Index part) const {
    return part == 0 ? result_ : others_.data() + (part - 1) * stride_;
  }

  void add_up(const Threads& threads) const {
    if (result_ == nullptr || parts.count() == 1) return;
    const Index work = 32 * size_ * parts.count();
    const Split pieces(size_, threads.size(work), 16);
    threads.run(pieces.count(), work, [&](Index piece) {
      each_vector(pieces[piece].start, pieces[piece].end(), [&](Index at, auto lanes) {
        Vector sum = load(result_ + at, lanes);
        for (Index part = 1; part < parts.count(); ++part) sum += load((*this)[part] + at, lanes);
        store(result_ + at, sum, lanes);
      });
    });
  }

  const Split parts;

 private:
  static constexpr Index kMostParts = 32, kMostValues = 1 << 19, kPartPixels = 256;

  Index size_, stride_;
  float* result_;
  Scratch others_;
};

inline void linear_backward(const Call& call, const Threads& threads) {
  const Geometry g(call);
  const float* x = read_x(call, g);
  const float* kernel = read_kernel(call, g);
  float* by_x =
      call.optional_output("by_x", {g.images, g.plane.y.size, g.plane.x.size, g.channels});
  float* by_kernel =
      call.optional_output("by_kernel", {g.plane.y.window, g.plane.x.window, g.depth(), g.filters});
  const Division division(g, threads);
  EndingGradient ending(call, g, division.runs.count());
  const auto transpose = by_x != nullptr ? division.map(Direction::kBackward, kernel) : nullptr;
  const auto gradient = by_kernel != nullptr ? division.kernel_gradient() : nullptr;
  const KernelSums sums(g, division, by_kernel);

  const auto to_input = [&](Range images, Range channels, const float* by_z) {
    if (!transpose) return;
    transpose->apply(by_z, images.count, channels, by_x + images.start * g.input_values());
  };
  const auto to_kernel = [&](Index part, Index run, Range filters, const float* by_z) {
    if (!gradient) return;
    const Range images = division.runs[run];
    gradient->apply(x + images.start * g.input_values(), by_z, images.count, filters, sums[part],
                    run == sums.parts[part].start ? Write::kReplace : Write::kAdd);
  };

  if (ending.normalises()) {
    division.each_block(g.filters, [&](const Block& block) { ending.measure(block); });
    ending.settle();
  }
  const float* unchanged = ending.unchanged();
  if (sums.parts.count() >= threads.size(division.work)) {
    // There is a part for each thread, so a run's gradient of `z` never leaves its core.
    threads.run(sums.parts.count(), division.work, [&](Index part) {
      const Scratch own(unchanged != nullptr ? 0 : division.runs.longest() * g.output_values());
      for (Index run = sums.parts[part].start; run < sums.parts[part].end(); ++run) {
        const Range images = division.runs[run];
        ending.apply({run, images, {0, g.filters}}, own.data());
        const auto [by_y, z, residual] = ending.reads();
        const Index inputs = g.input_values(), outputs = g.output_values();
        Ahead::own().wish({division.span(by_x, run, inputs), division.span(by_y, run + 1, outputs),
                           division.span(z, run + 1, outputs),
                           division.span(residual, run + 1, outputs),
                           division.span(x, run + 1, inputs)});
        const float* by_z =
            unchanged != nullptr ? unchanged + images.start * g.output_values() : own.data();
        to_kernel(part, run, {0, g.filters}, by_z);
        to_input(images, {0, g.channels}, by_z);
      }
    });
  } else {
    const Scratch shared(unchanged != nullptr ? 0 : g.images * g.output_values());
    const auto offset = [&](Index run) { return division.runs[run].start * g.output_values(); };
    const float* by_z = unchanged != nullptr ? unchanged : shared.data();
    division.each_block(g.filters, [&](const Block& block) {
      ending.apply(block, unchanged != nullptr ? nullptr : shared.data() + offset(block.number));
    });
    const Split blocks = division.blocks_for(sums.parts.count(), g.filters);
    threads.run(gradient ? sums.parts.count() * blocks.count() : 0, division.work, [&](Index i) {
      const Index part = i / blocks.count();
      for (Index run = sums.parts[part].start; run < sums.parts[part].end(); ++run) {
        to_kernel(part, run, blocks[i % blocks.count()], by_z + offset(run));
      }
    });
    if (transpose) {
      division.each_block(g.channels, [&](const Block& block) {
        to_input(block.images, block.columns, by_z + offset(block.number));
      });
    }
  }
  if (!ending.normalises()) ending.settle();
  sums.add_up(threads);
}

}  // namespace axonal::INSTRUCTION_SET
