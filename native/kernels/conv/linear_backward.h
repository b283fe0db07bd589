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
        dx_(call.optional_output("by_x", {g_.images, g_.plane.inputs(), g_.channels})),
        d_kernel_(call.optional_output("by_kernel", {g_.plane.taps(), g_.depth(), g_.filters})),
        partition_(g_, threads),
        epilogue_(call, g_, partition_.pixel_parts()),
        transposed_conv_(dx_ ? partition_.algorithm(Direction::kBackward, g_.read_kernel(call))
                             : nullptr),
        gradient_(d_kernel_ ? partition_.kernel_gradient() : nullptr),
        sums_(g_, partition_, d_kernel_) {}

  void compute() {
    if (epilogue_.normalises()) {
      partition_.each_block(g_.filters, [&](const Block& block) { epilogue_.accumulate(block); });
      epilogue_.reduce();
    }
    sums_.parts.count() >= threads_.count_for(partition_.work) ? run_fused() : run_staged();
    if (!epilogue_.normalises()) epilogue_.reduce();
    sums_.reduce(threads_);
  }

 private:
  // There is a part for each thread, so a chunk's `dz` never leaves its core.
  void run_fused() {
    const float* passthrough = epilogue_.passthrough();
    threads_.run(sums_.parts.count(), partition_.work, [&](Index part) {
      const Scratch chunk_dz(passthrough ? 0 : partition_.chunks.longest() * g_.output_values());
      for (Index chunk = sums_.parts[part].start; chunk < sums_.parts[part].end(); ++chunk) {
        epilogue_.apply({chunk, partition_.chunks[chunk], {0, g_.filters}}, chunk_dz.data());
        prefetch_next(chunk);
        const float* dz = passthrough ? passthrough + z_offset(chunk) : chunk_dz.data();
        if (gradient_) backward_weights(part, chunk, {0, g_.filters}, dz);
        if (transposed_conv_) backward_data(partition_.chunks[chunk], {0, g_.channels}, dz);
      }
    });
  }

  // With too few parts, the threads share each stage by columns. The sums keep their order.
  void run_staged() {
    const float* passthrough = epilogue_.passthrough();
    const Scratch batch_dz(passthrough ? 0 : g_.images * g_.output_values());
    const float* dz = passthrough ? passthrough : batch_dz.data();
    partition_.each_block(g_.filters, [&](const Block& block) {
      epilogue_.apply(block, passthrough ? nullptr : batch_dz.data() + z_offset(block.chunk));
    });
    const Split blocks = partition_.blocks_for(sums_.parts.count(), g_.filters);
    const Index tasks = gradient_ ? sums_.parts.count() * blocks.count() : 0;
    threads_.run(tasks, partition_.work, [&](Index i) {
      const Index part = i / blocks.count();
      for (Index chunk = sums_.parts[part].start; chunk < sums_.parts[part].end(); ++chunk) {
        backward_weights(part, chunk, blocks[i % blocks.count()], dz + z_offset(chunk));
      }
    });
    if (!transposed_conv_) return;
    partition_.each_block(g_.channels, [&](const Block& block) {
      backward_data(block.images, block.columns, dz + z_offset(block.chunk));
    });
  }

  void backward_data(Range images, Range channels, const float* dz) const {
    transposed_conv_->apply(dz, images.count, channels, dx_ + images.start * g_.input_values());
  }

  void backward_weights(Index part, Index chunk, Range filters, const float* dz) const {
    const Range images = partition_.chunks[chunk];
    gradient_->apply(x_ + images.start * g_.input_values(), dz, images.count, filters, sums_[part],
                     chunk == sums_.parts[part].start ? Write::kReplace : Write::kAdd);
  }

  void prefetch_next(Index chunk) const {
    const auto [dy, z, residual] = epilogue_.reads();
    const Index inputs = g_.input_values(), outputs = g_.output_values();
    Prefetcher::for_this_thread().schedule(
        {partition_.span(dx_, chunk, inputs), partition_.span(dy, chunk + 1, outputs),
         partition_.span(z, chunk + 1, outputs), partition_.span(residual, chunk + 1, outputs),
         partition_.span(x_, chunk + 1, inputs)});
  }

  Index z_offset(Index chunk) const { return partition_.chunks[chunk].start * g_.output_values(); }

  const Threads& threads_;
  const Geometry g_;
  const float* x_;         // (images, pixels, channels), as is `dx_`.
  float *dx_, *d_kernel_;  // Null if not wanted. `d_kernel_` is (taps, depth, filters).
  const ConvPartition partition_;
  EpilogueGradient epilogue_;
  const std::unique_ptr<ConvAlgorithm> transposed_conv_;
  const std::unique_ptr<KernelGradient> gradient_;
  const KernelSums sums_;
};

}  // namespace axonal::INSTRUCTION_SET
