// Working memory that costs few page faults.
#pragma once

#include <cstddef>

#include "call.h"

namespace axonal {

// Uninitialised floats, aligned for any vector. A thread keeps some blocks for later calls.
class Scratch {
 public:
  explicit Scratch(Index count);
  ~Scratch();
  Scratch(Scratch&& other) noexcept;
  Scratch& operator=(Scratch&&) = delete;

  float* data() const { return data_; }

 private:
  float* data_ = nullptr;
  std::size_t bytes_ = 0;
};

// XLA gets a large program's memory afresh from the system in each call. With huge pages, filling
// it takes one fault for every 2 MiB, not 512.
void prefer_huge_pages(void* data, std::size_t bytes);

}  // namespace axonal
