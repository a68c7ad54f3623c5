// The ring of stages in shared memory between a block's producer warp and its consumer warps.
//
// The producer keeps every free stage in flight, whatever the consumers are doing, across tiles and
// jobs alike. That is what keeps memory busy: a warp that both fetches and computes does neither
// while it waits for the other.
//
// Each thread has its own Ring, and all go through the same sequence of stages.

#ifndef GEMVD_KERNELS_CUDA_DEVICE_RING_CUH_
#define GEMVD_KERNELS_CUDA_DEVICE_RING_CUH_

#include <cstdint>

#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/geometry.h"

namespace gemvd::cuda {

// How the producer warp moves contiguous bytes. For any GPU: 16 bytes a lane at a time.
struct LaneCopier {
  static constexpr uint32_t kArrivals = kWarpSize;
  static constexpr bool kNeedsFence = false;

  __device__ static void Copy(uint32_t to, const uint8_t* from, uint32_t bytes,
                              ptx::CachePolicy /*policy*/, uint32_t /*barrier*/) {
    for (uint32_t i = LaneId() * sizeof(uint4); i < bytes; i += kWarpSize * sizeof(uint4)) {
      ptx::CopyAsync(to + i, from + i);
    }
  }

  __device__ static void Arrive(uint32_t barrier) { ptx::ArriveAfterCopies(barrier); }

  // A thread must not exit before its copies have landed.
  __device__ static void Finish() { ptx::WaitForCopies(); }
};

// From Hopper on: one instruction.
struct BulkCopier {
  static constexpr uint32_t kArrivals = 1;
  static constexpr bool kNeedsFence = true;

  __device__ static void Copy(uint32_t to, const uint8_t* from, uint32_t bytes,
                              ptx::CachePolicy policy, uint32_t barrier) {
    if (ptx::ElectOne()) ptx::CopyBulk(to, from, bytes, policy, barrier);
  }

  __device__ static void Arrive(uint32_t barrier) {
    if (ptx::ElectOne()) ptx::Arrive(barrier);
  }

  __device__ static void Finish() {}
};

template <typename Copier, uint32_t kStageBytes>
class Ring {
 public:
  // The whole block constructs it at once.
  __device__ Ring(uint8_t* memory, uint32_t depth)
      : first_(Uniform(ptx::SharedAddress(memory))),
        end_(Uniform(first_ + depth * kSlotBytes)),
        unknown_zero_(depth / (2 * kMaxRingDepth)),
        slot_(first_) {
    // A barrier takes some 60 cycles to set up, so each warp does one.
    static_assert(2 * kMaxRingDepth <= kConsumerWarps);
    const uint32_t warp = WarpId();
    if (LaneId() == 0 && warp < 2 * depth) {
      const uint32_t slot = first_ + warp / 2 * kSlotBytes;
      ptx::InitBarrier(slot + (warp % 2 == 0 ? kFilled : kEmptied),
                       warp % 2 == 0 ? Copier::kArrivals : kConsumerThreads);
      if constexpr (Copier::kNeedsFence) ptx::PublishBarriers();
    }
    __syncthreads();
  }

  // The shared address just past the ring.
  __device__ uint32_t end() const { return end_; }

  // The producer warp: BeginFill, copies to offsets in the stage, EndFill.
  __device__ void BeginFill() const {
    ptx::WaitForPhase(slot_ + kEmptied, parity_ ^ 1);
    // PTX requires a fence somewhere between the consumers' loads and the copy engine's writes.
    if constexpr (Copier::kNeedsFence) ptx::FenceForAsyncAccess();
  }

  __device__ void Copy(uint32_t offset, const uint8_t* from, uint32_t bytes,
                       ptx::CachePolicy policy) const {
    Copier::Copy(slot_ + offset, from, bytes, policy, slot_ + kFilled);
  }

  __device__ void EndFill() {
    Copier::Arrive(slot_ + kFilled);
    Advance();
  }

  // Each consumer warp: BeginRead, loads from offsets in the stage, EndRead.
  __device__ void BeginRead() const { ptx::WaitForPhase(slot_ + kFilled, parity_); }

  template <typename T = uint8_t>
  __device__ const T* At(uint32_t offset) const {
    return ptx::SharedPointer<T>(slot_ + offset);
  }

  // The producer's fence does not hold the copy engine back for a consumer's loads that still wait
  // their turn. So this fences too, which also shows the thread's stores to wgmma...
  __device__ void EndRead() {
    if constexpr (Copier::kNeedsFence) ptx::FenceForAsyncAccess();
    Release(0);
  }

  // ...and this, which is cheaper, makes the release wait for a word that depends on every load.
  __device__ void EndReadOf(uint32_t loaded) { Release(loaded & unknown_zero_); }

  // A stage that holds nothing for this warp still waits for it.
  __device__ void Skip() {
    BeginRead();
    Release(0);
  }

 private:
  static constexpr uint32_t kSlotBytes = SlotBytes(kStageBytes);
  static constexpr uint32_t kFilled = kStageBytes;
  static constexpr uint32_t kEmptied = kFilled + sizeof(uint64_t);

  // One arrival for each warp would be 0.3% faster, but racecheck cannot follow that.
  __device__ void Release(uint32_t zero) {
    ptx::Arrive(slot_ + kEmptied + zero);
    Advance();
  }

  __device__ void Advance() {
    slot_ += kSlotBytes;
    if (slot_ == end_) {
      slot_ = first_;
      parity_ ^= 1;
    }
  }

  const uint32_t first_;
  const uint32_t end_;
  // Zero, but the compiler cannot tell.
  const uint32_t unknown_zero_;
  uint32_t slot_;
  uint32_t parity_ = 0;
};

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_DEVICE_RING_CUH_
