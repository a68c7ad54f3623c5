#include "kernels/cuda/schedule.h"

#include <span>
#include <utility>

#include "kernels/cuda/grouped_plan.h"
#include "kernels/cuda/plan.h"

namespace gemvd::cuda {

void Schedule::Add(const KernelChoice& kernel, Job job) {
  footprint_.bytes += uint64_t{Tiles(job.rows)} * job.units * kUnitBytes;
  footprint_.address_sum += reinterpret_cast<uintptr_t>(job.weights);
  if (const uint32_t rows = RowsToSplit(kernel, job, gpu_.limits); rows > 0) {
    Job last = job;
    job.rows -= rows;
    last.first_row = job.rows;
    jobs_[kernel.index][true].push_back(last);
  }
  jobs_[kernel.index][kernel.split].push_back(job);
}

void Schedule::AddGrouped(std::span<const Job> jobs) {
  while (!jobs.empty()) {
    auto& [table, plan] = grouped_.emplace_back();
    plan = PlanGroupedLaunch(jobs, gpu_.limits, table);
    jobs = jobs.subspan(table.job_count);
  }
}

absl::Status Schedule::Launch(cudaStream_t stream, bool overlap) const {
  uint32_t launches = 0;
  for (const auto& [table, plan] : grouped_) {
    const LaunchShape shape{.blocks = plan.blocks,
                            .threads = plan.threads,
                            .shared_bytes = plan.shared_bytes,
                            .overlap = gpu_.overlaps_launches && (overlap || launches > 0)};
    RETURN_IF_ERROR(cuda::Launch(gpu_.kernels.grouped, shape, &table, stream));
    ++launches;
  }
  // From the most vectors to the fewest. A narrow launch can run beside the one ahead, which so
  // does not end alone with its few long items. That saves 2 to 4% of a skewed layer of experts.
  for (uint32_t index = kKernelCount; index-- > 0;) {
    for (const bool split : {false, true}) {
      RETURN_IF_ERROR(Launch({index, split}, stream, overlap, launches));
    }
  }
  return absl::OkStatus();
}

absl::Status Schedule::Launch(const KernelChoice& kernel, cudaStream_t stream, bool overlap,
                              uint32_t& launches) const {
  for (std::span<const Job> jobs = jobs_[kernel.index][kernel.split]; !jobs.empty(); ++launches) {
    JobTable table{.slice_sums = slice_sums_};
    if (footprint_ == last_footprint_) {
      table.cached_share = CachedShare(footprint_.bytes, gpu_.limits);
    }
    const LaunchPlan plan = PlanLaunch(kernel, jobs, gpu_.limits, table);
    if (kernel.shape().is_narrow()) table.follows_product = launches > 0;
    const LaunchShape product{.blocks = plan.blocks,
                              .threads = plan.threads,
                              .shared_bytes = plan.shared_bytes,
                              .overlap = gpu_.overlaps_launches && (overlap || launches > 0),
                              .cluster_blocks = kernel.shape().blocks};
    RETURN_IF_ERROR(cuda::Launch(gpu_.kernels.gemv[kernel.index], product, &table, stream));
    if (kernel.split) {
      const LaunchShape sum{
          .blocks = {table.item_count, kernel.shape().vectors / wide::kAddSlicesVectors},
          .threads = wide::kAddSlicesThreads,
          .overlap = gpu_.overlaps_launches};
      RETURN_IF_ERROR(cuda::Launch(AddSlicesKernel(), sum, &table, stream));
    }
    jobs = jobs.subspan(table.job_count);
  }
  return absl::OkStatus();
}

void Schedule::Clear() {
  for (auto& whole_and_split : jobs_) {
    for (std::vector<Job>& jobs : whole_and_split) jobs.clear();
  }
  grouped_.clear();
  last_footprint_ = std::exchange(footprint_, {});
}

}  // namespace gemvd::cuda
