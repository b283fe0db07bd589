// The softmax of each row of logits, with the cross-entropy against its label.
#pragma once

#include "../functions.h"
#include "../ranges.h"

namespace axonal::INSTRUCTION_SET {

inline void cross_entropy(const Call& call, const Threads& threads) {
  const Index rows = call.rows("logits"), classes = call.dim("logits", -1);
  const float* logits = call.input("logits", {rows, classes});
  const auto* labels = call.input<std::int32_t>("labels", {rows});
  float* losses = call.output("loss", {rows});
  float* maxima = call.output("peak", {rows});
  float* sums = call.output("sum", {rows});
  const Split chunks(rows, 64);
  threads.run(chunks.count(), 48 * rows * classes, [&](Index chunk) {
    const Range range = chunks[chunk];
    for (Index i = range.start; i < range.end(); ++i) {
      const float* row = logits + i * classes;
      const auto read = [&](Index j, Index lanes) {
        return mask_tail(load(row + j, lanes), lanes, -kInfinity);
      };
      Vector row_max = splat(-kInfinity);
      each_vector(0, classes, [&](Index j, auto lanes) { row_max = max(read(j, lanes), row_max); });
      row_max = reduce_max(row_max);
      const Vector sum = pairwise_sum(
          0, classes, [&](Index j, auto lanes) { return exp(read(j, lanes) - row_max); });
      maxima[i] = row_max[0];
      sums[i] = reduce_add(sum)[0];
      const bool valid = labels[i] >= 0 && labels[i] < classes;
      losses[i] = valid ? std::log(sums[i]) - (row[labels[i]] - maxima[i]) : NAN;
    }
  });
}

inline void cross_entropy_backward(const Call& call, const Threads& threads) {
  const Index rows = call.rows("logits"), classes = call.dim("logits", -1);
  const float* logits = call.input("logits", {rows, classes});
  const auto* labels = call.input<std::int32_t>("labels", {rows});
  const float* maxima = call.input("peak", {rows});
  const float* sums = call.input("sum", {rows});
  const float* d_loss = call.input("by_loss", {rows});
  float* d_logits = call.output("by_logits", {rows, classes});
  const Split chunks(rows, 64);
  threads.run(chunks.count(), 48 * rows * classes, [&](Index chunk) {
    const Range range = chunks[chunk];
    for (Index i = range.start; i < range.end(); ++i) {
      const float row_max = maxima[i];
      const float factor = d_loss[i] / sums[i];
      float* row = d_logits + i * classes;
      each_vector(0, classes, [&](Index j, auto lanes) {
        store(row + j, exp(load(logits + i * classes + j, lanes) - row_max) * factor, lanes);
      });
      if (labels[i] >= 0 && labels[i] < classes) row[labels[i]] -= d_loss[i];
    }
  });
}

}  // namespace axonal::INSTRUCTION_SET
