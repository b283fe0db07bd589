// The product with a matrix in the format that it is stored in: float32, bfloat16 or int8.
// Weights are widened as they are read, so no float32 copy of the matrix is ever made.
#pragma once

#include "few_rows.h"
#include "gemm.h"

namespace axonal::INSTRUCTION_SET {

// A block of the matrix. Its lines are short, and so need fetching ahead by hand.
template <typename Weight>
PackedMatrix packed_block(const Product<Weight>& p, Range depth, Range columns) {
  PackedMatrix block(depth.count, columns.count);
  const Range lines = p.is_transposed ? columns : depth, along = p.is_transposed ? depth : columns;
  const Index stride = p.is_transposed ? p.depth : p.width;
  const Weight* first = p.kernel + lines.start * stride + along.start;
  const auto fetch = [&](Index start, Index end) {
    for (Index line = start; line < std::min(end, lines.count); ++line) {
      prefetch(first + line * stride, along.count);
    }
  };
  fetch(0, kNR);
  for (Index line = 0; line < lines.count; line += kNR) {
    fetch(line + kNR, line + 2 * kNR);
    const Range some{line, std::min(kNR, lines.count - line)};
    if (p.is_transposed) {
      block.pack_transposed({0, depth.count}, some, first, stride);
    } else {
      block.pack(some, {0, columns.count}, first + line * stride, stride);
    }
  }
  if (p.x_scale != nullptr) block.scale_rows(p.x_scale + depth.start);
  return block;
}

// A task packs each of its blocks of the matrix into the cache, and takes its rows through that.
template <typename Weight>
void many_rows(const Product<Weight>& p, const Threads& threads) {
  constexpr Index kMostRows = 1024, kFewestTasks = 8;
  const Split depths = Split::at_most(kKC, p.depth, kLanes);
  const Index widest = kBlockFloats / round_up(depths.longest(), kLanes) / kNR * kNR;
  const Split columns = Split::at_most(widest, p.width, kNR);
  const Index wanted = std::min(ceil_div(kFewestTasks, columns.count()), p.rows / 64);
  const Split rows(p.rows, std::max(wanted, ceil_div(p.rows, kMostRows)), kMR);
  const Indices x_rows = multiples(rows.longest(), p.depth), steps = multiples(kKC, 1);
  const Indices y_rows = multiples(rows.longest(), p.width);
  threads.run(rows.count() * columns.count(), p.work(), [&](Index task) {
    const Range i = rows[task / columns.count()], j = columns[task % columns.count()];
    for (Index part = 0; part < depths.count(); ++part) {
      const Range k = depths[part];
      const PackedMatrix block = packed_block(p, k, j);
      gemm({p.x + i.start * p.depth + k.start, x_rows.data(), steps.data()}, i.count, block.view(),
           {p.y + i.start * p.width + j.start, y_rows.data()},
           part > 0 ? Write::kAdd : Write::kReplace);
    }
    p.finish(i, j);
  });
}

template <typename Weight>
void multiply(Product<Weight> p, const Threads& threads) {
  if (p.rows > (p.is_transposed ? 8 : kFewRows)) return many_rows(p, threads);
  const Scratch scaled(p.x_scale != nullptr ? p.rows * p.depth : 0);
  if (p.x_scale != nullptr) {
    for (Index i = 0; i < p.rows * p.depth; ++i) scaled.data()[i] = p.x[i] * p.x_scale[i % p.depth];
    p.x = scaled.data();
  }
  p.is_transposed ? few_rows_transposed(p, threads) : few_rows(p, threads);
}

inline void stored_product(const Call& call, const Threads& threads) {
  const DType dtype = call.dtype("kernel");
  if (dtype == DType::kInt8) return multiply(Product<std::int8_t>(call), threads);
  if (dtype == DType::kBFloat16) return multiply(Product<BFloat16>(call), threads);
  multiply(Product<float>(call), threads);
}

}  // namespace axonal::INSTRUCTION_SET
