// Top-k selection. A block holds a key for each score of its span in registers, and finds the least
// key to keep a byte at a time, from the top. It stops as soon as the bytes so far separate the
// kept from the rest: usually at three. If the last to be kept ties with others, their rows decide,
// in the same way.

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/kernel_set.h"

namespace gemvd::cuda {
namespace {

constexpr int kItems = kSelectSpan / kSelectThreads;
constexpr int kBuckets = 256;

// Higher scores have higher keys. 0 stands for no row.
__device__ uint32_t ScoreKey(float score) {
  score += 0.0F;  // No minus zero.
  if (isnan(score)) return 0;
  const uint32_t bits = __float_as_uint(score);
  return score < 0 ? ~bits : bits | 0x80000000;
}

// Calls visit(i) for each of a thread's items, less some that no thread of the block has.
template <typename Visit>
__device__ void ForEachItem(uint32_t block_count, Visit visit) {
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (i % 4 == 0 && i * kSelectThreads >= block_count) break;
    visit(i);
  }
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

// Every key above `key` is kept, and of those equal to it, all or else `ties`.
struct Threshold {
  uint32_t key;
  uint32_t ties;  // 0 for all.
};

// For the `wanted` highest keys. The block has more than that which are not 0, so a key of 0 can be
// counted like any other, and stays below the threshold.
__device__ Threshold FindThreshold(const uint32_t (&keys)[kItems], uint32_t block_count,
                                   uint32_t wanted) {
  __shared__ uint32_t counts[kBuckets];
  __shared__ Boundary boundary;
  if (threadIdx.x < kBuckets) counts[threadIdx.x] = 0;
  __syncthreads();
  uint32_t prefix = 0;
#pragma unroll 1
  for (int shift = 24; shift >= 0; shift -= 8) {
    ForEachItem(block_count, [&](int i) {
      const uint32_t bucket = (keys[i] ^ prefix) >> shift;
      if (bucket < kBuckets) atomicAdd(&counts[bucket], 1);
    });
    __syncthreads();
    if (threadIdx.x < kWarpSize) FindBoundary(counts, wanted, boundary);
    __syncthreads();
    prefix |= boundary.bucket << shift;
    wanted = boundary.wanted;
    if (boundary.whole) return {prefix, 0};
  }
  return {prefix, wanted};
}

using Input = SelectArguments::Input;

// This block's vector's part of the input.
template <Input kType>
__device__ const auto* Inputs(const SelectArguments& job) {
  using Value = std::conditional_t<kType == Input::kGroupMaxima, float, double>;
  using Element = std::conditional_t<kType == Input::kCandidates, Candidate, Value>;
  return static_cast<const Element*>(job.input) + blockIdx.y * job.count;
}

__device__ float ScoreOf(float value) { return value; }
__device__ float ScoreOf(double value) { return static_cast<float>(value); }
__device__ float ScoreOf(const Candidate& candidate) { return ScoreOf(candidate.value); }

template <Input kType>
__device__ Candidate Read(const SelectArguments& job, uint32_t index) {
  const auto input = Inputs<kType>(job)[index];
  if constexpr (kType == Input::kCandidates) {
    return input;
  } else {
    if (kType == Input::kUnrounded && job.groups != nullptr) {
      // Groups have a power of two of rows.
      const uint32_t place = blockIdx.y * job.count + index;
      const uint32_t group = job.groups[place >> (__ffs(job.group_rows) - 1)].row;
      index = group * job.group_rows + (index & (job.group_rows - 1));
    }
    return {input, index};
  }
}

// Writes the block's `count` candidates to `out`, best first. Each thread finds the rank of one.
__device__ void WriteSorted(Candidate* candidates, uint32_t count, Candidate* out) {
  __shared__ uint64_t keys[kSelectThreads];
  const bool has_one = threadIdx.x < count;
  const Candidate own = has_one ? candidates[threadIdx.x] : Candidate{};
  const uint64_t key = uint64_t{ScoreKey(ScoreOf(own))} << 32 | ~own.row;
  keys[threadIdx.x] = key;
  __syncthreads();
  if (has_one) {
    uint32_t rank = 0;
#pragma unroll 8
    for (uint32_t i = 0; i < count; ++i) rank += keys[i] > key ? 1 : 0;
    candidates[rank] = own;
  }
  __syncthreads();
  // With their padding, so that they cross PCIe in whole lines.
  static_assert(sizeof(Candidate) == sizeof(uint4));
  if (!has_one) return;
  reinterpret_cast<uint4*>(out)[threadIdx.x] = reinterpret_cast<uint4*>(candidates)[threadIdx.x];
}

template <Input kType>
__global__ void __launch_bounds__(kSelectThreads) Select(const SelectArguments job) {
  __shared__ uint32_t present;
  __shared__ uint32_t kept_count;
  if (threadIdx.x == 0) present = kept_count = 0;
  __syncthreads();
  ptx::WaitForPreviousLaunch();
  ptx::AllowNextLaunch();
  const uint32_t first = blockIdx.x * kSelectSpan + threadIdx.x;
  const uint32_t count = min(kSelectSpan, job.count - blockIdx.x * kSelectSpan);

  const auto* const inputs = Inputs<kType>(job) + first;
  uint32_t keys[kItems];
  uint32_t own = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const bool exists = threadIdx.x + i * kSelectThreads < count;
    keys[i] = ScoreKey(exists ? ScoreOf(inputs[i * kSelectThreads]) : nanf(""));
    own += keys[i] != 0 ? 1 : 0;
  }
  own = __reduce_add_sync(~0U, own);
  if (LaneId() == 0) atomicAdd(&present, own);
  __syncthreads();

  const uint32_t places = min(job.keep, count);
  Threshold least = present <= places ? Threshold{1, 0} : FindThreshold(keys, count, places);
  static_assert(kItems <= 32);
  uint32_t chosen = 0;
  if (least.ties != 0) {
    // From here on only the ties have keys, and lower rows have higher ones.
    ForEachItem(count, [&](int i) {
      chosen |= uint32_t{keys[i] > least.key} << i;
      keys[i] = keys[i] == least.key ? ~Read<kType>(job, first + i * kSelectThreads).row : 0;
    });
    least = FindThreshold(keys, count, least.ties);
  }
  ForEachItem(count, [&](int i) { chosen |= uint32_t{keys[i] >= least.key} << i; });

  Candidate* kept =
      job.kept + blockIdx.y * SelectedCount(job.count, job.keep) + blockIdx.x * job.keep;
  for (uint32_t i = present + threadIdx.x; i < places; i += kSelectThreads) kept[i] = {nan(""), 0};
  // A key has lost its row and its low bits, so the few that are kept are read again.
  __shared__ uint4 to_sort[kSelectThreads];
  Candidate* const unsorted = job.sorts ? reinterpret_cast<Candidate*>(to_sort) : kept;
  for (; chosen != 0; chosen &= chosen - 1) {
    unsorted[atomicAdd(&kept_count, 1)] =
        Read<kType>(job, first + (__ffs(chosen) - 1) * kSelectThreads);
  }
  if (!job.sorts) return;
  __syncthreads();
  WriteSorted(unsorted, kept_count, kept);
}

}  // namespace

const void* SelectKernel(Input type) {
  if (type == Input::kGroupMaxima)
    return reinterpret_cast<const void*>(Select<Input::kGroupMaxima>);
  if (type == Input::kUnrounded) return reinterpret_cast<const void*>(Select<Input::kUnrounded>);
  return reinterpret_cast<const void*>(Select<Input::kCandidates>);
}

}  // namespace gemvd::cuda
