// The transforms of Winograd's F(2 x 2, 3 x 3), for one vector of channels.
//
// Each applies a small matrix down the columns of a square, and then along its rows.
#pragma once

#include "../gemm/product.h"

namespace axonal::INSTRUCTION_SET {

template <std::size_t Count>
struct Line {
  Vector at[Count];

  Vector operator[](std::size_t i) const { return at[i]; }
};

template <std::size_t From, std::size_t To, typename Read, typename Step, typename Keep>
[[gnu::always_inline]] inline void on_both_axes(Read read, Step step, Keep keep) {
  Line<From> rows[To];
#pragma GCC unroll 4
  for (std::size_t x = 0; x < From; ++x) {
    Line<From> column;
#pragma GCC unroll 4
    for (std::size_t y = 0; y < From; ++y) column.at[y] = read(y, x);
    const Line<To> done = step(column);
#pragma GCC unroll 4
    for (std::size_t y = 0; y < To; ++y) rows[y].at[x] = done[y];
  }
#pragma GCC unroll 4
  for (std::size_t y = 0; y < To; ++y) {
    const Line<To> done = step(rows[y]);
#pragma GCC unroll 4
    for (std::size_t x = 0; x < To; ++x) keep(y, x, done[x]);
  }
}

// The 16 values of a transformed tile lie `apart` floats from each other.
template <typename Lanes>
void transform_input(const float* tile, Index line, Index pixel, float* to, Index apart,
                     Lanes lanes) {
  on_both_axes<4, 4>(
      [=](Index y, Index x) { return load(tile + y * line + x * pixel, lanes); },
      [](const auto& d) {
        return Line<4>{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
      },
      [=](Index y, Index x, Vector v) { store(to + (4 * y + x) * apart, v, lanes); });
}

inline void transform_kernel(float* const (&places)[16], Index at) {
  on_both_axes<3, 4>(
      [&](Index y, Index x) { return load(places[3 * y + x] + at); },
      [](const auto& g) {
        return Line<4>{g[0], (g[0] + g[2] + g[1]) * 0.5F, (g[0] + g[2] - g[1]) * 0.5F, g[2]};
      },
      [&](Index y, Index x, Vector v) { store(places[4 * y + x] + at, v); });
}

template <typename Lanes>
void transform_output(const float* products, Index apart, float* to, std::array<Index, 4> corners,
                      Lanes lanes) {
  on_both_axes<4, 2>([=](Index y, Index x) { return load(products + (4 * y + x) * apart, lanes); },
                     [](const auto& m) {
                       return Line<2>{m[0] + m[1] + m[2], m[1] - m[2] - m[3]};
                     },
                     [=](Index y, Index x, Vector v) {
                       if (corners[2 * y + x] >= 0) store(to + corners[2 * y + x], v, lanes);
                     });
}

template <typename Lanes>
void transform_output_gradient(const float* from, std::array<Index, 4> corners, Lanes lanes,
                               float* to, Index apart) {
  on_both_axes<2, 4>(
      [=](Index y, Index x) {
        return corners[2 * y + x] >= 0 ? load(from + corners[2 * y + x], lanes) : Vector{};
      },
      [](const auto& g) {
        return Line<4>{g[0], g[0] + g[1], g[0] - g[1], -g[1]};
      },
      [=](Index y, Index x, Vector v) { store(to + (4 * y + x) * apart, v); });
}

template <typename Lanes>
void transform_kernel_gradient(const float* products, Index apart, float* to, Index tap,
                               Lanes lanes, Write write) {
  on_both_axes<4, 3>([=](Index y, Index x) { return load(products + (4 * y + x) * apart, lanes); },
                     [](const auto& u) {
                       const Vector middle = (u[1] + u[2]) * 0.5F;
                       return Line<3>{u[0] + middle, (u[1] - u[2]) * 0.5F, middle + u[3]};
                     },
                     [=](Index y, Index x, Vector v) {
                       float* place = to + (3 * y + x) * tap;
                       write == Write::kAdd ? add_to(place, v, lanes) : store(place, v, lanes);
                     });
}

}  // namespace axonal::INSTRUCTION_SET
