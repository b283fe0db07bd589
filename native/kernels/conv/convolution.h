// A convolution as a GEMM of its im2col with the kernel. A dense layer is its simplest case.
#pragma once

#include "algorithm.h"

namespace axonal::INSTRUCTION_SET {

class GemmConv final : public ConvAlgorithm {
 public:
  GemmConv(const Geometry& g, Direction direction, Index max_images, const float* kernel,
           const Threads& threads)
      : depth_(direction == Direction::kForward ? g.channels : g.filters),
        im2col_(make_im2col(g, direction, max_images)) {
    const Index columns = g.channels + g.filters - depth_;
    const Index work = 32 * g.weights();
    for (const Phase& phase : im2col_.phases()) {
      patch_offsets_.push_back(outer_sum(phase.taps, multiples(depth_, 1)));
      kernels_.emplace_back(patch_offsets_.back().size(), columns);
    }
    const Split blocks = column_blocks(columns, threads.count_for(work));
    threads.run(blocks.count(), work, [&](Index block) {
      for (std::size_t i = 0; i < kernels_.size(); ++i) {
        Range rows{0, depth_};
        for (const Index tap : im2col_.phases()[i].weights) {
          const float* matrix = kernel + tap * g.channels * g.filters;
          direction == Direction::kForward
              ? kernels_[i].pack(rows, blocks[block], matrix, g.filters)
              : kernels_[i].pack_transposed(rows, blocks[block], matrix, g.filters);
          rows.start += depth_;
        }
      }
    });
  }

  void apply(const float* src, Index images, Range columns, float* dst) const override {
    im2col_.each_band(src, images, {0, depth_}, [&](const Band& band) {
      for (std::size_t i = 0; i < kernels_.size(); ++i) {
        const Phase& phase = im2col_.phases()[i];
        gemm({band.src, phase.starts.data(), patch_offsets_[i].data()}, band.pixels(phase),
             kernels_[i].view().columns(columns),
             {dst + band.dst_offset + columns.start, phase.outputs.data()});
      }
    });
  }

 private:
  Index depth_;  // The channels of the source.
  Im2col im2col_;
  std::vector<Indices> patch_offsets_;  // For each phase, (taps, depth).
  std::vector<PackedMatrix> kernels_;   // For each phase, (taps * depth, columns).
};

// The transposed im2col (taps * channels, pixels) times `dz` (pixels, filters).
class GemmConvGradient final : public KernelGradient {
 public:
  GemmConvGradient(const Geometry& g, Index max_images)
      : g_(g),
        im2col_(make_im2col(g, Direction::kForward, max_images)),
        patch_offsets_(outer_sum(im2col_.phases()[0].taps, multiples(g.channels, 1))),
        kernel_rows_(multiples(g.plane.taps() * g.channels, g.filters)) {}

  void apply(const float* x, const float* dz, Index images, Range filters, float* d_kernel,
             Write write) const override {
    const Phase& phase = im2col_.phases()[0];
    im2col_.each_band(x, images, {0, g_.channels}, [&](const Band& band) {
      const Split depth_blocks = Split::at_most(kKC, band.pixels(phase));
      for (Index i = 0; i < depth_blocks.count(); ++i, write = Write::kAdd) {
        const Range pixels = depth_blocks[i];
        const float* first = dz + band.dst_offset + pixels.start * g_.filters + filters.start;
        const PackedMatrix packed_dz(pixels.count, filters.count);
        packed_dz.pack({0, pixels.count}, {0, filters.count}, first, g_.filters);
        gemm({band.src, patch_offsets_.data(), phase.starts.data() + pixels.start},
             size_of(kernel_rows_), packed_dz.view(),
             {d_kernel + filters.start, kernel_rows_.data()}, write);
      }
    });
  }

 private:
  Geometry g_;
  Im2col im2col_;
  Indices patch_offsets_, kernel_rows_;  // (taps, channels), as offsets in `x` and in `d_kernel`.
};

}  // namespace axonal::INSTRUCTION_SET
