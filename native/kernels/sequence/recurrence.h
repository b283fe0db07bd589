// An LSTM or a GRU over a whole sequence. A task takes its own rows through every step.
#pragma once

#include "../gemm/product.h"
#include "cells.h"

namespace axonal::INSTRUCTION_SET {

template <typename Cell>
class Recurrence {
 public:
  Recurrence(const Call& call, const Threads& threads)
      : batch(call.size("x", 0)),
        length(call.size("x", 1)),
        units(call.size("recurrent_kernel", 0)),
        width(Cell::kGates * units),
        recurrent_kernel(call.input("recurrent_kernel", {units, width})),
        real_(call.optional_input("real", {batch, length})),
        reverse_(call.flag("reverse")),
        threads_(threads) {}

  // Calls `task(rows)`. Rows do not mix, so how they are shared out changes no bit.
  template <typename Task>
  void each_run(Task task) const {
    const Index work = batch * length * width * (units + 32);
    const Index most = units <= 128 ? 2 * kTileRows : 8 * kTileRows;
    const Split runs(batch, round_up(divide_up(batch, most), threads_.size(work)));
    threads_.run(runs.count(), work, [&](Index run) { task(runs[run]); });
  }

  // A result with a row of units for each row, which starts as a copy of an input.
  float* carried(const Call& call, std::string_view from, std::string_view to) const {
    float* result = call.output(to, {batch, units});
    copy(result, call.input(from, {batch, units}), batch * units);
    return result;
  }

  Index time(Index step) const { return reverse_ ? length - 1 - step : step; }
  bool is_real(Index place) const { return real_ == nullptr || real_[place] > 0; }

  const Index batch, length, units, width;
  const float* const recurrent_kernel;

 private:
  const float* real_;
  bool reverse_;
  const Threads& threads_;
};

template <typename Cell>
class RecurrenceForward {
 public:
  RecurrenceForward(const Call& call, const Threads& threads)
      : r_(call, threads),
        features_(call.size("x", 2)),
        x_(call.input("x", {r_.batch, r_.length, features_})),
        bias_(call.optional_input("bias", {r_.width})),
        state_bias_(call.optional_input("recurrent_bias", {r_.width})),
        h_(r_.carried(call, "h", "last_h")),
        c_(r_.carried(call, "c", "last_c")),
        y_(call.optional_output("y", {r_.batch, r_.length, r_.units})),
        old_h_(call.optional_output("old_h", {r_.batch, r_.length, r_.units})),
        saved_(call.optional_output("kept", {r_.batch, r_.length, Cell::kKept, r_.units})),
        kernel_(features_, r_.width),
        recurrent_(r_.units, r_.width) {
    const Index width = r_.width;
    kernel_.fill({0, features_}, {0, width}, call.input("kernel", {features_, width}), width);
    recurrent_.fill({0, r_.units}, {0, width}, r_.recurrent_kernel, width);
  }

  void compute() const {
    const Index units = r_.units, width = r_.width;
    const Indices depth = steps(std::max(features_, units), 1);
    r_.each_run([&](Range rows) {
      const Scratch shares(2 * rows.count * width);
      float* input = shares.data();
      float* state = Cell::kSharesAdd ? input : input + rows.count * width;
      const Indices x_rows = steps(rows.count, r_.length * features_);
      const Indices h_rows = steps(rows.count, units), gate_rows = steps(rows.count, width);
      for (Index step = 0; step < r_.length; ++step) {
        const Index first = rows.start * r_.length + r_.time(step);
        multiply({x_ + first * features_, x_rows.data(), depth.data()}, rows.count, kernel_.panel(),
                 {input, gate_rows.data()});
        multiply({h_ + rows.start * units, h_rows.data(), depth.data()}, rows.count,
                 recurrent_.panel(), {state, gate_rows.data()},
                 Cell::kSharesAdd ? Write::kAdd : Write::kReplace);
        for (Index i = 0; i < rows.count; ++i) {
          advance(rows.start + i, first + i * r_.length, input + i * width, state + i * width);
        }
      }
    });
  }

 private:
  // One row's step, from the input's and the state's share of the gates.
  void advance(Index row, Index place, const float* input, const float* state) const {
    const Index units = r_.units, own = row * units;
    const bool real = r_.is_real(place);
    each_vector(0, units, [&](Index j, auto lanes) {
      Vector from_input[Cell::kGates], from_state[Cell::kGates], kept[Cell::kKept];
      for (Index gate = 0, at = j; gate < Cell::kGates; ++gate, at += units) {
        from_input[gate] = load(input + at, lanes) + load_or(0, bias_, at, lanes);
        from_state[gate] = load(state + at, lanes) + load_or(0, state_bias_, at, lanes);
      }
      const State old{load(h_ + own + j, lanes), load(c_ + own + j, lanes)};
      const State next = Cell::forward(from_input, from_state, old, kept);
      store(h_ + own + j, real ? next.h : old.h, lanes);
      store(c_ + own + j, real ? next.c : old.c, lanes);
      if (y_ != nullptr) store(y_ + place * units + j, real ? next.h : Vector{}, lanes);
      if (old_h_ != nullptr) store(old_h_ + place * units + j, old.h, lanes);
      for (Index k = 0; saved_ != nullptr && k < Cell::kKept; ++k) {
        store(saved_ + (place * Cell::kKept + k) * units + j, kept[k], lanes);
      }
    });
  }

  const Recurrence<Cell> r_;
  const Index features_;
  const float *x_, *bias_, *state_bias_;
  float *h_, *c_, *y_, *old_h_, *saved_;
  const Packed kernel_, recurrent_;
};

}  // namespace axonal::INSTRUCTION_SET
