// The way back through an epilogue: from the gradient of `y` to that of `z`.
#pragma once

#include "epilogue.h"

namespace axonal::INSTRUCTION_SET {

// With batch norm, `accumulate` on every block and then `reduce` precede `apply`. If `g` is the
// gradient of the normalised `u`, that of `z` is `gain * (g - mean(g) - u * mean(g * u))`.
//
// That gradient sums to 0 over the batch. The kernel's gradient multiplies any excess by the
// input's mean, so `u` must be centred more exactly than a float32 mean allows.
class EpilogueGradient {
 public:
  EpilogueGradient(const Call& call, const Geometry& g, PixelParts parts)
      : epilogue_(call, g),
        batch_pixels_(g.images * g.plane.outputs()),
        parts_(parts),
        shift_sums_(parts.count(), g.filters),
        scale_sums_(parts.count(), g.filters) {
    const Shape z_shape{g.images, g.plane.y.outputs, g.plane.x.outputs, g.filters};
    const Shape y_shape{g.images, epilogue_.y_plane.y.outputs, epilogue_.y_plane.x.outputs,
                        g.filters};
    dy_ = call.input("by_y", y_shape);
    if (epilogue_.normalises || epilogue_.scale) {
      z_ = call.input("z", z_shape);
    } else if (!output_suffices(epilogue_.activation)) {
      derivative_ = call.input("derivative", z_shape);
    } else if (epilogue_.activation != Activation::kNone) {
      y_ = call.input("y", y_shape);
    }
    if (epilogue_.pool) argmax_ = call.input<std::uint8_t>("choices", y_shape);
    if (epilogue_.normalises) {
      mean_remainder_ = call.input("mean_remainder", {g.filters});
      epilogue_.normalise_by(call.input("mean", {g.filters}), mean_remainder_,
                             call.input("variance", {g.filters}));
    }
    d_residual_ = call.optional_output("by_residual", z_shape);
    d_scale_ = call.optional_output("by_scale", {g.filters});
    d_shift_ = call.optional_output("by_shift", {g.filters});
  }

  bool normalises() const { return epilogue_.normalises; }

  // `dy` if the epilogue leaves it unchanged, so that it is also `dz`. Otherwise null.
  const float* passthrough() const { return saved() || epilogue_.pool ? nullptr : dy_; }

  // The arrays of the shape of `z` that `apply` reads, or nulls.
  std::array<const float*, 3> reads() const {
    if (epilogue_.pool) return {y_ != nullptr ? nullptr : saved(), nullptr, nullptr};
    return {dy_, saved(), z_ != nullptr ? epilogue_.residual : nullptr};
  }

  void accumulate(const Block& block) const {
    const Scratch unpooled(
        epilogue_.pool ? block.images.count * epilogue_.pixels * epilogue_.filters : 0);
    pass(block, at_activation(block, unpooled.data()), true);
  }

  // Adds up the parameters' gradients.
  void reduce() {
    const Index filters = epilogue_.filters;
    offsets_.resize(filters);
    slopes_.resize(filters);
    shift_sums_.reduce(offsets_.data());
    scale_sums_.reduce(slopes_.data());
    for (Index j = 0; j < filters; ++j) {
      const float inverse = normalises() ? epilogue_.inverse_deviations[j] : 1;
      // `pass` centres `z` on the rounded mean, so the remainder is taken out here.
      const float remainder = normalises() ? mean_remainder_[j] : 0;
      const float d_shift = offsets_[j];
      const float d_scale = (slopes_[j] - remainder * d_shift) * inverse;
      if (d_shift_ != nullptr) d_shift_[j] = d_shift;
      if (d_scale_ != nullptr) d_scale_[j] = d_scale;
      slopes_[j] = d_scale / static_cast<float>(batch_pixels_) * inverse;
      offsets_[j] = d_shift / static_cast<float>(batch_pixels_) - remainder * slopes_[j];
    }
  }

  // Writes a block's `dz` (pixels, filters), unless there is a `passthrough`.
  void apply(const Block& block, float* dz) const {
    assert((dz != nullptr || passthrough() != nullptr) && (!normalises() || !slopes_.empty()));
    if (epilogue_.pool && !z_ && !derivative_) return apply_pooled(block, dz);
    PassArrays arrays = at_activation(block, dz);
    arrays.dst = passthrough() != nullptr ? nullptr : dz;
    if (normalises()) arrays.d_residual = nullptr;
    pass(block, arrays, !normalises());
  }

 private:
  struct PassArrays {
    Index pixels;
    // All five are (pixels, filters). Only `grad` is never null.
    const float *grad, *saved, *residual;
    float *d_residual, *dst;
  };

