// The way back through an epilogue: from the gradient of `y` to that of `z`.
#pragma once

#include "epilogue.h"

namespace axonal::INSTRUCTION_SET {

// With batch norm, every block is first `measure`d, and then `settle` is called. If `g` is the
// gradient of the normalised `u`, that of `z` is `gain * (g - mean(g) - u * mean(g * u))`.
//
// That gradient sums to 0 over the batch. The kernel's gradient multiplies any excess by the
// input's mean, so `u` must be centred more exactly than a float32 mean allows.
class EpilogueGradient {
 public:
  EpilogueGradient(const Call& call, const Geometry& g, PixelParts parts)
      : epilogue_(call, g),
        count_(g.images * g.plane.outputs()),
        parts_(parts),
        plain_(parts.count(), g.filters),
        scaled_(parts.count(), g.filters) {
    const Shape before{g.images, g.plane.y.outputs, g.plane.x.outputs, g.filters};
    const Shape after{g.images, epilogue_.last.y.outputs, epilogue_.last.x.outputs, g.filters};
    by_y_ = call.input("by_y", after);
    if (epilogue_.normalises || epilogue_.scale || !output_suffices(epilogue_.activation)) {
      z_ = call.input("z", before);
    } else if (epilogue_.activation != Activation::kNone) {
      y_ = call.input("y", after);
    }
    if (epilogue_.pool) choices_ = call.input<std::uint8_t>("choices", after);
    if (epilogue_.normalises) {
      mean_remainder_ = call.input("mean_remainder", {g.filters});
      epilogue_.normalise_by(call.input("mean", {g.filters}), mean_remainder_,
                             call.input("variance", {g.filters}));
    }
    by_residual_ = call.optional_output("by_residual", before);
    by_scale_ = call.optional_output("by_scale", {g.filters});
    by_shift_ = call.optional_output("by_shift", {g.filters});
  }

  bool normalises() const { return epilogue_.normalises; }

  // The gradient of `z`, if that is the gradient of `y`, and otherwise null.
  const float* unchanged() const { return z_ || y_ || epilogue_.pool ? nullptr : by_y_; }

  // The arrays of the shape of `z` that `apply` reads, or nulls.
  std::array<const float*, 3> reads() const {
    if (epilogue_.pool) return {z_, nullptr, nullptr};
    return {by_y_, z_ != nullptr ? z_ : y_, z_ != nullptr ? epilogue_.residual : nullptr};
  }

  void measure(const Block& block) const {
    const Scratch spread(epilogue_.pool ? block.images.count * epilogue_.pixels * epilogue_.filters
                                        : 0);
    pass(block, at_activation(block, spread.data()), true);
  }

  // Adds up the parameters' gradients.
  void settle() {
    const Index filters = epilogue_.filters;
    offsets_.resize(filters);
    slopes_.resize(filters);
    plain_.total(offsets_.data());
    scaled_.total(slopes_.data());
    for (Index j = 0; j < filters; ++j) {
      const float inverse = normalises() ? epilogue_.inverse_deviations[j] : 1;
      // `pass` centres `z` on the rounded mean, so the remainder is taken out here.
      const float remainder = normalises() ? mean_remainder_[j] : 0;
      const float by_shift = offsets_[j];
      const float by_scale = (slopes_[j] - remainder * by_shift) * inverse;
      if (by_shift_ != nullptr) by_shift_[j] = by_shift;
      if (by_scale_ != nullptr) by_scale_[j] = by_scale;
      slopes_[j] = by_scale / static_cast<float>(count_) * inverse;
      offsets_[j] = by_shift / static_cast<float>(count_) - remainder * slopes_[j];
    }
  }

  // Writes a block's gradient of `z`, unless it is `unchanged`.
  void apply(const Block& block, float* by_z) const {
    if (epilogue_.pool && z_ == nullptr) return apply_before_spreading(block, by_z);
    Pass step = at_activation(block, by_z);
    step.to = unchanged() != nullptr ? nullptr : by_z;
    if (normalises()) step.by_residual = nullptr;
    pass(block, step, !normalises());
  }

