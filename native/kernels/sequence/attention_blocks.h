// The arrays of attention, and the weights of a block of queries.
#pragma once

#include "../functions.h"
#include "../gemm/product.h"

namespace axonal::INSTRUCTION_SET {

// One head's part of `(batch, positions, heads * size)`.
struct Heads {
  Index positions, count, size;
  Indices along, across;  // The offsets of its positions, and of its features.

  Heads(Index positions, Index count, Index size)
      : positions(positions),
        count(count),
        size(size),
        along(steps(positions, count * size)),
        across(steps(size, 1)) {}

  Index stride() const { return count * size; }
  Index at(Index row, Index head, Index position = 0) const {
    return (row * positions + position) * stride() + head * size;
  }

  Packed packed(const float* first, Index some) const {
    Packed found(some, size);
    found.fill({0, some}, {0, size}, first, stride());
    return found;
  }

  Packed transposed(const float* first) const {
    Packed found(size, positions);
    found.fill_transposed({0, size}, {0, positions}, first, stride());
    return found;
  }
};

class Attention {
 public:
  static constexpr Index kBlock = 32;

  explicit Attention(const Call& call)
      : batch(call.size("query", 0)),
        q(call.size("query", 1), call.size("query", 2), call.size("query", 3)),
        k(call.size("key", 1), call.size("key", 2), q.size),
        v(k.positions, k.count, call.size("value", 3)),
        y(q.positions, q.count, v.size),
        query(call.input("query", {batch, q.positions, q.count, q.size})),
        key(call.input("key", {batch, k.positions, k.count, k.size})),
        value(call.input("value", {batch, v.positions, v.count, v.size})),
        line(round_up(k.positions, kStrip) + kLanes),
        lines(steps(kBlock, line)),
        keys(steps(k.positions, 1)),
        scale(call.real("scale")),
        real_(call.optional_input("real", {batch, k.positions})),
        causal_(call.flag("causal")) {
    require(q.count % k.count == 0, "the groups do not divide the heads");
    require(!causal_ || q.positions == k.positions, "causal attention needs equal lengths");
  }

  // Calls `task(row, group)`.
  template <typename Task>
  void each_group(const Threads& threads, Task task) const {
    const Index work = batch * q.count * q.positions * k.positions * (q.size + v.size + 32);
    threads.run(batch * k.count, work, [&](Index i) { task(i / k.count, i % k.count); });
  }

  // Calls `body(head, queries, seen)`, where the queries see no more than the first `seen` keys.
  template <typename Body>
  void each_block(Index group, Body body) const {
    const Index shared = q.count / k.count;
    for (Index head = group * shared; head < (group + 1) * shared; ++head) {
      for (Index first = 0; first < q.positions; first += kBlock) {
        const Range queries{first, std::min(kBlock, q.positions - first)};
        body(head, queries, causal_ ? queries.end() : k.positions);
      }
    }
  }

  // The products of a block of `left` with the first `seen` columns of `right`, one to a line.
  void scores(const Heads& heads, const float* left, Index count, const Packed& right, Index seen,
              float* to) const {
    const Index columns = std::min(k.positions, round_up(seen, kStrip));
    multiply({left, heads.along.data(), heads.across.data()}, count,
             right.panel().columns({0, columns}), {to, lines.data()});
  }

  // Turns a block's scores into weights. Each step covers all the queries, whose chains of
  // dependent operations then overlap. A query with no key to look at gets none.
  void softmax(Index row, Range queries, Index seen, float* block) const {
    Vector found[kBlock];
    for (Index i = 0; i < queries.count; ++i) {
      const Index visible = causal_ ? queries.start + i + 1 : seen;
      Vector peak = splat(std::numeric_limits<float>::lowest());
      each_vector(0, seen, [&](Index j, auto lanes) {
        Vector score = first_of(load(block + i * line + j, lanes) * scale, visible - j, -kInfinity);
        if (real_ != nullptr) {
          score = load(real_ + row * k.positions + j, lanes) > 0 ? score : splat(-kInfinity);
        }
        store(block + i * line + j, score);
        peak = larger(score, peak);
      });
      found[i] = largest(peak);
    }
    for (Index i = 0; i < queries.count; ++i) {
      float* scores = block + i * line;
      const Vector peak = found[i];
      found[i] = sum_vectors(0, round_up(seen, kLanes), [&](Index j, auto /*lanes*/) {
        const Vector raised = exp(load(scores + j) - peak);
        store(scores + j, raised);
        return raised;
      });
    }
    for (Index i = 0; i < queries.count; ++i) {
      const Vector sum = total(found[i]), inverse = sum == 0 ? Vector{} : 1 / sum;
      for (float* at = block + i * line; at < block + i * line + seen; at += kLanes) {
        store(at, load(at) * inverse);
      }
    }
  }

  const Index batch;
  const Heads q, k, v, y;
  const float *const query, *const key, *const value;
  const Index line;
  const Indices lines, keys;  // The offsets in a block of scores.
  const float scale;

 private:
  const float* real_;
  bool causal_;
};

}  // namespace axonal::INSTRUCTION_SET
