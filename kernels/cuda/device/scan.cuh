// The kernel for searching a table of short rows with many vectors. It gives only group maxima.
//
// The wide kernel would fetch the vectors again for every 128 rows, which is most of its traffic.
// Here a block keeps one pass of them in shared memory for the whole launch, and each warp streams
// its own groups of rows past them. A row is one chain, so its sum never leaves the registers. On
// 1,000,000 x 768 and an H200, that saves 32% with 64 vectors and 24% with 256.
//
// An item is a group for each warp of a warpgroup. The warpgroups share nothing that changes, so
// while one takes its maxima, the others have the tensor cores. Neighbouring blocks take different
// passes over the same items, and so mostly find the weights in L2.

#ifndef GEMVD_KERNELS_CUDA_DEVICE_SCAN_CUH_
#define GEMVD_KERNELS_CUDA_DEVICE_SCAN_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/device/multipliers.cuh"
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/device/unit_ring.cuh"
#include "kernels/cuda/device/weight_unit.cuh"
#include "kernels/cuda/geometry.h"
#include "kernels/cuda/job.h"

namespace gemvd::cuda::scan {

// The units of one warp's groups, one after another, with kDepth of them on their way. Where a
// group lacks a tile, it gives stale bytes.
template <uint32_t kDepth>
class UnitStream {
 public:
  // The groups start at `first_row`, and are `stride` rows apart. `ring` is a shared address.
  __device__ UnitStream(const Job& job, uint32_t first_row, uint32_t stride, uint32_t ring,
                        ptx::CachePolicy policy)
      : job_(job), stride_(stride), ring_(ring, policy), next_row_(first_row) {
#pragma unroll 1
    for (uint32_t i = 0; i < kDepth; ++i) Refill();
  }

  __device__ void Take(WeightShare (&halves)[2]) {
    ring_.Take(halves);
    Refill();
  }

 private:
  __device__ void Refill() {
    if (unit_ == kGroupTiles * job_.units) StartGroup();
    ring_.Fetch(/*wanted=*/unit_++ < existing_units_);
  }

  __device__ void StartGroup() {
    unit_ = existing_units_ = 0;
    if (next_row_ >= job_.rows) return;
    existing_units_ = min(kGroupTiles, Tiles(job_.rows - next_row_)) * job_.units;
    ring_.Seek(LocateRow(job_, next_row_).tiles);
    next_row_ += stride_;
  }

  const Job& job_;
  const uint32_t stride_;
  UnitRing<kDepth> ring_;
  uint32_t next_row_;
  // In the group that is being fetched.
  uint32_t unit_ = kGroupTiles * job_.units;
  uint32_t existing_units_ = 0;
};

// A warp's sums for one tile. Lane 4g + t has rows g, g + 8, g + 16 and g + 24 of the vectors 2t
// and 2t + 1 of every eight. NaN stands for a row that is left out, since fmaxf passes over it.
template <uint32_t kVectors>
struct TileSums {
  static constexpr uint32_t kLaneRows = 4;
  static constexpr uint32_t kLaneVectors = kVectors / 4;

  // Of the pass, for this lane's vector `i`.
  __device__ static uint32_t Vector(uint32_t i) {
    return i / 2 * kGroupVectors + LaneId() % 4 * 2 + i % 2;
  }

  __device__ float& At(uint32_t i, uint32_t lane_row) {
    return halves[lane_row / 2][i / 2].sums[lane_row % 2 * 2 + i % 2];
  }

  // Turns the sums into results. `bias` is that of the tile's `count` rows, or null for zeros.
  __device__ void AddBias(const Output* outputs, const float* bias, uint32_t count) {
    double terms[kLaneRows];
#pragma unroll
    for (uint32_t r = 0, row = LaneId() / 4; r < kLaneRows; ++r, row += 8) {
      const float term = bias != nullptr && row < count ? bias[row] : 0;
      terms[r] = term == -INFINITY ? nan("") : term;  // kRemovedRowBias.
    }
#pragma unroll
    for (uint32_t i = 0; i < kLaneVectors; ++i) {
      const double factor = outputs[Vector(i)].factor;
#pragma unroll
      for (uint32_t r = 0; r < kLaneRows; ++r) {
        At(i, r) = static_cast<float>(fma(double{At(i, r)}, factor, terms[r]));
      }
    }
  }

