#include "memory.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>
#include <utility>
#include <vector>

namespace axonal {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr std::size_t kHugePage = std::size_t{2} << 20;

#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t kMaxKeptBytes = 0;  // A larger block would hide an overrun.
#else
constexpr std::size_t kMaxKeptBytes = std::size_t{48} << 20;
#endif

// The blocks that a thread is not using. The last to come back is the likeliest to be in cache.
class FreeList {
 public:
  struct Block {
    float* data;
    std::size_t bytes;
  };

  FreeList() { blocks_.reserve(kMaxBlocks + 1); }
  ~FreeList() { shrink_to(0); }

  Block acquire(std::size_t bytes) {
    for (std::size_t i = blocks_.size(); i-- > 0;) {
      if (bytes <= blocks_[i].bytes && blocks_[i].bytes <= 4 * bytes) return remove(i);
    }
    auto* data = static_cast<float*>(::operator new(bytes, kAlignment));
    prefer_huge_pages(data, bytes);
    return {data, bytes};
  }

  void release(Block block) {
    blocks_.push_back(block);
    bytes_ += block.bytes;
    shrink_to(kMaxKeptBytes);
  }

 private:
  static constexpr std::size_t kMaxBlocks = 64;

  Block remove(std::size_t i) {
    const Block block = blocks_[i];
    blocks_.erase(blocks_.begin() + static_cast<std::ptrdiff_t>(i));
    bytes_ -= block.bytes;
    return block;
  }

  void shrink_to(std::size_t bytes) {
    while (bytes_ > bytes || blocks_.size() > kMaxBlocks) {
      ::operator delete(remove(0).data, kAlignment);
    }
  }

  std::vector<Block> blocks_;
  std::size_t bytes_ = 0;
};

thread_local FreeList free_list;

}  // namespace

Scratch::Scratch(Index count) {
  assert(count >= 0);
  if (count == 0) return;
  const FreeList::Block block = free_list.acquire(count * sizeof(float));
  data_ = block.data;
  bytes_ = block.bytes;
}

Scratch::~Scratch() {
  if (data_ != nullptr) free_list.release({data_, bytes_});
}

Scratch::Scratch(Scratch&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)), bytes_(other.bytes_) {}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < kHugePage / 2) return;
  // Only advice, so it may cover the neighbours that share a huge page, and it may fail.
  const std::size_t before = reinterpret_cast<std::uintptr_t>(data) % kHugePage;
  const std::size_t pages = (before + bytes + kHugePage - 1) / kHugePage;
  madvise(static_cast<char*>(data) - before, pages * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace axonal
