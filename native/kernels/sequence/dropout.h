// Dropout with the random bits of `nn/noise.py`, so that a kernel drops what the plain layer does.
#pragma once

#include "../vectors.h"

namespace axonal::INSTRUCTION_SET {

class Dropout {
  using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vector))));

 public:
  // The coins of one row of the batch.
  struct Row {
    std::uint32_t first_key, second_key, threshold;
    float factor;

    // 0 or `factor`, for the places from `start` on.
    Vector factors(Index start) const {
      const Bits lanes = (Bits) __builtin_convertvector(iota(LaneIndices{}), IntVector);
      const Bits places = lanes + static_cast<std::uint32_t>(start);
      return mix(mix(places ^ first_key) + second_key) < threshold ? splat(factor) : Vector{};
    }
  };

  Dropout(const Call& call, Index batch)
      : keys_(call.optional_input<std::int32_t>("coins", {batch, 2})),
        threshold_(is_on() ? call.option("threshold", 0, UINT32_MAX) : 0),
        factor_(is_on() ? 1 / call.float_option("kept_share") : 1) {}

  bool is_on() const { return keys_ != nullptr; }

  Row row(Index sample) const {
    assert(is_on());
    return {static_cast<std::uint32_t>(keys_[2 * sample]),
            static_cast<std::uint32_t>(keys_[2 * sample + 1]), threshold_, factor_};
  }

 private:
  // MurmurHash3's finaliser.
  static Bits mix(Bits x) {
    x = (x ^ (x >> 16)) * 0x85EBCA6BU;
    x = (x ^ (x >> 13)) * 0xC2B2AE35U;
    return x ^ (x >> 16);
  }

  const std::int32_t* keys_;  // (batch, 2), or null without dropout.
  std::uint32_t threshold_;
  float factor_;
};

}  // namespace axonal::INSTRUCTION_SET
