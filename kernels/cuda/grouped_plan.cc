#include "kernels/cuda/grouped_plan.h"

#include <algorithm>

#include "kernels/cuda/geometry.h"

namespace gemvd::cuda {
namespace {

// With fewer tiles than this for each SM, the narrow kernel is faster.
constexpr uint32_t kMinGroupedTiles = 5;

uint32_t JobsInFirstLaunch(uint32_t jobs) {
  return CeilDiv(jobs, CeilDiv(jobs, GroupedTable::kMaxJobs));
}

// Whether it beats the narrow kernel with this many tiles for each SM, as measured on an H200.
bool IsFaster(const SumOrder& order, uint32_t block_tiles) {
  constexpr uint32_t kShortChainUnits = 8;
  if (order.chain_units <= kShortChainUnits) return block_tiles >= kMinGroupedTiles;
  // The narrow kernel's blocks then live long enough. What remains is to fetch more weights while
  // the vectors are converted, and that counts only in a short launch.
  return block_tiles >= kMinGroupedTiles + 2 && block_tiles <= grouped::kMaxWarps;
}

}  // namespace

bool SuitsGroupedKernel(const Job& job, uint32_t matrices, uint32_t jobs,
                        const DeviceLimits& device) {
  // Each job reads its matrix, if only from L2.
  const bool rereads_much = 3 * uint64_t{jobs} > 4 * uint64_t{matrices};
  const uint32_t tiles = Tiles(job.rows);
  const uint32_t block_tiles = CeilDiv(JobsInFirstLaunch(jobs) * tiles, device.sms);
  if (job.log2_page_rows != 0 || rereads_much || !IsFaster(job.order, block_tiles)) return false;

  constexpr uint32_t kMinWarps = 12;
  const uint32_t block_jobs = CeilDiv(block_tiles - 1, tiles) + 1;
  const Job largest{.units = job.units, .vector_count = kGroupVectors};
  return block_jobs * largest.list_offset() + size_t{kMinWarps} * grouped::kRingBytes <=
         device.shared_bytes;
}

Shape SmallGroupedStack(const DeviceLimits& device) {
  constexpr uint32_t kSize = 528;
  return {.m = kSize, .k = kSize, .l = CeilDiv(kMinGroupedTiles * device.sms, Tiles(kSize))};
}

LaunchPlan PlanGroupedLaunch(std::span<const Job> jobs, const DeviceLimits& device,
                             GroupedTable& table) {
  const Job& first = jobs.front();
  table.memory = first.memory;
  table.job_count = JobsInFirstLaunch(jobs.size());
  table.rows = first.rows;
  table.units = first.units;
  table.order = first.order;
  uint32_t offset = 0;
  for (uint32_t i = 0; i < table.job_count; offset += jobs[i++].list_offset()) {
    table.jobs[i] = {static_cast<const uint8_t*>(jobs[i].weights), jobs[i].bias, offset,
                     jobs[i].vector_count};
  }
  table.jobs[table.job_count] = {.offset = offset};

  const uint32_t blocks = std::min(device.sms, table.tile_count());
  uint32_t vector_bytes = 0;
  for (uint32_t block = 0; block < blocks; ++block) {
    const auto [begin, end] =
        table.MemoryOfTiles(table.FirstTile(block, blocks), table.FirstTile(block + 1, blocks));
    vector_bytes = std::max(vector_bytes, end - begin);
  }
  // As few as take no more rounds, so that the last round is full.
  const uint32_t most_warps =
      std::min(grouped::kMaxWarps, (device.shared_bytes - vector_bytes) / grouped::kRingBytes);
  const uint32_t block_tiles = CeilDiv(table.tile_count(), blocks);
  const uint32_t warps = CeilDiv(block_tiles, CeilDiv(block_tiles, most_warps));
  // With room for two, an SM that is free early would take a second block, and end last by far.
  const uint32_t over_half = device.shared_bytes / 2 + 1024;
  return {.blocks = blocks,
          .threads = warps * kWarpSize,
          .shared_bytes = std::max(warps * grouped::kRingBytes + vector_bytes, over_half)};
}

}  // namespace gemvd::cuda
