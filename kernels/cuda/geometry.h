// The shape of the product kernels' thread blocks and of their shared memory, which the host needs
// in order to choose and launch them. Shared by host and device code.

#ifndef GEMVD_KERNELS_CUDA_GEOMETRY_H_
#define GEMVD_KERNELS_CUDA_GEOMETRY_H_

#include <cstdint>

#include "kernels/cuda/job.h"
#include "kernels/cuda/layout.h"

namespace gemvd::cuda {

// Words for one vector's sums. Four spare ones put the lanes that write them in different banks.
constexpr uint32_t SumsStride(uint32_t rows) { return rows + 4; }

// | outputs | each warp's ring, which ends up holding its sums | in a cluster, all warps' sums |
namespace narrow {

// One unit of a strip's weights. Half a tile still comes with the whole tile's scales.
constexpr uint32_t WeightBytes(uint32_t rows) {
  return rows / kHalfTileRows * kHalfUnitCodeBytes + kUnitScaleBytes;
}

constexpr uint32_t OutputsBytes(uint32_t vectors) {
  return RoundUp<uint32_t>(vectors * sizeof(Output), 128);
}

constexpr uint32_t SumsBytes(uint32_t rows, uint32_t vectors) {
  return vectors * SumsStride(rows) * uint32_t{sizeof(float)};
}

constexpr uint32_t RingBytes(uint32_t rows, uint32_t depth, uint32_t vectors) {
  return depth * (WeightBytes(rows) + vectors * kVectorUnitBytes);
}

// Of a row, as Job::slice_ends has a bit for each.
inline constexpr uint32_t kMaxChains = 32;

// The warps of a block: as many as leave each thread the registers for its vectors.
constexpr uint32_t MaxWarps(uint32_t vectors) { return vectors <= 16 ? 32 : 16; }

// The units in flight from each warp of the kernel that scores groups again.
inline constexpr uint32_t kRescoreDepth = 4;

}  // namespace narrow

// | each consumer warpgroup's outputs, sums and bias | the ring's barriers | its stages |
namespace wide {

inline constexpr uint32_t kWarpgroupThreads = 4 * kWarpSize;
inline constexpr uint32_t kWarpgroupRows = 4 * kHalfTileRows;
inline constexpr uint32_t kConsumerWarpgroups = 2;
inline constexpr uint32_t kConsumerThreads = kConsumerWarpgroups * kWarpgroupThreads;
inline constexpr uint32_t kThreads = kConsumerThreads + kWarpgroupThreads;
inline constexpr uint32_t kRows = kConsumerWarpgroups * kWarpgroupRows;
inline constexpr uint32_t kTiles = kRows / kTileRows;
static_assert(kRows == kPanelRows);

inline constexpr uint32_t kMinRingDepth = 2;
// More stages let some SMs run ahead, and leave the others a backlog at the end.
inline constexpr uint32_t kMaxRingDepth = 4;
inline constexpr uint32_t kBarrierBytes = 128;

constexpr uint32_t WorkspaceBytes(uint32_t vectors) {
  return vectors * (sizeof(Output) + SumsStride(kWarpgroupRows) * sizeof(float)) +
         kWarpgroupRows * sizeof(float);
}

constexpr uint32_t FixedBytes(uint32_t vectors) {
  return kConsumerWarpgroups * WorkspaceBytes(vectors) + kBarrierBytes;
}

// | the units of tile 0 | ... | of tile 3 | of the vectors |
constexpr uint32_t StageBytes(uint32_t vectors, uint32_t units) {
  return units * (kTiles * kUnitBytes + vectors * kVectorUnitBytes);
}

// The kernel that adds up slices. A thread takes four rows of one vector.
inline constexpr uint32_t kAddSlicesVectors = 16;
inline constexpr uint32_t kAddSlicesThreads = kAddSlicesVectors * kRows / 4;

}  // namespace wide

// | a pass's outputs | its vectors | each warp's ring |
namespace scan {

inline constexpr uint32_t kGroupTiles = 2;
inline constexpr uint32_t kGroupRows = kGroupTiles * kTileRows;
inline constexpr uint32_t kItemRows = 4 * kGroupRows;
static_assert(kGroupRows == wide::kWarpgroupRows && kPanelRows % kGroupRows == 0);

constexpr uint32_t PassBytes(uint32_t vectors, uint32_t units) {
  return vectors * (sizeof(Output) + VectorBytes(units));
}

constexpr uint32_t RingBytes(uint32_t depth) { return depth * kUnitBytes; }

}  // namespace scan

// | each warp's ring | the memory of the block's jobs |
namespace grouped {

// More would leave no registers for the conversions that run beside the block.
inline constexpr uint32_t kMaxWarps = 20;
inline constexpr uint32_t kDepth = 4;
inline constexpr uint32_t kRingBytes = kDepth * kUnitBytes;

}  // namespace grouped

struct KernelShape {
  enum class Family : uint8_t { kNarrow, kWide, kScan };

  Family family;
  // Narrow: of a strip. Wide: of an item. Scan: of one item from each of a block's warpgroups.
  uint32_t rows;
  // Of a pass. The narrow kernel makes only one.
  uint32_t vectors;
  // Wide: in a stage. Otherwise in a warp's ring.
  uint32_t units;
  // What 16 x 16 weights cost a scheduler when memory keeps up, as measured on an H200.
  uint32_t fragment_cycles;
  // Narrow: the blocks of a cluster, which share the chains of a strip.
  uint32_t blocks = 1;

  constexpr bool is_narrow() const { return family == Family::kNarrow; }
  constexpr bool is_wide() const { return family == Family::kWide; }
  constexpr bool is_scan() const { return family == Family::kScan; }
  // Of OutputType::kGroupMaxima.
  constexpr uint32_t group_rows() const { return is_narrow() ? rows : wide::kWarpgroupRows; }
};

// Among those that would take equally long, the first is chosen.
inline constexpr KernelShape kKernelShapes[] = {
    {KernelShape::Family::kNarrow, 32, 8, 3, 20},
    {KernelShape::Family::kNarrow, 32, 8, 2, 20},
    {KernelShape::Family::kNarrow, 16, 8, 4, 23},
    {KernelShape::Family::kNarrow, 16, 8, 8, 23, 4},
    {KernelShape::Family::kNarrow, 32, 16, 2, 33},
    {KernelShape::Family::kNarrow, 16, 16, 2, 39},
    {KernelShape::Family::kNarrow, 32, 32, 2, 56},
    {KernelShape::Family::kNarrow, 16, 32, 2, 65},
    {KernelShape::Family::kWide, wide::kRows, 32, 4, 38},
    {KernelShape::Family::kWide, wide::kRows, 64, 2, 48},
    {KernelShape::Family::kWide, wide::kRows, 96, 2, 61},
    {KernelShape::Family::kWide, wide::kRows, 128, 2, 74},
    {KernelShape::Family::kScan, 4 * scan::kItemRows, 32, 4, 36},
    {KernelShape::Family::kScan, 3 * scan::kItemRows, 64, 4, 48},
    {KernelShape::Family::kScan, 2 * scan::kItemRows, 128, 3, 74},
};
inline constexpr uint32_t kKernelCount = sizeof(kKernelShapes) / sizeof(KernelShape);

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_GEOMETRY_H_
