// A lane's stream, and the buffers that its trips to the GPU fill and clear again. Not thread-safe.
// `gpu` must outlive it.

#ifndef GEMVD_KERNELS_CUDA_LANE_RESOURCES_H_
#define GEMVD_KERNELS_CUDA_LANE_RESOURCES_H_

#include <cstddef>
#include <memory>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "kernels/cuda/arena.h"
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/runtime.h"
#include "kernels/nvfp4/types.h"

namespace gemvd::cuda {

class LaneResources {
 public:
  // Each is large enough that filling it takes a hundred times as long as a trip's fixed cost.
  static constexpr size_t kInputBytes = 33 << 20;
  static constexpr size_t kScratchBytes = 128 << 20;
  static constexpr size_t kResultBytes = 32 << 20;

  static absl::StatusOr<std::unique_ptr<LaneResources>> Create(const Gpu& gpu);

  const Gpu& gpu() const { return gpu_; }
  cudaStream_t stream() const { return stream_.get(); }
  // kSliceSumsBytes on the device.
  float* slice_sums() const { return reinterpret_cast<float*>(slice_sums_.get()); }

  // Whether kernels can use a caller's memory where it is.
  bool ReadsInPlace(Bytes bytes) const;
  bool ReadsInPlace(const VectorView& vector) const;
  bool WritesInPlace(FloatType type, Bytes values) const;

  // Calls copy(i) for each of `count` vectors or results, which have `bytes` to copy in all.
  void CopyOnHost(size_t count, size_t bytes, absl::FunctionRef<void(size_t)> copy) const;

  // For the stream's work to end.
  absl::Status Wait() const;

  // Empties the arenas.
  void Clear();

  // `input` and `results` are pinned host memory, and `scratch` is the device's.
  Arena input;
  Arena scratch;
  Arena results;

 private:
  explicit LaneResources(const Gpu& gpu) : gpu_(gpu) {}

  const Gpu& gpu_;
  PinnedMemory input_memory_;
  DeviceMemory scratch_memory_;
  DeviceMemory slice_sums_;
  PinnedMemory result_memory_;
  Stream stream_;
  Event done_;
};

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_LANE_RESOURCES_H_
