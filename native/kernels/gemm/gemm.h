// The one GEMM, C = A B, on which dense layers, convolutions, recurrences and attention are built.
// It is blocked as by Goto and van de Geijn (2008), but only B is packed.
#pragma once

#include "packing.h"
#include "prefetcher.h"

namespace axonal::INSTRUCTION_SET {

// A is (m, depth), and its value at `(i, k)` is `data[rows[i] + depth[k]]`. So it may be a matrix,
// or the im2col of an image without a copy. Exchanging the tables transposes it.
struct IndirectA {
  const float* data;
  const Index* rows;
  const Index* depth;
};

// C is (m, columns), and its row `i` starts at `data + rows[i]`.
struct IndirectC {
  float* data;
  const Index* rows;
};

enum class Write { kReplace, kAdd };

constexpr Index kKC = 384;  // A block's depth, at which a tile's rows of A stay in L1.
constexpr Index kBlockFloats = 48 << 10;  // KC * NC, at which a block of B stays in L2.

// One tile of C, whose accumulators stay in registers over the whole depth. `panel` is
// (kc, Vectors * kLanes). `columns` counts those left in C, which may be more than the tile has.
template <int Rows, int Vectors>
[[gnu::always_inline]] inline void microkernel(const float* const (&rows)[Rows], const Index* depth,
                                               Index kc, const float* panel, IndirectC c,
                                               Index columns, Write write, Prefetcher& prefetcher) {
  static_assert(Rows <= kMR && Vectors * kLanes <= kNR);
  const float* upcoming = prefetcher.take(kc * kLanes, panel);
  Vector acc[Rows][Vectors];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    for (int j = 0; j < Vectors; ++j) acc[i][j] = Vector{};
  }
  const auto rank1_update = [&](Index k) __attribute__((always_inline)) {
    const Index offset = depth[k];
    const float* b_row = panel + k * Vectors * kLanes;
    const Vector b[] = {load(b_row), load(b_row + (Vectors - 1) * kLanes)};
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      for (int j = 0; j < Vectors; ++j) acc[i][j] += rows[i][offset] * b[j];
    }
  };
  Index k = 0;
  for (; k + 4 <= kc; k += 4) {
    for (Index i = 0; i < 4 * kLanes; i += kCacheLine)
      __builtin_prefetch(upcoming + k * kLanes + i, 0, 2);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) rank1_update(k + i);
  }
  for (; k < kc; ++k) rank1_update(k);
  const auto store_tile = [&](auto last_lanes, auto accumulate) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      float* dst = c.data + c.rows[i];
#pragma GCC unroll 2
      for (int j = 0; j < Vectors; ++j, dst += kLanes) {
        const Index lanes = j + 1 < Vectors ? kLanes : last_lanes;
        store(dst, accumulate ? load(dst, lanes) + acc[i][j] : acc[i][j], lanes);
      }
    }
  };
  if (columns < Vectors * kLanes)
    return store_tile(columns - (Vectors - 1) * kLanes, write == Write::kAdd);
  write == Write::kAdd ? store_tile(kLanes, true) : store_tile(kLanes, false);
}

// `m` rows in tiles of `Rows`, and then the rest in lower tiles. One of under 4 rows has too few
// accumulators to hide the latency of an FMA, so the tile before it gives up some of its rows.
template <int Rows>
[[gnu::noinline]] void macrokernel(IndirectA a, Index m, const PackedView& b, IndirectC c,
                                   Write write) {
  assert(m >= 0 && b.columns() > 0 && b.depth() <= kKC);
  Prefetcher& prefetcher = Prefetcher::for_this_thread();
  constexpr Index kMinTailRows = Rows > 4 ? 4 : 1;
  for (; m >= Rows; m -= Rows, a.rows += Rows, c.rows += Rows) {
    if (m > Rows && m - Rows < kMinTailRows) break;
    const float* rows[Rows];
    for (int i = 0; i < Rows; ++i) rows[i] = a.data + a.rows[i];
    for (Index column = 0; column < b.columns(); column += kNR) {
      const IndirectC tile{c.data + column, c.rows};
      const Index columns = b.columns() - column;
      if (columns > kLanes) {
        microkernel<Rows, 2>(rows, a.depth, b.depth(), b.panel(column), tile, columns, write,
                             prefetcher);
      } else {
        microkernel<Rows, 1>(rows, a.depth, b.depth(), b.panel(column), tile, columns, write,
                             prefetcher);
      }
    }
  }
  if constexpr (Rows > 1) {
    if (m > 0) macrokernel<Rows - 1>(a, m, b, c, write);
  }
}

// Writes or adds `a` (m, depth) times `b` (depth, columns) to `c`, on the calling thread.
inline void gemm(IndirectA a, Index m, const PackedView& b, IndirectC c,
                 Write write = Write::kReplace) {
  if (b.depth() <= kKC && b.depth() * b.columns() <= kBlockFloats) {
    return macrokernel<kMR>(a, m, b, c, write);
  }
  const Split depths = Split::at_most(kKC, b.depth());
  const Split columns = Split::at_most(kBlockFloats / depths.longest(), b.columns(), kNR);
  for (Index j = 0; j < columns.count(); ++j) {
    for (Index k = 0; k < depths.count(); ++k) {
      macrokernel<kMR>({a.data, a.rows, a.depth + depths[k].start}, m,
                       b.rows(depths[k]).columns(columns[j]), {c.data + columns[j].start, c.rows},
                       k > 0 ? Write::kAdd : write);
    }
  }
}

}  // namespace axonal::INSTRUCTION_SET
