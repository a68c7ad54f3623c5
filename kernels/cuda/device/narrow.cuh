// The kernel for a few vectors a matrix, where only the weights' bytes should cost time.
//
// A warp sums one chain of one strip of rows, for all vectors. A block is an item: every chain of
// one or more strips. With four chains and two strips, the numbers being warps:
//
//               chain 0   chain 1   chain 2   chain 3
//   strip s        0         1         2         3
//   strip s + 1    4         5         6         7
//
// Each warp fetches for itself, through its own ring of kDepth units of weights and vectors. So its
// first instructions already ask memory for weights, and it waits for no other warp until the
// block's one barrier, after which the warps add up the chains and store the results.
//
// A matrix with too few strips for the SMs gets a cluster of blocks for each. They share out its
// chains, and send their sums to the first.

#ifndef GEMVD_KERNELS_CUDA_DEVICE_NARROW_CUH_
#define GEMVD_KERNELS_CUDA_DEVICE_NARROW_CUH_

#include <cstdint>

#include "kernels/cuda/device/multipliers.cuh"
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/device/results.cuh"
#include "kernels/cuda/device/weight_unit.cuh"
#include "kernels/cuda/geometry.h"
#include "kernels/cuda/job.h"

namespace gemvd::cuda::narrow {

// One warp's way through its chain. Its ring is | kDepth units of weights | kDepth of vectors |.
template <typename Codec, uint32_t kRows, uint32_t kVectors, uint32_t kDepth>
class Chain {
 public:
  static constexpr uint32_t kHalves = kRows / kHalfTileRows;
  static constexpr uint32_t kGroups = kVectors / kGroupVectors;
  using Sums = SumFragment[kHalves][kGroups];

  struct Source {
    const uint8_t* tile;
    // Of the tile, if the strip is only one.
    uint32_t half;
    // The first vector to take. Either that is one, or they are the whole pass.
    const uint8_t* vectors;
    uint32_t vector_count;
    uint32_t pass_count;
  };

  __device__ Chain(const Source& source, uint32_t first_unit, uint32_t ring,
                   ptx::CachePolicy policy)
      : vector_count_(source.vector_count),
        unit_bytes_(source.vector_count * kVectorUnitBytes),
        pass_unit_bytes_(source.pass_count * kVectorUnitBytes),
        half_(kHalves == 1 ? source.half : 0),
        policy_(policy),
        ring_(ring),
        weights_(source.tile + first_unit * kUnitBytes + lane_offset_),
        vectors_(source.vectors + first_unit * pass_unit_bytes_ +
                 lane_offset_ *
                     (source.vector_count == source.pass_count ? 1 : source.pass_count)) {}

  // Weights do not depend on the launch ahead, so they can be on their way while it ends.
  __device__ void FetchFirstWeights(int units) const {
    if (units > 0) FetchWeights(0);
  }

  template <bool kVectorsInL1 = false>
  __device__ void Sum(int units, Sums& sums) {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) {
      if (slot < units) {
        if (slot > 0) FetchWeights(slot);
        FetchVectors<kVectorsInL1>(slot);
      }
      ptx::CommitCopies();
    }
    lane_scales_ = ptx::Keep(ring_ + kScalesOffset + LaneId() * sizeof(uint32_t));
#pragma unroll
    for (uint32_t group = 0; group < kGroups; ++group) {
      // Where there is no such vector, the last one stands in.
      const uint32_t vector = min(group * kGroupVectors + LaneId() % 8, vector_count_ - 1);
      lane_rows_[group] =
          ptx::Keep(ring_ + kDepth * kSlotBytes + LaneMatrixRow(vector, vector_count_));
    }
#pragma unroll 1
    for (; units > 0; units -= kDepth) {
      weights_ += kDepth * kUnitBytes;
#pragma unroll
      for (int slot = 0; slot < kDepth && slot < units; ++slot) {
        MultiplyUnit<kVectorsInL1>(slot, /*refill=*/slot + int{kDepth} < units, sums);
      }
    }
  }

 private:
  static constexpr uint32_t kWarpCopyBytes = kWarpSize * sizeof(uint4);
  static constexpr uint32_t kScalesOffset = kHalves * kHalfUnitCodeBytes;
  static constexpr uint32_t kSlotBytes = WeightBytes(kRows);
  static_assert(kHalfUnitCodeBytes == kWarpCopyBytes && kRows <= kTileRows);

  __device__ void FetchWeights(int slot) const {
    const uint8_t* from = weights_ + slot * kUnitBytes;
    const uint32_t to = lane_ring_ + slot * kSlotBytes;
#pragma unroll
    for (uint32_t half = 0; half < kHalves; ++half) {
      ptx::CopyAsyncWithPolicy(to + half * kHalfUnitCodeBytes,
                               from + (half_ + half) * kHalfUnitCodeBytes, policy_);
    }
    ptx::CopyAsyncWithPolicy(to + kScalesOffset, from + 2 * kHalfUnitCodeBytes, policy_,
                             /*wanted=*/lane_offset_ < kUnitScaleBytes);
  }

