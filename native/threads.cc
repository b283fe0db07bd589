#include "threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

namespace axonal {
namespace {

// Below this many multiply-adds each, waking another thread costs more than it saves.
constexpr Index kWorkPerThread = Index{1} << 21;

// The routines that are running now. Each keeps a core busy, so the others call no helper for it.
std::atomic<Index> callers{0};

// The caller works too, and waits only for tasks that have begun, so a busy pool cannot cause a
// deadlock. A helper that comes late finds nothing left, and never touches `task_`.
class Job {
 public:
  Job(Index count, Index threads, const std::function<void(Index)>& task)
      : task_(task), runs_(threads), left_(count) {
    for (Index i = 0; i < threads; ++i) {
      runs_[i].next = count * i / threads;
      runs_[i].end = count * (i + 1) / threads;
    }
  }

  void work(std::size_t own) noexcept {
    for (std::size_t i = 0; i < runs_.size(); ++i) {
      Run& run = runs_[(own + i) % runs_.size()];
      for (Index number = run.next++; number < run.end; number = run.next++) {
        try {
          task_(number);
        } catch (...) {
          std::call_once(failed_, [&] { error_ = std::current_exception(); });
        }
        --left_;
      }
    }
  }

  void wait() const {
    while (left_ > 0) std::this_thread::yield();
    if (error_) std::rethrow_exception(error_);
  }

 private:
  struct alignas(64) Run {
    std::atomic<Index> next;
    Index end;
  };

  const std::function<void(Index)>& task_;
  std::vector<Run> runs_;
  std::atomic<Index> left_;
  std::once_flag failed_;
  std::exception_ptr error_;
};

}  // namespace

Threads::Threads(Index pool_size, Schedule schedule)
    : pool_size_(pool_size), schedule_(std::move(schedule)) {
  ++callers;
}

Threads::~Threads() { --callers; }

Index Threads::size(Index work) const {
  return std::max<Index>(1, std::min(pool_size_ + 1 - callers, work / kWorkPerThread));
}

void Threads::run(Index count, Index work, const std::function<void(Index)>& task) const {
  const Index threads = std::min(count, size(work));
  if (threads <= 1) {
    for (Index number = 0; number < count; ++number) task(number);
    return;
  }
  const auto job = std::make_shared<Job>(count, threads, task);
  for (Index own = 1; own < threads; ++own) schedule_([job, own] { job->work(own); });
  job->work(0);
  job->wait();
}

}  // namespace axonal
