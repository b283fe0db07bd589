// Every routine, by the name that Python calls it. Arrays are row-major, and images are NHWC.
// The gradient of `x` is "by_x" to Python, and `dx` or `d_x` here.
#pragma once

#include "conv/linear.h"
#include "conv/linear_backward.h"
#include "gemm/stored_product.h"
#include "norm/cross_entropy.h"
#include "norm/layer_norm.h"
#include "sequence/attention.h"
#include "sequence/cached_attention.h"
#include "sequence/recurrence_backward.h"

namespace axonal::INSTRUCTION_SET {

// NOLINTNEXTLINE(misc-definitions-in-headers): each instruction set has a namespace of its own.
void dispatch(std::string_view routine, const Call& call, const Threads& threads) {
  if (routine == "linear") return linear(call, threads);
  if (routine == "linear_backward") return LinearBackward(call, threads).compute();
  if (routine == "stored_product") return stored_product(call, threads);
  if (routine == "lstm") return RecurrenceForward<Lstm>(call, threads).compute();
  if (routine == "lstm_backward") return RecurrenceBackward<Lstm>(call, threads).compute();
  if (routine == "gru") return RecurrenceForward<Gru>(call, threads).compute();
  if (routine == "gru_backward") return RecurrenceBackward<Gru>(call, threads).compute();
  if (routine == "attention") return attention(call, threads);
  if (routine == "attention_backward") return attention_backward(call, threads);
  if (routine == "cached_attention") return cached_attention(call, threads);
  if (routine == "layer_norm") return layer_norm(call, threads);
  if (routine == "layer_norm_backward") return layer_norm_backward(call, threads);
  if (routine == "cross_entropy") return cross_entropy(call, threads);
  if (routine == "cross_entropy_backward") return cross_entropy_backward(call, threads);
  throw std::invalid_argument("there is no routine " + std::string(routine));
}

}  // namespace axonal::INSTRUCTION_SET
