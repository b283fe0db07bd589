// The gradients of a dense layer or a convolution, with its epilogue.
#pragma once

#include "epilogue_gradient.h"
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
        partition_(g_, threads),
        epilogue_(call, g_, partition_.pixel_parts()),
        transpose_(by_x_ ? partition_.algorithm(Direction::kBackward, g_.read_kernel(call))
                         : nullptr),
        gradient_(by_kernel_ ? partition_.kernel_gradient() : nullptr),
        sums_(g_, partition_, by_kernel_) {}

  void compute() {
    if (epilogue_.normalises()) {
      partition_.each_block(g_.filters, [&](const Block& block) { epilogue_.measure(block); });
      epilogue_.settle();
    }
    sums_.parts.count() >= threads_.size(partition_.work) ? by_parts() : by_stages();
    if (!epilogue_.normalises()) epilogue_.settle();
    sums_.add_up(threads_);
  }

 private:
  // There is a part for each thread, so a run's gradient of `z` never leaves its core.
  void by_parts() {
    const float* unchanged = epilogue_.unchanged();
    threads_.run(sums_.parts.count(), partition_.work, [&](Index part) {
      const Scratch own(unchanged ? 0 : partition_.runs.longest() * g_.output_values());
      for (Index run = sums_.parts[part].start; run < sums_.parts[part].end(); ++run) {
        epilogue_.apply({run, partition_.runs[run], {0, g_.filters}}, own.data());
        fetch_ahead(run);
        const float* by_z = unchanged ? unchanged + offset(run) : own.data();
        if (gradient_) to_kernel(part, run, {0, g_.filters}, by_z);
        if (transpose_) to_input(partition_.runs[run], {0, g_.channels}, by_z);
      }
    });
  }

  // With too few parts, the threads share each stage by columns. The sums keep their order.
  void by_stages() {
    const float* unchanged = epilogue_.unchanged();
    const Scratch shared(unchanged ? 0 : g_.images * g_.output_values());
    const float* by_z = unchanged ? unchanged : shared.data();
    partition_.each_block(g_.filters, [&](const Block& block) {
      epilogue_.apply(block, unchanged ? nullptr : shared.data() + offset(block.number));
    });
    const Split blocks = partition_.blocks_for(sums_.parts.count(), g_.filters);
    const Index tasks = gradient_ ? sums_.parts.count() * blocks.count() : 0;
    threads_.run(tasks, partition_.work, [&](Index i) {
      const Index part = i / blocks.count();
      for (Index run = sums_.parts[part].start; run < sums_.parts[part].end(); ++run) {
        to_kernel(part, run, blocks[i % blocks.count()], by_z + offset(run));
      }
    });
    if (!transpose_) return;
    partition_.each_block(g_.channels, [&](const Block& block) {
      to_input(block.images, block.columns, by_z + offset(block.number));
    });
  }

  void to_input(Range images, Range channels, const float* by_z) const {
    transpose_->apply(by_z, images.count, channels, by_x_ + images.start * g_.input_values());
  }

  void to_kernel(Index part, Index run, Range filters, const float* by_z) const {
    const Range images = partition_.runs[run];
    gradient_->apply(x_ + images.start * g_.input_values(), by_z, images.count, filters,
                     sums_[part], run == sums_.parts[part].start ? Write::kReplace : Write::kAdd);
  }

  void fetch_ahead(Index run) const {
    const auto [by_y, z, residual] = epilogue_.reads();
    const Index inputs = g_.input_values(), outputs = g_.output_values();
    Prefetcher::for_this_thread().schedule(
        {partition_.span(by_x_, run, inputs), partition_.span(by_y, run + 1, outputs),
         partition_.span(z, run + 1, outputs), partition_.span(residual, run + 1, outputs),
         partition_.span(x_, run + 1, inputs)});
  }

  Index offset(Index run) const { return partition_.runs[run].start * g_.output_values(); }

  const Threads& threads_;
  const Geometry g_;
  const float* x_;
  float *by_x_, *by_kernel_;
  const ConvPartition partition_;
  EpilogueGradient epilogue_;
  const std::unique_ptr<ConvAlgorithm> transpose_;
  const std::unique_ptr<KernelGradient> gradient_;
  const KernelSums sums_;
};

}  // namespace axonal::INSTRUCTION_SET
