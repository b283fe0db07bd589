// One step of an LSTM or a GRU for one vector of units, forward and backward.
// A cell reads the input's and the state's projection for each gate, and leaves in `saved` what its
// gradient needs.
#pragma once

#include "../functions.h"

namespace axonal::INSTRUCTION_SET {

struct State {
  Vector h, c;
};

struct Lstm {
  static constexpr Index kGates = 4, kSaved = 6;
  static constexpr bool kSumsGates = true;  // Only the sum of the two projections is used.

  static State forward(const Vector (&gates)[4], const Vector (&/*state's*/)[4], State old,
                       Vector (&saved)[kSaved]) {
    const Vector i = sigmoid(gates[0]), f = sigmoid(gates[1]), g = tanh(gates[2]);
    const Vector o = sigmoid(gates[3]), c = f * old.c + i * g, tanh_c = tanh(c);
    saved[0] = i, saved[1] = f, saved[2] = g, saved[3] = o, saved[4] = tanh_c, saved[5] = old.c;
    return {o * tanh_c, c};
  }

  // Gives the gradient of the old state, less what reaches it through the gates.
  static State backward(const Vector (&saved)[kSaved], Vector /*old h*/, State d_next,
                        Vector (&d_input)[4], Vector (&/*d_state*/)[4]) {
    const auto [i, f, g, o, tanh_c, old_c] = saved;
    const Vector dc = d_next.c + d_next.h * o * (1 - tanh_c * tanh_c);
    d_input[0] = dc * g * i * (1 - i);
    d_input[1] = dc * old_c * f * (1 - f);
    d_input[2] = dc * i * (1 - g * g);
    d_input[3] = d_next.h * tanh_c * o * (1 - o);
    return {Vector{}, dc * f};
  }
};

struct Gru {
  static constexpr Index kGates = 3, kSaved = 4;
  static constexpr bool kSumsGates = false;

  static State forward(const Vector (&input)[3], const Vector (&state)[3], State old,
                       Vector (&saved)[kSaved]) {
    const Vector reset = sigmoid(input[0] + state[0]), update = sigmoid(input[1] + state[1]);
    const Vector candidate = tanh(input[2] + reset * state[2]);
    saved[0] = reset, saved[1] = update, saved[2] = candidate, saved[3] = state[2];
    return {(1 - update) * candidate + update * old.h, Vector{}};
  }

  static State backward(const Vector (&saved)[kSaved], Vector old_h, State d_next,
                        Vector (&d_input)[3], Vector (&d_state)[3]) {
    const auto [reset, update, candidate, state_candidate] = saved;
    d_input[2] = d_next.h * (1 - update) * (1 - candidate * candidate);
    d_state[2] = d_input[2] * reset;
    d_state[1] = d_input[1] = d_next.h * (old_h - candidate) * update * (1 - update);
    d_state[0] = d_input[0] = d_state[2] * state_candidate * (1 - reset);
    return {d_next.h * update, Vector{}};
  }
};

}  // namespace axonal::INSTRUCTION_SET
