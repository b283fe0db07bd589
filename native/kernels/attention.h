// Attention for a block of queries at a time, in memory linear in the length.
//
// A task is one row's group of heads that share a key and a value. The backward pass computes the
// weights again.
#pragma once

#include "functions.h"
#include "product.h"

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
      Vector sum{};
      for (float* at = block + i * line; at < block + i * line + seen; at += kLanes) {
        const Vector raised = exp(load(at) - found[i]);
        store(at, raised);
        sum += raised;
      }
      found[i] = sum;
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
    Vector expected{};
    each_vector(at, at + seen, [&](Index j, auto lanes) {
      expected += load(weights + j, lanes) * load(grads + j, lanes);
    });
    expected = total(expected);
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