  // allowed(vector) has a bit for each of the tile's rows that the vector keeps.
  template <typename Allowed>
  __device__ void Mask(Allowed allowed) {
#pragma unroll
    for (uint32_t i = 0; i < kLaneVectors; ++i) {
      const uint32_t bits = allowed(Vector(i)) >> LaneId() / 4;
#pragma unroll
      for (uint32_t r = 0; r < kLaneRows; ++r) {
        if ((bits >> 8 * r & 1) == 0) At(i, r) = nanf("");
      }
    }
  }

  // Raises maxima[j] to the largest of all rows, for this lane's vector 8j + g. The eight lanes
  // that share those eight vectors trade half of what each still holds, three times.
  __device__ void RaiseMaxima(float (&maxima)[kLaneVectors / 8]) {
#pragma unroll
    for (uint32_t j = 0; j < kLaneVectors / 8; ++j) {
      float held[8];
#pragma unroll
      for (uint32_t i = 8 * j; i < 8 * j + 8; ++i) {
        held[i % 8] = fmaxf(fmaxf(At(i, 0), At(i, 1)), fmaxf(At(i, 2), At(i, 3)));
      }
#pragma unroll
      for (uint32_t half = 4; half > 0; half /= 2) {
        const bool upper = (LaneId() / 4 & half) != 0;
#pragma unroll
        for (uint32_t i = 0; i < half; ++i) {
          const float given = upper ? held[i] : held[i + half];
          const float kept = upper ? held[i + half] : held[i];
          held[i] = fmaxf(kept, __shfl_xor_sync(~0U, given, 4 * half));
        }
      }
      maxima[j] = fmaxf(maxima[j], held[0]);
    }
  }

  SumFragment halves[2][kVectors / kGroupVectors];
};

// A block's vectors and their outputs, in shared memory. The whole block constructs it at once.
template <uint32_t kVectors>
struct Pass {
  __device__ Pass(const Job& job, uint32_t first, uint8_t* memory)
      : count(job.PassCount(first, kVectors)),
        outputs(reinterpret_cast<Output*>(memory)),
        vectors(ptx::SharedAddress(outputs + kVectors)) {
    const uint8_t* const from = job.VectorAddress(first, kVectors);
    for (uint32_t i = threadIdx.x * sizeof(uint4); i < count * VectorBytes(job.units);
         i += blockDim.x * sizeof(uint4)) {
      ptx::CopyAsync(vectors + i, from + i);
    }
    const Output* const all = reinterpret_cast<Output*>(job.memory) + first;
    Output output{};
    if (threadIdx.x < count) output = all[threadIdx.x];
    const uint8_t* const first_mask = all[0].mask;
    if (threadIdx.x < kVectors) outputs[threadIdx.x] = output;
    ptx::WaitForCopies();
    ptx::FenceForAsyncAccess();
    masks_differ = __syncthreads_or(threadIdx.x < count && output.mask != first_mask) != 0;
    common_mask = masks_differ ? nullptr : first_mask;
  }

