// Products whose vectors are already on the device, gathered into as few launches as their kernels
// allow. Not thread-safe. `gpu` must outlive it.

#ifndef GEMVD_KERNELS_CUDA_SCHEDULE_H_
#define GEMVD_KERNELS_CUDA_SCHEDULE_H_

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include <absl/status/status.h>

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/plan.h"
#include "kernels/cuda/runtime.h"

namespace gemvd::cuda {

class Schedule {
 public:
  // `slice_sums` is kSliceSumsBytes on the device.
  Schedule(const Gpu& gpu, float* slice_sums) : gpu_(gpu), slice_sums_(slice_sums) {}

  void Add(const KernelChoice& kernel, Job job);
  // Jobs that suit the grouped kernel together, as PlanGroupedLaunch takes them.
  void AddGrouped(std::span<const Job> jobs);

  // With `overlap`, the first kernel may start before the one ahead of it ends. The rest always
  // may.
  absl::Status Launch(cudaStream_t stream, bool overlap) const;

  // If the next schedule has the same weights, it has L2 keep a part of them.
  void Clear();

 private:
  // Tells sets of weights apart, well enough for a hint.
  struct Footprint {
    uint64_t bytes = 0;
    uintptr_t address_sum = 0;

    friend bool operator==(const Footprint&, const Footprint&) = default;
  };

  struct GroupedLaunch {
    GroupedTable table;
    LaunchPlan plan;
  };

  // `launches` counts those of this schedule so far.
  absl::Status Launch(const KernelChoice& kernel, cudaStream_t stream, bool overlap,
                      uint32_t& launches) const;

  const Gpu& gpu_;
  float* slice_sums_;
  Footprint footprint_;
  Footprint last_footprint_;
  // By the two fields of KernelChoice.
  std::array<std::array<std::vector<Job>, 2>, kKernelCount> jobs_;
  std::vector<GroupedLaunch> grouped_;
};

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_SCHEDULE_H_
