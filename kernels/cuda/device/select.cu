// Top-k selection. Each row gets a 64-bit key that orders as the ranking does, so no two are equal.
// A block holds its span's keys in registers and finds the least key to keep a byte at a time, from
// the top, stopping as soon as the bytes so far separate the kept from the rest: usually at three.

#include <cstdint>

#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/kernel_set.h"

namespace gemvd::cuda {
namespace {

constexpr int kItems = kSelectSpan / kSelectThreads;
constexpr int kBuckets = 256;

// Higher scores first, then lower rows. Never 0, which stands for no row.
__device__ uint64_t RankKey(const Candidate& candidate, double factor) {
  const float score = static_cast<float>(candidate.sum * factor) + 0.0F;  // No minus zero.
  const uint32_t bits = __float_as_uint(score);
  return uint64_t{score < 0 ? ~bits : bits | 0x80000000} << 32 | ~candidate.row;
}

// The bucket that holds the last key wanted.
struct Boundary {
  uint32_t bucket;
  uint32_t wanted;  // From that bucket.
  bool whole;       // Whether that is all of it.
};

// One warp counts down from the highest bucket, and clears the counts for the next byte.
__device__ void FindBoundary(uint32_t (&counts)[kBuckets], uint32_t wanted, Boundary& boundary) {
  constexpr int kLaneBuckets = kBuckets / kWarpSize;
  const uint32_t top = kBuckets - 1 - LaneId() * kLaneBuckets;
  uint32_t mine[kLaneBuckets];
  uint32_t total = 0;
#pragma unroll
  for (int i = 0; i < kLaneBuckets; ++i) {
    total += mine[i] = counts[top - i];
    counts[top - i] = 0;
  }
  uint32_t above = total;
#pragma unroll
  for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(~0U, above, distance);
    if (LaneId() >= distance) above += earlier;
  }
  above -= total;
#pragma unroll
  for (int i = 0; i < kLaneBuckets; above += mine[i++]) {
    if (above < wanted && wanted <= above + mine[i]) {
      boundary = {top - i, wanted - above, wanted == above + mine[i]};
    }
  }
}

// A bound that exactly `wanted` of the block's keys reach.
__device__ uint64_t FindLeastKept(const uint64_t (&keys)[kItems], uint32_t wanted) {
  __shared__ uint32_t counts[kBuckets];
  __shared__ Boundary boundary;
  if (threadIdx.x < kBuckets) counts[threadIdx.x] = 0;
  __syncthreads();
  uint64_t prefix = 0;
  for (int shift = 56;; shift -= 8) {
#pragma unroll
    for (const uint64_t key : keys) {
      const uint64_t bucket = (key ^ prefix) >> shift;
      if (bucket < kBuckets) atomicAdd(&counts[bucket], 1);
    }
    __syncthreads();
    if (threadIdx.x < kWarpSize) FindBoundary(counts, wanted, boundary);
    __syncthreads();
    prefix |= uint64_t{boundary.bucket} << shift;
    wanted = boundary.wanted;
    if (boundary.whole) return max(prefix, uint64_t{1});
  }
}

__global__ void __launch_bounds__(kSelectThreads) Select(const SelectArguments job) {
  __shared__ uint32_t kept_count;
  if (threadIdx.x == 0) kept_count = 0;
  ptx::WaitForPreviousLaunch();
  ptx::AllowNextLaunch();
  const Output output = job.outputs[blockIdx.y];
  const uint32_t first = blockIdx.x * kSelectSpan;

  const auto read = [&](int item) {
    const uint32_t index = min(first + item * kSelectThreads + threadIdx.x, job.count - 1);
    return job.candidates != nullptr ? job.candidates[blockIdx.y * job.count + index]
                                     : Candidate{static_cast<const float*>(output.c)[index], index};
  };

  Candidate candidates[kItems];
  uint64_t keys[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) candidates[i] = read(i);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const bool present = first + i * kSelectThreads + threadIdx.x < job.count;
    keys[i] = present ? RankKey(candidates[i], output.factor) : 0;
  }

  const uint64_t least = FindLeastKept(keys, min(job.keep, job.count - first));
  Candidate* kept =
      job.kept + blockIdx.y * SelectedCount(job.count, job.keep) + blockIdx.x * job.keep;
  // The keys fill the registers, so the few that are kept are read again.
  static_assert(kItems <= 32);
  uint32_t chosen = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) chosen |= uint32_t{keys[i] >= least} << i;
  for (; chosen != 0; chosen &= chosen - 1)
    kept[atomicAdd(&kept_count, 1)] = read(__ffs(chosen) - 1);
}

}  // namespace

const void* SelectKernel() { return reinterpret_cast<const void*>(Select); }

}  // namespace gemvd::cuda
