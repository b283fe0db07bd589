// The softmax of each row of logits, with the cross-entropy against its label.
#pragma once

#include "../functions.h"
#include "../ranges.h"

namespace axonal::INSTRUCTION_SET {

inline void cross_entropy(const Call& call, const Threads& threads) {
  const Index rows = call.rows("logits"), classes = call.size("logits", -1);
  const float* logits = call.input("logits", {rows, classes});
  const auto* labels = call.input<std::int32_t>("labels", {rows});
  float* losses = call.output("loss", {rows});
  float* peaks = call.output("peak", {rows});
  float* sums = call.output("sum", {rows});
  const Split runs(rows, 64);
  threads.run(runs.count(), 48 * rows * classes, [&](Index run) {
    const Range some = runs[run];
    for (Index i = some.start; i < some.end(); ++i) {
      const float* row = logits + i * classes;
      const auto read = [&](Index j, Index lanes) {
        return first_of(load(row + j, lanes), lanes, -kInfinity);
      };
      Vector peak = splat(-kInfinity);
      each_vector(0, classes, [&](Index j, auto lanes) { peak = larger(read(j, lanes), peak); });
      peak = largest(peak);
      const Vector sum =
          sum_vectors(0, classes, [&](Index j, auto lanes) { return exp(read(j, lanes) - peak); });
      peaks[i] = peak[0];
      sums[i] = total(sum)[0];
      const bool known = labels[i] >= 0 && labels[i] < classes;
      losses[i] = known ? std::log(sums[i]) - (row[labels[i]] - peaks[i]) : NAN;
    }
  });
}

inline void cross_entropy_backward(const Call& call, const Threads& threads) {
  const Index rows = call.rows("logits"), classes = call.size("logits", -1);
  const float* logits = call.input("logits", {rows, classes});
  const auto* labels = call.input<std::int32_t>("labels", {rows});
  const float* peaks = call.input("peak", {rows});
  const float* sums = call.input("sum", {rows});
  const float* by_loss = call.input("by_loss", {rows});
  float* by_logits = call.output("by_logits", {rows, classes});
  const Split runs(rows, 64);
  threads.run(runs.count(), 48 * rows * classes, [&](Index run) {
    const Range some = runs[run];
    for (Index i = some.start; i < some.end(); ++i) {
      const float peak = peaks[i], share = by_loss[i] / sums[i];
      float* row = by_logits + i * classes;
      each_vector(0, classes, [&](Index j, auto lanes) {
        store(row + j, exp(load(logits + i * classes + j, lanes) - peak) * share, lanes);
      });
      if (labels[i] >= 0 && labels[i] < classes) row[labels[i]] -= by_loss[i];
    }
  });
}

}  // namespace axonal::INSTRUCTION_SET
