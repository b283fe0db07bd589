// The gradients of a recurrence's gates and first state. Those of the kernels and of the input
// follow from them as for a dense layer, over all steps at once.
#pragma once

#include "recurrence.h"

namespace axonal::INSTRUCTION_SET {

template <typename Cell>
class RecurrenceBackward {
 public:
  RecurrenceBackward(const Call& call, const Threads& threads)
      : r_(call, threads),
        by_y_(call.optional_input("by_y", {r_.batch, r_.length, r_.units})),
        old_h_(call.input("old_h", {r_.batch, r_.length, r_.units})),
        saved_(call.input("kept", {r_.batch, r_.length, Cell::kKept, r_.units})),
        by_input_(call.output("by_input", {r_.batch, r_.length, r_.width})),
        by_state_(Cell::kSharesAdd ? by_input_
                                   : call.output("by_state", {r_.batch, r_.length, r_.width})),
        by_h_(r_.carried(call, "by_last_h", "by_h")),
        by_c_(r_.carried(call, "by_last_c", "by_c")),
        turned_(r_.width, r_.units) {
    turned_.fill_transposed({0, r_.width}, {0, r_.units}, r_.recurrent_kernel, r_.width);
  }

  void compute() const {
    const Indices depth = steps(r_.width, 1);
    r_.each_run([&](Range rows) {
      const Indices h_rows = steps(rows.count, r_.units);
      const Indices gate_rows = steps(rows.count, r_.length * r_.width);
      for (Index step = r_.length - 1; step >= 0; --step) {
        const Index first = rows.start * r_.length + r_.time(step);
        for (Index i = 0; i < rows.count; ++i) retreat(rows.start + i, first + i * r_.length);
        multiply({by_state_ + first * r_.width, gate_rows.data(), depth.data()}, rows.count,
                 turned_.panel(), {by_h_ + rows.start * r_.units, h_rows.data()}, Write::kAdd);
      }
    });
  }

 private:
  // One row's step back, up to the gates.
  void retreat(Index row, Index place) const {
    const Index units = r_.units, width = r_.width, own = row * units;
    if (!r_.is_real(place)) {
      clear(by_input_ + place * width, width);
      clear(by_state_ + place * width, width);
      return;
    }
    each_vector(0, units, [&](Index j, auto lanes) {
      Vector kept[Cell::kKept], to_input[Cell::kGates], to_state[Cell::kGates];
      for (Index k = 0; k < Cell::kKept; ++k) {
        kept[k] = load(saved_ + (place * Cell::kKept + k) * units + j, lanes);
      }
      const Vector by_output = load_or(0, by_y_, place * units + j, lanes);
      const State by_next{load(by_h_ + own + j, lanes) + by_output, load(by_c_ + own + j, lanes)};
      const Vector old_h = load(old_h_ + place * units + j, lanes);
      const State by_old = Cell::backward(kept, old_h, by_next, to_input, to_state);
      store(by_h_ + own + j, by_old.h, lanes);
      store(by_c_ + own + j, by_old.c, lanes);
      for (Index gate = 0, at = place * width + j; gate < Cell::kGates; ++gate, at += units) {
        store(by_input_ + at, to_input[gate], lanes);
        if constexpr (!Cell::kSharesAdd) store(by_state_ + at, to_state[gate], lanes);
      }
    });
  }

  const Recurrence<Cell> r_;
  const float *by_y_, *old_h_, *saved_;
  float *by_input_, *by_state_, *by_h_, *by_c_;
  const Packed turned_;
};

}  // namespace axonal::INSTRUCTION_SET
