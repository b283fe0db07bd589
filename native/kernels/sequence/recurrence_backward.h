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
        dy_(call.optional_input("by_y", {r_.batch, r_.length, r_.units})),
        old_h_(call.input("old_h", {r_.batch, r_.length, r_.units})),
        saved_(call.input("kept", {r_.batch, r_.length, Cell::kSaved, r_.units})),
        d_input_(call.output("by_input", {r_.batch, r_.length, r_.width})),
        d_state_(Cell::kSumsGates ? d_input_
                                  : call.output("by_state", {r_.batch, r_.length, r_.width})),
        dh_(r_.init_carry(call, "by_last_h", "by_h")),
        dc_(r_.init_carry(call, "by_last_c", "by_c")),
        transposed_(r_.width, r_.units) {
    transposed_.pack_transposed({0, r_.width}, {0, r_.units}, r_.recurrent_kernel, r_.width);
  }

  void compute() const {
    const Indices depth = multiples(r_.width, 1);
    r_.each_chunk([&](Range rows) {
      const Indices h_rows = multiples(rows.count, r_.units);
      const Indices gate_rows = multiples(rows.count, r_.length * r_.width);
      for (Index step = r_.length - 1; step >= 0; --step) {
        const Index first = rows.start * r_.length + r_.time(step);
        for (Index i = 0; i < rows.count; ++i) backward_step(rows.start + i, first + i * r_.length);
        gemm({d_state_ + first * r_.width, gate_rows.data(), depth.data()}, rows.count,
             transposed_.view(), {dh_ + rows.start * r_.units, h_rows.data()}, Write::kAdd);
      }
    });
  }

 private:
  // One row's step back, up to the gates.
  void backward_step(Index row, Index token) const {
    const Index units = r_.units, width = r_.width;
    const Index state_row = row * units;
    if (!r_.is_valid(token)) {
      clear(d_input_ + token * width, width);
      clear(d_state_ + token * width, width);
      return;
    }
    each_vector(0, units, [&](Index j, auto lanes) {
      Vector saved[Cell::kSaved], d_input[Cell::kGates], d_state[Cell::kGates];
      for (Index k = 0; k < Cell::kSaved; ++k) {
        saved[k] = load(saved_ + (token * Cell::kSaved + k) * units + j, lanes);
      }
      const Vector dy = load_or(0, dy_, token * units + j, lanes);
      const State d_next{load(dh_ + state_row + j, lanes) + dy, load(dc_ + state_row + j, lanes)};
      const Vector old_h = load(old_h_ + token * units + j, lanes);
      const State d_old = Cell::backward(saved, old_h, d_next, d_input, d_state);
      store(dh_ + state_row + j, d_old.h, lanes);
      store(dc_ + state_row + j, d_old.c, lanes);
      for (Index gate = 0, at = token * width + j; gate < Cell::kGates; ++gate, at += units) {
        store(d_input_ + at, d_input[gate], lanes);
        if constexpr (!Cell::kSumsGates) store(d_state_ + at, d_state[gate], lanes);
      }
    });
  }

  const Recurrence<Cell> r_;
  const float *dy_, *old_h_, *saved_;  // Laid out as in `RecurrenceForward`.
  float *d_input_, *d_state_;          // (batch, length, width)
  float *dh_, *dc_;                    // (batch, units)
  const PackedMatrix transposed_;      // The recurrent kernel, as (width, units).
};

}  // namespace axonal::INSTRUCTION_SET
