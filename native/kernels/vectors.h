// Vectors of `kLanes` floats. Where a function takes a count, it uses at most so many lanes.
#pragma once

namespace axonal::INSTRUCTION_SET {

using Integers = std::int32_t __attribute__((vector_size(sizeof(Vector))));
using Unaligned [[gnu::aligned(4)]] = Vector;
using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));

static_assert(alignof(Unaligned) == 4);

constexpr Index kLine = 16;  // Floats in a line of the cache.
constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline Vector splat(float value) { return value - Vector{}; }

// The lanes that are not loaded hold 0.
inline Vector load(const float* from, Index count = kLanes) {
  if (count < kLanes) return load_some(from, count);
  return *reinterpret_cast<const Unaligned*>(from);
}

inline void store(float* to, Vector value, Index count = kLanes) {
  if (count < kLanes) return store_some(to, value, count);
  *reinterpret_cast<Unaligned*>(to) = value;
}

inline Vector load_or(float otherwise, const float* array, Index at, Index count) {
  return array != nullptr ? load(array + at, count) : splat(otherwise);
}

inline void add_to(float* to, Vector value, Index count = kLanes) {
  store(to, load(to, count) + value, count);
}

inline Integers load_bytes(const std::uint8_t* from, Index count) {
  Bytes bytes{};
  count < kLanes ? std::memcpy(&bytes, from, count) : std::memcpy(&bytes, from, kLanes);
  return __builtin_convertvector(bytes, Integers);
}

inline void store_bytes(std::uint8_t* to, Integers values, Index count) {
  const Bytes bytes = __builtin_convertvector(values, Bytes);
  count < kLanes ? std::memcpy(to, &bytes, count) : std::memcpy(to, &bytes, kLanes);
}

using AllLanes = std::integral_constant<Index, kLanes>;

// Calls `body(i, lanes)` for each vector from `start` to `end`. For all but the last, `lanes` is a
// constant, so that the compiler drops the checks on it.
template <typename Body>
[[gnu::always_inline]] inline void each_vector(Index start, Index end, Body body) {
  for (; start + kLanes <= end; start += kLanes) body(start, AllLanes{});
  if (start < end) body(start, end - start);
}

// The sum of `term(i, lanes)` over the vectors from `start` to `end`, lane by lane. Short blocks
// are added pairwise, since one long float32 sum would round away the terms that follow a large
// one.
template <typename Term>
[[gnu::always_inline]] inline auto sum_vectors(Index start, Index end, Term term) {
  constexpr Index kBlock = 16 * kLanes;
  using Sum = decltype(term(start, kLanes));
  Sum pending[64];  // A sum for each set bit in the number of finished blocks.
  Index depth = 0;
  for (Index blocks = 1; start + kBlock < end; ++blocks, start += kBlock) {
    Sum sum{};
#pragma GCC unroll 4
    for (Index i = 0; i < kBlock; i += kLanes) sum += term(start + i, AllLanes{});
    for (Index n = blocks; n % 2 == 0; n /= 2) sum += pending[--depth];
    pending[depth++] = sum;
  }
  Sum sum{};
  each_vector(start, end, [&](Index i, auto lanes) { sum += term(i, lanes); });
  while (depth > 0) sum += pending[--depth];
  return sum;
}

inline void copy(float* to, const float* from, Index count) {
  std::memcpy(to, from, count * sizeof(float));
}

inline void clear(float* to, Index count) { std::memset(to, 0, count * sizeof(float)); }

using EachLane = std::make_integer_sequence<int, kLanes>;

template <int... lane>
Vector numbered(std::integer_sequence<int, lane...>) {
  return Vector{lane...};
}

// `value` in the first lanes, and `otherwise` in the rest.
inline Vector first_of(Vector value, Index count, float otherwise = 0) {
  if (count >= kLanes) return value;
  return numbered(EachLane{}) < static_cast<float>(count) ? value : splat(otherwise);
}

// The lanes of `a` and `b` in turn, starting at the lane `start` of each.
template <int start, int... lane>
Vector interleave(Vector a, Vector b, std::integer_sequence<int, lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (start + lane / 2 + lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Integers{(start + lane / 2 + lane % 2 * kLanes)...});
#endif
}

inline Vector low_halves(Vector a, Vector b) { return interleave<0>(a, b, EachLane{}); }
inline Vector high_halves(Vector a, Vector b) { return interleave<kLanes / 2>(a, b, EachLane{}); }

// `b`, unless `a` is larger. So a NaN in `b` stays.
inline Vector larger(Vector a, Vector b) { return a > b ? a : b; }
inline Vector smaller(Vector a, Vector b) { return a < b ? a : b; }

// These two give their result in every lane.
inline Vector total(Vector v) {
  for (Index n = kLanes; n > 1; n /= 2) v = low_halves(v, v) + high_halves(v, v);
  return v;
}

inline Vector largest(Vector v) {
  for (Index n = kLanes; n > 1; n /= 2) v = larger(low_halves(v, v), high_halves(v, v));
  return v;
}

// Two sums that are taken in one pass.
struct SumPair {
  Vector first, second;

  void operator+=(const SumPair& other) {
    first += other.first;
    second += other.second;
  }
};

// The totals of both for the cost of one: in the first lane, and in the last.
inline Vector totals(const SumPair& sums) {
  Vector v = low_halves(sums.first, sums.second) + high_halves(sums.first, sums.second);
  for (Index n = kLanes / 2; n > 1; n /= 2) v = low_halves(v, v) + high_halves(v, v);
  return v;
}

[[gnu::always_inline]] inline void transpose(Vector (&square)[kLanes]) {
#pragma GCC unroll 4
  for (Index n = kLanes; n > 1; n /= 2) {
    Vector mixed[kLanes];
#pragma GCC unroll 8
    for (Index i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = low_halves(square[i], square[i + kLanes / 2]);
      mixed[2 * i + 1] = high_halves(square[i], square[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes; ++i) square[i] = mixed[i];
  }
}

}  // namespace axonal::INSTRUCTION_SET
