// Attention of one new position on a cache, as in generating. It reads only the keys so far.
#pragma once

#include "../functions.h"
#include "../ranges.h"

namespace axonal::INSTRUCTION_SET {

// `dots[i]` is `vector` (depth) times row `i` of `matrix`, whose rows are `stride` apart.
inline void dot_rows(const float* vector, Index depth, const float* matrix, Index rows,
                     Index stride, float* dots) {
  each_tile<4>({0, rows}, [&](Index first, auto count) {
    Vector acc[count()] = {};
    each_vector(0, depth, [&](Index k, auto lanes) {
      const Vector x = load(vector + k, lanes);
      for (int i = 0; i < count; ++i) acc[i] += x * load(matrix + (first + i) * stride + k, lanes);
    });
    for (int i = 0; i < count; ++i) dots[first + i] = reduce_add(acc[i])[0];
  });
}

inline void softmax_in_place(float* scores, Index count) {
  Vector peak = splat(-kInfinity);
  each_vector(0, count, [&](Index j, auto lanes) {
    peak = max(mask_tail(load(scores + j, lanes), lanes, -kInfinity), peak);
  });
  peak = reduce_max(peak);
  const Vector sum = reduce_add(pairwise_sum(0, count, [&](Index j, auto lanes) {
    const Vector numerator = mask_tail(exp(load(scores + j, lanes) - peak), lanes);
    store(scores + j, numerator, lanes);
    return numerator;
  }));
  each_vector(0, count, [&](Index j, auto lanes) {
    store(scores + j, load(scores + j, lanes) / sum, lanes);
  });
}

inline void cached_attention(const Call& call, const Threads& threads) {
  const Index batch = call.dim("keys", 0), groups = call.dim("keys", 1);
  const Index capacity = call.dim("keys", 2), size = call.dim("keys", 3);
  const Index value_size = call.dim("values", 2), heads = call.dim("query", -2);  // Of a group.
  const float* query = call.input("query", {batch, groups, heads, size});         // Scaled.
  const float* keys = call.input("keys", {batch, groups, capacity, size});
  const float* values = call.input("values", {batch, groups, value_size, capacity});
  const auto* positions = call.input<std::int32_t>("positions", {batch});
  float* y = call.output("y", {batch, groups, heads, value_size});
  const Index work = batch * groups * (size + value_size) * (positions[0] + 1) * (32 + heads);
  threads.run(batch * groups, work, [&](Index task) {
    const Index seen = std::clamp<Index>(positions[task / groups] + Index{1}, 1, capacity);
    const Scratch weights(seen);
    for (Index head = task * heads; head < (task + 1) * heads; ++head) {
      dot_rows(query + head * size, size, keys + task * capacity * size, seen, size,
               weights.data());
      softmax_in_place(weights.data(), seen);
      dot_rows(weights.data(), seen, values + task * value_size * capacity, value_size, capacity,
               y + head * value_size);
    }
  });
}

}  // namespace axonal::INSTRUCTION_SET
