// The PTX instructions that the kernels use, each wrapped once.

#ifndef GEMVD_KERNELS_CUDA_DEVICE_PTX_CUH_
#define GEMVD_KERNELS_CUDA_DEVICE_PTX_CUH_

#include <cstdint>
#include <cstring>

#include "kernels/cuda/layout.h"

namespace gemvd::cuda {

// Two FP16 values, the first in the low half.
using HalfPair = uint32_t;

// One lane's share of the operands of a 16 x 16 by 16 x 8 product.
struct WeightFragment {
  HalfPair pairs[4];  // Rows g, g + 8, g, g + 8.
};
struct VectorFragment {
  HalfPair pairs[2];  // Vector g.
};
struct SumFragment {
  float sums[4];  // Row g of vectors 2t and 2t + 1, then row g + 8 of the same.
};

// The weights of the four products that cover a unit's columns.
using WeightFragments = WeightFragment[kUnitBlocks];

__device__ inline uint32_t LaneId() { return threadIdx.x % kWarpSize; }

// For a value that all lanes share. Knowing that, the compiler can use uniform registers.
__device__ inline uint32_t Uniform(uint32_t value) { return __shfl_sync(~0U, value, 0); }

__device__ inline uint32_t WarpId() { return Uniform(threadIdx.x / kWarpSize); }

// Exact below 2^16, in a third of the time of an integer division.
__device__ inline uint32_t DivideSmall(uint32_t value, uint32_t divisor) {
  return static_cast<uint32_t>(__fdividef(value + 0.5F, divisor));
}

// Has a few threads read `value`, which may be far away in the host's memory, for the whole block.
// A kernel may call it once for each type.
template <typename T>
__device__ inline T ReadForBlock(const T& value) {
  static_assert(alignof(T) == alignof(uint4));
  __shared__ uint4 pieces[sizeof(T) / sizeof(uint4)];
  if (threadIdx.x < sizeof(T) / sizeof(uint4)) {
    pieces[threadIdx.x] = reinterpret_cast<const uint4*>(&value)[threadIdx.x];
  }
  __syncthreads();
  T copy;
  memcpy(&copy, pieces, sizeof copy);
  return copy;
}

namespace ptx {

// Shared memory has 32-bit addresses of its own.
__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename T = uint8_t>
__device__ inline T* SharedPointer(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Hides where a value came from. The compiler would otherwise save a register by computing it anew
// in each turn of a loop, and instructions are what the loops are short of.
__device__ inline uint32_t Keep(uint32_t value) { return __shfl_sync(~0U, value, LaneId()); }

// Loads four 8 x 8 matrices of FP16, a register of each lane for each. Each lane names one of the
// 32 rows.
__device__ inline uint4 LoadMatrices(uint32_t row) {
  uint4 pairs;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
               : "r"(row)
               : "memory");
  return pairs;
}

__device__ inline void Mma(SumFragment& c, const WeightFragment& a, const VectorFragment& b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c.sums[0]), "+f"(c.sums[1]), "+f"(c.sums[2]), "+f"(c.sums[3])
      : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b.pairs[0]),
        "r"(b.pairs[1]));
}

using CachePolicy = uint64_t;

// L2 treats this share of the lines, chosen by address, as usual, and lets the rest go first.
__device__ inline CachePolicy KeepInL2(float share) {
  CachePolicy policy = 0;
  if (share == 0) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.L2::evict_first.b64 %0, %1;"
        : "=l"(policy)
        : "f"(share));
  }
  return policy;
}

// If `wanted`, starts a copy of 16 bytes from global to shared memory, past L1. The compiler would
// turn an `if` around it into a branch.
__device__ inline void CopyAsync(uint32_t shared, const void* global, bool wanted = true) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(shared),
      "l"(global), "r"(uint32_t{wanted})
      : "memory");
}

