// Fetching what a task will need next into the cache, while its GEMMs keep the core busy.
#pragma once

#include "../vectors.h"

namespace axonal::INSTRUCTION_SET {

class Prefetcher {
 public:
  // `count` floats, or nothing if `start` is null.
  struct Span {
    const float* start;
    Index count;
  };

  // If it were inlined, GCC would look the thread up again in each turn of the caller's loop.
  [[gnu::noinline]] static Prefetcher& for_this_thread() {
    static thread_local Prefetcher prefetcher;
    return prefetcher;
  }

  // Queues ranges to prefetch during the next GEMM, in place of any earlier ones. A range is
  // skipped if it would not fit in the cache beside the present work.
  void schedule(std::initializer_list<Span> spans) {
    Index room = kMaxFloats;
    next_ = end_ = 0;
    for (const Span& span : spans) {
      if (span.start == nullptr || span.count > room || end_ == spans_.size()) continue;
      room -= span.count;
      spans_[end_++] = span;
    }
  }

  // The next floats to fetch, or `fallback` if all are fetched. They are never read.
  const float* take(Index count, const float* fallback) {
    if (next_ == end_) return fallback;
    Span& span = spans_[next_];
    const float* start = span.start;
    span.count > count ? void(span = {start + count, span.count - count}) : void(++next_);
    return start;
  }

 private:
  static constexpr Index kMaxFloats = 80 << 10;

  std::array<Span, 6> spans_{};
  std::size_t next_ = 0, end_ = 0;
};

}  // namespace axonal::INSTRUCTION_SET
