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

// Some channels of one chunk of images. Channels are the columns of the GEMM's result.
struct Block {
  Index chunk;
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
        y_plane(pool ? pool->plane : g.plane),
        scale(call.optional_input("scale", {filters})),
        residual(call.optional_input("residual",
                                     {g.images, g.plane.y.outputs, g.plane.x.outputs, filters})),
        shift_(call.optional_input("shift", {filters})),
        gain_(scale),
        epsilon_(normalises ? call.float_option("epsilon") : 0) {}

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
    return array != nullptr ? array + block.images.start * y_plane.outputs() * filters : nullptr;
  }

  // All but the pool. `z` and `dst` are the block's (pixels, filters), and may be the same.
  // `derivative`, of that shape or null, gets the activation's.
  void activate(const Block& block, const float* z, float* dst, float* derivative) const {
    const float* block_residual = before_pool(residual, block);
    if (z == dst && !block_residual && !shift_ && !gain_ && activation == Activation::kNone) return;
    const Range all{0, block.images.count * pixels};
    with_activation(activation, [&, stride = filters](auto act) {
      each_pixel_tile(all, block.columns, [&](Range tile, Index j, auto lanes) {
        const auto [centre, gain, shift] = affine(j, lanes);
        for (Index at = tile.start * stride + j; at < tile.end() * stride; at += stride) {
          Vector value = (load(z + at, lanes) - centre) * gain + shift;
          if (block_residual != nullptr) value += load(block_residual + at, lanes);
          store(dst + at, act.forward(value), lanes);
          if (derivative != nullptr) store(derivative + at, act.backward(value, splat(1)), lanes);
        }
      });
    });
  }

  const Activation activation;
  const bool normalises;
  const std::optional<MaxPool> pool;
  const Index filters, pixels;
  const Plane y_plane;                    // Its outputs are those of `y`.
  const float* const scale;               // (filters), or null.
  const float* const residual;            // (images, pixels, filters), or null.
  std::vector<float> inverse_deviations;  // (filters), with batch norm.

 private:
  static std::optional<MaxPool> read_pool(const Call& call, const Geometry& g) {
    if (!call.has("pool")) return std::nullopt;
    const Plane plane = Plane::read(call, "pool");
    require(plane.inputs() == g.plane.outputs(), "the pool does not fit the convolution");
    return MaxPool(plane, g.filters);
  }

  const float* shift_;  // This and the next two are (filters), or null.
  const float* centre_ = nullptr;
  const float* gain_;
  float epsilon_;
  std::vector<float> gains_, shifts_;  // What `gain_` and `shift_` point to, with batch norm.
};

}  // namespace axonal::INSTRUCTION_SET
