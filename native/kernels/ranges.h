// Cutting work into pieces.
#pragma once

namespace axonal::INSTRUCTION_SET {

struct Range {
  Index start, count;

  Index end() const { return start + count; }
  // The same range, in units of which each of these has so many.
  Range times(Index factor) const { return {start * factor, count * factor}; }
};

inline Index size_of(const Indices& list) { return static_cast<Index>(list.size()); }
inline Index divide_up(Index count, Index size) { return (count + size - 1) / size; }
inline Index round_up(Index count, Index unit) { return divide_up(count, unit) * unit; }

// The largest power of two up to `limit`, and at least 1. Such a number of tasks shares out evenly.
inline Index power_of_two(Index limit) {
  Index power = 1;
  while (2 * power <= limit) power *= 2;
  return power;
}

// `total` things in nearly equal runs, which start at multiples of `unit`. None is empty.
class Split {
 public:
  Split(Index total, Index wanted, Index unit = 1)
      : total_(total),
        unit_(unit),
        units_(divide_up(total, unit)),
        count_(std::max<Index>(1, std::min(wanted, units_))) {}

  static Split at_most(Index size, Index total, Index unit = 1) {
    return {total, divide_up(total, size), unit};
  }

  Index count() const { return count_; }
  Index longest() const { return std::min(total_, divide_up(units_, count_) * unit_); }

  Range operator[](Index i) const {
    if (count_ == 1) return {0, total_};
    const Index start = units_ * i / count_ * unit_;
    return {start, std::min(total_, units_ * (i + 1) / count_ * unit_) - start};
  }

 private:
  Index total_, unit_, units_, count_;
};

// 0, `step`, `2 * step` and so on.
inline Indices steps(Index count, Index step) {
  Indices found(count);
  for (Index i = 0; i < count; ++i) found[i] = i * step;
  return found;
}

// Each of `outer` plus each of `inner`.
inline Indices nested(const Indices& outer, const Indices& inner) {
  Indices found(outer.size() * inner.size());
  Index* next = found.data();
  for (const Index a : outer) {
    for (const Index b : inner) *next++ = a + b;
  }
  return found;
}

}  // namespace axonal::INSTRUCTION_SET
