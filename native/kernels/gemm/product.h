// The one matrix product, on which dense layers, convolutions, recurrences and attention are built.
#pragma once

#include "packing.h"
#include "prefetcher.h"

namespace axonal::INSTRUCTION_SET {

// The left operand, whose value at `(i, k)` is `data[rows[i] + depth[k]]`. So it may be a matrix,
// or all the windows of an image without a copy. Exchanging the tables transposes it.
struct Left {
  const float* data;
  const Index* rows;
  const Index* depth;
};

// The result, whose row `i` starts at `data + rows[i]`.
struct Result {
  float* data;
  const Index* rows;
};

enum class Write { kReplace, kAdd };

// The microkernel: `Rows` by `Vectors` vectors of sums stay in registers over the whole depth.
template <int Rows, int Vectors>
[[gnu::always_inline]] inline void multiply_tile(const float* const (&rows)[Rows],
                                                 const Index* depth, Index count,
                                                 const float* strip, Result result, Index columns,
                                                 Write write, Prefetcher& prefetcher) {
  const float* wanted = prefetcher.take(count * kLanes, strip);
  Vector sums[Rows][Vectors];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    for (int j = 0; j < Vectors; ++j) sums[i][j] = Vector{};
  }
  const auto add = [&](Index k) __attribute__((always_inline)) {
    const Index at = depth[k];
    const float* line = strip + k * Vectors * kLanes;
    const Vector right[] = {load(line), load(line + (Vectors - 1) * kLanes)};
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      for (int j = 0; j < Vectors; ++j) sums[i][j] += rows[i][at] * right[j];
    }
  };
  Index k = 0;
  for (; k + 4 <= count; k += 4) {
    for (Index i = 0; i < 4 * kLanes; i += kLine) __builtin_prefetch(wanted + k * kLanes + i, 0, 2);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) add(k + i);
  }
  for (; k < count; ++k) add(k);
  const auto finish = [&](auto last_lanes, auto adds) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      float* to = result.data + result.rows[i];
#pragma GCC unroll 2
      for (int j = 0; j < Vectors; ++j, to += kLanes) {
        const Index lanes = j + 1 < Vectors ? kLanes : last_lanes;
        store(to, adds ? load(to, lanes) + sums[i][j] : sums[i][j], lanes);
      }
    }
  };
  if (columns < Vectors * kLanes)
    return finish(columns - (Vectors - 1) * kLanes, write == Write::kAdd);
  write == Write::kAdd ? finish(kLanes, true) : finish(kLanes, false);
}

// Rows in tiles of `Rows`, and then the rest in lower tiles. One of under 4 rows has too few sums
// to keep the core busy, so the tile before it gives up some of its rows.
template <int Rows>
[[gnu::noinline]] void multiply_rows(Left left, Index count, const Panel& right, Result result,
                                     Write write) {
  Prefetcher& prefetcher = Prefetcher::for_this_thread();
  constexpr Index kFewestLeft = Rows > 4 ? 4 : 1;
  for (; count >= Rows; count -= Rows, left.rows += Rows, result.rows += Rows) {
    if (count > Rows && count - Rows < kFewestLeft) break;
    const float* rows[Rows];
    for (int i = 0; i < Rows; ++i) rows[i] = left.data + left.rows[i];
    for (Index column = 0; column < right.columns(); column += kStrip) {
      const Result part{result.data + column, result.rows};
      const Index columns = right.columns() - column;
      if (columns > kLanes) {
        multiply_tile<Rows, 2>(rows, left.depth, right.depth(), right.strip(column), part, columns,
                               write, prefetcher);
      } else {
        multiply_tile<Rows, 1>(rows, left.depth, right.depth(), right.strip(column), part, columns,
                               write, prefetcher);
      }
    }
  }
  if constexpr (Rows > 1) {
    if (count > 0) multiply_rows<Rows - 1>(left, count, right, result, write);
  }
}

// A tile's rows stay in the first cache, and a block of the right operand in the second.
constexpr Index kBlockDepth = 384, kBlockValues = 48 << 10;

// The product of so many rows of `left` with `right`, on the calling thread.
inline void multiply(Left left, Index rows, const Panel& right, Result result,
                     Write write = Write::kReplace) {
  if (right.depth() <= kBlockDepth && right.depth() * right.columns() <= kBlockValues) {
    return multiply_rows<kTileRows>(left, rows, right, result, write);
  }
  const Split depths = Split::at_most(kBlockDepth, right.depth());
  const Split columns = Split::at_most(kBlockValues / depths.longest(), right.columns(), kStrip);
  for (Index j = 0; j < columns.count(); ++j) {
    for (Index k = 0; k < depths.count(); ++k) {
      multiply_rows<kTileRows>({left.data, left.rows, left.depth + depths[k].start}, rows,
                               right.rows(depths[k]).columns(columns[j]),
                               {result.data + columns[j].start, result.rows},
                               k > 0 ? Write::kAdd : write);
    }
  }
}

}  // namespace axonal::INSTRUCTION_SET
