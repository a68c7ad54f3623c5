// When and how the grouped kernel runs, as pure functions of shape, vectors and device.

#ifndef GEMVD_KERNELS_CUDA_GROUPED_PLAN_H_
#define GEMVD_KERNELS_CUDA_GROUPED_PLAN_H_

#include <cstdint>
#include <span>

#include "kernels/cuda/job.h"
#include "kernels/cuda/plan.h"

namespace gemvd::cuda {

// Whether it is the kernel for `matrices` of this job's shape, whose vectors make `jobs` of at most
// kGroupVectors each.
bool SuitsGroupedKernel(const Job& job, uint32_t matrices, uint32_t jobs,
                        const DeviceLimits& device);

// For the self-check: a stack that is just large enough to suit it, with a job for each matrix.
// Its last tile is ragged, and on a large GPU its rows have two chains that outlast the ring.
Shape SmallGroupedStack(const DeviceLimits& device);

// Fills `table` with some of the first of such jobs, so that the rest take as few launches as they
// can. Each job's memory follows that of the one before.
LaunchPlan PlanGroupedLaunch(std::span<const Job> jobs, const DeviceLimits& device,
                             GroupedTable& table);

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_GROUPED_PLAN_H_
