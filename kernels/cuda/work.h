// Rows of one matrix times the vectors that one pass over them serves, and how those vectors reach
// the device.

#ifndef GEMVD_KERNELS_CUDA_WORK_H_
#define GEMVD_KERNELS_CUDA_WORK_H_

#include <cstdint>
#include <span>
#include <vector>

#include <absl/status/status.h>

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/plan.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/weight.h"

namespace gemvd::cuda {

struct Work {
  const CudaWeight* weight = nullptr;
  uint32_t matrix = 0;
  // The first row of a panel.
  uint32_t first_row = 0;
  // At most JobTable::kMaxJobRows by the time it is scheduled.
  uint32_t rows = 0;
  // At most JobTable::kMaxJobVectors.
  uint32_t vector_count = 0;
  // As in Job.
  bool only_maxima = false;
  KernelChoice kernel;

  // All rows of a product's matrix.
  static Work ForMatrix(const Product& product, uint32_t vector_count) {
    return {.weight = static_cast<const CudaWeight*>(product.weight),
            .matrix = product.matrix,
            .rows = product.weight->shape().m,
            .vector_count = vector_count};
  }

  uint32_t units() const { return Units(weight->shape().k); }
  uint64_t weight_bytes() const { return MatrixBytes({.m = rows, .k = weight->shape().k}); }

  // It has no memory yet, and does not list its panels.
  Job ToJob() const;

  // For vector `index` of the job, as the device can read it. It sets `output.factor`.
  Conversion ToConversion(const Job& job, uint32_t index, const VectorView& vector, Output output,
                          double* factor_to) const;
};

OutputType OutputTypeOf(FloatType type);

// Sets the kernel of each work of a batch.
void ChooseKernels(std::span<Work> works, const DeviceLimits& device);

// Appends conversions that only copy. `from` is a multiple of 16 bytes that the device can read.
void AddCopy(Bytes from, uint8_t* to, std::vector<Conversion>& conversions);

// For a vector by itself, into `memory` of ConvertedBytes, as Conversion::Type::kConverted takes
// it.
Conversion ConversionAlone(const VectorView& vector, uint32_t k, uint8_t* memory,
                           double* factor_to);
constexpr size_t ConvertedBytes(uint32_t k) {
  return Job::VectorsOffset(1) + VectorBytes(Units(k));
}

// How many of a block's threads would have anything to do. More would only keep the product that
// follows from starting beside it.
uint32_t BusyThreads(const Conversion& conversion);

// Launches conversions. With `overlap`, the first launch may start before the one ahead of it ends.
absl::Status Convert(std::span<const Conversion> conversions, const Gpu& gpu, cudaStream_t stream,
                     bool overlap);

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_WORK_H_
