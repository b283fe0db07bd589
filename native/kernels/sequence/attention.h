// Attention for a block of queries at a time, in memory linear in the length.
// The backward pass recomputes the weights, as FlashAttention does (Dao et al. 2022). But a block
// holds whole rows of scores, so the softmax is not online. A task is one sample's group of heads
// that share a key and a value.
#pragma once

#include "attention_blocks.h"

namespace axonal::INSTRUCTION_SET {

inline void attention(const Call& call, const Threads& threads) {
  const Attention a(call);
  float* y = call.output("y", {a.batch, a.y.positions, a.y.count, a.y.size});
  a.each_group(threads, [&](Index sample, Index group) {
    const PackedMatrix keys = a.k.transposed(a.key + a.k.at(sample, group));
    const PackedMatrix values = a.v.packed(a.value + a.v.at(sample, group), a.v.positions);
    const Scratch weights(Attention::kQueryBlock * a.ld);
    a.each_block(group, [&](Index head, Range queries, Index key_count) {
      a.scores(a.q, a.query + a.q.at(sample, head, queries.start), queries.count, keys, key_count,
               weights.data());
      a.softmax(sample, head, queries, key_count, weights.data());
      a.each_dropped(sample, head, queries, key_count, [&](Index at, Vector factors) {
        store(weights.data() + at, load(weights.data() + at) * factors);
      });
      gemm({weights.data(), a.score_rows.data(), a.score_columns.data()}, queries.count,
           values.view().rows({0, key_count}),
           {y + a.y.at(sample, head, queries.start), a.y.rows.data()});
    });
  });
}

// Turns the gradient of a block's weights into that of its products, in place. Both are
// (count, ld). `d_bias` is (count, keys), or null.
inline void softmax_backward(const Attention& a, Index count, Index key_count, const float* weights,
                             float* grads, float* d_bias) {
  assert(round_up(key_count, kLanes) <= a.ld);  // It stores whole vectors.
  for (Index at = 0; at < count * a.ld; at += a.ld) {
    const Vector expected = reduce_add(pairwise_sum(at, at + key_count, [&](Index j, auto lanes) {
      return load(weights + j, lanes) * load(grads + j, lanes);
    }));
    each_vector(at, at + key_count, [&](Index j, auto lanes) {
      const Vector d_score = load(weights + j, lanes) * (load(grads + j, lanes) - expected);
      store(grads + j, d_score * a.scale);
      if (d_bias != nullptr) store(d_bias + (j - at), d_score, lanes);
    });
    if (d_bias == nullptr) continue;
    clear(d_bias + key_count, a.k.positions - key_count);
    d_bias += a.k.positions;
  }
}

inline void attention_backward(const Call& call, const Threads& threads) {
  const Attention a(call);
  const float* dy = call.input("by_y", {a.batch, a.y.positions, a.y.count, a.y.size});
  float* dq = call.output("by_query", {a.batch, a.q.positions, a.q.count, a.q.size});
  float* dk = call.output("by_key", {a.batch, a.k.positions, a.k.count, a.k.size});
  float* dv = call.output("by_value", {a.batch, a.v.positions, a.v.count, a.v.size});
  float* d_bias =
      call.optional_output("by_bias", {a.batch, a.q.count, a.q.positions, a.k.positions});
  a.each_group(threads, [&](Index sample, Index group) {
    const PackedMatrix keys = a.k.packed(a.key + a.k.at(sample, group), a.k.positions);
    const PackedMatrix keys_t = a.k.transposed(a.key + a.k.at(sample, group));
    const PackedMatrix values_t = a.v.transposed(a.value + a.v.at(sample, group));
    const IndirectC dk_rows{dk + a.k.at(sample, group), a.k.rows.data()};
    const IndirectC dv_rows{dv + a.v.at(sample, group), a.v.rows.data()};
    for (Index j = 0; j < a.k.positions; ++j) {
      clear(dk_rows.data + dk_rows.rows[j], a.k.size);
      clear(dv_rows.data + dv_rows.rows[j], a.v.size);
    }
    const Scratch weights(Attention::kQueryBlock * a.ld), grads(Attention::kQueryBlock * a.ld);
    const Scratch dropped(Attention::kQueryBlock * a.ld);
    const float* applied = (a.dropout.is_on() ? dropped : weights).data();
    a.each_block(group, [&](Index head, Range queries, Index key_count) {
      const Index first = a.q.at(sample, head, queries.start);
      const Index count = queries.count;
      const float* grad = dy + a.y.at(sample, head, queries.start);
      a.scores(a.q, a.query + first, count, keys_t, key_count, weights.data());
      a.softmax(sample, head, queries, key_count, weights.data());
      a.scores(a.y, grad, count, values_t, key_count, grads.data());
      a.each_dropped(sample, head, queries, key_count, [&](Index at, Vector factors) {
        store(grads.data() + at, load(grads.data() + at) * factors);
        store(dropped.data() + at, load(weights.data() + at) * factors);
      });
      const Index bias_row = (sample * a.q.count + head) * a.q.positions + queries.start;
      softmax_backward(a, count, key_count, weights.data(), grads.data(),
                       d_bias != nullptr ? d_bias + bias_row * a.k.positions : nullptr);
      gemm({grads.data(), a.score_rows.data(), a.score_columns.data()}, count,
           keys.view().rows({0, key_count}), {dq + first, a.q.rows.data()});
      gemm({grads.data(), a.score_columns.data(), a.score_rows.data()}, key_count,
           a.q.packed(a.query + first, count).view(), dk_rows, Write::kAdd);
      gemm({applied, a.score_columns.data(), a.score_rows.data()}, key_count,
           a.y.packed(grad, count).view(), dv_rows, Write::kAdd);
    });
  });
}

}  // namespace axonal::INSTRUCTION_SET
