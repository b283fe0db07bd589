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
        width(call.size("x", -1)),
        work(64 * rows * width),
        runs(rows, std::max(power_of_two(std::min<Index>(64, rows * width / 4096)),
                            divide_up(rows, kMostRows))),
        x(call.input("x", {rows, width})),
        scale(call.input("scale", {width})),
        centres_(call.flag("centres")),
        epsilon_(call.real("epsilon")) {}

  // The first of two passes: a sum of squares less the square of a sum would lose data far from
  // zero.
  float rough_mean(const float* row) const {
    if (!centres_) return 0;
    const Vector sum =
        sum_vectors(0, width, [&](Index j, auto lanes) { return load(row + j, lanes); });
    return total(sum)[0] / static_cast<float>(width);
  }

  RowStatistics measure(const float* row, float mean) const {
    const Vector moments = averages(sum_vectors(0, width, [&](Index j, auto lanes) {
      const Vector centred = first_of(load(row + j, lanes) - mean, lanes);
      return SumPair{centred, centred * centred};
    }));
    const float remainder = centres_ ? moments[0] : 0;
    // In float64 the square cannot overflow, which would turn an infinite variance into NaN.
    const double variance = moments[kLanes - 1] - static_cast<double>(remainder) * remainder;
    const float deviation = std::sqrt(static_cast<float>(std::max(variance, 0.0)) + epsilon_);
    return {mean, remainder, 1 / deviation};
  }

  // Over a row: of the first sum in the first lane, and of the second in the last.
  Vector averages(const SumPair& sums) const { return totals(sums) / static_cast<float>(width); }
  bool centres() const { return centres_; }

  const Index rows, width, work;
  const Split runs;
  const float *const x, *const scale;

 private:
  // A run sums the parameters' gradients in float32, which gathers rounding error with every row.
  static constexpr Index kMostRows = 128;

  bool centres_;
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
  // rows, whose chains then overlap, and which is small enough to stay in the first cache.
  const Index group = std::max<Index>(1, 2048 / width);
  threads.run(norm.runs.count(), norm.work, [&](Index run) {
    const Range rows = norm.runs[run];
    const float* scale = norm.scale;
    for (Index first = rows.start; first < rows.end(); first += group) {
      const Index end = std::min(first + group, rows.end());
      for (Index i = first; i < end; ++i) means[i] = norm.rough_mean(norm.x + i * width);
      for (Index i = first; i < end; ++i) {
        const RowStatistics statistics = norm.measure(norm.x + i * width, means[i]);
        remainders[i] = statistics.mean_remainder;
        inverses[i] = statistics.inverse_deviation;
      }
      for (Index i = first; i < end; ++i) {
        const RowStatistics statistics{means[i], remainders[i], inverses[i]};
        const float* row = norm.x + i * width;
        float* to = y + i * width;
        each_vector(0, width, [&](Index j, auto lanes) {
          const Vector unit = statistics.normalise(load(row + j, lanes));
          store(to + j, unit * load(scale + j, lanes) + load(shift + j, lanes), lanes);
        });
      }
    }
  });
}

// If `g` is the gradient of the normalised `u`, that of `x` is `(g - E[g] - u * E[g * u]) / std`.
inline void layer_norm_backward(const Call& call, const Threads& threads) {
  const RowNorm norm(call);
  const Index width = norm.width;
  const float* by_y = call.input("by_y", {norm.rows, width});
  const float* means = call.input("mean", {norm.rows});
  const float* remainders = call.input("mean_remainder", {norm.rows});
  const float* inverses = call.input("inverse_deviation", {norm.rows});
  float* by_x = call.optional_output("by_x", {norm.rows, width});
  const ChannelSums plain(norm.runs.count(), width), scaled(norm.runs.count(), width);
  threads.run(norm.runs.count(), norm.work, [&](Index run) {
    float* by_shift = plain.begin(run, {0, width});
    float* by_scale = scaled.begin(run, {0, width});
    const Range rows = norm.runs[run];
    for (Index i = rows.start; i < rows.end(); ++i) {
      const RowStatistics statistics{means[i], remainders[i], inverses[i]};
      const float* row = norm.x + i * width;
      const float* row_grad = by_y + i * width;
      const float* scale = norm.scale;
      const auto unit = [&](Index j, Index lanes) {
        return first_of(statistics.normalise(load(row + j, lanes)), lanes);
      };
      const SumPair sums = sum_vectors(0, width, [&](Index j, auto lanes) {
        const Vector grad = load(row_grad + j, lanes), both = grad * unit(j, lanes);
        const Vector factor = load(scale + j, lanes);
        add_to(by_shift + j, grad, lanes);
        add_to(by_scale + j, both, lanes);
        return SumPair{grad * factor, both * factor};
      });
      if (by_x == nullptr) continue;
      const Vector averages = norm.averages(sums);
      const float offset = norm.centres() ? averages[0] : 0;
      const float slope = averages[kLanes - 1];
      float* to = by_x + i * width;
      each_vector(0, width, [&](Index j, auto lanes) {
        const Vector grad = load(row_grad + j, lanes) * load(scale + j, lanes);
        store(to + j, (grad - offset - unit(j, lanes) * slope) * statistics.inverse_deviation,
              lanes);
      });
    }
  });
  if (float* to = call.optional_output("by_shift", {width})) plain.total(to);
  if (float* to = call.optional_output("by_scale", {width})) scaled.total(to);
}

}  // namespace axonal::INSTRUCTION_SET
