// Every choice of how to run a product, as pure functions of shape, vectors and device.

#ifndef GEMVD_KERNELS_CUDA_PLAN_H_
#define GEMVD_KERNELS_CUDA_PLAN_H_

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "kernels/cuda/geometry.h"
#include "kernels/cuda/job.h"
#include "kernels/nvfp4/shape.h"

namespace gemvd::cuda {

struct DeviceLimits {
  uint32_t sms = 0;
  // The dynamic shared memory that one block may have.
  uint32_t shared_bytes = 0;
  // The longest chain that keeps the error bound.
  uint32_t chain_units = 0;
  uint32_t l2_bytes = 0;
  // Those of kKernelShapes that its kernel set lacks.
  std::bitset<kKernelCount> missing_kernels;
};

// Tensor cores cut each term off at 2^-25 of the running sum (2^-24 before Hopper), and the sum at
// 2^-23 after every 16 terms (8). So 1,536 terms (768) lose at most 15/16 of the bound's 2^-14.
constexpr uint32_t MaxChainUnits(int architecture) {
  return (architecture >= 90 ? 1536 : 768) / kUnitColumns;
}

// The FP32 additions on a chain's way to the result. Each loses at most 2^-24, so these fit in the
// sixteenth of the bound that the tensor cores leave. Shorter chains leave more.
constexpr uint32_t MaxAdditions(uint32_t chain_units, const DeviceLimits& device) {
  return 1024 - 960 * chain_units / device.chain_units;
}

// Depends on nothing that a batch can change.
SumOrder ChooseSumOrder(const Shape& shape, const DeviceLimits& device);

// The size of JobTable::slice_sums.
inline constexpr size_t kSliceSumsBytes = 32 << 20;

struct KernelChoice {
  // In kKernelShapes.
  uint32_t index = 0;
  // Whether each item of the wide kernel takes one slice, and AddSlices follows.
  bool split = false;

  constexpr const KernelShape& shape() const { return kKernelShapes[index]; }

  friend constexpr bool operator==(const KernelChoice&, const KernelChoice&) = default;
};

// Here and below, only a job's range of rows, units, vector_count, order and only_maxima count.
bool CanRun(const KernelChoice& kernel, const Job& job, const DeviceLimits& device);

// The kernel that would finish `copies` of the job soonest. There always is one.
KernelChoice ChooseKernel(const Job& job, double copies, const DeviceLimits& device);

// If the job's items would leave most SMs idle in their last round, these last rows are better
// left to a launch of their own, which splits them. Otherwise 0. That saves 16% on 18000x4096 with
// 128 vectors.
uint32_t RowsToSplit(const KernelChoice& kernel, const Job& job, const DeviceLimits& device);

struct LaunchPlan {
  uint32_t blocks = 0;
  uint32_t threads = 0;
  uint32_t shared_bytes = 0;
};

// Fills `table` with as many of the first jobs as one launch can take, which is at least one.
LaunchPlan PlanLaunch(const KernelChoice& kernel, std::span<const Job> jobs,
                      const DeviceLimits& device, JobTable& table);

// JobTable::cached_share for weights of this size that batch after batch reads. L2 would keep none
// of a larger weight by itself, as each line would leave just before its next turn.
float CachedShare(uint64_t weight_bytes, const DeviceLimits& device);

// Such as "wide 128x64x4 split": rows, vectors and units as in KernelShape.
std::string KernelName(const KernelChoice& kernel);

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_PLAN_H_
