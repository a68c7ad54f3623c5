// The host's choices for the GPU, which need no GPU to test.

#include "kernels/cuda/plan.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <random>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "kernels/nvfp4/shape.h"
#include "tests/kernels/cuda/devices.h"

namespace gemvd::cuda {
namespace {

using ::testing::StartsWith;

Shape RandomShape(std::mt19937& random) {
  return {LogUniform(random, kMaxM), kBlockSize * LogUniform(random, kMaxK / kBlockSize),
          LogUniform(random, kMaxL)};
}

std::string KernelFor(const Shape& shape, uint32_t vectors, double copies = 1) {
  return KernelName(ChooseKernel(JobOf(shape, vectors), copies, kH100));
}

TEST(PlanTest, KernelFollowsTheVectorsAndTheRowsForEachSm) {
  EXPECT_EQ(KernelFor({7168, 16384}, 1), "narrow 32x8x2");
  EXPECT_EQ(KernelFor({4096, 14336}, 1), "narrow 32x8x3");
  EXPECT_EQ(KernelFor({2048, 7168}, 8), "narrow 16x8x4");
  EXPECT_EQ(KernelFor({256, 7168}, 1), "narrow 16x8x8 cluster");
  EXPECT_EQ(KernelFor({4096, 4096}, 16), "narrow 32x16x2");
  EXPECT_EQ(KernelFor({7168, 16384}, 64), "wide 128x64x2 split");
  EXPECT_EQ(KernelFor({7168, 16384}, 256), "wide 128x128x2");
}

TEST(PlanTest, OnlySearchesOfShortRowsWithManyVectorsAreScans) {
  const auto search_kernel = [](const Shape& shape, uint32_t vectors) {
    Job job = JobOf(shape, vectors);
    job.only_maxima = true;
    return KernelName(ChooseKernel(job, 1, kH100));
  };
  EXPECT_THAT(search_kernel({4'000'000, 768}, 8), StartsWith("narrow"));
  EXPECT_EQ(search_kernel({4'000'000, 768}, 12), "scan 1024x32x4");
  EXPECT_EQ(search_kernel({4'000'000, 768}, 64), "scan 768x64x4");
  EXPECT_EQ(search_kernel({4'000'000, 768}, 256), "scan 512x128x3");
  // 128 of these do not fit in shared memory.
  EXPECT_EQ(search_kernel({4'000'000, 1024}, 256), "scan 768x64x4");
  EXPECT_THAT(search_kernel({4'000'000, 1040}, 64), StartsWith("wide"));
  EXPECT_THAT(KernelFor({4'000'000, 768}, 64), StartsWith("wide"));
}

TEST(PlanTest, MatricesThatFillTheGpuTogetherAreNotCutFiner) {
  EXPECT_THAT(KernelFor({256, 7168}, 1, /*copies=*/64), StartsWith("narrow 32x8"));
  EXPECT_EQ(KernelFor({2048, 7168}, 64, /*copies=*/8), "wide 128x64x2");
}

TEST(PlanTest, MostSmsWorkOnModelSizedMatricesWithAnyNumberOfVectors) {
  for (uint32_t m = 2000; m < 30000; m += 997) {
    for (const uint32_t vectors : {1, 8, 16, 32, 64, 100, 256, 1024}) {
      const Job job = JobOf({m, 8192}, vectors);
      JobTable table{};
      const LaunchPlan plan = PlanLaunch(ChooseKernel(job, 1, kH100), {&job, 1}, kH100, table);
      EXPECT_GT(plan.blocks, kH100.sms / 2) << m << " rows, " << vectors << " vectors";
    }
  }
}

TEST(PlanTest, RowsOfANearlyEmptyLastRoundAreSplit) {
  const Job job = JobOf({18000, 4096}, 128);
  const KernelChoice kernel = ChooseKernel(job, 1, kH100);
  EXPECT_EQ(RowsToSplit(kernel, job, kH100), 18000 - kH100.sms * wide::kRows);
  EXPECT_EQ(RowsToSplit(kernel, JobOf({kH100.sms * wide::kRows, 4096}, 128), kH100), 0);
}

TEST(PlanTest, EveryShapeHasAnOrderThatKeepsTheErrorBound) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 1000; ++trial) {
    const DeviceLimits device = AnyGpu(trial);
    Shape shape = RandomShape(random);
    // The longest chains and the most of them come together just below these.
    if (trial < 8) shape.k = trial < 4 ? kMaxK : kMaxK / 4 * 3;
    SCOPED_TRACE(testing::Message() << shape.m << "x" << shape.k << " on " << device.sms);
    const SumOrder order = ChooseSumOrder(shape, device);
    ASSERT_GT(order.slice_chains, 0);
    // In units of 2^-24.
    const double tensor_cores = 960.0 * order.chain_units / device.chain_units;
    ASSERT_LE(order.chain_units, device.chain_units);
    ASSERT_LE(tensor_cores + order.slice_chains + order.Slices(Units(shape.k)), 1024);
  }
}

