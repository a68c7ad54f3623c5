// The kernel for up to 64 vectors a matrix, too many to hold, so they stream along with the
// weights.
//
// One block an SM works through its tiles two at a time. Its consumers form four crews of four
// warps, one crew for each part of the sum. A stage of the ring is a quad of units from both tiles
// and from every vector, and crew p takes unit p of it:
//
//                 crew 0    crew 1    crew 2    crew 3
//   tile t        warp 0    warp 4    warp 8    warp 12     rows 0-15
//                 warp 1    warp 5    warp 9    warp 13     rows 16-31
//   tile t + 1    warp 2    warp 6    warp 10   warp 14
//                 warp 3    warp 7    warp 11   warp 15
//
// A crew's warps share the decoding of the vectors, through a slab in shared memory, and each
// decodes its own weights into registers. The quads come chain by chain, not in K's order, so that
// one set of sums in registers is enough; finished chains add up in shared memory.

#ifndef GEMVD_KERNELS_CUDA_DEVICE_WIDE_CUH_
#define GEMVD_KERNELS_CUDA_DEVICE_WIDE_CUH_

#include <cstdint>

#include "kernels/cuda/device/block_work.cuh"
#include "kernels/cuda/device/multipliers.cuh"
#include "kernels/cuda/device/operands.cuh"
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/device/ring.cuh"
#include "kernels/cuda/geometry.h"
#include "kernels/cuda/job.h"

namespace gemvd::cuda::wide {

// One barrier is enough. But beside wgmma, racecheck before version 2026.1 now and then overlooks a
// single one, and the second costs no time that can be measured.
__device__ inline void SyncAllCrews() {
  SyncConsumers();
  SyncConsumers();
}

template <int kVectors>
struct Workspace {
  static constexpr int kGroups = kVectors / kGroupVectors;

  // A crew fills one while its tensor cores may still be reading the other.
  Slab<kGroups> slabs[kParts][2];
  float sums[kParts][kVectors][SumsStride(kRows)];
};

// A stage is | quad of tile t | quad of tile t + 1 | quad of each vector |.
template <VectorFormat kFormat, typename Ring>
__device__ inline void Produce(Ring& ring, const Job& job, uint32_t tile, uint32_t end_tile,
                               ptx::CachePolicy policy) {
  const uint32_t chains = 1U << job.log2_chains;
  const uint32_t vector_bytes = job.vector_count * QuadBytes(kFormat);
#pragma unroll 1
  for (uint32_t first_chain = 0; first_chain < chains; first_chain += kParts) {
#pragma unroll 1
    for (uint32_t unit = first_chain; unit < job.units; unit += chains) {
      const uint8_t* weights = UnitAddress(job, tile, unit);
      const uint32_t bytes = min(kQuadUnits, job.units - unit) * kUnitBytes;
      ring.BeginFill();
      ring.Copy(0, weights, bytes, policy);
      if (tile + 1 < end_tile) {
        ring.Copy(kStageWeightBytes / 2, weights + job.tile_stride, bytes, policy);
      }
      ring.Copy(kStageWeightBytes, job.vectors + unit / kQuadUnits * vector_bytes, vector_bytes,
                ptx::KeepInL2(1));
      ring.EndFill();
    }
  }
}

// One warp of a crew. Where a job has no such row or vector, the stage holds stale bytes; they only
// reach sums that are never stored.
template <typename Codec, typename Ring, typename Multiplier, VectorFormat kFormat, int kVectors>
class Consumer {
 public:
  __device__ Consumer(Ring& ring, Workspace<kVectors>& workspace)
      : ring_(ring), workspace_(workspace) {}

  // Leaves this warp's rows of its crew's part in the workspace.
  __device__ void SumPart(const Job& job) {
    const uint32_t chains = 1U << job.log2_chains;
#pragma unroll 1
    for (uint32_t first_chain = 0; first_chain < chains; first_chain += kParts) {
      SumFragment sums[kGroups] = {};
      uint32_t unit = first_chain + part_;
      // Unrolled so that the slabs' addresses are constants.
#pragma unroll 1
      for (; unit < job.units; unit += chains) {
        MultiplyUnit(sums, 0);
        unit += chains;
        if (unit >= job.units) break;
        MultiplyUnit(sums, 1);
      }
      if (unit - part_ < job.units) ring_.Skip();  // The last quad is too short for this crew.
      Multiplier::Wait(sums);

      // Frees the crew's slabs, and the first time, the last tiles' sums as well.
      SyncAllCrews();
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        ForEachSum(sums[group], [&](uint32_t vector, uint32_t row, float sum) {
          float& total =
              workspace_.sums[part_][group * kGroupVectors + vector][member_ * kHalfTileRows + row];
          total = first_chain == 0 ? sum : total + sum;
        });
      }
    }
  }

 private:
  static constexpr int kGroups = Workspace<kVectors>::kGroups;
  // This warp decodes consecutive entries of the slab, which has two octets for each group.
  static constexpr int kOctets = 2 * kGroups / kCrewWarps;
  static constexpr int kPieceOctets = kOctets < 2 ? 1 : 2;
  static constexpr int kPieces = kOctets / kPieceOctets;
  using Piece = VectorPiece<kFormat, kPieceOctets>;

  __device__ void SyncCrew() const { ptx::NamedBarrier(2 + part_, kCrewWarps * kWarpSize); }

