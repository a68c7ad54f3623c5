// Deals out pinned memory for results, so that kernels can write them straight into a reply.
//
// The memory is cut into granules, with a bit for each. A block is a run of bits in one word, so
// taking or returning it is one atomic operation.
//
// Thread-safe and lock-free. Own it through a shared_ptr; its blocks keep it alive.

#ifndef GEMVD_KERNELS_CUDA_RESULT_POOL_H_
#define GEMVD_KERNELS_CUDA_RESULT_POOL_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace gemvd::cuda {

class ResultPool : public std::enable_shared_from_this<ResultPool> {
 public:
  static constexpr size_t kGranuleBytes = 32 << 10;
  static constexpr size_t kMaxBlockBytes = 64 * kGranuleBytes;

  // `bytes` is a multiple of kMaxBlockBytes.
  ResultPool(std::shared_ptr<uint8_t> memory, size_t bytes);

  // Null if there is no room, or `bytes` is 0 or above kMaxBlockBytes.
  std::shared_ptr<uint8_t[]> Take(size_t bytes);

  bool Holds(const uint8_t* address) const;

 private:
  const std::shared_ptr<uint8_t> memory_;
  std::vector<std::atomic<uint64_t>> taken_;
};

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_RESULT_POOL_H_
