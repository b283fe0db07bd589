// One step of an LSTM or a GRU for one vector of units, forward and backward.
//
// A cell reads the input's and the state's share of each gate, and leaves in `kept` what its
// gradient needs.
#pragma once

#include "../functions.h"

namespace axonal::INSTRUCTION_SET {

struct State {
  Vector h, c;
};

struct Lstm {
  static constexpr Index kGates = 4, kKept = 6;
  static constexpr bool kSharesAdd = true;  // The two shares are only ever used as their sum.

  static State forward(const Vector (&gates)[4], const Vector (&/*state's*/)[4], State old,
                       Vector (&kept)[kKept]) {
    const Vector i = sigmoid(gates[0]), f = sigmoid(gates[1]), g = tanh(gates[2]);
    const Vector o = sigmoid(gates[3]), c = f * old.c + i * g, squashed = tanh(c);
    kept[0] = i, kept[1] = f, kept[2] = g, kept[3] = o, kept[4] = squashed, kept[5] = old.c;
    return {o * squashed, c};
  }

  // Gives the gradient of the old state, less what reaches it through the gates.
  static State backward(const Vector (&kept)[kKept], Vector /*old h*/, State by_new,
                        Vector (&by_input)[4], Vector (&/*by_state*/)[4]) {
    const auto [i, f, g, o, squashed, old_c] = kept;
    const Vector by_c = by_new.c + by_new.h * o * (1 - squashed * squashed);
    by_input[0] = by_c * g * i * (1 - i);
    by_input[1] = by_c * old_c * f * (1 - f);
    by_input[2] = by_c * i * (1 - g * g);
    by_input[3] = by_new.h * squashed * o * (1 - o);
    return {Vector{}, by_c * f};
  }
};

struct Gru {
  static constexpr Index kGates = 3, kKept = 4;
  static constexpr bool kSharesAdd = false;

  static State forward(const Vector (&input)[3], const Vector (&state)[3], State old,
                       Vector (&kept)[kKept]) {
    const Vector reset = sigmoid(input[0] + state[0]), keep = sigmoid(input[1] + state[1]);
    const Vector fresh = tanh(input[2] + reset * state[2]);
    kept[0] = reset, kept[1] = keep, kept[2] = fresh, kept[3] = state[2];
    return {(1 - keep) * fresh + keep * old.h, Vector{}};
  }

  static State backward(const Vector (&kept)[kKept], Vector old_h, State by_new,
                        Vector (&by_input)[3], Vector (&by_state)[3]) {
    const auto [reset, keep, fresh, recalled] = kept;
    by_input[2] = by_new.h * (1 - keep) * (1 - fresh * fresh);
    by_state[2] = by_input[2] * reset;
    by_state[1] = by_input[1] = by_new.h * (old_h - fresh) * keep * (1 - keep);
    by_state[0] = by_input[0] = by_state[2] * recalled * (1 - reset);
    return {by_new.h * keep, Vector{}};
  }
};

}  // namespace axonal::INSTRUCTION_SET
