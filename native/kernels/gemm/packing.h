// B of a GEMM, packed in the order in which the microkernel reads it (Goto and van de Geijn 2008).
#pragma once

#include "../ranges.h"
#include "../vectors.h"

namespace axonal::INSTRUCTION_SET {

constexpr Index kNR = 2 * kLanes;  // Columns of a GEMM tile, and of a panel.

// A view of a (depth, columns) matrix that is stored as (panels, depth, kNR). The last panel is
// only one vector wide if that suffices, and its spare lanes hold 0.
class PackedView {
 public:
  PackedView(const float* data, Index depth, Index columns)
      : data_(data), stored_depth_(depth), rows_{0, depth}, columns_(columns) {}

  Index depth() const { return rows_.count; }
  Index columns() const { return columns_; }
  Index panel_width(Index column) const { return columns_ - column > kLanes ? kNR : kLanes; }

  Index offset(Index row, Index column) const {
    assert(0 <= column && column < columns_);
    const Index first = column & -kNR;
    return first * stored_depth_ + (rows_.start + row) * panel_width(first) + column - first;
  }

  const float* panel(Index column) const { return data_ + offset(0, column); }

  bool is_whole_panels(Range range) const {
    return range.start % kNR == 0 && range.end() <= columns_ &&
           (range.count % kNR == 0 || range.end() == columns_);
  }

  PackedView rows(Range range) const {
    assert(range.start >= 0 && range.end() <= depth());
    PackedView part = *this;
    part.rows_ = {rows_.start + range.start, range.count};
    return part;
  }

  PackedView columns(Range range) const {
    assert(is_whole_panels(range));
    PackedView part = *this;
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

// The memory behind a view, which may be packed a part at a time, and by several threads.
class PackedMatrix {
 public:
  PackedMatrix(Index depth, Index columns)
      : memory_(depth * round_up(columns, kLanes)), view_(memory_.data(), depth, columns) {}

  const PackedView& view() const { return view_; }

  float* at(Index row, Index column) const { return memory_.data() + view_.offset(row, column); }

  // The value at `(rows.start + k, j)` comes from `src[k * stride + j]`.
  template <typename Value>
  void pack(Range rows, Range columns, const Value* src, Index stride) const {
    assert(rows.end() <= view_.depth() && view_.is_whole_panels(columns));
    constexpr Index kRowsAtOnce = 8;
    for (Index start = 0; start < rows.count; start += kRowsAtOnce) {
      const Index end = std::min(rows.count, start + kRowsAtOnce);
      for (Index j = columns.start; j < columns.end(); j += kLanes) {
        const Index width = view_.panel_width(j - j % kNR);
        const Index lanes = columns.end() - j;
        float* dst = at(rows.start, j);
        for (Index k = start; k < end; ++k)
          store(dst + k * width, load(src + k * stride + j, lanes));
      }
    }
  }

  // The value at `(rows.start + k, j)` comes from `src[j * stride + k]`.
  template <typename Value>
  void pack_transposed(Range rows, Range columns, const Value* src, Index stride) const {
    assert(rows.end() <= view_.depth() && view_.is_whole_panels(columns));
    for (Index j = columns.start; j < columns.end(); j += kLanes) {
      const Index width = view_.panel_width(j - j % kNR);
      const Index lanes = columns.end() - j;
      float* dst = at(rows.start, j);
      for (Index k = 0; k < rows.count; k += kLanes) {
        const Index count = rows.count - k;
        Vector square[kLanes];
#pragma GCC unroll 16
        for (Index i = 0; i < kLanes; ++i) {
          square[i] = i < lanes ? load(src + (j + i) * stride + k, count) : Vector{};
        }
        transpose(square);
#pragma GCC unroll 16
        for (Index i = 0; i < kLanes; ++i) {
          if (i < count) store(dst + (k + i) * width, square[i]);
        }
      }
    }
  }

  // Multiplies each row by its factor.
  void scale_rows(const float* factors) const {
    for (Index j = 0; j < view_.columns(); j += kLanes) {
      const Index width = view_.panel_width(j - j % kNR);
      float* values = at(0, j);
      for (Index k = 0; k < view_.depth(); ++k, values += width)
        store(values, load(values) * factors[k]);
    }
  }

 private:
  Scratch memory_;
  PackedView view_;
};

}  // namespace axonal::INSTRUCTION_SET