  // What the forward pass left for the activation's gradient, or null.
  const float* saved() const { return z_ ? z_ : derivative_ ? derivative_ : y_; }

  // The pass that starts from the gradient of the activation's output. It undoes a pool first.
  PassArrays at_activation(const Block& block, float* unpooled) const {
    const float* grad = epilogue_.after_pool(dy_, block);
    if (epilogue_.pool) {
      epilogue_.pool->backward(grad, epilogue_.after_pool(argmax_, block), block.images.count,
                               block.columns, unpooled);
    }
    const bool adds_residual = z_ != nullptr && epilogue_.activation != Activation::kNone;
    return {block.images.count * epilogue_.pixels,
            epilogue_.pool ? unpooled : grad,
            epilogue_.before_pool(saved(), block),
            adds_residual ? epilogue_.before_pool(epilogue_.residual, block) : nullptr,
            epilogue_.before_pool(d_residual_, block),
            nullptr};
  }

  // With only the pooled `y` at hand, the activation is undone at that size.
  void apply_pooled(const Block& block, float* dz) const {
    const Index pixels = block.images.count * epilogue_.y_plane.outputs();
    const Index filters = epilogue_.filters;
    const Scratch pooled(pixels * filters);
    pass(block,
         {pixels, epilogue_.after_pool(dy_, block), epilogue_.after_pool(y_, block), nullptr,
          nullptr, pooled.data()},
         true);
    for (float* dst : {dz, epilogue_.before_pool(d_residual_, block)}) {
      if (dst == nullptr) continue;
      epilogue_.pool->backward(pooled.data(), epilogue_.after_pool(argmax_, block),
                               block.images.count, block.columns, dst);
    }
  }

  // It either accumulates the parameters' gradients, or subtracts what `reduce` made of them.
  void pass(const Block& block, const PassArrays arrays, bool accumulates) const {
    parts_.each(block.chunk, arrays.pixels, [&](Index part, Range pixels) {
      pass_over_part(part, pixels, block.columns, arrays, accumulates);
    });
  }

  void pass_over_part(Index part, Range pixels, Range columns, const PassArrays arrays,
                      bool accumulates) const {
    float* shift_sums = accumulates ? shift_sums_.zeroed(part, columns) : nullptr;
    float* scale_sums = accumulates ? scale_sums_.zeroed(part, columns) : nullptr;
    const auto through = [&, stride = epilogue_.filters](auto act) {
      each_pixel_tile(pixels, columns, [&](Range tile, Index j, auto lanes) {
        const Affine affine = z_ != nullptr ? epilogue_.affine(j, lanes) : Affine{{}, splat(1), {}};
        const Vector offset = accumulates ? Vector{} : load(offsets_.data() + j, lanes);
        const Vector slope = accumulates ? Vector{} : load(slopes_.data() + j, lanes);
        Vector sum{}, product{};
        for (Index at = tile.start * stride + j; at < tile.end() * stride; at += stride) {
          const Vector centred = load_or(0, arrays.saved, at, lanes) - affine.centre;
          const Vector input =
              centred * affine.gain + affine.shift + load_or(0, arrays.residual, at, lanes);
          const Vector grad = act.backward(input, load(arrays.grad + at, lanes));
          sum += grad;
          product += grad * centred;
          if (arrays.d_residual != nullptr) store(arrays.d_residual + at, grad, lanes);
          if (arrays.dst == nullptr) continue;
          store(arrays.dst + at,
                (accumulates ? grad : grad - offset - centred * slope) * affine.gain, lanes);
        }
        if (!accumulates) return;
        add_to(shift_sums + j, sum, lanes);
        add_to(scale_sums + j, product, lanes);
      });
    };
    derivative_ ? through(SavedDerivative{}) : with_activation(epilogue_.activation, through);
  }

  Epilogue epilogue_;
  Index batch_pixels_;
  PixelParts parts_;
  ChannelSums shift_sums_, scale_sums_;
  const float* dy_;  // (images, pooled pixels, filters), as are `y_` and `argmax_`.
  const float *z_ = nullptr, *derivative_ = nullptr, *y_ = nullptr;  // At most one is given.
  const float* mean_remainder_ = nullptr;                            // (filters)
  const std::uint8_t* argmax_ = nullptr;
  float *d_residual_, *d_scale_, *d_shift_;  // As `z`, (filters) and (filters), or null.
  std::vector<float> offsets_, slopes_;  // (filters): dz = gain * (g - offset - centred * slope)
};

}  // namespace axonal::INSTRUCTION_SET
