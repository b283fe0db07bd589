// The product of a few rows with a large matrix, whose time is that of reading the matrix once.
// So, as in a GEMV, it is not packed, and each task reads its part in the order of memory.
#pragma once

#include "packing.h"
#include "product.h"

namespace axonal::INSTRUCTION_SET {

// Adds `x` (Rows, Depth) times `weights` (Depth, kNR) to `sums` (Rows, kNR), which stay in
// registers meanwhile. It also prefetches as many weights, from `upcoming` on.
template <int Rows, int Depth, typename Weight>
[[gnu::always_inline]] inline void add_tile(const float (*x)[Depth], const Weight* weights,
                                            Index width, const Weight* upcoming, float* sums,
                                            Index stride) {
  Vector acc[Rows][2];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    for (int j = 0; j < 2; ++j) acc[i][j] = load(sums + i * stride + j * kLanes);
  }
#pragma GCC unroll 8
  for (int k = 0; k < Depth; ++k, weights += width) {
    if (k * kNR * sizeof(Weight) % 64 == 0) prefetch(upcoming + k * kNR, kNR);
    const Vector widened[] = {load(weights), load(weights + kLanes)};
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      for (int j = 0; j < 2; ++j) acc[i][j] += x[i][k] * widened[j];
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    for (int j = 0; j < 2; ++j) store(sums + i * stride + j * kLanes, acc[i][j]);
  }
}

constexpr Index kFewRows = 32;

// Adds the product over `Depth` lines of the matrix, from `first` on, to `sums` (rows, width).
// The rows go in tiles of kMR, and the last tile has `LastRows`.
template <int Depth, int LastRows = kMR, typename Weight>
void add_lines(const Product<Weight>& p, Index first, float* sums, Index stride) {
  assert(0 < p.rows && p.rows <= kFewRows && first + Depth <= p.depth);
  if constexpr (LastRows > 1) {
    if ((p.rows - LastRows) % kMR != 0)
      return add_lines<Depth, LastRows - 1>(p, first, sums, stride);
  }
  const Index last = p.rows - LastRows, width = p.width;
  float x[kFewRows][Depth];
  for (Index row = 0; row < p.rows; ++row) copy(x[row], p.x + row * p.depth + first, Depth);
  const Weight* weights = p.kernel + first * width;
  Index j = 0;
  for (; j + kNR <= width; j += kNR) {
    const Weight* upcoming = weights + Depth * (width + j);
    for (Index row = 0; row < last; row += kMR) {
      add_tile<kMR>(x + row, weights + j, width, upcoming, sums + row * stride + j, stride);
    }
    add_tile<LastRows>(x + last, weights + j, width, upcoming, sums + last * stride + j, stride);
  }
  each_vector(j, width, [&](Index at, auto lanes) {
    for (int k = 0; k < Depth; ++k) {
      const Vector widened = load(weights + k * width + at, lanes);
      for (Index row = 0; row < p.rows; ++row)
        add_to(sums + row * stride + at, x[row][k] * widened);
    }
  });
}

// `x @ kernel`, split along the depth (split-K).
template <typename Weight>
void few_rows(const Product<Weight>& p, const Threads& threads) {
  constexpr int kDepth = 16;
  const Split parts(p.depth, floor_pow2(std::clamp<Index>(p.depth / (32 + 8 * p.rows), 2, 16)),
                    kDepth);
  const Index stride = round_up(p.width, kCacheLine) + kCacheLine;
  const Scratch partials(parts.count() * p.rows * stride);  // (parts, rows, width)
  threads.run(parts.count(), p.work(), [&](Index part) {
    float* sums = partials.data() + part * p.rows * stride;
    clear(sums, p.rows * stride);
    each_tile<kDepth>(parts[part],
                      [&](Index first, auto count) { add_lines<count()>(p, first, sums, stride); });
  });
  for (Index row = 0; row < p.rows; ++row) {
    each_vector(0, p.width, [&](Index j, auto lanes) {
      Vector sum{};
      for (Index part = 0; part < parts.count(); ++part) {
        sum += load(partials.data() + (part * p.rows + row) * stride + j);
      }
      store(p.y + row * p.width + j, sum, lanes);
    });
  }
  p.finish({0, p.rows}, {0, p.width});
}

// `x @ kernel.T`.
template <typename Weight>
void few_rows_transposed(const Product<Weight>& p, const Threads& threads) {
  const Split parts(p.width, 64, kCacheLine);
  threads.run(parts.count(), p.work(), [&](Index part) {
    each_tile<8>(parts[part], [&](Index first, auto count) {
      const Weight* weights = p.kernel + first * p.depth;
      for (Index row = 0; row < p.rows; ++row) {
        Vector acc[count()] = {};
        each_vector(0, p.depth, [&](Index k, auto lanes) {
          prefetch(weights + count * (p.depth + k), count * kLanes);
          const Vector x = load(p.x + row * p.depth + k, lanes);
          for (int j = 0; j < count; ++j) acc[j] += x * load(weights + j * p.depth + k, lanes);
        });
        for (int j = 0; j < count; ++j) p.y[row * p.width + first + j] = reduce_add(acc[j])[0];
      }
    });
    p.finish({0, p.rows}, parts[part]);
  });
}

}  // namespace axonal::INSTRUCTION_SET
