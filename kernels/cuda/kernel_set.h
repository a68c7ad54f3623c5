// The compiled kernels, as addresses for cudaLaunchKernelExC, and the arguments that each takes.
// Only the files that define them need the CUDA compiler.

#ifndef GEMVD_KERNELS_CUDA_KERNEL_SET_H_
#define GEMVD_KERNELS_CUDA_KERNEL_SET_H_

#include <array>
#include <cstdint>

#include "kernels/cuda/geometry.h"
#include "kernels/cuda/job.h"

namespace gemvd::cuda {

// What an update changes in one tile.
struct TileUpdate {
  static constexpr uint32_t kUnchanged = ~0U;

  // Either is null if nothing there changes.
  uint8_t* tile;
  float* bias;
  // For each row: where it is among RepackArguments' rows, and its bias, or NaN to leave that.
  uint32_t sources[kTileRows];
  float new_bias[kTileRows];
};

// A warp for each unit. It packs all `rows` into `tiles`, unless there are `updates`.
struct RepackArguments {
  const uint8_t* codes;
  const uint8_t* scales;
  uint32_t rows;
  uint32_t k;
  uint32_t tile_count;
  uint8_t* tiles;
  const TileUpdate* updates;
};

// Computes the rows of each vector's best groups, as OutputType::kUnrounded. A block takes a tile
// of a group, with a warp for each chain, and blockIdx.y counts the vectors from `first_vector`.
struct RescoreArguments {
  Job job;
  uint32_t first_vector;
  uint32_t pass_vectors;
  uint32_t group_rows;
  const Candidate* groups;  // [vector][group]
  double* values;           // [vector][group][row]
};

// Kernels that agree on how weights are repacked.
struct KernelSet {
  const char* name;
  const void* repack;
  const void* rescore;
  // Takes a GroupedTable.
  const void* grouped;
  // One for each of kKernelShapes, or null where the set has none. They take a JobTable.
  std::array<const void*, kKernelCount> gemv;
};

// For every GPU from sm_80 on.
KernelSet PortableKernels();
// For sm_90a: bulk copies, clusters and wgmma.
KernelSet HopperKernels();
// For the families of sm_100, sm_110 and sm_120: bulk copies, clusters and the FP4 conversion,
// which sm_90a emulates for tests.
KernelSet BlackwellKernels();

// At most, in a block of either of these. It may have any whole number of warps.
inline constexpr uint32_t kConvertThreads = 512;
// Takes a ConversionTable.
const void* ConvertKernel();
// Takes a pointer to a ListedConversion for each block.
const void* ConvertListedKernel();

// Takes a pointer to a SlotSum for each blockIdx.x. The blocks along y share its values.
inline constexpr uint32_t kAddSlotsThreads = 512;
const void* AddSlotsKernel();

// Takes the JobTable of a wide launch whose items are slices. blockIdx.x is the item, and
// blockIdx.y counts the kAddSlicesVectors of that kernel's pass.
const void* AddSlicesKernel();

// Each block keeps the `keep` best of its kSelectSpan inputs, and fills up with NaN.
// blockIdx.y is the vector.
inline constexpr uint32_t kSelectThreads = 1024;
inline constexpr uint32_t kSelectSpan = 16 * kSelectThreads;
struct SelectArguments {
  // Floats, doubles and Candidates.
  enum class Input : uint8_t { kGroupMaxima, kUnrounded, kCandidates };

  Input type;
  const void* input;  // [vector][count]
  uint32_t count;
  // If the input is RescoreArguments::values, its `groups` and `group_rows`.
  const Candidate* groups;
  uint32_t group_rows;
  uint32_t keep;
  // Whether each block puts them in order. Then `keep` is at most kSelectThreads.
  bool sorts;
  Candidate* kept;  // [vector][SelectedCount(count, keep)]
};
const void* SelectKernel(SelectArguments::Input type);

constexpr uint32_t SelectedCount(uint32_t count, uint32_t keep) {
  return count / kSelectSpan * keep + (count % kSelectSpan < keep ? count % kSelectSpan : keep);
}

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_KERNEL_SET_H_
