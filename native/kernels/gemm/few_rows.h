// The product of a few rows with a large matrix, whose time is that of reading the matrix once.
// So it is read where it lies, and each task's part of it is contiguous.
#pragma once

#include "../ranges.h"
#include "../vectors.h"

namespace axonal::INSTRUCTION_SET {

// A weight that comes from memory costs about as much as so many multiply-adds.
constexpr Index kReadWork = 32;

// Calls `body(first, count)` for the lines of a matrix a few at a time, with `count` as a constant.
template <typename Body>
void each_band(Range lines, Body body) {
  Index first = lines.start;
  for (; first + 4 <= lines.end(); first += 4) body(first, std::integral_constant<int, 4>{});
  for (; first < lines.end(); ++first) body(first, std::integral_constant<int, 1>{});
}

// `x @ kernel`. Each part of the depth has sums of its own.
inline void few_rows(const Call& call, const Threads& threads) {
  const Index rows = call.rows("x"), depth = call.size("x", -1), width = call.size("kernel", -1);
  const float* x = call.input("x", {rows, depth});
  const float* kernel = call.input("kernel", {depth, width});
  float* y = call.output("y", {rows, width});
  const Split parts(depth, power_of_two(std::min<Index>(16, depth / 64)), 4);
  const Index values = rows * width, stride = round_up(values, kLine);
  const Scratch sums(parts.count() * stride);
  threads.run(parts.count(), kReadWork * depth * width, [&](Index part) {
    float* own = sums.data() + part * stride;
    clear(own, values);
    each_band(parts[part], [&](Index first, auto count) {
      const float* band = kernel + first * width;
      for (Index row = 0; row < rows; ++row) {
        float factors[count()];
        for (int k = 0; k < count; ++k) factors[k] = x[row * depth + first + k];
        each_vector(0, width, [&](Index j, auto lanes) {
          __builtin_prefetch(band + count * (width + j));
          __builtin_prefetch(band + count * (width + j) + kLine);
          Vector sum = load(own + row * width + j, lanes);
          for (int k = 0; k < count; ++k) sum += factors[k] * load(band + k * width + j, lanes);
          store(own + row * width + j, sum, lanes);
        });
      }
    });
  });
  each_vector(0, values, [&](Index at, auto lanes) {
    Vector sum{};
    for (Index part = 0; part < parts.count(); ++part) {
      sum += load(sums.data() + part * stride + at, lanes);
    }
    store(y + at, sum, lanes);
  });
}

// `x @ kernel.T`.
inline void few_rows_transposed(const Call& call, const Threads& threads) {
  const Index rows = call.rows("x"), depth = call.size("x", -1), width = call.rows("kernel");
  const float* x = call.input("x", {rows, depth});
  const float* kernel = call.input("kernel", {width, depth});
  float* y = call.output("y", {rows, width});
  const Split parts(width, 64, kLine);
  threads.run(parts.count(), kReadWork * depth * width, [&](Index part) {
    each_band(parts[part], [&](Index first, auto count) {
      const float* band = kernel + first * depth;
      for (Index row = 0; row < rows; ++row) {
        Vector sums[count()] = {};
        each_vector(0, depth, [&](Index k, auto lanes) {
          __builtin_prefetch(band + count * (depth + k));
          __builtin_prefetch(band + count * (depth + k) + kLine);
          const Vector own = load(x + row * depth + k, lanes);
          for (int j = 0; j < count; ++j) sums[j] += own * load(band + j * depth + k, lanes);
        });
        for (int j = 0; j < count; ++j) y[row * width + first + j] = total(sums[j])[0];
      }
    });
  });
}

}  // namespace axonal::INSTRUCTION_SET
