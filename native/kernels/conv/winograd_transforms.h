// The transforms of Winograd's F(2 x 2, 3 x 3) (Lavin and Gray 2015), for one vector of channels.
// Each applies a small matrix down the columns of a square, and then along its rows.
#pragma once

#include "../gemm/gemm.h"

namespace axonal::INSTRUCTION_SET {

template <std::size_t Count>
struct Vectors {
  Vector at[Count];

  Vector operator[](std::size_t i) const { return at[i]; }
};

template <std::size_t From, std::size_t To, typename Read, typename Transform, typename Store>
[[gnu::always_inline]] inline void transform_2d(Read read, Transform transform, Store put) {
  Vectors<From> rows[To];
#pragma GCC unroll 4
  for (std::size_t x = 0; x < From; ++x) {
    Vectors<From> column;
#pragma GCC unroll 4
    for (std::size_t y = 0; y < From; ++y) column.at[y] = read(y, x);
    const Vectors<To> result = transform(column);
#pragma GCC unroll 4
    for (std::size_t y = 0; y < To; ++y) rows[y].at[x] = result[y];
  }
#pragma GCC unroll 4
  for (std::size_t y = 0; y < To; ++y) {
    const Vectors<To> result = transform(rows[y]);
#pragma GCC unroll 4
    for (std::size_t x = 0; x < To; ++x) put(y, x, result[x]);
  }
}

// V = B.T d B. Here and below, the 16 values of a transformed tile are `stride` floats apart.
template <typename Lanes>
void transform_input(const float* tile, Index row_stride, Index pixel_stride, float* dst,
                     Index stride, Lanes lanes) {
  transform_2d<4, 4>(
      [=](Index y, Index x) { return load(tile + y * row_stride + x * pixel_stride, lanes); },
      [](const auto& d) {
        return Vectors<4>{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
      },
      [=](Index y, Index x, Vector v) { store(dst + (4 * y + x) * stride, v, lanes); });
}

// U = G g G.T, in place.
inline void transform_kernel(float* const (&matrices)[16], Index at) {
  transform_2d<3, 4>(
      [&](Index y, Index x) { return load(matrices[3 * y + x] + at); },
      [](const auto& g) {
        return Vectors<4>{g[0], (g[0] + g[2] + g[1]) * 0.5F, (g[0] + g[2] - g[1]) * 0.5F, g[2]};
      },
      [&](Index y, Index x, Vector v) { store(matrices[4 * y + x] + at, v); });
}

// Y = A.T M A.
template <typename Lanes>
void transform_output(const float* products, Index stride, float* dst, std::array<Index, 4> corners,
                      Lanes lanes) {
  transform_2d<4, 2>([=](Index y, Index x) { return load(products + (4 * y + x) * stride, lanes); },
                     [](const auto& m) {
                       return Vectors<2>{m[0] + m[1] + m[2], m[1] - m[2] - m[3]};
                     },
                     [=](Index y, Index x, Vector v) {
                       if (corners[2 * y + x] >= 0) store(dst + corners[2 * y + x], v, lanes);
                     });
}

template <typename Lanes>
void transform_output_gradient(const float* src, std::array<Index, 4> corners, Lanes lanes,
                               float* dst, Index stride) {
  transform_2d<2, 4>(
      [=](Index y, Index x) {
        return corners[2 * y + x] >= 0 ? load(src + corners[2 * y + x], lanes) : Vector{};
      },
      [](const auto& g) {
        return Vectors<4>{g[0], g[0] + g[1], g[0] - g[1], -g[1]};
      },
      [=](Index y, Index x, Vector v) { store(dst + (4 * y + x) * stride, v); });
}

template <typename Lanes>
void transform_kernel_gradient(const float* products, Index stride, float* dst, Index tap_stride,
                               Lanes lanes, Write write) {
  transform_2d<4, 3>([=](Index y, Index x) { return load(products + (4 * y + x) * stride, lanes); },
                     [](const auto& u) {
                       const Vector middle = (u[1] + u[2]) * 0.5F;
                       return Vectors<3>{u[0] + middle, (u[1] - u[2]) * 0.5F, middle + u[3]};
                     },
                     [=](Index y, Index x, Vector v) {
                       float* weight = dst + (3 * y + x) * tap_stride;
                       write == Write::kAdd ? add_to(weight, v, lanes) : store(weight, v, lanes);
                     });
}

}  // namespace axonal::INSTRUCTION_SET
