#include "kernels/cuda/weight.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include <absl/strings/str_format.h>

namespace gemvd::cuda {
namespace {

// Small, so that a copy or a repack holds up a batch for some tens of microseconds at most.
constexpr uint32_t kPieceBytes = 2 << 20;
constexpr uint32_t kStagingBytes = std::max(kPieceBytes, TileBytes(kMaxK));

}  // namespace

void CudaWeight::PoolReleaser::operator()(uint8_t* memory) const {
  // As with Releaser, a failure here is one that the next checked call reports.
  if (cudaSetDevice(ordinal) == cudaSuccess) static_cast<void>(cudaFreeAsync(memory, stream));
}

absl::StatusOr<std::unique_ptr<WeightLoader>> WeightLoader::Create(const Gpu& gpu) {
  std::unique_ptr<WeightLoader> loader(new WeightLoader(gpu));
  cudaMemPoolProps properties{.allocType = cudaMemAllocationTypePinned};
  properties.location = {.type = cudaMemLocationTypeDevice, .id = gpu.ordinal};
  cudaMemPool_t pool = nullptr;
  RETURN_IF_CUDA_ERROR(cudaMemPoolCreate(&pool, &properties));
  loader->pool_.reset(pool);
  // Unmapping memory stalls launches, so the pool keeps what weights give back for the next ones.
  uint64_t keep = std::numeric_limits<uint64_t>::max();
  RETURN_IF_CUDA_ERROR(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep));

  ASSIGN_OR_RETURN(loader->stream_, NewStream(Priority::kLow));
  ASSIGN_OR_RETURN(loader->host_rows_, NewPinnedMemory(kStagingBytes));
  ASSIGN_OR_RETURN(loader->device_rows_, NewDeviceMemory(kStagingBytes));
  ASSIGN_OR_RETURN(loader->repacked_, NewEvent(kSleepingEvent));
  return loader;
}

absl::StatusOr<std::unique_ptr<CudaWeight>> WeightLoader::Load(const Shape& shape,
                                                               std::span<const float> tensor_scales,
                                                               const RowReader& read) {
  RETURN_IF_CUDA_ERROR(cudaSetDevice(gpu_.ordinal));
  ASSIGN_OR_RETURN(CudaWeight::Memory memory, Allocate(shape.l * MatrixBytes(shape)));
  const uint32_t piece_rows = std::max(1U, kPieceBytes / TileBytes(shape.k)) * kTileRows;
  // Its own buffer, so that a stalled disk holds up no other load.
  std::vector<uint8_t> buffer(Shape{.m = std::min(piece_rows, shape.m), .k = shape.k}.bytes());
  uint8_t* tiles = memory.get();
  for (uint32_t matrix = 0; matrix < shape.l; ++matrix) {
    for (uint32_t row = 0; row < shape.m; row += piece_rows) {
      const Shape piece{.m = std::min(piece_rows, shape.m - row), .k = shape.k};
      const MutableBytes rows(buffer.data(), piece.bytes());
      RETURN_IF_ERROR(read(rows.first(piece.code_bytes()), rows.last(piece.scale_bytes())));
      RETURN_IF_ERROR(Repack(piece, rows, tiles));
      tiles += MatrixBytes(piece);
    }
  }
  return std::make_unique<CudaWeight>(shape, tensor_scales, ChooseSumOrder(shape, gpu_.limits),
                                      std::move(memory));
}

absl::StatusOr<CudaWeight::Memory> WeightLoader::Allocate(uint64_t bytes) {
  // Far beyond any GPU, where the allocator's own arithmetic is not to be trusted.
  constexpr uint64_t kAbsurdBytes = uint64_t{1} << 44;
  void* memory = nullptr;
  const cudaError_t error =
      bytes > kAbsurdBytes ? cudaErrorMemoryAllocation
                           : cudaMallocFromPoolAsync(&memory, bytes, pool_.get(), stream_.get());
  if (error == cudaErrorMemoryAllocation) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("%s has no room for a weight of %d bytes", gpu_.name, bytes));
  }
  RETURN_IF_ERROR(ToStatus(error, "cudaMallocFromPoolAsync"));
  return CudaWeight::Memory(static_cast<uint8_t*>(memory), {gpu_.ordinal, stream_.get()});
}

absl::Status WeightLoader::Repack(const Shape& piece, Bytes rows, uint8_t* tiles) {
  constexpr uint32_t kBlockWarps = 4;
  const std::lock_guard lock(mutex_);
  CopyBytes(rows, host_rows_.get());
  RETURN_IF_CUDA_ERROR(cudaMemcpyAsync(device_rows_.get(), host_rows_.get(), rows.size(),
                                       cudaMemcpyHostToDevice, stream_.get()));
  const RepackArguments arguments{.codes = device_rows_.get(),
                                  .scales = device_rows_.get() + piece.code_bytes(),
                                  .tiles = tiles,
                                  .rows = piece.m,
                                  .k = piece.k};
  const LaunchShape shape{.blocks = CeilDiv(Tiles(piece.m) * Units(piece.k), kBlockWarps),
                          .threads = kBlockWarps * kWarpSize};
  RETURN_IF_ERROR(Launch(gpu_.kernels.repack, shape, &arguments, stream_.get()));
  return SleepUntilDone(stream_.get(), repacked_.get());
}

}  // namespace gemvd::cuda
