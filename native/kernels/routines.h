// Every routine, by the name that Python calls it.
#pragma once

#include "conv/linear.h"
#include "conv/linear_backward.h"
#include "gemm/few_rows.h"
#include "norm/cross_entropy.h"
#include "norm/layer_norm.h"
#include "sequence/attention.h"
#include "sequence/recurrence_backward.h"

namespace axonal::INSTRUCTION_SET {

// NOLINTNEXTLINE(misc-definitions-in-headers): each instruction set has a namespace of its own.
void run(std::string_view routine, const Call& call, const Threads& threads) {
  if (routine == "linear") return linear(call, threads);
  if (routine == "linear_backward") return LinearBackward(call, threads).compute();
  if (routine == "few_rows") return few_rows(call, threads);
  if (routine == "few_rows_transposed") return few_rows_transposed(call, threads);
  if (routine == "lstm") return RecurrenceForward<Lstm>(call, threads).compute();
  if (routine == "lstm_backward") return RecurrenceBackward<Lstm>(call, threads).compute();
  if (routine == "gru") return RecurrenceForward<Gru>(call, threads).compute();
  if (routine == "gru_backward") return RecurrenceBackward<Gru>(call, threads).compute();
  if (routine == "attention") return attention(call, threads);
  if (routine == "attention_backward") return attention_backward(call, threads);
  if (routine == "layer_norm") return layer_norm(call, threads);
  if (routine == "layer_norm_backward") return layer_norm_backward(call, threads);
  if (routine == "cross_entropy") return cross_entropy(call, threads);
  if (routine == "cross_entropy_backward") return cross_entropy_backward(call, threads);
  throw std::invalid_argument("there is no routine " + std::string(routine));
}

}  // namespace axonal::INSTRUCTION_SET