TEST(PlanTest, AnyJobsGetLaunchesThatFitAndNumberTheirItemsInOrder) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 40; ++trial) {
    SCOPED_TRACE(trial);
    const DeviceLimits device = AnyGpu(trial);
    std::map<std::pair<uint32_t, bool>, std::vector<Job>> by_kernel;
    for (int i = 0; i < 100; ++i) {
      Job job = JobOf(RandomShape(random), LogUniform(random, JobTable::kMaxJobVectors), device);
      job.only_maxima = i % 2 == 0;
      const KernelChoice kernel = ChooseKernel(job, LogUniform(random, 100), device);
      ASSERT_TRUE(CanRun(kernel, job, device)) << job.rows << " rows of " << job.units << " units";
      std::vector<Job>& jobs = by_kernel[{kernel.index, kernel.split}];
      jobs.insert(jobs.end(), LogUniform(random, 20), job);
    }
    for (const auto& [key, all_jobs] : by_kernel) {
      const KernelChoice kernel{key.first, key.second};
      JobTable table{};
      for (std::span jobs = all_jobs; !jobs.empty(); jobs = jobs.subspan(table.job_count)) {
        const LaunchPlan plan = PlanLaunch(kernel, jobs, device, table);
        ASSERT_GT(table.job_count, 0);
        ASSERT_GT(plan.blocks, 0);
        ASSERT_LE(plan.threads, 1024);
        ASSERT_LE(plan.shared_bytes, device.shared_bytes);
        ASSERT_LE(plan.blocks, std::numeric_limits<int32_t>::max());
        ASSERT_LE(
            kernel.split * sizeof(float) * table.item_count * wide::kRows * kernel.shape().vectors,
            kSliceSumsBytes);
        for (uint32_t i = 0; i < table.job_count; ++i) {
          const uint32_t end =
              i + 1 < table.job_count ? table.jobs[i + 1].first_item : table.item_count;
          ASSERT_EQ(&table.JobOf(table.jobs[i].first_item), &table.jobs[i]);
          ASSERT_EQ(&table.JobOf(end - 1), &table.jobs[i]);
        }
      }
    }
  }
}

TEST(PlanTest, CachedShareOfAWeightNeverOutgrowsTheCache) {
  constexpr DeviceLimits kDevice{.l2_bytes = 40'000'000};
  EXPECT_EQ(CachedShare(1, kDevice), 1);
  EXPECT_EQ(CachedShare(40'000'000, kDevice), 0.5);
  EXPECT_EQ(CachedShare(40'000'001, kDevice), 7.0 / 16);
  EXPECT_EQ(CachedShare(uint64_t{1} << 40, kDevice), 0);
}

TEST(LayoutTest, PaddingIsUnderTwoPercentOnRealShapes) {
  for (const Shape shape : {Shape{7168, 16384}, Shape{4096, 7168}, Shape{7168, 2048},
                            Shape{14336, 4096}, Shape{4096, 14336}, Shape{28672, 8192},
                            Shape{5760, 2880}, Shape{248320, 5120}, Shape{50257, 768}}) {
    EXPECT_LE(1.0 * Tiles(shape.m) * TileBytes(shape.k), 1.02 * shape.bytes()) << shape.m;
  }
}

}  // namespace
}  // namespace gemvd::cuda
