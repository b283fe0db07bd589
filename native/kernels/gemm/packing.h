// The right operand of a product, laid out in the order in which the microkernel reads it.
#pragma once

#include "../ranges.h"
#include "../vectors.h"

namespace axonal::INSTRUCTION_SET {

constexpr Index kStrip = 2 * kLanes;

// A view of a matrix that is stored strip after strip. A strip is two vectors wide, and the last
// may be one. Its spare lanes hold 0.
class Panel {
 public:
  Panel(const float* data, Index depth, Index columns)
      : data_(data), stored_depth_(depth), rows_{0, depth}, columns_(columns) {}

  Index depth() const { return rows_.count; }
  Index columns() const { return columns_; }
  Index width_at(Index column) const { return columns_ - column > kLanes ? kStrip : kLanes; }

  Index offset(Index row, Index column) const {
    const Index first = column & -kStrip;
    return first * stored_depth_ + (rows_.start + row) * width_at(first) + column - first;
  }

  const float* strip(Index column) const { return data_ + offset(0, column); }

  Panel rows(Range range) const {
    Panel part = *this;
    part.rows_ = {rows_.start + range.start, range.count};
    return part;
  }

  // The range starts at a strip, and ends at one or at the last column.
  Panel columns(Range range) const {
    Panel part = *this;
    part.data_ += range.start * stored_depth_;
    part.columns_ = range.count;
    return part;
  }

 private:
  const float* data_;
  Index stored_depth_;
  Range rows_;
  Index columns_;
};

// The memory of a panel, which may be filled a part at a time, and by several threads.
class Packed {
 public:
  Packed(Index depth, Index columns)
      : memory_(depth * round_up(columns, kLanes)), panel_(memory_.data(), depth, columns) {}

  const Panel& panel() const { return panel_; }

  float* at(Index row, Index column) const { return memory_.data() + panel_.offset(row, column); }

  // The value at `(rows.start + k, j)` comes from `from[k * stride + j]`.
  void fill(Range rows, Range columns, const float* from, Index stride) const {
    constexpr Index kRowsAtOnce = 8;
    for (Index start = 0; start < rows.count; start += kRowsAtOnce) {
      const Index end = std::min(rows.count, start + kRowsAtOnce);
      for (Index j = columns.start; j < columns.end(); j += kLanes) {
        const Index width = panel_.width_at(j - j % kStrip), lanes = columns.end() - j;
        float* to = at(rows.start, j);
        for (Index k = start; k < end; ++k)
          store(to + k * width, load(from + k * stride + j, lanes));
      }
    }
  }

  // The value at `(rows.start + k, j)` comes from `from[j * stride + k]`.
  void fill_transposed(Range rows, Range columns, const float* from, Index stride) const {
    for (Index j = columns.start; j < columns.end(); j += kLanes) {
      const Index width = panel_.width_at(j - j % kStrip), lanes = columns.end() - j;
      float* to = at(rows.start, j);
      for (Index k = 0; k < rows.count; k += kLanes) {
        const Index count = rows.count - k;
        Vector square[kLanes];
#pragma GCC unroll 16
        for (Index i = 0; i < kLanes; ++i) {
          square[i] = i < lanes ? load(from + (j + i) * stride + k, count) : Vector{};
        }
        transpose(square);
#pragma GCC unroll 16
        for (Index i = 0; i < kLanes; ++i) {
          if (i < count) store(to + (k + i) * width, square[i]);
        }
      }
    }
  }

 private:
  Scratch memory_;
  Panel panel_;
};

}  // namespace axonal::INSTRUCTION_SET