// The same through L1, for bytes that other warps of the SM will want.
__device__ inline void CopyAsyncThroughL1(uint32_t shared, const void* global, bool wanted) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;"
      "@wanted cp.async.ca.shared.global [%0], [%1], 16; }" ::"r"(shared),
      "l"(global), "r"(uint32_t{wanted})
      : "memory");
}

// `shared` must come from Keep. If ptxas 13.0 finds a part of it that all lanes share, it emits an
// illegal instruction.
__device__ inline void CopyAsyncWithPolicy(uint32_t shared, const void* global, CachePolicy policy,
                                           bool wanted = true) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %3, 0;"
      "@wanted cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2; }" ::"r"(shared),
      "l"(global), "l"(policy), "r"(uint32_t{wanted})
      : "memory");
}

__device__ inline void CopyWordAsync(uint32_t shared, const void* global, bool wanted) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;"
      "@wanted cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(shared),
      "l"(global), "r"(uint32_t{wanted})
      : "memory");
}

// Makes a group of this thread's copies since the last one.
__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kLatestGroups>
__device__ inline void WaitForCopiesExcept() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatestGroups) : "memory");
}

__device__ inline void WaitForCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void PrefetchToL2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// A barrier is eight bytes of shared memory. A phase ends with the last of `arrivals`, and the next
// one begins.
__device__ inline void InitBarrier(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void Arrive(uint32_t barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier)
               : "memory");
}

// Arrives once this thread's CopyAsyncs have landed.
__device__ inline void ArriveAfterCopies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

#if __CUDA_ARCH__ >= 900
#define GEMVD_POLL "try_wait"  // Sleeps in hardware.
#else
#define GEMVD_POLL "test_wait"
#endif

// Waits until the latest phase with this parity has ended. A new barrier counts as past a phase 1.
__device__ inline void WaitForPhase(uint32_t barrier, uint32_t parity) {
  asm volatile("{ .reg .pred ended; again: mbarrier." GEMVD_POLL
               ".parity.shared.b64 ended, [%0], %1; @!ended bra again; }" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

#undef GEMVD_POLL

// From sm_90 on: true in one lane of the warp, in a way that lets the compiler know it.
__device__ inline bool ElectOne() {
  uint32_t elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected != 0;
}

// From sm_90 on: orders this thread's loads and stores of shared memory before later accesses by
// the copy engine or by wgmma, which a barrier alone does not.
__device__ inline void FenceForAsyncAccess() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// From sm_90 on: the lighter fence between setting up a barrier and the copy engine's use of it.
__device__ inline void PublishBarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// From sm_90 on: arrives, and makes the phase also wait for this many bytes of bulk copies.
__device__ inline void ArriveAndExpect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// From sm_90 on: has the copy engine move a multiple of 16 bytes, and count them at the barrier.
// Naming shared::cluster instead would take a slow path through the driver on sm_120.
__device__ inline void CopyBulk(uint32_t shared, const void* global, uint32_t bytes,
                                CachePolicy policy, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared),
      "l"(global), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// A barrier among some of a block's warps. Number 0 belongs to __syncthreads.
__device__ inline void NamedBarrier(uint32_t number, uint32_t threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// From sm_90 on: a barrier among all threads of a cluster's blocks, in two halves. The first kind
// of arrival orders no memory.
__device__ inline void ArriveAtClusterRelaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ inline void ArriveAtCluster() {
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
}

__device__ inline void WaitForCluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// From sm_90 on: stores at this address in the shared memory of the cluster's first block.
__device__ inline void StoreInFirstBlock(uint32_t shared, float value) {
  asm volatile(
      "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, 0;"
      "st.shared::cluster.f32 [there], %1; }" ::"r"(shared),
      "f"(value)
      : "memory");
}

// The rest is for launches that overlap, and does nothing before sm_90, where none do.

__device__ inline void AllowNextLaunch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void WaitForPreviousLaunch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace ptx
}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_DEVICE_PTX_CUH_
