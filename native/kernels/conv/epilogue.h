// What follows a convolution `z`, on images that are still in cache:
//
//     y = pool(activation((z - centre) * gain + shift + residual))
//
// With batch norm, `centre` and `gain` come from the batch. Without, they are 0 and the scale.
#pragma once

#include "../activations.h"
#include "../norm/channels.h"
#include "pooling.h"

namespace axonal::INSTRUCTION_SET {

// Some channels of one run of images.
struct Block {
  Index number;
  Range images, columns;
};

// The values that an activation reads, for one vector of channels.
struct Affine {
  Vector centre, gain, shift;
};

class Epilogue {
 public:
  Epilogue(const Call& call, const Geometry& g)
      : activation(static_cast<Activation>(
            call.option("activation", 0, static_cast<Index>(Activation::kSilu)))),
        normalises(call.has("epsilon")),
        pool(read_pool(call, g)),
        filters(g.filters),
        pixels(g.plane.outputs()),
        last(pool ? pool->plane : g.plane),
        scale(call.optional_input("scale", {filters})),
        residual(call.optional_input("residual",
                                     {g.images, g.plane.y.outputs, g.plane.x.outputs, filters})),
        shift_(call.optional_input("shift", {filters})),
        gain_(scale),
        epsilon_(normalises ? call.real("epsilon") : 0) {}

  // The mean's remainder is too small to change `centre`, so it goes into the shift.
  void normalise_by(const float* mean, const float* mean_remainder, const float* variance) {
    inverse_deviations.resize(filters);
    gains_.resize(filters);
    shifts_.resize(filters);
    for (Index j = 0; j < filters; ++j) {
      inverse_deviations[j] = 1 / std::sqrt(variance[j] + epsilon_);
      gains_[j] = inverse_deviations[j] * (scale != nullptr ? scale[j] : 1);
      shifts_[j] = (shift_ != nullptr ? shift_[j] : 0) - mean_remainder[j] * gains_[j];
    }
    centre_ = mean;
    gain_ = gains_.data();
    shift_ = shifts_.data();
  }

  Affine affine(Index j, Index lanes) const {
    return {load_or(0, centre_, j, lanes), load_or(1, gain_, j, lanes),
            load_or(0, shift_, j, lanes)};
  }

  // Where a block starts in an array of the whole batch, before the pool and after it.
  template <typename T>
  T* before_pool(T* array, const Block& block) const {
    return array != nullptr ? array + block.images.start * pixels * filters : nullptr;
  }
  template <typename T>
  T* after_pool(T* array, const Block& block) const {
    return array != nullptr ? array + block.images.start * last.outputs() * filters : nullptr;
  }

  // All but the pool. `to` may be `z`.
  void activate(const Block& block, const float* z, float* to) const {
    const float* added = before_pool(residual, block);
    if (z == to && !added && !shift_ && !gain_ && activation == Activation::kNone) return;
    const Range all{0, block.images.count * pixels};
    with_activation(activation, [&, stride = filters](auto function) {
      each_patch(all, block.columns, [&](Range some, Index j, auto lanes) {
        const auto [centre, gain, shift] = affine(j, lanes);
        for (Index at = some.start * stride + j; at < some.end() * stride; at += stride) {
          Vector value = (load(z + at, lanes) - centre) * gain + shift;
          if (added != nullptr) value += load(added + at, lanes);
          store(to + at, function.forward(value), lanes);
        }
      });
    });
  }

  const Activation activation;
  const bool normalises;
  const std::optional<Pool> pool;
  const Index filters, pixels;
  const Plane last;  // Its outputs are those of `y`.
  const float* const scale;
  const float* const residual;
  std::vector<float> inverse_deviations;

 private:
  static std::optional<Pool> read_pool(const Call& call, const Geometry& g) {
    if (!call.has("pool")) return std::nullopt;
    const Plane plane = Plane::read(call, "pool");
    require(plane.inputs() == g.plane.outputs(), "the pool does not fit the convolution");
    return Pool(plane, g.filters);
  }

  const float* shift_;
  const float* centre_ = nullptr;
  const float* gain_;
  float epsilon_;
  std::vector<float> gains_, shifts_;
};

}  // namespace axonal::INSTRUCTION_SET
