// Layer norm and RMS norm over the last axis.
#pragma once

#include "channels.h"

namespace axonal::INSTRUCTION_SET {

// Far from zero, a float32 mean is too coarse: the normalised row would not sum to 0, nor would the
// input's gradient, and an earlier layer multiplies that excess by the mean of its own input.
// So the mean comes with a remainder.
struct RowStatistics {
  float mean, mean_remainder, inverse_deviation;

  Vector normalise(Vector x) const {
    return (x - mean) * inverse_deviation - mean_remainder * inverse_deviation;
  }
};

class RowNorm {
 public:
  explicit RowNorm(const Call& call)
      : rows(call.rows("x")),
        width(call.dim("x", -1)),
        work(64 * rows * width),
        chunks(rows, std::max(floor_pow2(std::min<Index>(64, rows * width / 4096)),
                              ceil_div(rows, kMaxRows))),
        x(call.input("x", {rows, width})),
        scale(call.input("scale", {width})),
        centres(call.flag("centres")),
        epsilon_(call.float_option("epsilon")) {}

  // The first of two passes: a sum of squares less the square of a sum would lose data far from
  // zero.
  float rough_mean(const float* row) const {
    if (!centres) return 0;
    const Vector sum =
        pairwise_sum(0, width, [&](Index j, auto lanes) { return load(row + j, lanes); });
    return reduce_add(sum)[0] / static_cast<float>(width);
  }

  RowStatistics statistics(const float* row, float mean) const {
    const Vector moments = averages(pairwise_sum(0, width, [&](Index j, auto lanes) {
      const Vector centred = mask_tail(load(row + j, lanes) - mean, lanes);
      return SumPair{centred, centred * centred};
    }));
    const float remainder = centres ? moments[0] : 0;
    // In float64 the square cannot overflow, which would turn an infinite variance into NaN.
    const double variance = moments[kLanes - 1] - static_cast<double>(remainder) * remainder;
    const float deviation = std::sqrt(static_cast<float>(std::max(variance, 0.0)) + epsilon_);
    return {mean, remainder, 1 / deviation};
  }

  // Over a row: of the first sum in the first lane, and of the second in the last.
  Vector averages(const SumPair& sums) const {
    return reduce_add_pair(sums) / static_cast<float>(width);
  }

  const Index rows, width, work;
  const Split chunks;
  const float *const x, *const scale;  // (rows, width) and (width)
  const bool centres;                  // False for RMS norm.

 private:
  // A chunk sums the parameters' gradients in float32, which gathers rounding error with every row.
  static constexpr Index kMaxRows = 128;

  float epsilon_;
};

inline void layer_norm(const Call& call, const Threads& threads) {
  const RowNorm norm(call);
  const Index width = norm.width;
  const float* shift = call.input("shift", {width});
  float* y = call.output("y", {norm.rows, width});
  float* means = call.output("mean", {norm.rows});
  float* remainders = call.output("mean_remainder", {norm.rows});
  float* inverses = call.output("inverse_deviation", {norm.rows});
  // A row's statistics are one long chain of dependent operations. So each step covers a group of
  // rows, whose chains then overlap, and which is small enough to stay in L1.
  const Index group = std::max<Index>(1, 2048 / width);
  threads.run(norm.chunks.count(), norm.work, [&](Index chunk) {
    const Range rows = norm.chunks[chunk];
    const float* scale = norm.scale;
    for (Index first = rows.start; first < rows.end(); first += group) {
      const Index end = std::min(first + group, rows.end());
      for (Index i = first; i < end; ++i) means[i] = norm.rough_mean(norm.x + i * width);
      for (Index i = first; i < end; ++i) {
        const RowStatistics statistics = norm.statistics(norm.x + i * width, means[i]);
        remainders[i] = statistics.mean_remainder;
        inverses[i] = statistics.inverse_deviation;
      }
      for (Index i = first; i < end; ++i) {
        const RowStatistics statistics{means[i], remainders[i], inverses[i]};
        const float* row = norm.x + i * width;
        float* dst = y + i * width;
        each_vector(0, width, [&](Index j, auto lanes) {
          const Vector x_hat = statistics.normalise(load(row + j, lanes));
          store(dst + j, x_hat * load(scale + j, lanes) + load(shift + j, lanes), lanes);
        });
      }
    }
  });
}

// If `g` is the gradient of the normalised `u`, that of `x` is `(g - E[g] - u * E[g * u]) / std`.
inline void layer_norm_backward(const Call& call, const Threads& threads) {
  const RowNorm norm(call);
  const Index width = norm.width;
  const float* dy = call.input("by_y", {norm.rows, width});
  const float* means = call.input("mean", {norm.rows});
  const float* remainders = call.input("mean_remainder", {norm.rows});
  const float* inverses = call.input("inverse_deviation", {norm.rows});
  float* dx = call.optional_output("by_x", {norm.rows, width});
  const ChannelSums shift_sums(norm.chunks.count(), width), scale_sums(norm.chunks.count(), width);
  threads.run(norm.chunks.count(), norm.work, [&](Index chunk) {
    float* d_shift = shift_sums.zeroed(chunk, {0, width});
    float* d_scale = scale_sums.zeroed(chunk, {0, width});
    const Range rows = norm.chunks[chunk];
    for (Index i = rows.start; i < rows.end(); ++i) {
      const RowStatistics statistics{means[i], remainders[i], inverses[i]};
      const float* row = norm.x + i * width;
      const float* row_grad = dy + i * width;
      const float* scale = norm.scale;
      const auto x_hat = [&](Index j, Index lanes) {
        return mask_tail(statistics.normalise(load(row + j, lanes)), lanes);
      };
      const SumPair sums = pairwise_sum(0, width, [&](Index j, auto lanes) {
        const Vector grad = load(row_grad + j, lanes), grad_x_hat = grad * x_hat(j, lanes);
        const Vector factor = load(scale + j, lanes);
        add_to(d_shift + j, grad, lanes);
        add_to(d_scale + j, grad_x_hat, lanes);
        return SumPair{grad * factor, grad_x_hat * factor};
      });
      if (dx == nullptr) continue;
      const Vector averages = norm.averages(sums);
      const float offset = norm.centres ? averages[0] : 0;
      const float slope = averages[kLanes - 1];
      float* dst = dx + i * width;
      each_vector(0, width, [&](Index j, auto lanes) {
        const Vector grad = load(row_grad + j, lanes) * load(scale + j, lanes);
        store(dst + j, (grad - offset - x_hat(j, lanes) * slope) * statistics.inverse_deviation,
              lanes);
      });
    }
  });
  if (float* dst = call.optional_output("by_shift", {width})) shift_sums.reduce(dst);
  if (float* dst = call.optional_output("by_scale", {width})) scale_sums.reduce(dst);
}

}  // namespace axonal::INSTRUCTION_SET
