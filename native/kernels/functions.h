// Elementary functions of vectors, to within a few roundings. Each passes a NaN on.
#pragma once

#include "vectors.h"

namespace axonal::INSTRUCTION_SET {

// `exp(x)` as `power * (1 + fraction)`, for `x` from -87 to 88.
struct Exponential {
  Vector power, fraction;
};

inline Exponential exponential(Vector x) {
  constexpr float kRounder = 1.5F * (1 << 23) + 127;  // Leaves a biased exponent in the low bits.
  const Vector rounded = x * 1.44269504F + kRounder;
  const Vector n = rounded - kRounder;
  const Vector r = (x - n * 0.693359375F) + n * 2.12194440e-4F;  // ln 2, in two parts.
  Vector series = r * (1.F / 5040) + 1.F / 720;
  for (const float term : {1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1.F}) series = series * r + term;
  using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vector))));
  return {reinterpret_cast<Vector>(reinterpret_cast<Bits>(rounded) << 23), series * r};
}

// It gives 0 below -87, and stops growing at 88.
inline Vector exp(Vector x) {
  const auto [power, fraction] = exponential(min(splat(88), x));
  return x < -87 ? Vector{} : power * fraction + power;
}

inline Vector sigmoid(Vector x) { return 1 / (1 + exp(-x)); }

inline Vector tanh(Vector x) {
  const auto [power, fraction] = exponential(max(splat(-20), min(splat(20), x + x)));
  const Vector expm1 = power * fraction + (power - 1);
  return expm1 / (expm1 + 2);
}

struct Normal {
  Vector cumulative, density;
};

// The standard normal distribution, with a small relative error even far into the lower tail.
// It has the form of formula 26.2.17 of Abramowitz and Stegun, with eight terms. They are a minimax
// fit for `|x|` up to 13.5, with a relative error below `1e-7 * (1 + x^2 / 2)`, which is what
// rounding `x` costs. nn/kernels/xla/gelu.py has the same terms.
inline Normal normal(Vector x) {
  const Vector density = exp(x * x * -0.5F) * 0.398942280F;
  const Vector t = 1 / (1 + 0.295F * max(-x, x));
  Vector series = t * 0.093641999F - 0.433918507F;
  for (const float term :
       {0.624630772F, -0.229339425F, 0.371534175F, 0.232098141F, 0.299942196F, 0.294724803F}) {
    series = series * t + term;
  }
  const Vector tail = density * t * series;
  return {x < 0 ? tail : 1 - tail, density};
}

}  // namespace axonal::INSTRUCTION_SET
