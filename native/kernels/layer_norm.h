// Layer norm and RMS norm over the last axis.
#pragma once

#include "channels.h"

namespace axonal::INSTRUCTION_SET {

class RowNorm {
 public:
  explicit RowNorm(const Call& call)
      : rows(call.rows("x")),
        width(call.size("x", -1)),
        work(64 * rows * width),
        runs(rows, power_of_two(std::min<Index>(64, rows * width / 4096))),
        x(call.input("x", {rows, width})),
        scale(call.optional_input("scale", {width})),
        centres_(call.flag("centres")),
        epsilon_(call.real("epsilon")) {}

  struct Statistics {
    Vector mean, inverse_deviation;
  };

  // Two passes: a sum of squares less the square of a sum would lose data far from zero.
  Statistics measure(const float* row) const {
    Vector sum{}, squares{};
    each_vector(0, centres_ ? width : 0, [&](Index j, auto lanes) { sum += load(row + j, lanes); });
    const Vector mean = average(sum);
    each_vector(0, width, [&](Index j, auto lanes) {
      const Vector centred = first_of(load(row + j, lanes) - mean, lanes);
      squares += centred * centred;
    });
    return {mean, splat(1 / std::sqrt(average(squares)[0] + epsilon_))};
  }

  Vector average(Vector sums) const { return total(sums) / static_cast<float>(width); }
  bool centres() const { return centres_; }

  const Index rows, width, work;
  const Split runs;
  const float *const x, *const scale;

 private:
  bool centres_;
  float epsilon_;
};

inline void layer_norm(const Call& call, const Threads& threads) {
  const RowNorm norm(call);
  const Index width = norm.width;
  const float* shift = call.optional_input("shift", {width});
  float* y = call.output("y", {norm.rows, width});
  float* means = call.output("mean", {norm.rows});
  float* inverses = call.output("inverse_deviation", {norm.rows});
  threads.run(norm.runs.count(), norm.work, [&](Index run) {
    const Range rows = norm.runs[run];
    for (Index i = rows.start; i < rows.end(); ++i) {
      const float* row = norm.x + i * width;
      const RowNorm::Statistics own = norm.measure(row);
      means[i] = own.mean[0];
      inverses[i] = own.inverse_deviation[0];
      each_vector(0, width, [&](Index j, auto lanes) {
        const Vector unit = (load(row + j, lanes) - own.mean) * own.inverse_deviation;
        store(y + i * width + j,
              unit * load_or(1, norm.scale, j, lanes) + load_or(0, shift, j, lanes), lanes);
      });
    }
  });
}

// If `g` is the gradient of the normalised `u`, that of `x` is `(g - E[g] - u * E[g * u]) / std`.
inline void layer_norm_backward(const Call& call, const Threads& threads) {
  const RowNorm norm(call);
  const Index width = norm.width;
  const float* by_y = call.input("by_y", {norm.rows, width});
  const float* means = call.input("mean", {norm.rows});
  const float* inverses = call.input("inverse_deviation", {norm.rows});
  float* by_x = call.optional_output("by_x", {norm.rows, width});
  const ChannelSums plain(norm.runs.count(), width), scaled(norm.runs.count(), width);
  threads.run(norm.runs.count(), norm.work, [&](Index run) {
    float* by_shift = plain.begin(run, {0, width});
    float* by_scale = scaled.begin(run, {0, width});
    const Range rows = norm.runs[run];
    for (Index i = rows.start; i < rows.end(); ++i) {
      const float mean = means[i], inverse = inverses[i];
      const auto unit = [&](Index j, Index lanes) {
        return first_of((load(norm.x + i * width + j, lanes) - mean) * inverse, lanes);
      };
      Vector sum{}, product{};
      each_vector(0, width, [&](Index j, auto lanes) {
        const Vector grad = load(by_y + i * width + j, lanes), both = grad * unit(j, lanes);
        const Vector scale = load_or(1, norm.scale, j, lanes);
        add_to(by_shift + j, grad, lanes);
        add_to(by_scale + j, both, lanes);
        sum += grad * scale;
        product += both * scale;
      });
      const Vector offset = norm.centres() ? norm.average(sum) : Vector{};
      const Vector slope = norm.average(product);
      each_vector(0, by_x != nullptr ? width : 0, [&](Index j, auto lanes) {
        const Vector grad = load(by_y + i * width + j, lanes) * load_or(1, norm.scale, j, lanes);
        store(by_x + i * width + j, (grad - offset - unit(j, lanes) * slope) * inverse, lanes);
      });
    }
  });
  if (float* to = call.optional_output("by_shift", {width})) plain.total(to);
  if (float* to = call.optional_output("by_scale", {width})) scaled.total(to);
}

}  // namespace axonal::INSTRUCTION_SET
