// The GPUs and jobs that the tests of the host's choices plan for.

#ifndef GEMVD_TESTS_KERNELS_CUDA_DEVICES_H_
#define GEMVD_TESTS_KERNELS_CUDA_DEVICES_H_

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <random>

#include "kernels/cuda/plan.h"

namespace gemvd::cuda {

inline constexpr DeviceLimits kH100{
    .sms = 132, .shared_bytes = 227 << 10, .chain_units = MaxChainUnits(90)};

// One without wgmma.
inline DeviceLimits OtherGpu(uint32_t sms, uint32_t shared_kib, int architecture) {
  DeviceLimits device{
      .sms = sms, .shared_bytes = shared_kib << 10, .chain_units = MaxChainUnits(architecture)};
  for (uint32_t i = 0; i < kKernelCount; ++i) {
    device.missing_kernels[i] = kKernelShapes[i].vectors > 64 || kKernelShapes[i].is_scan() ||
                                (kKernelShapes[i].blocks > 1 && architecture < 90);
  }
  return device;
}

inline DeviceLimits AnyGpu(int trial) {
  return std::array{kH100, OtherGpu(108, 163, 80), OtherGpu(170, 99, 120),
                    OtherGpu(4, 99, 86)}[trial % 4];
}

// Spread evenly over orders of magnitude, from 1 to `most`.
inline uint32_t LogUniform(std::mt19937& random, uint32_t most) {
  return std::exp(std::uniform_real_distribution<>(0, std::log(most + 1.0))(random));
}

inline Job JobOf(const Shape& shape, uint32_t vectors, const DeviceLimits& device = kH100) {
  return {.rows = std::min(shape.m, JobTable::kMaxJobRows),
          .units = static_cast<uint16_t>(Units(shape.k)),
          .vector_count = static_cast<uint16_t>(vectors),
          .order = ChooseSumOrder(shape, device)};
}

}  // namespace gemvd::cuda

#endif  // GEMVD_TESTS_KERNELS_CUDA_DEVICES_H_
