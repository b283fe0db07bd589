// The boundary with XLA: one handler, which runs a routine by name and lets no exception through.
#include <atomic>
#include <exception>

#include "instruction_sets.h"
#include "xla/ffi/api/ffi.h"

namespace axonal {
namespace {

namespace ffi = xla::ffi;

// An attribute gives each array's position, among the operands and then the results.
class XlaCall final : public Call {
 public:
  XlaCall(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
      : operands_(operands), results_(results), attributes_(attributes) {}

  bool has(std::string_view name) const override { return attributes_.contains(name); }

  Index option(std::string_view name, Index low, Index high) const override {
    const auto value = attribute<Index>(name);
    if (value < low || value > high) fail(name, "is out of range");
    return value;
  }

  Indices options(std::string_view name, std::size_t count) const override {
    const auto values = attribute<ffi::Span<const std::int32_t>>(name);
    if (values.size() != count) fail(name, "has the wrong length");
    if (*std::min_element(values.begin(), values.end()) < 0) fail(name, "is out of range");
    return {values.begin(), values.end()};
  }

  float float_option(std::string_view name) const override { return attribute<float>(name); }

  DType dtype(std::string_view name) const override {
    constexpr std::array kTypes{ffi::F32, ffi::U8, ffi::S32, ffi::S8, ffi::BF16};
    const auto* found = std::find(kTypes.begin(), kTypes.end(), buffer(name).element_type());
    if (found == kTypes.end()) fail(name, kWrongDType);
    return static_cast<DType>(found - kTypes.begin());
  }

  Index dim(std::string_view name, Index axis) const override {
    const auto sizes = buffer(name).dimensions();
    const auto rank = static_cast<Index>(sizes.size());
    if (axis < 0) axis += rank;
    if (axis < 0 || axis >= rank || sizes[axis] < 1) fail(name, kWrongShape);
    return sizes[axis];
  }

  Index rows(std::string_view name) const override {
    const Index rows = static_cast<Index>(buffer(name).element_count()) / dim(name, -1);
    if (rows < 1) fail(name, kWrongShape);
    return rows;
  }

  template <typename T>
  T attribute(std::string_view name) const {
    const auto value = attributes_.get<T>(name);
    if (!value.has_value()) fail(name, "is missing");
    return *value;
  }

 private:
  static constexpr const char* kWrongShape = "has the wrong shape";
  static constexpr const char* kWrongDType = "has the wrong dtype";

  [[noreturn]] static void fail(std::string_view name, const char* problem) {
    throw std::invalid_argument(std::string(name) + " " + problem);
  }

  std::size_t position(std::string_view name) const {
    return option(name, 0, static_cast<Index>(operands_.size() + results_.size()) - 1);
  }

  ffi::AnyBuffer buffer(std::string_view name) const {
    const std::size_t at = position(name);
    if (at < operands_.size()) return operands_.get<ffi::AnyBuffer>(at).value();
    return *results_.get<ffi::AnyBuffer>(at - operands_.size()).value();
  }

  void* array(std::string_view name, DType type, Shape shape, bool is_output) const override {
    const ffi::AnyBuffer given = buffer(name);
    const auto sizes = given.dimensions();
    if (dtype(name) != type) fail(name, kWrongDType);
    std::size_t count = 1;
    for (const Index size : shape) {
      if (__builtin_mul_overflow(count, size, &count)) fail(name, kWrongShape);
    }
    if (given.element_count() != count || sizes.size() == 0) fail(name, kWrongShape);
    if (shape.size() > 1 && sizes.back() != *(shape.end() - 1)) fail(name, kWrongShape);
    if (is_output) {
      if (position(name) < operands_.size()) fail(name, "must be a result");
      prefer_huge_pages(given.untyped_data(), given.size_bytes());
    }
    return given.untyped_data();
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
};

std::atomic<Dispatch*> active_dispatch{portable::dispatch};

ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) noexcept {
  try {
    const XlaCall call(operands, results, attributes);
    const Threads threads(pool.num_threads(), [&](auto task) { pool.Schedule(std::move(task)); });
    active_dispatch.load()(call.attribute<std::string_view>("routine"), call, threads);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "Out of memory in a native kernel."};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("in a native kernel, ") + error.what());
  }
}

// The routines for an instruction set, or null if this processor lacks it.
Dispatch* routines_for(std::string_view name) {
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (name == "avx512" && has_avx2 && has_avx512) return avx512::dispatch;
  if (name == "avx2" && has_avx2) return avx2::dispatch;
#endif
  return name == "portable" ? portable::dispatch : nullptr;
}

}  // namespace
}  // namespace axonal

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    axonal_handler, axonal::handle,
    xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

// Uses an instruction set from now on, if this processor has it.
extern "C" bool axonal_choose(const char* instruction_set) {
  axonal::Dispatch* routines = axonal::routines_for(instruction_set);
  if (routines != nullptr) axonal::active_dispatch = routines;
  return routines != nullptr;
}

#pragma GCC visibility pop
