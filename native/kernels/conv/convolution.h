// A convolution as the product of its windows with the kernel. A dense layer is its simplest case.
#pragma once

#include "algorithm.h"

namespace axonal::INSTRUCTION_SET {

class Convolution final : public ConvAlgorithm {
 public:
  Convolution(const Geometry& g, Direction direction, Index most_images, const float* kernel,
              const Threads& threads)
      : depth_(direction == Direction::kForward ? g.channels : g.filters),
        windows_(windows_of(g, direction, most_images)) {
    const Index columns = g.channels + g.filters - depth_, work = 16 * g.weights();
    for (const Stencil& stencil : windows_.stencils()) {
      offsets_.push_back(nested(stencil.taps, steps(depth_, 1)));
      kernels_.emplace_back(offsets_.back().size(), columns);
    }
    const Split blocks = column_blocks(columns, threads.size(work));
    threads.run(blocks.count(), work, [&](Index block) {
      for (std::size_t i = 0; i < kernels_.size(); ++i) {
        Range rows{0, depth_};
        for (const Index tap : windows_.stencils()[i].weights) {
          const float* matrix = kernel + tap * g.channels * g.filters;
          direction == Direction::kForward
              ? kernels_[i].fill(rows, blocks[block], matrix, g.filters)
              : kernels_[i].fill_transposed(rows, blocks[block], matrix, g.filters);
          rows.start += depth_;
        }
      }
    });
  }

  void apply(const float* from, Index images, Range columns, float* to) const override {
    windows_.each_piece(from, images, {0, depth_}, [&](const Piece& piece) {
      for (std::size_t i = 0; i < kernels_.size(); ++i) {
        const Stencil& stencil = windows_.stencils()[i];
        multiply({piece.source, stencil.starts.data(), offsets_[i].data()}, piece.pixels(stencil),
                 kernels_[i].panel().columns(columns),
                 {to + piece.destination + columns.start, stencil.places.data()});
      }
    });
  }

 private:
  Index depth_;
  Windows windows_;
  std::vector<Indices> offsets_;
  std::vector<Packed> kernels_;
};

// The transposed windows times the output's gradient.
class ConvolutionGradient final : public KernelGradient {
 public:
  ConvolutionGradient(const Geometry& g, Index most_images)
      : g_(g),
        windows_(windows_of(g, Direction::kForward, most_images)),
        offsets_(nested(windows_.stencils()[0].taps, steps(g.channels, 1))),
        rows_(steps(g.plane.taps() * g.channels, g.filters)) {}

  void apply(const float* x, const float* by_z, Index images, Range filters, float* sums,
             Write write) const override {
    const Stencil& stencil = windows_.stencils()[0];
    windows_.each_piece(x, images, {0, g_.channels}, [&](const Piece& piece) {
      const Split runs = Split::at_most(kBlockDepth, piece.pixels(stencil));
      for (Index i = 0; i < runs.count(); ++i, write = Write::kAdd) {
        const Range pixels = runs[i];
        const float* first = by_z + piece.destination + pixels.start * g_.filters + filters.start;
        const Packed right(pixels.count, filters.count);
        right.fill({0, pixels.count}, {0, filters.count}, first, g_.filters);
        multiply({piece.source, offsets_.data(), stencil.starts.data() + pixels.start},
                 size_of(rows_), right.panel(), {sums + filters.start, rows_.data()}, write);
      }
    });
  }

 private:
  Geometry g_;
  Windows windows_;
  Indices offsets_, rows_;
};

}  // namespace axonal::INSTRUCTION_SET