  template <bool kVectorsInL1>
  __device__ void FetchVectors(int slot) {
    const uint32_t to = lane_ring_ + kDepth * kSlotBytes + slot * unit_bytes_;
#pragma unroll
    for (uint32_t i = 0; i < kVectors * kVectorUnitBytes; i += kWarpCopyBytes) {
      constexpr auto kCopy = kVectorsInL1 ? ptx::CopyAsyncThroughL1 : ptx::CopyAsync;
      kCopy(to + i, vectors_ + i, i + lane_offset_ < unit_bytes_);
    }
    vectors_ += pass_unit_bytes_;
  }

  template <bool kVectorsInL1>
  __device__ void MultiplyUnit(int slot, bool refill, Sums& sums) {
    ptx::WaitForCopiesExcept<kDepth - 1>();
    __syncwarp();
    uint4 codes[kHalves];
#pragma unroll
    for (uint32_t half = 0; half < kHalves; ++half) {
      codes[half] =
          *ptx::SharedPointer<uint4>(lane_ring_ + slot * kSlotBytes + half * kHalfUnitCodeBytes);
    }
    const uint32_t scales = *ptx::SharedPointer<uint32_t>(lane_scales_ + slot * kSlotBytes);
    VectorFragments b[kGroups];
#pragma unroll
    for (uint32_t group = 0; group < kGroups; ++group) {
      LoadVectorFragments(lane_rows_[group] + slot * unit_bytes_, vector_count_, b[group]);
    }
    __syncwarp();
    if (refill) {
      FetchWeights(slot);
      FetchVectors<kVectorsInL1>(slot);
    }
    ptx::CommitCopies();

#pragma unroll
    for (uint32_t half = 0; half < kHalves; ++half) {
      WeightFragments a;
      WeightShare(codes[half], scales, half_ + half).template Decode<Codec>(a);
#pragma unroll
      for (uint32_t i = 0; i < kUnitBlocks; ++i) {
#pragma unroll
        for (uint32_t group = 0; group < kGroups; ++group) {
          ptx::Mma(sums[half][group], a[i], b[group][i]);
        }
      }
    }
  }

  const uint32_t lane_offset_ = LaneId() * uint32_t{sizeof(uint4)};
  const uint32_t vector_count_;
  // Of one unit of the vectors that it takes, and of those of their pass.
  const uint32_t unit_bytes_;
  const uint32_t pass_unit_bytes_;
  const uint32_t half_;
  const ptx::CachePolicy policy_;
  const uint32_t ring_;
  const uint32_t lane_ring_ = ptx::Keep(ring_ + lane_offset_);
  // Where this lane reads in the first slot.
  uint32_t lane_scales_ = 0;
  uint32_t lane_rows_[kGroups] = {};
  // This lane's next bytes to fetch.
  const uint8_t* weights_;
  const uint8_t* vectors_;
};

// Adds a row's chains, `stride` bytes apart in shared memory, as SumOrder says.
__device__ inline float AddChains(uint32_t address, uint32_t stride, const Job& job) {
  // Short rows have one chain, and the loop would be a tenth of their time.
  if (job.parts == 1) return 0.0F + *ptx::SharedPointer<float>(address);
  constexpr uint32_t kLoads = 8;
  float total = 0;
  float slice = 0;
  uint32_t ends = job.slice_ends;
#pragma unroll 1
  for (int left = job.parts; left > 0; left -= kLoads, ends >>= kLoads) {
    float chains[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i, address += stride) {
      chains[i] = i < left ? *ptx::SharedPointer<float>(address) : 0;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      slice += chains[i];
      if ((ends >> i & 1) == 0) continue;
      total += slice;
      slice = 0;
    }
  }
  return total + slice;
}

// Calls visit(offset in bytes, sum) for this lane's sums, laid out as [vector][row].
template <uint32_t kHalves, uint32_t kGroups, typename Visit>
__device__ inline void ForEachWarpSum(SumFragment (&sums)[kHalves][kGroups], uint32_t vector_count,
                                      Visit visit) {
#pragma unroll
  for (uint32_t i = 0; i < kHalves * kGroups; ++i) {
    ForEachSum(sums[i / kGroups][i % kGroups], [&](uint32_t vector, uint32_t row, float sum) {
      vector += i % kGroups * kGroupVectors;
      row += i / kGroups * kHalfTileRows;
      if (vector >= vector_count) return;
      visit((vector * SumsStride(kHalves * kHalfTileRows) + row) * sizeof(float), sum);
    });
  }
}

