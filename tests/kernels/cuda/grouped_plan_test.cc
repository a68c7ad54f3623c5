#include "kernels/cuda/grouped_plan.h"

#include <algorithm>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "tests/kernels/cuda/devices.h"

namespace gemvd::cuda {
namespace {

bool Suits(const Shape& shape, uint32_t matrices, uint32_t jobs) {
  return SuitsGroupedKernel(JobOf(shape, 1), matrices, jobs, kH100);
}

TEST(GroupedPlanTest, ItIsForManySmallExpertsWithFewVectorsEach) {
  for (const Shape& shape : {Shape{1536, 2048, 128}, Shape{2048, 768, 128}}) {
    EXPECT_FALSE(Suits(shape, 8, 8));
    EXPECT_TRUE(Suits(shape, 15, 15));
    EXPECT_TRUE(Suits(shape, 109, 140));
    EXPECT_FALSE(Suits(shape, 128, 300));
  }
  // Of long chains, only one round.
  EXPECT_TRUE(Suits({7168, 2048, 64}, 8, 8));
  EXPECT_FALSE(Suits({7168, 2048, 64}, 55, 55));

  Job updated = JobOf({1536, 2048, 128}, 1);
  updated.log2_page_rows = 8;
  EXPECT_FALSE(SuitsGroupedKernel(updated, 80, 80, kH100));
}

TEST(GroupedPlanTest, TheSelfCheckReachesItOnEveryGpu) {
  for (int gpu = 0; gpu < 4; ++gpu) {
    const DeviceLimits device = AnyGpu(gpu);
    const Shape shape = SmallGroupedStack(device);
    EXPECT_TRUE(SuitsGroupedKernel(JobOf(shape, 1, device), shape.l, shape.l, device)) << gpu;
  }
  const Shape shape = SmallGroupedStack(kH100);
  EXPECT_FALSE(Suits(shape, 2, 2));
  EXPECT_EQ(JobOf(shape, 1).order.Chains(Units(shape.k)), 2);
}

// Or they would pass on the narrow kernel alone.
TEST(GroupedPlanTest, TheTestsOfManySmallExpertsReachIt) {
  for (const Shape& shape : {Shape{240, 144, 90}, Shape{330, 240, 90}, Shape{352, 144, 90}})
    EXPECT_TRUE(Suits(shape, 83, 86));
  for (const Shape& shape : {Shape{1536, 2048, 24}, Shape{928, 1104, 40}, Shape{160, 48, 400}}) {
    EXPECT_TRUE(Suits(shape, std::min(shape.l, 390U), shape.l + 1));
  }
  EXPECT_TRUE(Suits({3712, 1152, 32}, 17, 17));
  EXPECT_GT(JobOf({3712, 1152, 32}, 1).order.chain_units, 8);
}

TEST(GroupedPlanTest, LaunchesFitTheDeviceAndCoverEveryJob) {
  std::mt19937 random(1);
  int suited = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const DeviceLimits device = AnyGpu(trial);
    const Shape shape{LogUniform(random, 8192), kBlockSize * LogUniform(random, 512), 512};
    std::vector<Job> all(LogUniform(random, 512), JobOf(shape, 1, device));
    if (!SuitsGroupedKernel(all[0], all.size(), all.size(), device)) continue;
    ++suited;
    for (Job& job : all) job.vector_count = trial % 3 == 0 ? 8 : 1 + random() % 8;
    SCOPED_TRACE(trial);

    GroupedTable table{};
    for (std::span<const Job> jobs = all; !jobs.empty(); jobs = jobs.subspan(table.job_count)) {
      const LaunchPlan plan = PlanGroupedLaunch(jobs, device, table);
      ASSERT_LE(table.job_count, std::min<size_t>(jobs.size(), GroupedTable::kMaxJobs));
      ASSERT_LE(plan.blocks, device.sms);
      ASSERT_LE(plan.threads, grouped::kMaxWarps * kWarpSize);
      ASSERT_LE(plan.shared_bytes, device.shared_bytes);
      ASSERT_EQ(table.FirstTile(0, plan.blocks), 0);
      ASSERT_EQ(table.FirstTile(plan.blocks, plan.blocks), table.job_count * Tiles(shape.m));
      for (uint32_t block = 0; block < plan.blocks; ++block) {
        const uint32_t first = table.FirstTile(block, plan.blocks);
        const uint32_t end = table.FirstTile(block + 1, plan.blocks);
        ASSERT_LT(first, end);
        size_t bytes = size_t{plan.threads} / kWarpSize * grouped::kRingBytes;
        for (uint32_t job = first / Tiles(shape.m); job <= (end - 1) / Tiles(shape.m); ++job)
          bytes += jobs[job].list_offset();
        ASSERT_LE(bytes, plan.shared_bytes);
      }
    }
  }
  EXPECT_GT(suited, 200);
}

}  // namespace
}  // namespace gemvd::cuda
