// An LSTM or a GRU over a whole sequence. A task takes its own rows through every step.
//
// The backward routine gives the gates' gradients. Those of the kernels and of the input follow
// from them as for a dense layer, over all steps at once.
#pragma once

#include "cells.h"
#include "product.h"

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
void recur(const Call& call, const Threads& threads) {
  const Recurrence<Cell> r(call, threads);
  const Index features = call.size("x", 2), units = r.units, width = r.width;
  const float* x = call.input("x", {r.batch, r.length, features});
  const float* bias = call.optional_input("bias", {width});
  const float* state_bias = call.optional_input("recurrent_bias", {width});
  float* h = call.output("last_h", {r.batch, units});
  float* c = call.output("last_c", {r.batch, units});
  float* y = call.optional_output("y", {r.batch, r.length, units});
  float* old_h = call.optional_output("old_h", {r.batch, r.length, units});
  float* saved = call.optional_output("kept", {r.batch, r.length, Cell::kKept, units});
  copy(h, call.input("h", {r.batch, units}), r.batch * units);
  copy(c, call.input("c", {r.batch, units}), r.batch * units);
  const Packed kernel(features, width), recurrent(units, width);
  kernel.fill({0, features}, {0, width}, call.input("kernel", {features, width}), width);
  recurrent.fill({0, units}, {0, width}, r.recurrent_kernel, width);
  const Indices depth = steps(std::max(features, units), 1);

  r.each_run([&](Range rows) {
    const Scratch shares(2 * rows.count * width);
    float* input = shares.data();
    float* state = Cell::kSharesAdd ? input : input + rows.count * width;
    const Indices x_rows = steps(rows.count, r.length * features);
    const Indices h_rows = steps(rows.count, units), gate_rows = steps(rows.count, width);
    for (Index step = 0; step < r.length; ++step) {
      const Index first = rows.start * r.length + r.time(step);
      multiply({x + first * features, x_rows.data(), depth.data()}, rows.count, kernel.panel(),
               {input, gate_rows.data()});
      multiply({h + rows.start * units, h_rows.data(), depth.data()}, rows.count, recurrent.panel(),
               {state, gate_rows.data()}, Cell::kSharesAdd ? Write::kAdd : Write::kReplace);
      for (Index i = 0; i < rows.count; ++i) {
        const Index place = first + i * r.length, own = (rows.start + i) * units;
        const bool real = r.is_real(place);
        each_vector(0, units, [&](Index j, auto lanes) {
          Vector from_input[Cell::kGates], from_state[Cell::kGates], kept[Cell::kKept];
          for (Index gate = 0, at = j; gate < Cell::kGates; ++gate, at += units) {
            from_input[gate] = load(input + i * width + at, lanes) + load_or(0, bias, at, lanes);
            from_state[gate] =
                load(state + i * width + at, lanes) + load_or(0, state_bias, at, lanes);
          }
          const State old{load(h + own + j, lanes), load(c + own + j, lanes)};
          const State next = Cell::forward(from_input, from_state, old, kept);
          store(h + own + j, real ? next.h : old.h, lanes);
          store(c + own + j, real ? next.c : old.c, lanes);
          if (y != nullptr) store(y + place * units + j, real ? next.h : Vector{}, lanes);
          if (old_h != nullptr) store(old_h + place * units + j, old.h, lanes);
          for (Index k = 0; saved != nullptr && k < Cell::kKept; ++k) {
            store(saved + (place * Cell::kKept + k) * units + j, kept[k], lanes);
          }
        });
      }
    }
  });
}

template <typename Cell>
void recur_backward(const Call& call, const Threads& threads) {
  const Recurrence<Cell> r(call, threads);
  const Index units = r.units, width = r.width;
  const float* by_y = call.optional_input("by_y", {r.batch, r.length, units});
  const float* old_h = call.input("old_h", {r.batch, r.length, units});
  const float* saved = call.input("kept", {r.batch, r.length, Cell::kKept, units});
  float* by_input = call.output("by_input", {r.batch, r.length, width});
  float* by_state =
      Cell::kSharesAdd ? by_input : call.output("by_state", {r.batch, r.length, width});
  float* by_h = call.output("by_h", {r.batch, units});
  float* by_c = call.output("by_c", {r.batch, units});
  copy(by_h, call.input("by_last_h", {r.batch, units}), r.batch * units);
  copy(by_c, call.input("by_last_c", {r.batch, units}), r.batch * units);
  const Packed turned(width, units);
  turned.fill_transposed({0, width}, {0, units}, r.recurrent_kernel, width);
  const Indices depth = steps(width, 1);

  r.each_run([&](Range rows) {
    const Indices h_rows = steps(rows.count, units),
                  gate_rows = steps(rows.count, r.length * width);
    for (Index step = r.length - 1; step >= 0; --step) {
      const Index first = rows.start * r.length + r.time(step);
      for (Index i = 0; i < rows.count; ++i) {
        const Index place = first + i * r.length, own = (rows.start + i) * units;
        if (!r.is_real(place)) {
          clear(by_input + place * width, width);
          clear(by_state + place * width, width);
          continue;
        }
        each_vector(0, units, [&](Index j, auto lanes) {
          Vector kept[Cell::kKept], to_input[Cell::kGates], to_state[Cell::kGates];
          for (Index k = 0; k < Cell::kKept; ++k) {
            kept[k] = load(saved + (place * Cell::kKept + k) * units + j, lanes);
          }
          const State by_next{
              load(by_h + own + j, lanes) + load_or(0, by_y, place * units + j, lanes),
              load(by_c + own + j, lanes)};
          const State by_old = Cell::backward(kept, load(old_h + place * units + j, lanes), by_next,
                                              to_input, to_state);
          store(by_h + own + j, by_old.h, lanes);
          store(by_c + own + j, by_old.c, lanes);
          for (Index gate = 0, at = place * width + j; gate < Cell::kGates; ++gate, at += units) {
            store(by_input + at, to_input[gate], lanes);
            if constexpr (!Cell::kSharesAdd) store(by_state + at, to_state[gate], lanes);
          }
        });
      }
      multiply({by_state + first * width, gate_rows.data(), depth.data()}, rows.count,
               turned.panel(), {by_h + rows.start * units, h_rows.data()}, Write::kAdd);
    }
  });
}

}  // namespace axonal::INSTRUCTION_SET
