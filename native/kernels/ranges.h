// Ranges of work, and tables of offsets.
#pragma once

namespace axonal::INSTRUCTION_SET {

struct Range {
  Index start, count;

  Index end() const { return start + count; }
};

inline Index size_of(const Indices& list) { return static_cast<Index>(list.size()); }
inline Index ceil_div(Index count, Index size) { return (count + size - 1) / size; }
inline Index round_up(Index count, Index unit) { return ceil_div(count, unit) * unit; }

// The largest power of two up to `limit`, and at least 1. Such a number of tasks shares out evenly.
inline Index floor_pow2(Index limit) {
  Index power = 1;
  while (2 * power <= limit) power *= 2;
  return power;
}

// `[0, total)` in up to `wanted` nearly equal, non-empty ranges that start at multiples of `unit`.
class Split {
 public:
  Split(Index total, Index wanted, Index unit = 1)
      : total_(total),
        unit_(unit),
        units_(ceil_div(total, unit)),
        count_(std::max<Index>(1, std::min(wanted, units_))) {}

  static Split at_most(Index size, Index total, Index unit = 1) {
    return {total, ceil_div(total, size), unit};
  }

  Index count() const { return count_; }
  Index longest() const { return std::min(total_, ceil_div(units_, count_) * unit_); }

  Range operator[](Index i) const {
    assert(0 <= i && i < count_ && total_ > 0);
    if (count_ == 1) return {0, total_};
    const Index start = units_ * i / count_ * unit_;
    return {start, std::min(total_, units_ * (i + 1) / count_ * unit_) - start};
  }

 private:
  Index total_, unit_, units_, count_;
};

// Calls `body(first, count)` for tiles of `Size` and then of 1, with `count` as a constant.
template <int Size, typename Body>
void each_tile(Range range, Body body) {
  Index i = range.start;
  for (; i + Size <= range.end(); i += Size) body(i, std::integral_constant<int, Size>{});
  for (; i < range.end(); ++i) body(i, std::integral_constant<int, 1>{});
}

// 0, `step`, `2 * step` and so on.
inline Indices multiples(Index count, Index step) {
  Indices offsets(count);
  for (Index i = 0; i < count; ++i) offsets[i] = i * step;
  return offsets;
}

// `outer[i] + inner[j]`, as (outer, inner).
inline Indices outer_sum(const Indices& outer, const Indices& inner) {
  Indices offsets(outer.size() * inner.size());
  Index* next = offsets.data();
  for (const Index a : outer) {
    for (const Index b : inner) *next++ = a + b;
  }
  return offsets;
}

}  // namespace axonal::INSTRUCTION_SET
