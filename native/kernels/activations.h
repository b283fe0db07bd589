// The activations that can follow a GEMM, each with its gradient.
#pragma once

#include "functions.h"

namespace axonal::INSTRUCTION_SET {

// In the order of `ACTIVATIONS` in linear.py.
enum class Activation { kNone, kRelu, kRelu6, kGelu, kTanhGelu, kSilu };

// For these, `backward` gives the same for the output as for the input.
inline bool output_suffices(Activation kind) { return kind <= Activation::kRelu6; }

struct Identity {
  static Vector forward(Vector x) { return x; }
  static Vector backward(Vector /*x*/, Vector grad) { return grad; }
};

struct Relu {
  static Vector forward(Vector x) { return max(Vector{}, x); }
  static Vector backward(Vector x, Vector grad) { return x > 0 ? grad : Vector{}; }
};

struct Relu6 {
  static Vector forward(Vector x) { return min(splat(6), Relu::forward(x)); }
  static Vector backward(Vector x, Vector grad) {
    return Relu::backward(x, x < 6 ? grad : Vector{});
  }
};

struct Gelu {
  static Vector forward(Vector x) { return x * normal(x).cumulative; }
  static Vector backward(Vector x, Vector grad) {
    const auto [cumulative, density] = normal(x);
    return grad * (cumulative + x * density);
  }
};

struct TanhGelu {
  static constexpr float kLinear = 1.595769122F, kCubic = 0.044715F * kLinear;  // 2 * sqrt(2 / pi)

  static Vector gate(Vector x) { return sigmoid(x * (kLinear + kCubic * x * x)); }
  static Vector forward(Vector x) { return x * gate(x); }
  static Vector backward(Vector x, Vector grad) {
    const Vector s = gate(x);
    return grad * (s + x * s * (1 - s) * (kLinear + 3 * kCubic * x * x));
  }
};

struct Silu {
  static Vector forward(Vector x) { return x * sigmoid(x); }
  static Vector backward(Vector x, Vector grad) {
    const Vector s = sigmoid(x);
    return grad * (s + x * s * (1 - s));
  }
};

// Any of them, given the derivative that its forward pass saved.
struct SavedDerivative {
  static Vector backward(Vector derivative, Vector grad) { return grad * derivative; }
};

// Calls `body` with the activation's struct, so that the choice is made outside its loops.
template <typename Body>
void with_activation(Activation kind, Body body) {
  switch (kind) {
    case Activation::kNone:
      return body(Identity{});
    case Activation::kRelu:
      return body(Relu{});
    case Activation::kRelu6:
      return body(Relu6{});
    case Activation::kGelu:
      return body(Gelu{});
    case Activation::kTanhGelu:
      return body(TanhGelu{});
    case Activation::kSilu:
      return body(Silu{});
  }
}

}  // namespace axonal::INSTRUCTION_SET