// Static, because kernel sets that share a codec are built for different GPUs.
template <typename Codec, uint32_t kRows, uint32_t kVectors, uint32_t kDepth, uint32_t kBlocks>
static __global__ void __launch_bounds__(MaxWarps(kVectors) * kWarpSize, 1)
    Gemv(const __grid_constant__ JobTable table) {
  static_assert(SumsBytes(kRows, kVectors) <= RingBytes(kRows, kDepth, kVectors));
  extern __shared__ __align__(128) uint8_t shared_memory[];
  auto* const outputs = reinterpret_cast<Output*>(shared_memory);
  if constexpr (kBlocks > 1) ptx::ArriveAtClusterRelaxed();
  const uint32_t item = blockIdx.x / kBlocks;
  const Job job = table.JobOf(item);
  // Every instruction up to the first fetch delays the launch, and WarpId would add a shuffle.
  const uint32_t warp = threadIdx.x / kWarpSize;
  const uint32_t task = warp * kBlocks + blockIdx.x % kBlocks;
  const uint32_t strip = job.repeats == 1 ? task >= job.parts : task >> (job.parts - 1);
  const uint32_t chain = task - strip * job.parts;
  const uint32_t row = ((item - job.first_item) * job.repeats + strip) * kRows;
  const bool has_rows = strip < job.repeats && row < job.rows;
  const uint32_t first_unit = chain * job.order.chain_units;
  const int units = has_rows ? min(job.order.chain_units, job.units - first_unit) : 0;
  const uint32_t ring_bytes = RingBytes(kRows, kDepth, job.vector_count);
  const uint32_t rings = ptx::SharedAddress(shared_memory) + OutputsBytes(kVectors);

  using Warp = Chain<Codec, kRows, kVectors, kDepth>;
  const RowAddress address = LocateRow(job, has_rows ? row : 0);
  Warp own({address.tiles, row / kHalfTileRows % 2, job.memory + job.vectors_offset(),
            job.vector_count, job.vector_count},
           first_unit, rings + warp * ring_bytes, ptx::KeepInL2(table.cached_share));
  own.FetchFirstWeights(units);
  if (!table.follows_product) ptx::WaitForPreviousLaunch();
  ptx::AllowNextLaunch();
  FetchOutput(outputs[threadIdx.x % kVectors], job, threadIdx.x,
              threadIdx.x < job.vector_count && has_rows);
  // The row whose results this lane stores.
  const uint32_t place = LaneId() % kRows;
  const bool has_bias = address.bias != nullptr && has_rows && row + place < job.rows;
  const float bias = has_bias ? address.bias[place] : 0;
  typename Warp::Sums sums = {};
  // With one chain, all warps want the same vectors, and eight fit in L1. That saves 4% of a search
  // of 1,000,000 x 768 on an H200. With more chains or vectors it costs time, and the second loop
  // would slow the kernel with the shallower ring by 4%.
  if (kVectors == kGroupVectors && kRows == kTileRows && kDepth > 2 && job.parts == 1) {
    own.template Sum</*kVectorsInL1=*/true>(Uniform(units), sums);
  } else {
    own.Sum(Uniform(units), sums);
  }

  const uint32_t stride = kBlocks > 1 ? SumsBytes(kRows, job.vector_count) : ring_bytes;
  const uint32_t first_chain = rings + (kBlocks > 1 ? CeilDiv(job.parts, kBlocks) * ring_bytes
                                                    : strip * job.parts * ring_bytes);
  if constexpr (kBlocks > 1) ptx::WaitForCluster();  // The first block has started.
  ForEachWarpSum(sums, has_rows ? job.vector_count : 0, [&](uint32_t offset, float sum) {
    if constexpr (kBlocks > 1) {
      ptx::StoreInFirstBlock(first_chain + chain * stride + offset, sum);
    } else {
      *ptx::SharedPointer<float>(first_chain + chain * stride + offset) = sum;
    }
  });
  if constexpr (kBlocks > 1) {
    ptx::ArriveAtCluster();
    ptx::WaitForCluster();
  } else {
    __syncthreads();
  }

  // The next launch waits only for this one, which so must not end before the one ahead.
  if (table.follows_product && blockIdx.x == 0) ptx::WaitForPreviousLaunch();
  if (!has_rows || blockIdx.x % kBlocks != 0) return;
  const Epilogue<1> epilogue(job, row + place, &bias);
#pragma unroll 1
  for (uint32_t vector = (chain / kBlocks * kWarpSize + LaneId()) / kRows;
       vector < job.vector_count; vector += CeilDiv(job.parts, kBlocks) * (kWarpSize / kRows)) {
    const uint32_t first = first_chain + (vector * SumsStride(kRows) + place) * sizeof(float);
    epilogue.template Store<kRows>(outputs[vector], {AddChains(first, stride, job)});
  }
}

}  // namespace gemvd::cuda::narrow

#endif  // GEMVD_KERNELS_CUDA_DEVICE_NARROW_CUH_
