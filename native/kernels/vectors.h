// Vectors of `kLanes` floats. Where a function takes a count, it uses at most that many lanes.
#pragma once

namespace axonal::INSTRUCTION_SET {

using IntVector = std::int32_t __attribute__((vector_size(sizeof(Vector))));
using Unaligned [[gnu::aligned(4)]] = Vector;
using ByteVector = std::uint8_t __attribute__((vector_size(kLanes)));

static_assert(alignof(Unaligned) == 4);

constexpr Index kCacheLine = 16;  // Floats in a line of the cache.
constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline Vector splat(float value) { return value - Vector{}; }

// The lanes that are not loaded hold 0. No alignment is needed.
inline Vector load(const float* src, Index count = kLanes) {
  assert(count > 0);
  if (count < kLanes) return load_partial(src, count);
  return *reinterpret_cast<const Unaligned*>(src);
}

// The same from weights in int8 or bfloat16.
template <typename Narrow>
Vector load(const Narrow* src, Index count = kLanes) {
  assert(count > 0);
  if (count >= kLanes) return widen(src);
  Narrow padded[kLanes] = {};
  std::memcpy(padded, src, count * sizeof(Narrow));
  return widen(padded);
}

inline void store(float* dst, Vector value, Index count = kLanes) {
  assert(count > 0);
  if (count < kLanes) return store_partial(dst, value, count);
  *reinterpret_cast<Unaligned*>(dst) = value;
}

inline Vector load_or(float fallback, const float* array, Index at, Index count) {
  return array != nullptr ? load(array + at, count) : splat(fallback);
}

inline void add_to(float* dst, Vector value, Index count = kLanes) {
  store(dst, load(dst, count) + value, count);
}

inline IntVector load_integers(const std::int32_t* src, Index count) {
  IntVector values{};
  std::memcpy(&values, src, std::min(count, kLanes) * sizeof(*src));
  return values;
}

inline IntVector load_bytes(const std::uint8_t* src, Index count) {
  ByteVector bytes{};
  count < kLanes ? std::memcpy(&bytes, src, count) : std::memcpy(&bytes, src, kLanes);
  return __builtin_convertvector(bytes, IntVector);
}

inline void store_bytes(std::uint8_t* dst, IntVector values, Index count) {
  const ByteVector bytes = __builtin_convertvector(values, ByteVector);
  count < kLanes ? std::memcpy(dst, &bytes, count) : std::memcpy(dst, &bytes, kLanes);
}

using AllLanes = std::integral_constant<Index, kLanes>;

// Calls `body(i, lanes)` for each vector from `start` to `end`. For all but the last, `lanes` is a
// constant, so that the compiler drops the checks on it.
template <typename Body>
[[gnu::always_inline]] inline void each_vector(Index start, Index end, Body body) {
  assert(start <= end);
  for (; start + kLanes <= end; start += kLanes) body(start, AllLanes{});
  if (start < end) body(start, end - start);
}

// The sum of `term(i, lanes)` over the vectors from `start` to `end`, lane by lane. Short blocks
// are added pairwise, since one long float32 sum would round away the terms that follow a large
// one.
template <typename Term>
[[gnu::always_inline]] inline auto pairwise_sum(Index start, Index end, Term term) {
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

// Asks for some values from memory, which need not lie within an array.
template <typename Value>
[[gnu::always_inline]] inline void prefetch(const Value* start, Index count) {
  for (Index i = 0; i < count; i += 64 / sizeof(Value)) __builtin_prefetch(start + i, 0, 2);
}

inline void copy(float* dst, const float* src, Index count) {
  std::memcpy(dst, src, count * sizeof(float));
}

inline void clear(float* dst, Index count) { std::memset(dst, 0, count * sizeof(float)); }

using LaneIndices = std::make_integer_sequence<int, kLanes>;

template <int... lane>
Vector iota(std::integer_sequence<int, lane...>) {
  return Vector{lane...};
}

// `value` in the first lanes, and `fallback` in the rest.
inline Vector mask_tail(Vector value, Index count, float fallback = 0) {
  if (count >= kLanes) return value;
  return iota(LaneIndices{}) < static_cast<float>(count) ? value : splat(fallback);
}

// The lanes of `a` and `b` in turn, starting at the lane `start` of each.
template <int start, int... lane>
Vector interleave(Vector a, Vector b, std::integer_sequence<int, lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (start + lane / 2 + lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, IntVector{(start + lane / 2 + lane % 2 * kLanes)...});
#endif
}

inline Vector zip_low(Vector a, Vector b) { return interleave<0>(a, b, LaneIndices{}); }
inline Vector zip_high(Vector a, Vector b) { return interleave<kLanes / 2>(a, b, LaneIndices{}); }

// These give `b` if either is NaN, as x86 does.
inline Vector max(Vector a, Vector b) { return a > b ? a : b; }
inline Vector min(Vector a, Vector b) { return a < b ? a : b; }

// These two give their result in every lane.
inline Vector reduce_add(Vector v) {
  for (Index n = kLanes; n > 1; n /= 2) v = zip_low(v, v) + zip_high(v, v);
  return v;
}

inline Vector reduce_max(Vector v) {
  for (Index n = kLanes; n > 1; n /= 2) v = max(zip_low(v, v), zip_high(v, v));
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
inline Vector reduce_add_pair(const SumPair& sums) {
  Vector v = zip_low(sums.first, sums.second) + zip_high(sums.first, sums.second);
  for (Index n = kLanes / 2; n > 1; n /= 2) v = zip_low(v, v) + zip_high(v, v);
  return v;
}

[[gnu::always_inline]] inline void transpose(Vector (&square)[kLanes]) {
#pragma GCC unroll 4
  for (Index n = kLanes; n > 1; n /= 2) {
    Vector mixed[kLanes];
#pragma GCC unroll 8
    for (Index i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = zip_low(square[i], square[i + kLanes / 2]);
      mixed[2 * i + 1] = zip_high(square[i], square[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes; ++i) square[i] = mixed[i];
  }
}

}  // namespace axonal::INSTRUCTION_SET
