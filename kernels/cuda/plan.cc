#include "kernels/cuda/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include <absl/strings/str_format.h>

namespace gemvd::cuda {
namespace {

constexpr uint32_t kSmSchedulers = 4;

// Fills in how a kernel cuts a job up, and returns its number of items.
uint32_t CutIntoItems(const KernelChoice& kernel, Job& job) {
  const KernelShape& shape = kernel.shape();
  if (shape.is_narrow()) {
    job.parts = job.order.Chains(job.units);
    job.slice_ends = job.order.SliceEnds();
    // A warp for each scheduler, where that takes no division in the kernel.
    job.repeats = shape.blocks > 1 || job.parts > 2 ? 1 : kSmSchedulers / job.parts;
    return CeilDiv(job.rows, job.repeats * shape.rows);
  }
  job.parts = kernel.split ? job.order.Slices(job.units) : 1;
  job.repeats = CeilDiv(job.vector_count, shape.vectors);
  if (shape.is_scan()) return CeilDiv(job.rows, scan::kItemRows) * job.repeats;
  return CeilDiv(job.rows - job.first_row, shape.rows) * job.repeats * job.parts;
}

// Of a block, for a job that is cut into items.
uint32_t NarrowWarps(const KernelShape& shape, const Job& job) {
  return CeilDiv(job.parts * job.repeats, shape.blocks);
}

uint32_t NarrowSharedBytes(const KernelShape& shape, const Job& job) {
  return narrow::OutputsBytes(shape.vectors) +
         NarrowWarps(shape, job) * narrow::RingBytes(shape.rows, shape.units, job.vector_count) +
         (shape.blocks > 1 ? job.parts * narrow::SumsBytes(shape.rows, job.vector_count) : 0);
}

uint32_t WideRingDepth(const KernelShape& shape, const DeviceLimits& device) {
  const uint32_t room =
      device.shared_bytes - std::min(device.shared_bytes, wide::FixedBytes(shape.vectors));
  return std::min(room / wide::StageBytes(shape.vectors, shape.units), wide::kMaxRingDepth);
}

LaunchPlan PlanScan(const KernelShape& shape, const Job& job, const DeviceLimits& device) {
  const uint32_t passes = CeilDiv(job.vector_count, shape.vectors);
  const uint32_t warps = shape.rows / scan::kGroupRows;
  return {
      .blocks = passes * std::clamp(device.sms / passes, 1U, CeilDiv(job.rows, scan::kItemRows)),
      .threads = warps * kWarpSize,
      .shared_bytes =
          scan::PassBytes(shape.vectors, job.units) + warps * scan::RingBytes(shape.units)};
}

uint32_t MaxSplitItems(const KernelShape& shape) {
  return kSliceSumsBytes / (sizeof(float) * shape.rows * shape.vectors);
}

// The time of the busiest SM, in its cycles, were memory to keep up. The fixed costs are those
// measured on an H200; they only have to rank the kernels.
double EstimateCycles(const KernelChoice& kernel, Job job, double copies,
                      const DeviceLimits& device) {
  const KernelShape& shape = kernel.shape();
  const double items = copies * CutIntoItems(kernel, job);
  const double rounds = std::ceil(items * shape.blocks / device.sms);
  const double unit_cycles =
      1.0 * shape.rows / kHalfTileRows * kUnitBlocks * shape.fragment_cycles / kSmSchedulers;
  if (shape.is_narrow()) {
    constexpr double kNarrowStart = 4500;
    constexpr double kSumForEachVector = 40;
    constexpr double kClusterBarriers = 900;
    // An SM holds 32 warps. With nearly all of them at work, two units in flight from each are the
    // 64 KiB that memory needs, and a third does harm; with fewer it is needed. Only the deeper
    // kernel reads the vectors of one chain through L1.
    const double last_warps = std::fmod(rounds * NarrowWarps(shape, job) - 1, 32) + 1;
    const bool too_deep =
        shape.rows == kTileRows && shape.units > 2 && last_warps > 24 && job.parts > 1;
    return kNarrowStart + (shape.blocks > 1 ? kClusterBarriers : 0) + (too_deep ? 1 : 0) +
           rounds * job.repeats *
               (job.units * unit_cycles / shape.blocks +
                kSumForEachVector * job.vector_count * shape.rows / kTileRows);
  }
  constexpr double kStart = 6000;
  if (shape.is_scan()) {
    constexpr double kMaximaForEachVector = 5;
    const uint32_t blocks = PlanScan(shape, job, device).blocks;
    const double item_cycles = job.units * unit_cycles * scan::kItemRows / shape.rows +
                               kMaximaForEachVector * shape.vectors;
    // Each job is a launch.
    return copies * (kStart + std::ceil(items / copies / blocks) * CeilDiv(blocks, device.sms) *
                                  item_cycles);
  }
  constexpr double kStoreForEachVector = 28;
  constexpr double kSecondKernel = 2500;
  constexpr double kSliceForEachVector = 4;
  const double units = kernel.split ? job.order.slice_units() : job.units;
  const double slices = kernel.split ? 1 : job.order.Slices(job.units);
  return kStart + (kernel.split ? kSecondKernel : 0) +
         rounds *
             (units * unit_cycles + shape.vectors * (kStoreForEachVector * (kernel.split ? 2 : 1) +
                                                     kSliceForEachVector * slices));
}

struct Estimate {
  double cycles = std::numeric_limits<double>::infinity();
  uint32_t rows_to_split = 0;
};

Estimate EstimateWithSplitRows(const KernelChoice& kernel, Job job, double copies,
                               const DeviceLimits& device) {
  const Estimate plain{.cycles = EstimateCycles(kernel, job, copies, device)};
  if (!kernel.shape().is_wide() || kernel.split) return plain;
  const uint32_t full_rounds = CutIntoItems(kernel, job) / device.sms;
  Job last = job;
  job.rows = std::min(job.rows, full_rounds * device.sms / job.repeats * wide::kRows);
  last.first_row = job.rows;
  const KernelChoice split{kernel.index, true};
  if (job.rows == 0 || job.rows == last.rows || !CanRun(split, last, device)) return plain;
  const double cycles =
      EstimateCycles(kernel, job, copies, device) + EstimateCycles(split, last, copies, device);
  return cycles < plain.cycles ? Estimate{cycles, last.rows - job.rows} : plain;
}

uint32_t ChooseChainUnits(const Shape& shape, const DeviceLimits& device) {
  // Longer chains spend less time on being added up, but past this they leave a tail when a launch
  // ends. Shorter ones do not fill a warp's ring.
  constexpr uint32_t kLongUnits = 16;
  constexpr uint32_t kShortUnits = 4;
  constexpr uint32_t kBlockWarps = narrow::MaxWarps(32);
  constexpr uint32_t kWarpsToFillAnSm = 7;
  const uint32_t units = Units(shape.k);
  // A launch seldom has just one matrix of a stack, and of many experts it has several.
  const uint64_t tiles = uint64_t{Tiles(shape.m)} * (shape.l >= 32 ? 4 : std::min(shape.l, 2U));
  const auto wants_more = [&](uint32_t chains) {
    const uint32_t length = CeilDiv(units, chains);
    if (length >
        (chains < kBlockWarps ? std::min(kLongUnits, device.chain_units) : device.chain_units)) {
      return true;
    }
    if (tiles * chains >= uint64_t{kWarpsToFillAnSm} * device.sms) return false;
    // Only a cluster has use for more chains than a block has warps, and only if they are long.
    return chains < kBlockWarps
               ? length >= 2 * kShortUnits
               : length > 2 * kShortUnits && chains < narrow::kMaxChains && 4 * tiles <= device.sms;
  };
  uint32_t chains = 1;
  while (wants_more(chains)) chains *= 2;
  return CeilDiv(units, chains);
}

}  // namespace

SumOrder ChooseSumOrder(const Shape& shape, const DeviceLimits& device) {
  Job job{.rows = std::min(shape.m, JobTable::kMaxJobRows),
          .units = static_cast<uint16_t>(Units(shape.k))};
  job.order.chain_units = ChooseChainUnits(shape, device);
  const uint32_t chains = job.order.Chains(job.units);

  // The slices that serve a middling and a large batch best.
  SumOrder best;
  double least = std::numeric_limits<double>::infinity();
  for (uint32_t slices = 1; slices <= std::min(chains, device.sms + 64); ++slices) {
    job.order.slice_chains = CeilDiv(chains, slices);
    if (job.order.slice_chains + slices > MaxAdditions(job.order.chain_units, device)) continue;
    double cost = 1;
    for (const uint16_t vectors : {64, 256}) {
      job.vector_count = vectors;
      cost *= EstimateWithSplitRows(ChooseKernel(job, 1, device), job, 1, device).cycles;
    }
    if (cost < least) {
      least = cost;
      best = job.order;
    }
  }
  return best;
}

bool CanRun(const KernelChoice& kernel, const Job& job, const DeviceLimits& device) {
  if (device.missing_kernels[kernel.index]) return false;
  const KernelShape& shape = kernel.shape();
  if (shape.is_scan()) {
    return job.only_maxima && !kernel.split && job.units <= job.order.chain_units &&
           PlanScan(shape, job, device).shared_bytes <= device.shared_bytes;
  }
  Job cut = job;
  const uint32_t items = CutIntoItems(kernel, cut);
  if (shape.is_narrow()) {
    return !kernel.split && job.vector_count <= shape.vectors && cut.parts <= narrow::kMaxChains &&
           NarrowWarps(shape, cut) <= narrow::MaxWarps(shape.vectors) &&
           NarrowSharedBytes(shape, cut) <= device.shared_bytes;
  }
  return WideRingDepth(shape, device) >= wide::kMinRingDepth &&
         (!kernel.split || (cut.parts > 1 && items <= MaxSplitItems(shape)));
}

KernelChoice ChooseKernel(const Job& job, double copies, const DeviceLimits& device) {
  KernelChoice best;
  double least = std::numeric_limits<double>::infinity();
  for (uint32_t index = 0; index < kKernelCount; ++index) {
    for (const bool split : {false, true}) {
      const KernelChoice kernel{index, split};
      if (!CanRun(kernel, job, device)) continue;
      const double cycles = EstimateWithSplitRows(kernel, job, copies, device).cycles;
      if (cycles < least) {
        least = cycles;
        best = kernel;
      }
    }
  }
  return best;
}

uint32_t RowsToSplit(const KernelChoice& kernel, const Job& job, const DeviceLimits& device) {
  if (!kernel.shape().is_wide()) return 0;  // Spares each of many experts an estimate.
  return EstimateWithSplitRows(kernel, job, 1, device).rows_to_split;
}

LaunchPlan PlanLaunch(const KernelChoice& kernel, std::span<const Job> jobs,
                      const DeviceLimits& device, JobTable& table) {
  const KernelShape& shape = kernel.shape();
  LaunchPlan plan;
  table.job_count = 0;
  table.item_count = 0;
  const size_t most_jobs = shape.is_scan() ? 1 : JobTable::kMaxJobs;
  for (Job job : jobs.first(std::min(jobs.size(), most_jobs))) {
    const uint32_t items = CutIntoItems(kernel, job);
    if (kernel.split && table.item_count + items > MaxSplitItems(shape)) break;
    job.first_item = table.item_count;
    table.item_count += items;
    table.jobs[table.job_count++] = job;
    if (shape.is_narrow()) {
      plan.threads = std::max(plan.threads, NarrowWarps(shape, job) * kWarpSize);
      plan.shared_bytes = std::max(plan.shared_bytes, NarrowSharedBytes(shape, job));
    }
  }
  if (shape.is_narrow()) {
    plan.blocks = table.item_count * shape.blocks;
    return plan;
  }
  if (shape.is_scan()) return PlanScan(shape, jobs.front(), device);
  table.ring_depth = WideRingDepth(shape, device);
  // No more blocks than it takes to finish as soon, since an idle SM leaves its power to the rest.
  uint32_t blocks = CeilDiv(table.item_count, CeilDiv(table.item_count, device.sms));
  // Blocks that keep to one pass and slice find their next item sooner.
  const uint32_t whole_rows = RoundUp(blocks, table.jobs[0].parts * table.jobs[0].repeats);
  if (whole_rows <= std::min(device.sms, table.item_count)) blocks = whole_rows;
  return {.blocks = blocks,
          .threads = wide::kThreads,
          .shared_bytes = wide::FixedBytes(shape.vectors) +
                          table.ring_depth * wide::StageBytes(shape.vectors, shape.units)};
}

float CachedShare(uint64_t weight_bytes, const DeviceLimits& device) {
  // L2 has two halves, and a line that an SM reads from the far one takes room in both.
  const uint64_t room = device.l2_bytes / 2;
  // The hardware counts the share in sixteenths.
  constexpr uint64_t kSteps = 16;
  return static_cast<float>(std::min(kSteps, kSteps * room / weight_bytes)) / kSteps;
}

std::string KernelName(const KernelChoice& kernel) {
  const KernelShape& shape = kernel.shape();
  constexpr const char* kFamilies[] = {"narrow", "wide", "scan"};
  return absl::StrFormat("%s %dx%dx%d%s", kFamilies[static_cast<int>(shape.family)], shape.rows,
                         shape.vectors, shape.units,
                         kernel.split       ? " split"
                         : shape.blocks > 1 ? " cluster"
                                            : "");
}

}  // namespace gemvd::cuda
