// The product of a few rows with a large matrix, whose time is that of reading the matrix once.
// So, as in a GEMV, it is not packed, and each task reads its part in the order of memory.
#pragma once

#include "product.h"

namespace axonal::INSTRUCTION_SET {

// Adds `x` (rows, Depth) times `weights` (Depth, columns) to `sums` (rows, columns). The weights
// stay in registers for all the rows.
template <int Depth, int Vectors, typename Weight>
[[gnu::always_inline]] inline void add_strip(const Product<Weight>& p, const float* x,
                                             const Weight* weights, float* sums, Index stride) {
  Vector widened[Depth][Vectors];
#pragma GCC unroll 8
  for (int k = 0; k < Depth; ++k) {
    for (int j = 0; j < Vectors; ++j) widened[k][j] = load(weights + k * p.width + j * kLanes);
  }
  for (Index row = 0; row < p.rows; ++row, x += p.depth, sums += stride) {
    Vector acc[Vectors];
    for (int j = 0; j < Vectors; ++j) acc[j] = load(sums + j * kLanes);
#pragma GCC unroll 8
    for (int k = 0; k < Depth; ++k) {
      for (int j = 0; j < Vectors; ++j) acc[j] += x[k] * widened[k][j];
    }
    for (int j = 0; j < Vectors; ++j) store(sums + j * kLanes, acc[j]);
  }
}

// `x @ kernel`, split along the depth (split-K).
template <typename Weight>
void few_rows(const Product<Weight>& p, const Threads& threads) {
  constexpr int kDepth = kLanes == 16 ? 8 : 4, kVectors = 2;
  constexpr Index kStrip = kVectors * kLanes;
  const Split parts(p.depth, floor_pow2(std::min<Index>(16, p.depth / (32 + 8 * p.rows))), kDepth);
  const Index stride = round_up(p.width, kCacheLine) + kCacheLine;
  const Scratch partials(parts.count() * p.rows * stride);  // (parts, rows, width)
  threads.run(parts.count(), p.work(), [&](Index part) {
    float* sums = partials.data() + part * p.rows * stride;
    clear(sums, p.rows * stride);
    each_tile<kDepth>(parts[part], [&](Index first, auto count) {
      const Weight* weights = p.kernel + first * p.width;
      Index j = 0;
      for (; j + kStrip <= p.width; j += kStrip) {
        prefetch(weights + count * (p.width + j), count * kStrip);
        add_strip<count(), kVectors>(p, p.x + first, weights + j, sums + j, stride);
      }
      each_vector(j, p.width, [&](Index at, auto lanes) {
        for (Index row = 0; row < p.rows; ++row) {
          for (int k = 0; k < count; ++k) {
            const Vector widened = load(weights + k * p.width + at, lanes);
            add_to(sums + row * stride + at, p.x[row * p.depth + first + k] * widened);
          }
        }
      });
    });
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
