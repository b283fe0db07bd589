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
      : task_(task), queues_(threads), unfinished_(count) {
    for (Index i = 0; i < threads; ++i) {
      queues_[i].next = count * i / threads;
      queues_[i].end = count * (i + 1) / threads;
    }
  }

  void work(std::size_t worker) noexcept {
    for (std::size_t i = 0; i < queues_.size(); ++i) {
      Queue& queue = queues_[(worker + i) % queues_.size()];
      for (Index index = queue.next++; index < queue.end; index = queue.next++) {
        try {
          task_(index);
        } catch (...) {
          std::call_once(failed_, [&] { error_ = std::current_exception(); });
        }
        --unfinished_;
      }
    }
  }

  void wait() const {
    while (unfinished_ > 0) std::this_thread::yield();
    if (error_) std::rethrow_exception(error_);
  }

 private:
  struct alignas(64) Queue {
    std::atomic<Index> next;
    Index end;
  };

  const std::function<void(Index)>& task_;
  std::vector<Queue> queues_;
  std::atomic<Index> unfinished_;
  std::once_flag failed_;
  std::exception_ptr error_;
};

}  // namespace

Threads::Threads(Index pool_size, Schedule schedule)
    : pool_size_(pool_size), schedule_(std::move(schedule)) {
  ++callers;
}

Threads::~Threads() { --callers; }

Index Threads::count_for(Index work) const {
  return std::max<Index>(1, std::min(pool_size_ + 1 - callers, work / kWorkPerThread));
}

void Threads::run(Index count, Index work, const std::function<void(Index)>& task) const {
  const Index threads = std::min(count, count_for(work));
  if (threads <= 1) {
    for (Index index = 0; index < count; ++index) task(index);
    return;
  }
  const auto job = std::make_shared<Job>(count, threads, task);
  for (Index worker = 1; worker < threads; ++worker)
    schedule_([job, worker] { job->work(worker); });
  job->work(0);
  job->wait();
}

}  // namespace axonal
