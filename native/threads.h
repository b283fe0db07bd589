// Sharing tasks among the threads of XLA's pool.
#pragma once

#include <functional>

#include "call.h"

namespace axonal {

// No result may depend on which thread runs a task, or on `count_for()`. So a sum over several
// tasks has parts that the shapes alone decide, which are added in order.
class Threads {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Threads(Index pool_size, Schedule schedule);
  ~Threads();
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;

  // The number of threads worth waking for `work` multiply-adds, or work of like cost.
  Index count_for(Index work) const;

  // Runs `task(0)` to `task(count - 1)`. Each thread starts on its own range of them, so from one
  // routine to the next a core meets the same rows.
  void run(Index count, Index work, const std::function<void(Index)>& task) const;

 private:
  Index pool_size_;
  Schedule schedule_;
};

}  // namespace axonal
