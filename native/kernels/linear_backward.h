// The gradients of a dense layer or a convolution, with its ending.
#pragma once

#include "ending_gradient.h"
#include "kernel_sums.h"

namespace axonal::INSTRUCTION_SET {

class LinearBackward {
 public:
  LinearBackward(const Call& call, const Threads& threads)
      : threads_(threads),
        g_(call),
        x_(g_.read_x(call)),
        by_x_(call.optional_output("by_x", {g_.images, g_.plane.inputs(), g_.channels})),
        by_kernel_(call.optional_output("by_kernel", {g_.plane.taps(), g_.depth(), g_.filters})),
        division_(g_, threads),
        ending_(call, g_, division_.pixel_parts()),
        transpose_(by_x_ ? division_.map(Direction::kBackward, g_.read_kernel(call)) : nullptr),
        gradient_(by_kernel_ ? division_.kernel_gradient() : nullptr),
        sums_(g_, division_, by_kernel_) {}

  void compute() {
    if (ending_.normalises()) {
      division_.each_block(g_.filters, [&](const Block& block) { ending_.measure(block); });
      ending_.settle();
    }
    sums_.parts.count() >= threads_.size(division_.work) ? by_parts() : by_stages();
    if (!ending_.normalises()) ending_.settle();
    sums_.add_up(threads_);
  }

 private:
  // There is a part for each thread, so a run's gradient of `z` never leaves its core.
  void by_parts() {
    const float* unchanged = ending_.unchanged();
    threads_.run(sums_.parts.count(), division_.work, [&](Index part) {
      const Scratch own(unchanged ? 0 : division_.runs.longest() * g_.output_values());
      for (Index run = sums_.parts[part].start; run < sums_.parts[part].end(); ++run) {
        ending_.apply({run, division_.runs[run], {0, g_.filters}}, own.data());
        fetch_ahead(run);
        const float* by_z = unchanged ? unchanged + offset(run) : own.data();
        if (gradient_) to_kernel(part, run, {0, g_.filters}, by_z);
        if (transpose_) to_input(division_.runs[run], {0, g_.channels}, by_z);
      }
    });
  }

  // With too few parts, the threads share each stage by columns. The sums keep their order.
  void by_stages() {
    const float* unchanged = ending_.unchanged();
    const Scratch shared(unchanged ? 0 : g_.images * g_.output_values());
    const float* by_z = unchanged ? unchanged : shared.data();
    division_.each_block(g_.filters, [&](const Block& block) {
      ending_.apply(block, unchanged ? nullptr : shared.data() + offset(block.number));
    });
    const Split blocks = division_.blocks_for(sums_.parts.count(), g_.filters);
    const Index tasks = gradient_ ? sums_.parts.count() * blocks.count() : 0;
    threads_.run(tasks, division_.work, [&](Index i) {
      const Index part = i / blocks.count();
      for (Index run = sums_.parts[part].start; run < sums_.parts[part].end(); ++run) {
        to_kernel(part, run, blocks[i % blocks.count()], by_z + offset(run));
      }
    });
    if (!transpose_) return;
    division_.each_block(g_.channels, [&](const Block& block) {
      to_input(block.images, block.columns, by_z + offset(block.number));
    });
  }

  void to_input(Range images, Range channels, const float* by_z) const {
    transpose_->apply(by_z, images.count, channels, by_x_ + images.start * g_.input_values());
  }

  void to_kernel(Index part, Index run, Range filters, const float* by_z) const {
    const Range images = division_.runs[run];
    gradient_->apply(x_ + images.start * g_.input_values(), by_z, images.count, filters,
                     sums_[part], run == sums_.parts[part].start ? Write::kReplace : Write::kAdd);
  }

  void fetch_ahead(Index run) const {
    const auto [by_y, z, residual] = ending_.reads();
    const Index inputs = g_.input_values(), outputs = g_.output_values();
    Ahead::own().wish({division_.span(by_x_, run, inputs), division_.span(by_y, run + 1, outputs),
                       division_.span(z, run + 1, outputs),
                       division_.span(residual, run + 1, outputs),
                       division_.span(x_, run + 1, inputs)});
  }

  Index offset(Index run) const { return division_.runs[run].start * g_.output_values(); }

  const Threads& threads_;
  const Geometry g_;
  const float* x_;
  float *by_x_, *by_kernel_;
  const Division division_;
  EndingGradient ending_;
  const std::unique_ptr<Map> transpose_;
  const std::unique_ptr<KernelGradient> gradient_;
  const KernelSums sums_;
};

}  // namespace axonal::INSTRUCTION_SET
