#include "kernels/cuda/result_pool.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/cuda/layout.h"

namespace gemvd::cuda {
namespace {

// The lowest run of `length` clear bits, from 1 to 64, as a mask. Zero if there is none.
uint64_t FindFreeRun(uint64_t taken, uint32_t length) {
  uint64_t starts = ~taken;
  for (uint32_t known = 1; known < length; known *= 2) {
    starts &= starts >> std::min(known, length - known);
  }
  return starts == 0 ? 0 : ~uint64_t{0} >> (64 - length) << std::countr_zero(starts);
}

}  // namespace

ResultPool::ResultPool(std::shared_ptr<uint8_t> memory, size_t bytes)
    : memory_(std::move(memory)), taken_(bytes / kMaxBlockBytes) {}

// The lowest free block is also the likeliest to be in a cache.
std::shared_ptr<uint8_t[]> ResultPool::Take(size_t bytes) {
  if (bytes == 0 || bytes > kMaxBlockBytes) return nullptr;
  const uint32_t granules = CeilDiv(bytes, kGranuleBytes);
  for (size_t word = 0; word < taken_.size(); ++word) {
    uint64_t taken = taken_[word];
    while (const uint64_t run = FindFreeRun(taken, granules)) {
      if (!taken_[word].compare_exchange_weak(taken, taken | run)) continue;
      return {memory_.get() + word * kMaxBlockBytes + std::countr_zero(run) * kGranuleBytes,
              [self = shared_from_this(), word, run](uint8_t*) { self->taken_[word] &= ~run; }};
    }
  }
  return nullptr;
}

bool ResultPool::Holds(const uint8_t* address) const {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(memory_.get());
  return offset < taken_.size() * kMaxBlockBytes;
}

}  // namespace gemvd::cuda
