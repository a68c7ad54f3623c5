// Builds a KernelSet from a codec, a copier and a multiplier.

#ifndef GEMVD_KERNELS_CUDA_DEVICE_INSTANTIATE_CUH_
#define GEMVD_KERNELS_CUDA_DEVICE_INSTANTIATE_CUH_

#include <cstddef>
#include <utility>

#include "kernels/cuda/device/grouped.cuh"
#include "kernels/cuda/device/narrow.cuh"
#include "kernels/cuda/device/repack.cuh"
#include "kernels/cuda/device/rescore.cuh"
#include "kernels/cuda/device/scan.cuh"
#include "kernels/cuda/device/wide.cuh"
#include "kernels/cuda/kernel_set.h"

namespace gemvd::cuda {

template <typename Codec, typename Copier, typename Multiplier>
class Kernels {
 public:
  static KernelSet Named(const char* name) {
    return Named(name, std::make_index_sequence<kKernelCount>());
  }

 private:
  template <size_t... kIndices>
  static KernelSet Named(const char* name, std::index_sequence<kIndices...> /*indices*/) {
    return {name,
            reinterpret_cast<const void*>(Repack<Codec>),
            reinterpret_cast<const void*>(narrow::Rescore<Codec>),
            reinterpret_cast<const void*>(grouped::Gemv<Codec>),
            {Gemv<kIndices>()...}};
  }

  template <size_t kIndex>
  static const void* Gemv() {
    constexpr KernelShape kShape = kKernelShapes[kIndex];
    // Clusters came with bulk copies, and the scan kernel needs wgmma.
    if constexpr ((kShape.blocks > 1 && !Copier::kIsAsyncProxy) ||
                  (kShape.is_scan() && !Multiplier::kReadsAsync) ||
                  kShape.vectors > Multiplier::kMaxVectors) {
      return nullptr;
    } else if constexpr (kShape.is_scan()) {
      return reinterpret_cast<const void*>(
          scan::GroupMaxima<Codec, kShape.rows / scan::kItemRows, kShape.vectors, kShape.units>);
    } else if constexpr (kShape.is_narrow()) {
      return reinterpret_cast<const void*>(
          narrow::Gemv<Codec, kShape.rows, kShape.vectors, kShape.units, kShape.blocks>);
    } else {
      return reinterpret_cast<const void*>(
          wide::Gemv<Codec, Copier, Multiplier, kShape.vectors, kShape.units>);
    }
  }
};

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_DEVICE_INSTANTIATE_CUH_
