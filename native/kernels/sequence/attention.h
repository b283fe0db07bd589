// Attention for a block of queries at a time, in memory linear in the length.
//
// A task is one row's group of heads that share a key and a value. The backward pass computes the
// weights again.
#pragma once

#include "attention_blocks.h"

namespace axonal::INSTRUCTION_SET {

inline void attention(const Call& call, const Threads& threads) {
  const Attention a(call);
  float* y = call.output("y", {a.batch, a.y.positions, a.y.count, a.y.size});
  a.each_group(threads, [&](Index row, Index group) {
    const Packed keys = a.k.transposed(a.key + a.k.at(row, group));
    const Packed values = a.v.packed(a.value + a.v.at(row, group), a.v.positions);
    const Scratch weights(Attention::kBlock * a.line);
    a.each_block(group, [&](Index head, Range queries, Index seen) {
      a.scores(a.q, a.query + a.q.at(row, head, queries.start), queries.count, keys, seen,
               weights.data());
      a.softmax(row, queries, seen, weights.data());
      multiply({weights.data(), a.lines.data(), a.keys.data()}, queries.count,
               values.panel().rows({0, seen}),
               {y + a.y.at(row, head, queries.start), a.y.along.data()});
    });
  });
}

// Turns the gradient of a block's weights into that of its scores, in place.
inline void softmax_backward(const Attention& a, Index count, Index seen, const float* weights,
                             float* grads) {
  for (Index at = 0; at < count * a.line; at += a.line) {
    const Vector expected = total(sum_vectors(at, at + seen, [&](Index j, auto lanes) {
      return load(weights + j, lanes) * load(grads + j, lanes);
    }));
    each_vector(at, at + seen, [&](Index j, auto lanes) {
      store(grads + j, load(weights + j, lanes) * (load(grads + j, lanes) - expected) * a.scale);
    });
  }
}

inline void attention_backward(const Call& call, const Threads& threads) {
  const Attention a(call);
  const float* by_y = call.input("by_y", {a.batch, a.y.positions, a.y.count, a.y.size});
  float* by_query = call.output("by_query", {a.batch, a.q.positions, a.q.count, a.q.size});
  float* by_key = call.output("by_key", {a.batch, a.k.positions, a.k.count, a.k.size});
  float* by_value = call.output("by_value", {a.batch, a.v.positions, a.v.count, a.v.size});
  a.each_group(threads, [&](Index row, Index group) {
    const Packed keys = a.k.packed(a.key + a.k.at(row, group), a.k.positions);
    const Packed turned_keys = a.k.transposed(a.key + a.k.at(row, group));
    const Packed turned_values = a.v.transposed(a.value + a.v.at(row, group));
    const Result key_sums{by_key + a.k.at(row, group), a.k.along.data()};
    const Result value_sums{by_value + a.v.at(row, group), a.v.along.data()};
    for (Index j = 0; j < a.k.positions; ++j) {
      clear(key_sums.data + key_sums.rows[j], a.k.size);
      clear(value_sums.data + value_sums.rows[j], a.v.size);
    }
    const Scratch weights(Attention::kBlock * a.line), grads(Attention::kBlock * a.line);
    a.each_block(group, [&](Index head, Range queries, Index seen) {
      const Index first = a.q.at(row, head, queries.start), count = queries.count;
      const float* grad = by_y + a.y.at(row, head, queries.start);
      a.scores(a.q, a.query + first, count, turned_keys, seen, weights.data());
      a.softmax(row, queries, seen, weights.data());
      a.scores(a.y, grad, count, turned_values, seen, grads.data());
      softmax_backward(a, count, seen, weights.data(), grads.data());
      multiply({grads.data(), a.lines.data(), a.keys.data()}, count, keys.panel().rows({0, seen}),
               {by_query + first, a.q.along.data()});
      multiply({grads.data(), a.keys.data(), a.lines.data()}, seen,
               a.q.packed(a.query + first, count).panel(), key_sums, Write::kAdd);
      multiply({weights.data(), a.keys.data(), a.lines.data()}, seen,
               a.y.packed(grad, count).panel(), value_sums, Write::kAdd);
    });
  });
}

}  // namespace axonal::INSTRUCTION_SET
