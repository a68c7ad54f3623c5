// One warp's ring of kDepth whole units of weights in shared memory. The warp fills it with kDepth
// fetches, and from then on follows each Take with one.

#ifndef GEMVD_KERNELS_CUDA_DEVICE_UNIT_RING_CUH_
#define GEMVD_KERNELS_CUDA_DEVICE_UNIT_RING_CUH_

#include <cstdint>

#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/device/weight_unit.cuh"

namespace gemvd::cuda {

template <uint32_t kDepth>
class UnitRing {
 public:
  // `ring` is a shared address.
  __device__ UnitRing(uint32_t ring, ptx::CachePolicy policy)
      : policy_(policy), first_slot_(ptx::Keep(ring + lane_offset_)) {}

  // The next fetch is of this unit, and later ones of those that follow it.
  __device__ void Seek(const uint8_t* unit) { weights_ = unit + lane_offset_; }

  // Unless `wanted`, nothing is read, and Take will give stale bytes in the unit's place.
  __device__ void Fetch(bool wanted) {
#pragma unroll
    for (uint32_t offset = 0; offset < kUnitBytes; offset += kWarpCopyBytes) {
      const bool inside =
          offset + kWarpCopyBytes <= kUnitBytes || lane_offset_ < kUnitBytes - offset;
      ptx::CopyAsyncWithPolicy(slot_ + offset, weights_ + offset, policy_, wanted && inside);
    }
    ptx::CommitCopies();
    weights_ += kUnitBytes;
    slot_ = slot_ == first_slot_ + (kDepth - 1) * kUnitBytes ? first_slot_ : slot_ + kUnitBytes;
  }

  __device__ void Take(WeightShare (&halves)[2]) const {
    ptx::WaitForCopiesExcept<kDepth - 1>();
    __syncwarp();
    const uint32_t scales = *ptx::SharedPointer<uint32_t>(slot_ + scales_offset_);
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      halves[half] = {*ptx::SharedPointer<uint4>(slot_ + half * kHalfUnitCodeBytes), scales, half};
    }
    __syncwarp();
  }

 private:
  static constexpr uint32_t kWarpCopyBytes = kWarpSize * sizeof(uint4);

  const ptx::CachePolicy policy_;
  const uint32_t lane_offset_ = ptx::Keep(WeightUnit::CodesOffset(0));
  // From this lane's codes in a slot to its scales.
  const uint32_t scales_offset_ =
      ptx::Keep(WeightUnit::ScalesOffset() - WeightUnit::CodesOffset(0));
  // These three addresses are of this lane's bytes.
  const uint32_t first_slot_;
  uint32_t slot_ = first_slot_;
  const uint8_t* weights_ = nullptr;
};

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_DEVICE_UNIT_RING_CUH_
