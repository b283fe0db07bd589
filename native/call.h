// One call of a routine: its arrays, each checked as it is taken, and its options.
#pragma once

#include <cassert>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace axonal {

using Index = std::int64_t;
using Indices = std::vector<Index>;
using Shape = std::initializer_list<Index>;

// The upper half of a float32.
struct BFloat16 {
  std::uint16_t bits;
};

enum class DType { kFloat, kByte, kInteger, kInt8, kBFloat16 };

template <typename T>
inline constexpr DType kTypeOf = DType::kFloat;
template <>
inline constexpr DType kTypeOf<std::uint8_t> = DType::kByte;
template <>
inline constexpr DType kTypeOf<std::int32_t> = DType::kInteger;
template <>
inline constexpr DType kTypeOf<std::int8_t> = DType::kInt8;
template <>
inline constexpr DType kTypeOf<BFloat16> = DType::kBFloat16;

// For what Python passes. What one kernel owes another is an `assert`, which a release leaves out.
inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Everything is taken by name. What is missing or malformed throws, and the handler reports it.
// An array fits a shape if it has as many values and the same last axis: XLA may copy an array
// that is reshaped on the way in.
class Call {
 public:
  virtual ~Call() = default;

  virtual bool has(std::string_view name) const = 0;
  // A whole number from `low` to `high`.
  virtual Index option(std::string_view name, Index low, Index high) const = 0;
  // `count` whole numbers, none negative or large enough to overflow a product of two.
  virtual Indices options(std::string_view name, std::size_t count) const = 0;
  virtual float float_option(std::string_view name) const = 0;
  virtual DType dtype(std::string_view name) const = 0;
  // The size of an array on one axis, which is at least 1. The last axis is also -1.
  virtual Index dim(std::string_view name, Index axis) const = 0;
  // The product of an array's sizes on all axes but the last.
  virtual Index rows(std::string_view name) const = 0;

  bool flag(std::string_view name) const { return option(name, 0, 1) == 1; }

  template <typename T = float>
  const T* input(std::string_view name, Shape shape) const {
    return static_cast<const T*>(array(name, kTypeOf<T>, shape, false));
  }
  template <typename T = float>
  T* output(std::string_view name, Shape shape) const {
    return static_cast<T*>(array(name, kTypeOf<T>, shape, true));
  }
  template <typename T = float>
  const T* optional_input(std::string_view name, Shape shape) const {
    return has(name) ? input<T>(name, shape) : nullptr;
  }
  template <typename T = float>
  T* optional_output(std::string_view name, Shape shape) const {
    return has(name) ? output<T>(name, shape) : nullptr;
  }

 private:
  virtual void* array(std::string_view name, DType type, Shape shape, bool is_output) const = 0;
};

}  // namespace axonal
