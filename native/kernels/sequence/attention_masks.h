// What changes attention's scores before the softmax: padding, a bias, and packed segments.
#pragma once

#include "../vectors.h"

namespace axonal::INSTRUCTION_SET {

class AttentionMasks {
 public:
  // Those of one query. Each array is (keys), or null.
  struct Row {
    const float *real, *bias;
    const std::int32_t* segments;
    std::int32_t own_segment;

    // The scores of the keys from `j` on, with their bias, or -inf for a key that is hidden.
    Vector apply(Vector scores, Index j, Index lanes) const {
      const Vector hidden = splat(-kInfinity);
      if (bias != nullptr) {
        const Vector added = load(bias + j, lanes);
        scores = added == hidden ? hidden : scores + added;
      }
      if (segments != nullptr) {
        scores = load_integers(segments + j, lanes) == own_segment ? scores : hidden;
      }
      return real == nullptr ? scores : load(real + j, lanes) > 0 ? scores : hidden;
    }
  };

  AttentionMasks(const Call& call, Index batch, Index heads, Index queries, Index keys)
      : keys_(keys),
        real_(call.optional_input("real", {batch, keys})),
        segments_(call.optional_input<std::int32_t>("segments", {batch, keys})) {
    require(segments_ == nullptr || queries == keys, "segments need equal lengths");
    if (!call.has("bias")) return;
    const std::array full{batch, heads, queries};
    for (std::size_t axis = 0; axis < full.size(); ++axis) {
      bias_sizes_[axis] = call.dim("bias", static_cast<Index>(axis)) > 1 ? full[axis] : 1;
    }
    bias_ = call.input("bias", {bias_sizes_[0], bias_sizes_[1], bias_sizes_[2], keys});
  }

  Row row(Index sample, Index head, Index query) const {
    Row row{};
    if (real_ != nullptr) row.real = real_ + sample * keys_;
    if (segments_ != nullptr) {
      row.segments = segments_ + sample * keys_;
      row.own_segment = row.segments[query];
    }
    if (bias_ != nullptr) {
      const auto [samples, heads, queries] = bias_sizes_;
      row.bias =
          bias_ + ((sample % samples * heads + head % heads) * queries + query % queries) * keys_;
    }
    return row;
  }

 private:
  Index keys_;
  const float* real_;             // (batch, keys), 0 at padding.
  const std::int32_t* segments_;  // (batch, keys)
  const float* bias_ = nullptr;   // (batch or 1, heads or 1, queries or 1, keys)
  std::array<Index, 3> bias_sizes_{};
};

}  // namespace axonal::INSTRUCTION_SET