 private:
  struct Pass {
    Index pixels;
    const float *grad, *z, *residual;
    float *by_residual, *to;
  };

  // The pass that starts from the gradient of the activation's output. A pool spreads it first.
  Pass at_activation(const Block& block, float* spread) const {
    const float* grad = epilogue_.after_pool(by_y_, block);
    if (epilogue_.pool) {
      epilogue_.pool->backward(grad, epilogue_.after_pool(choices_, block), block.images.count,
                               block.columns, spread);
    }
    const bool adds = z_ != nullptr && epilogue_.activation != Activation::kNone;
    return {block.images.count * epilogue_.pixels,
            epilogue_.pool ? spread : grad,
            epilogue_.before_pool(z_ != nullptr ? z_ : y_, block),
            adds ? epilogue_.before_pool(epilogue_.residual, block) : nullptr,
            epilogue_.before_pool(by_residual_, block),
            nullptr};
  }

  // With only the pooled `y` at hand, the activation is undone at that size.
  void apply_before_spreading(const Block& block, float* by_z) const {
    const Index pixels = block.images.count * epilogue_.last.outputs(), filters = epilogue_.filters;
    const Scratch pooled(pixels * filters);
    pass(block,
         {pixels, epilogue_.after_pool(by_y_, block), epilogue_.after_pool(y_, block), nullptr,
          nullptr, pooled.data()},
         true);
    for (float* to : {by_z, epilogue_.before_pool(by_residual_, block)}) {
      if (to == nullptr) continue;
      epilogue_.pool->backward(pooled.data(), epilogue_.after_pool(choices_, block),
                               block.images.count, block.columns, to);
    }
  }

  // Either `sums`, or subtracts what `settle` made of the sums.
  void pass(const Block& block, const Pass step, bool sums) const {
    parts_.each(block.number, step.pixels, [&](Index part, Range pixels) {
      pass_over_part(part, pixels, block.columns, step, sums);
    });
  }

  void pass_over_part(Index part, Range pixels, Range columns, const Pass step, bool sums) const {
    float* plain = sums ? plain_.begin(part, columns) : nullptr;
    float* scaled = sums ? scaled_.begin(part, columns) : nullptr;
    with_activation(epilogue_.activation, [&, stride = epilogue_.filters](auto function) {
      each_patch(pixels, columns, [&](Range some, Index j, auto lanes) {
        const Affine affine = z_ != nullptr ? epilogue_.affine(j, lanes) : Affine{{}, splat(1), {}};
        const Vector offset = sums ? Vector{} : load(offsets_.data() + j, lanes);
        const Vector slope = sums ? Vector{} : load(slopes_.data() + j, lanes);
        Vector sum{}, product{};
        for (Index at = some.start * stride + j; at < some.end() * stride; at += stride) {
          const Vector centred = load_or(0, step.z, at, lanes) - affine.centre;
          const Vector input =
              centred * affine.gain + affine.shift + load_or(0, step.residual, at, lanes);
          const Vector grad = function.backward(input, load(step.grad + at, lanes));
          sum += grad;
          product += grad * centred;
          if (step.by_residual != nullptr) store(step.by_residual + at, grad, lanes);
          if (step.to == nullptr) continue;
          store(step.to + at, (sums ? grad : grad - offset - centred * slope) * affine.gain, lanes);
        }
        if (!sums) return;
        add_to(plain + j, sum, lanes);
        add_to(scaled + j, product, lanes);
      });
    });
  }

  Epilogue epilogue_;
  Index count_;
  PixelParts parts_;
  ChannelSums plain_, scaled_;
  const float *by_y_, *z_ = nullptr, *y_ = nullptr;
  const float* mean_remainder_ = nullptr;
  const std::uint8_t* choices_ = nullptr;
  float *by_residual_, *by_scale_, *by_shift_;
  std::vector<float> offsets_, slopes_;
};

}  // namespace axonal::INSTRUCTION_SET
