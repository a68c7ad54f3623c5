#include "kernels/cuda/lane_resources.h"

#include <cstdint>

namespace gemvd::cuda {

absl::StatusOr<std::unique_ptr<LaneResources>> LaneResources::Create(const Gpu& gpu) {
  RETURN_IF_CUDA_ERROR(cudaSetDevice(gpu.ordinal));
  std::unique_ptr<LaneResources> lane(new LaneResources(gpu));
  ASSIGN_OR_RETURN(lane->input_memory_, NewPinnedMemory(kInputBytes));
  ASSIGN_OR_RETURN(lane->scratch_memory_, NewDeviceMemory(kScratchBytes));
  ASSIGN_OR_RETURN(lane->slice_sums_, NewDeviceMemory(kSliceSumsBytes));
  ASSIGN_OR_RETURN(lane->result_memory_, NewPinnedMemory(kResultBytes));
  ASSIGN_OR_RETURN(lane->stream_, NewStream(Priority::kHigh));
  ASSIGN_OR_RETURN(lane->done_, NewEvent(kSleepingEvent));
  lane->input = Arena(lane->input_memory_.get(), kInputBytes);
  lane->scratch = Arena(lane->scratch_memory_.get(), kScratchBytes);
  lane->results = Arena(lane->result_memory_.get(), kResultBytes);
  return lane;
}

bool LaneResources::ReadsInPlace(Bytes bytes) const {
  return reinterpret_cast<uintptr_t>(bytes.data()) % 16 == 0 && gpu_.pinned->Holds(bytes);
}

bool LaneResources::ReadsInPlace(const VectorView& vector) const {
  return ReadsInPlace(vector.values) &&
         (!vector.is_nvfp4() || gpu_.pinned->Holds(vector.block_scales));
}

bool LaneResources::WritesInPlace(FloatType type, Bytes values) const {
  return reinterpret_cast<uintptr_t>(values.data()) % SizeOf(type) == 0 &&
         (gpu_.result_pool->Holds(values.data()) || gpu_.pinned->Holds(values));
}

// One core copies only 10 GB/s, a fifth of what PCIe carries, so four threads make a large copy
// three times as fast.
void LaneResources::CopyOnHost(size_t count, size_t bytes,
                               absl::FunctionRef<void(size_t)> copy) const {
  // Less is copied before another thread has woken.
  constexpr size_t kThreadBytes = 256 << 10;
  gpu_.helpers->ParallelFor(count, bytes / kThreadBytes, copy);
}

absl::Status LaneResources::Wait() const {
  if (!gpu_.spin) return SleepUntilDone(stream(), done_.get());
  RETURN_IF_CUDA_ERROR(cudaStreamSynchronize(stream()));
  return absl::OkStatus();
}

void LaneResources::Clear() {
  for (Arena* arena : {&input, &scratch, &results}) arena->Clear();
}

}  // namespace gemvd::cuda