  __device__ void MultiplyUnit(SumFragment (&sums)[kGroups], int turn) {
    constexpr uint32_t kGroupBytes = kGroupVectors * QuadBytes(kFormat);
    ring_.BeginRead();
    Piece pieces[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      pieces[i] = Piece::Read(ring_.At(values_offset_) + i * kGroupBytes,
                              ring_.At(scale_offset_) + i * kGroupBytes);
    }
    const WeightShare share(*ring_.template At<uint4>(codes_offset_),
                            *ring_.template At<uint32_t>(scales_offset_), member_ % 2);
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      Multiplier::Put(
          first_octet_ + turn * sizeof(Slab<kGroups>) + i * kWarpSize * sizeof(DecodedOctet),
          pieces[i / kPieceOctets].template Decode<Codec>(i % kPieceOctets));
    }

    // Past the barrier, this slab is whole, and every warp is done with the other one.
    Multiplier::Wait(sums);
    WeightFragments a;
    share.Decode<Codec>(a);
    ring_.EndRead();
    SyncCrew();
    Multiplier::Multiply(sums, a, workspace_.slabs[part_][turn]);
  }

  Ring& ring_;
  Workspace<kVectors>& workspace_;
  const uint32_t part_ = WarpId() / kCrewWarps;
  const uint32_t member_ = WarpId() % kCrewWarps;
  const uint32_t group_ = member_ * kOctets / 2;
  const uint32_t octet_ = member_ * kOctets % 2;
  const uint32_t first_octet_ =
      ptx::Keep(ptx::SharedAddress(&workspace_.slabs[part_][0].octets[group_][octet_][LaneId()]));

  // Of this lane's shares, in a stage.
  const uint32_t unit_offset_ = (member_ / 2 * kQuadUnits + part_) * kUnitBytes;
  const uint32_t codes_offset_ = ptx::Keep(unit_offset_ + WeightUnit::CodesOffset(member_ % 2));
  const uint32_t scales_offset_ = ptx::Keep(unit_offset_ + WeightUnit::ScalesOffset());
  const uint32_t quad_offset_ =
      kStageWeightBytes + (group_ * kGroupVectors + LaneId() / 4) * QuadBytes(kFormat);
  const uint32_t block_ = part_ * kUnitBlocks + LaneId() % 4;
  const uint32_t values_offset_ = ptx::Keep(quad_offset_ + OctetOffset<kFormat>(block_, octet_));
  const uint32_t scale_offset_ = ptx::Keep(quad_offset_ + ScaleOffset(block_));
};

template <int kVectors>
__device__ inline void StoreRows(const Job& job, const Workspace<kVectors>& workspace,
                                 const Output* outputs, uint32_t first_row, uint32_t end_row) {
  constexpr uint32_t kPartWords = sizeof(workspace.sums[0]) / sizeof(float);
  const uint32_t row = threadIdx.x % kRows;
  if (first_row + row >= end_row) return;
#pragma unroll 2
  for (uint32_t vector = threadIdx.x / kRows; vector < job.vector_count;
       vector += kConsumerThreads / kRows) {
    const float sum = AddChains<kPartWords>(&workspace.sums[0][vector][row], kParts);
    StoreResult(outputs[vector], first_row + row, sum);
  }
}

template <typename Codec, typename Copier, typename Multiplier, VectorFormat kFormat, int kVectors>
__global__ void __launch_bounds__(kBlockThreads, 1) Gemv(const __grid_constant__ JobTable table) {
  static_assert(sizeof(Workspace<kVectors>) == FixedBytes(kVectors));
  static_assert(Copier::kNeedsFence || !Multiplier::kNeedsFence, "the ring's fence serves both");

  extern __shared__ __align__(128) uint8_t shared_memory[];

  __shared__ Output outputs[kVectors];
  auto& workspace = *reinterpret_cast<Workspace<kVectors>*>(shared_memory);
  PrefetchFirstUnits(table);
  Ring<Copier, StageBytes(kFormat, kVectors)> ring(shared_memory + sizeof(workspace),
                                                   table.ring_depth);
  ptx::WaitForPreviousLaunch();
  ptx::AllowNextLaunch();

  if (WarpId() == kConsumerWarps) {
    const ptx::CachePolicy policy = ptx::KeepInL2(table.cached_share);
    ForEachJob(table, [&](const Job& job, uint32_t first_tile, uint32_t end_tile) {
      for (uint32_t tile = first_tile; tile < end_tile; tile += kTiles) {
        Produce<kFormat>(ring, job, tile, end_tile, policy);
      }
    });
    Copier::Finish();
  } else {
    Consumer<Codec, decltype(ring), Multiplier, kFormat, kVectors> consumer(ring, workspace);
    ForEachJob(table, [&](const Job& job, uint32_t first_tile, uint32_t end_tile) {
      HoldOutputs(job, outputs);
      for (uint32_t tile = first_tile; tile < end_tile; tile += kTiles) {
        consumer.SumPart(job);
        SyncAllCrews();
        StoreRows(job, workspace, outputs, tile * kTileRows, min(end_tile * kTileRows, job.rows));
      }
      SyncAllCrews();  // The next job replaces the outputs.
    });
  }
}

}  // namespace gemvd::cuda::wide

#endif  // GEMVD_KERNELS_CUDA_DEVICE_WIDE_CUH_
