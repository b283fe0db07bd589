// The arrays of attention, and the weights of a block of queries.
#pragma once

#include "../functions.h"
#include "../gemm/gemm.h"
#include "attention_masks.h"
#include "dropout.h"

namespace axonal::INSTRUCTION_SET {

// The layout (batch, positions, count, size) of `count` heads.
struct Heads {
  Index positions, count, size;
  Indices rows, features;  // The offsets of one head's positions, and of its features.

  Heads(Index positions, Index count, Index size)
      : positions(positions),
        count(count),
        size(size),
        rows(multiples(positions, count * size)),
        features(multiples(size, 1)) {}

  Index stride() const { return count * size; }
  Index at(Index sample, Index head, Index position = 0) const {
    return (sample * positions + position) * stride() + head * size;
  }

  PackedMatrix packed(const float* first, Index length) const {
    PackedMatrix matrix(length, size);
    matrix.pack({0, length}, {0, size}, first, stride());
    return matrix;
  }

  PackedMatrix transposed(const float* first) const {
    PackedMatrix matrix(size, positions);
    matrix.pack_transposed({0, size}, {0, positions}, first, stride());
    return matrix;
  }
};

class Attention {
 public:
  static constexpr Index kQueryBlock = 32;

  explicit Attention(const Call& call)
      : batch(call.dim("query", 0)),
        q(call.dim("query", 1), call.dim("query", 2), call.dim("query", 3)),
        k(call.dim("key", 1), call.dim("key", 2), q.size),
        v(k.positions, k.count, call.dim("value", 3)),
        y(q.positions, q.count, v.size),
        query(call.input("query", {batch, q.positions, q.count, q.size})),
        key(call.input("key", {batch, k.positions, k.count, k.size})),
        value(call.input("value", {batch, v.positions, v.count, v.size})),
        ld(round_up(k.positions, kNR) + kLanes),
        score_rows(multiples(kQueryBlock, ld)),
        score_columns(multiples(k.positions, 1)),
        scale(call.float_option("scale")),
        dropout(call, batch),
        masks_(call, batch, q.count, q.positions, k.positions),
        causal_(call.flag("causal")) {
    require(q.count % k.count == 0, "the groups do not divide the heads");
    require(!causal_ || q.positions == k.positions, "causal attention needs equal lengths");
  }

  // Calls `task(sample, group)`.
  template <typename Task>
  void each_group(const Threads& threads, Task task) const {
    const Index work = batch * q.count * q.positions * k.positions * (q.size + v.size + 32);
    threads.run(batch * k.count, work, [&](Index i) { task(i / k.count, i % k.count); });
  }

  // Calls `body(head, queries, key_count)`. The queries see at most the first `key_count` keys.
  template <typename Body>
  void each_block(Index group, Body body) const {
    const Index group_size = q.count / k.count;
    for (Index head = group * group_size; head < (group + 1) * group_size; ++head) {
      for (Index first = 0; first < q.positions; first += kQueryBlock) {
        const Range queries{first, std::min(kQueryBlock, q.positions - first)};
        body(head, queries, causal_ ? queries.end() : k.positions);
      }
    }
  }

  // `dst` (count, ld) is `left` (count, size) times the first `key_count` columns of `right`.
  void scores(const Heads& heads, const float* left, Index count, const PackedMatrix& right,
              Index key_count, float* dst) const {
    assert(count <= kQueryBlock && heads.size == right.view().depth());
    const Index columns = std::min(k.positions, round_up(key_count, kNR));
    gemm({left, heads.rows.data(), heads.features.data()}, count,
         right.view().columns({0, columns}), {dst, score_rows.data()});
  }

  // Turns scores (queries, ld) into weights. Each step covers all the queries, whose chains of
  // dependent operations then overlap. A query whose keys are all masked gets zeros.
  void softmax(Index sample, Index head, Range queries, Index key_count, float* block) const {
    assert(queries.count <= kQueryBlock && 0 < key_count && key_count <= k.positions);
    Vector reductions[kQueryBlock];  // Each row's maximum, and then its sum.
    for (Index i = 0; i < queries.count; ++i) {
      const Index visible = causal_ ? queries.start + i + 1 : key_count;
      const AttentionMasks::Row masks = masks_.row(sample, head, queries.start + i);
      Vector row_max = splat(std::numeric_limits<float>::lowest());
      each_vector(0, key_count, [&](Index j, auto lanes) {
        const Vector scaled = load(block + i * ld + j, lanes) * scale;
        const Vector score = mask_tail(masks.apply(scaled, j, lanes), visible - j, -kInfinity);
        store(block + i * ld + j, score);
        row_max = max(score, row_max);
      });
      reductions[i] = reduce_max(row_max);
    }
    for (Index i = 0; i < queries.count; ++i) {
      float* scores = block + i * ld;
      const Vector row_max = reductions[i];
      reductions[i] = pairwise_sum(0, round_up(key_count, kLanes), [&](Index j, auto /*lanes*/) {
        const Vector numerator = exp(load(scores + j) - row_max);
        store(scores + j, numerator);
        return numerator;
      });
    }
    for (Index i = 0; i < queries.count; ++i) {
      const Vector sum = reduce_add(reductions[i]), inverse = sum == 0 ? Vector{} : 1 / sum;
      for (float* at = block + i * ld; at < block + i * ld + key_count; at += kLanes) {
        store(at, load(at) * inverse);
      }
    }
  }

  // Calls `body(at, factors)` for each vector of a block, with the factors of its dropout.
  template <typename Body>
  void each_dropped(Index sample, Index head, Range queries, Index key_count, Body body) const {
    if (!dropout.is_on()) return;
    const Dropout::Row row = dropout.row(sample);
    for (Index i = 0; i < queries.count; ++i) {
      const Index place = (head * q.positions + queries.start + i) * k.positions;
      for (Index j = 0; j < key_count; j += kLanes) body(i * ld + j, row.factors(place + j));
    }
  }

  const Index batch;
  const Heads q, k, v, y;
  const float *const query, *const key, *const value;  // Laid out as `q`, `k` and `v` say.
  const Index ld;  // The leading dimension (row stride) of a block of scores.
  const Indices score_rows, score_columns;  // The offsets in a block of scores.
  const float scale;
  const Dropout dropout;

 private:
  const AttentionMasks masks_;
  bool causal_;
};

}  // namespace axonal::INSTRUCTION_SET