  const uint32_t count;
  Output* const outputs;
  const uint32_t vectors;
  bool masks_differ;
  // That of every vector, or null.
  const uint8_t* common_mask;
};

// A bit for each row of the tile from `row` on, as Output::mask allows them.
__device__ inline uint32_t TileMask(const uint8_t* mask, uint32_t row) {
  return mask == nullptr ? ~0U : reinterpret_cast<const uint32_t*>(mask)[row / kTileRows];
}

template <typename Codec, uint32_t kVectors, uint32_t kDepth>
__device__ inline void SumTile(UnitStream<kDepth>& stream, const Pass<kVectors>& pass,
                               uint32_t units, TileSums<kVectors>& sums) {
  using Multiplier = WarpgroupMultiplier;
  const uint32_t count = Uniform(pass.count);
  uint32_t vectors = Multiplier::Locate(pass.vectors, count);
  // The tensor cores read one set while the warp decodes into the other.
  WeightFragments a[2];
  uint32_t unit = 0;
#pragma unroll 1
  do {
    WeightShare shares[2];
    stream.Take(shares);
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      shares[half].template Decode<Codec>(a[half]);
      Multiplier::Multiply(sums.halves[half], a[half], vectors, count, /*add=*/unit > 0);
    }
    vectors = Multiplier::Next(vectors, count);
  } while (++unit < units);
#pragma unroll
  for (auto& half : sums.halves) Multiplier::Wait(half);
}

// Its table has one job.
template <typename Codec, uint32_t kWarpgroups, uint32_t kVectors, uint32_t kDepth>
__global__ void __launch_bounds__(kWarpgroups* wide::kWarpgroupThreads, 1)
    GroupMaxima(const __grid_constant__ JobTable table) {
  extern __shared__ __align__(128) uint8_t shared_memory[];
  const Job& job = table.jobs[0];
  const uint32_t warp = WarpId();
  const uint32_t pass_blocks = gridDim.x / job.repeats;
  const uint32_t first_row = (warp / 4 * pass_blocks + blockIdx.x / job.repeats) * kItemRows;
  const uint32_t stride = kWarpgroups * pass_blocks * kItemRows;
  const uint32_t warp_row = warp % 4 * kGroupRows;

  UnitStream<kDepth> stream(
      job, first_row + warp_row, stride,
      ptx::SharedAddress(shared_memory) + PassBytes(kVectors, job.units) + warp * RingBytes(kDepth),
      ptx::KeepInL2(job.repeats > 1 ? 1 : table.cached_share));
  ptx::WaitForPreviousLaunch();
  ptx::AllowNextLaunch();
  const Pass<kVectors> pass(job, blockIdx.x % job.repeats * kVectors, shared_memory);

#pragma unroll 1
  for (uint32_t item_row = first_row; item_row < job.rows; item_row += stride) {
    using Sums = TileSums<kVectors>;
    const uint32_t group_row = item_row + warp_row;
    float maxima[Sums::kLaneVectors / 8];
#pragma unroll
    for (float& maximum : maxima) maximum = nanf("");
#pragma unroll 1
    for (uint32_t row = group_row; row < group_row + kGroupRows; row += kTileRows) {
      // Asked for here, so that it arrives during the products.
      const uint32_t common = row < job.rows ? TileMask(pass.common_mask, row) : 0;
      // Even a warp without rows must join its warpgroup's products.
      Sums sums = {};
      SumTile<Codec>(stream, pass, job.units, sums);
      if (row >= job.rows) continue;
      const uint32_t count = min(kTileRows, job.rows - row);
      if (job.has_bias) sums.AddBias(pass.outputs, LocateRow(job, row).bias, count);
      if (const uint32_t allowed = common & ~0U >> (kTileRows - count); allowed != ~0U)
        sums.Mask([&](uint32_t /*vector*/) { return allowed; });
      if (pass.masks_differ)
        sums.Mask([&](uint32_t vector) { return TileMask(pass.outputs[vector].mask, row); });
      sums.RaiseMaxima(maxima);
    }
#pragma unroll
    for (uint32_t j = 0; j < Sums::kLaneVectors / 8; ++j) {
      const uint32_t vector = Sums::Vector(8 * j + LaneId() / 4);
      if (vector >= pass.count || group_row >= job.rows) continue;
      const Output& output = pass.outputs[vector];
      // Without a bias, the largest sum has the largest result, so only that one is scaled.
      static_cast<float*>(output.c)[group_row / kGroupRows] =
          job.has_bias ? maxima[j] : static_cast<float>(maxima[j] * output.factor);
    }
  }
}

}  // namespace gemvd::cuda::scan

#endif  // GEMVD_KERNELS_CUDA_DEVICE_SCAN_CUH_
