// An LSTM or a GRU over a whole sequence. A task takes its own rows through every step.
#pragma once

#include "../gemm/gemm.h"
#include "cells.h"

namespace axonal::INSTRUCTION_SET {

template <typename Cell>
class Recurrence {
 public:
  Recurrence(const Call& call, const Threads& threads)
      : batch(call.dim("x", 0)),
        length(call.dim("x", 1)),
        units(call.dim("recurrent_kernel", 0)),
        width(Cell::kGates * units),
        recurrent_kernel(call.input("recurrent_kernel", {units, width})),
        mask_(call.optional_input("real", {batch, length})),
        reverse_(call.flag("reverse")),
        threads_(threads) {}

  // Calls `task(rows)`. Rows do not mix, so how they are shared out changes no bit.
  template <typename Task>
  void each_chunk(Task task) const {
    const Index work = batch * length * width * (units + 32);
    const Index max_rows = units <= 128 ? 2 * kMR : 8 * kMR;
    const Split chunks(batch, round_up(ceil_div(batch, max_rows), threads_.count_for(work)));
    threads_.run(chunks.count(), work, [&](Index chunk) { task(chunks[chunk]); });
  }

  // The output `last` (batch, units), which starts as a copy of the input `initial`.
  float* init_carry(const Call& call, std::string_view initial, std::string_view last) const {
    float* result = call.output(last, {batch, units});
    copy(result, call.input(initial, {batch, units}), batch * units);
    return result;
  }

  Index time(Index step) const { return reverse_ ? length - 1 - step : step; }
  bool is_valid(Index token) const { return mask_ == nullptr || mask_[token] > 0; }

  const Index batch, length, units, width;  // `width` is gates * units.
  const float* const recurrent_kernel;      // (units, width)

 private:
  const float* mask_;  // (batch, length), 0 at padding. It may be null.
  bool reverse_;
  const Threads& threads_;
};

template <typename Cell>
class RecurrenceForward {
 public:
  RecurrenceForward(const Call& call, const Threads& threads)
      : r_(call, threads),
        features_(call.dim("x", 2)),
        x_(call.input("x", {r_.batch, r_.length, features_})),
        bias_(call.optional_input("bias", {r_.width})),
        state_bias_(call.optional_input("recurrent_bias", {r_.width})),
        h_(r_.init_carry(call, "h", "last_h")),
        c_(r_.init_carry(call, "c", "last_c")),
        y_(call.optional_output("y", {r_.batch, r_.length, r_.units})),
        old_h_(call.optional_output("old_h", {r_.batch, r_.length, r_.units})),
        saved_(call.optional_output("kept", {r_.batch, r_.length, Cell::kSaved, r_.units})),
        kernel_(features_, r_.width),
        recurrent_(r_.units, r_.width) {
    const Index width = r_.width;
    kernel_.pack({0, features_}, {0, width}, call.input("kernel", {features_, width}), width);
    recurrent_.pack({0, r_.units}, {0, width}, r_.recurrent_kernel, width);
  }

  void compute() const {
    const Index units = r_.units, width = r_.width;
    const Indices depth = multiples(std::max(features_, units), 1);
    r_.each_chunk([&](Range rows) {
      const Scratch projections(2 * rows.count * width);  // (2, rows, width)
      float* input = projections.data();
      float* state = Cell::kSumsGates ? input : input + rows.count * width;
      const Indices x_rows = multiples(rows.count, r_.length * features_);
      const Indices h_rows = multiples(rows.count, units), gate_rows = multiples(rows.count, width);
      for (Index step = 0; step < r_.length; ++step) {
        const Index first = rows.start * r_.length + r_.time(step);
        gemm({x_ + first * features_, x_rows.data(), depth.data()}, rows.count, kernel_.view(),
             {input, gate_rows.data()});
        gemm({h_ + rows.start * units, h_rows.data(), depth.data()}, rows.count, recurrent_.view(),
             {state, gate_rows.data()}, Cell::kSumsGates ? Write::kAdd : Write::kReplace);
        for (Index i = 0; i < rows.count; ++i) {
          forward_step(rows.start + i, first + i * r_.length, input + i * width, state + i * width);
        }
      }
    });
  }

 private:
  // One row's step, from its two projections (width). `token` indexes (batch, length).
  void forward_step(Index row, Index token, const float* input, const float* state) const {
    const Index units = r_.units;
    const Index state_row = row * units;
    const bool valid = r_.is_valid(token);
    each_vector(0, units, [&](Index j, auto lanes) {
      Vector input_gates[Cell::kGates], state_gates[Cell::kGates], saved[Cell::kSaved];
      for (Index gate = 0, at = j; gate < Cell::kGates; ++gate, at += units) {
        input_gates[gate] = load(input + at, lanes) + load_or(0, bias_, at, lanes);
        state_gates[gate] = load(state + at, lanes) + load_or(0, state_bias_, at, lanes);
      }
      const State old{load(h_ + state_row + j, lanes), load(c_ + state_row + j, lanes)};
      const State next = Cell::forward(input_gates, state_gates, old, saved);
      store(h_ + state_row + j, valid ? next.h : old.h, lanes);
      store(c_ + state_row + j, valid ? next.c : old.c, lanes);
      if (y_ != nullptr) store(y_ + token * units + j, valid ? next.h : Vector{}, lanes);
      if (old_h_ != nullptr) store(old_h_ + token * units + j, old.h, lanes);
      for (Index k = 0; saved_ != nullptr && k < Cell::kSaved; ++k) {
        store(saved_ + (token * Cell::kSaved + k) * units + j, saved[k], lanes);
      }
    });
  }

  const Recurrence<Cell> r_;
  const Index features_;
  const float *x_, *bias_, *state_bias_;  // (batch, length, features), (width) and (width)
  float *h_, *c_;                         // (batch, units)
  float *y_, *old_h_, *saved_;  // (batch, length, units), but `saved_` has kSaved * units.
  const PackedMatrix kernel_, recurrent_;  // (features, width) and (units, width)
};

}  // namespace axonal::INSTRUCTION_SET
