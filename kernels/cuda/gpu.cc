#include "kernels/cuda/gpu.h"

#include <utility>
#include <vector>

#include <absl/strings/str_format.h>

#include "kernels/cuda/runtime.h"

namespace gemvd::cuda {

CudaVersions InstalledVersions() {
  CudaVersions versions{.runtime = CUDART_VERSION};
  if (cudaDriverGetVersion(&versions.driver) != cudaSuccess) versions.driver = 0;
  return versions;
}

absl::StatusOr<Gpu> OpenGpu(int ordinal, uint32_t copy_threads) {
  const CudaVersions versions = InstalledVersions();
  RETURN_IF_ERROR(CheckDriver(versions));
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s (%s); see whether nvidia-smi lists the GPU here, and CUDA_VISIBLE_DEVICES allows it",
        cudaGetErrorString(error), Describe(versions)));
  }
  if (ordinal >= count) {
    return absl::FailedPreconditionError(
        absl::StrFormat("there is no GPU %d; this machine has %d", ordinal, count));
  }
  cudaDeviceProp properties{};
  RETURN_IF_CUDA_ERROR(cudaGetDeviceProperties(&properties, ordinal));
  const Card card{.name = properties.name,
                  .architecture = properties.major * 10 + properties.minor,
                  .memory_bytes = properties.totalGlobalMem,
                  .is_integrated = properties.integrated != 0,
                  .has_memory_pools = properties.memoryPoolsSupported != 0,
                  .versions = versions};
  RETURN_IF_ERROR(CheckArchitecture(card));
  if (const cudaError_t error = cudaSetDevice(ordinal); error != cudaSuccess) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s cannot be opened: %s; see in nvidia-smi whether other processes hold it",
        Describe(card), cudaGetErrorString(error)));
  }
  const DeviceLimits limits{
      .sms = static_cast<uint32_t>(properties.multiProcessorCount),
      .shared_bytes = static_cast<uint32_t>(properties.sharedMemPerBlockOptin),
      .chain_units = MaxChainUnits(card.architecture),
      .l2_bytes = static_cast<uint32_t>(properties.l2CacheSize)};
  // Enough for the replies to a few thousand requests in flight.
  constexpr size_t kResultPoolBytes = 128 << 20;
  ASSIGN_OR_RETURN(PinnedMemory results, NewPinnedMemory(kResultPoolBytes));
  return Gpu{.ordinal = ordinal,
             .card = card,
             .limits = limits,
             .result_pool = std::make_shared<ResultPool>(std::move(results), kResultPoolBytes),
             .pinned = std::make_shared<PinnedRanges>(),
             .helpers = std::make_shared<cpu::ThreadPool>(copy_threads)};
}

KernelSet BestKernels(int architecture) {
  const KernelFamily family = BestFamily(architecture);
  if (family == KernelFamily::kHopper) return HopperKernels();
  return family == KernelFamily::kBlackwell ? BlackwellKernels() : PortableKernels();
}

absl::Status UseKernels(const KernelSet& kernels, Gpu& gpu) {
  cudaFuncAttributes attributes{};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, kernels.gemv.front());
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
    return absl::FailedPreconditionError(absl::StrFormat("the %s kernels are not built for sm_%d",
                                                         kernels.name, gpu.card.architecture));
  }
  RETURN_IF_ERROR(ToStatus(error, "cudaFuncGetAttributes"));
  // The setting is the whole process's, so it is the GPU's own limit even if `gpu` has a lower one.
  int shared_bytes = 0;
  RETURN_IF_CUDA_ERROR(
      cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu.ordinal));
  // An SM must be empty to change how it divides L1 and shared memory, so all kernels divide alike.
  const auto prefer_shared_memory = [](const void* kernel) {
    return cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                cudaSharedmemCarveoutMaxShared);
  };
  using enum SelectArguments::Input;
  for (const void* kernel :
       {kernels.repack, ConvertKernel(), ConvertListedKernel(), AddSlicesKernel(), AddSlotsKernel(),
        SelectKernel(kGroupMaxima), SelectKernel(kUnrounded), SelectKernel(kCandidates)}) {
    RETURN_IF_CUDA_ERROR(prefer_shared_memory(kernel));
  }
  std::vector<const void*> products = {kernels.rescore, kernels.grouped};
  for (uint32_t index = 0; index < kKernelCount; ++index) {
    gpu.limits.missing_kernels[index] = kernels.gemv[index] == nullptr;
    if (kernels.gemv[index] != nullptr) products.push_back(kernels.gemv[index]);
  }
  for (const void* kernel : products) {
    RETURN_IF_CUDA_ERROR(prefer_shared_memory(kernel));
    RETURN_IF_CUDA_ERROR(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
  gpu.kernels = kernels;
  gpu.translated = attributes.ptxVersion < 90 && gpu.card.architecture >= 90;
  // Code from sm_80's does not wait for the launch ahead.
  gpu.overlaps_launches = attributes.ptxVersion >= 90;
  return absl::OkStatus();
}

}  // namespace gemvd::cuda
