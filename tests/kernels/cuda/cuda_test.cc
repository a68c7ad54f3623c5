// What the CUDA back end promises beyond the suite that all back ends pass.

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "kernels/cuda/cuda_backend.h"
#include "kernels/nvfp4/random.h"
#include "kernels/nvfp4/reference.h"
#include "tests/support/status_matchers.h"

namespace gemvd::cuda {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class CudaTest : public testing::Test {
 protected:
  void SetUp() override {
    auto opened = NewCudaBackend(0);
    if (absl::IsFailedPrecondition(opened.status())) GTEST_SKIP() << opened.status().message();
    ASSERT_OK_AND_ASSIGN(backend, std::move(opened));
  }

  std::unique_ptr<Backend> backend;
};

// The portable kernels, but for one that expects weights in another layout.
KernelSet WithOneWrongKernel(const char* name, uint32_t index) {
  KernelSet kernels = PortableKernels();
  kernels.name = name;
  kernels.gemv[index] = BlackwellKernels().gemv[index];
  return kernels;
}

TEST_F(CudaTest, AnyOneWrongKernelMeansALoudFallBack) {
  EXPECT_THAT(backend->info().warnings, testing::IsEmpty());
  for (uint32_t index = 0; index < kKernelCount; ++index) {
    if (BlackwellKernels().gemv[index] == nullptr) continue;
    auto opened = NewCudaBackend(0, {.kernels = WithOneWrongKernel("mismatched", index)});
    if (absl::IsFailedPrecondition(opened.status())) GTEST_SKIP() << opened.status().message();
    ASSERT_OK(opened);
    EXPECT_THAT((*opened)->info().warnings,
                ElementsAre(HasSubstr("the mismatched kernels failed their self-check")))
        << KernelName({index});
  }
}

// Only Hopper has these, so here the other set supplies the layout.
TEST_F(CudaTest, AnyOneWrongScanKernelMeansALoudFallBack) {
  if (!backend->info().details.starts_with("the hopper kernels")) GTEST_SKIP() << "not Hopper";
  for (uint32_t index = 0; index < kKernelCount; ++index) {
    if (!kKernelShapes[index].is_scan()) continue;
    KernelSet kernels = BlackwellKernels();
    kernels.gemv[index] = HopperKernels().gemv[index];
    ASSERT_OK_AND_ASSIGN(const auto opened, NewCudaBackend(0, {.kernels = kernels}));
    EXPECT_THAT(opened->info().warnings, ElementsAre(HasSubstr(KernelName({index}))));
  }
}

TEST_F(CudaTest, WrongPortableKernelsStopStartUp) {
  auto opened = NewCudaBackend(0, {.kernels = WithOneWrongKernel("portable", 1)});
  if (absl::IsFailedPrecondition(opened.status())) GTEST_SKIP() << opened.status().message();
  EXPECT_THAT(opened, FailsWith(absl::StatusCode::kInternal, "failed their self-check"));
}

TEST_F(CudaTest, NoSuchGpuIsNamed) {
  EXPECT_THAT(NewCudaBackend(99),
              FailsWith(absl::StatusCode::kFailedPrecondition, "there is no GPU 99"));
}

TEST_F(CudaTest, RunningOutOfMemoryFailsOnlyThatLoad) {
  const std::vector<float> scale = {1};
  const Shape too_large{.m = 1 << 20, .k = kMaxK};
  EXPECT_THAT(backend->Load(too_large, scale, ReadRowsFrom({}, {}), {}),
              FailsWith(absl::StatusCode::kResourceExhausted, "no room"));
  EXPECT_OK(backend->NewLane());  // Which loads weights and checks results.
}

TEST_F(CudaTest, LargeWeightWithOverFourGiBOfCodesHasTheRightRows) {
  // The rows repeat with a period that no wrapped offset is a multiple of, and the last is unique.
  const Shape shape{.m = 530'001, .k = 16384};
  ASSERT_GT(shape.code_bytes(), uint64_t{1} << 32);
  if (backend->info().default_memory_budget_bytes < shape.bytes()) GTEST_SKIP() << "a small GPU";
  constexpr uint32_t kPeriod = 101;
  const HostWeight rows = RandomWeight({.m = kPeriod + 1, .k = shape.k}, /*seed=*/1);
  const auto source_of = [&](uint32_t row) { return row + 1 == shape.m ? kPeriod : row % kPeriod; };
  uint32_t next = 0;
  const RowReader read = [&](MutableBytes codes, MutableBytes scales) {
    const size_t code_bytes = shape.row_code_bytes();
    const size_t scale_bytes = shape.row_scale_bytes();
    for (size_t i = 0; i < codes.size() / code_bytes; ++i, ++next) {
      std::copy_n(&rows.codes[source_of(next) * code_bytes], code_bytes, &codes[i * code_bytes]);
      std::copy_n(&rows.block_scales[source_of(next) * scale_bytes], scale_bytes,
                  &scales[i * scale_bytes]);
    }
    return absl::OkStatus();
  };
  ASSERT_OK_AND_ASSIGN(const auto weight, backend->Load(shape, rows.tensor_scales, read, {}));
  ASSERT_OK_AND_ASSIGN(const auto lane, backend->NewLane());

  const HostVector vector = RandomNvfp4Vector(shape.k, /*seed=*/2);
  const Reference reference(rows.matrix(0), vector.view());
  std::array<ExpectedValue, kPeriod + 1> expected;
  for (uint32_t row = 0; row <= kPeriod; ++row) expected[row] = reference.Row(row);
  for (const size_t count : {1, 33}) {  // The narrow and the wide kernel.
    std::vector<std::vector<float>> results(count, std::vector<float>(shape.m));
    std::vector<Product> batch;
    batch.reserve(count);
    for (std::vector<float>& c : results) {
      batch.push_back({.weight = weight.get(),
                       .vector = vector.view(),
                       .c_type = FloatType::kF32,
                       .c = {reinterpret_cast<uint8_t*>(c.data()), c.size() * sizeof(float)}});
    }
    ASSERT_OK(lane->Run(batch));
    for (uint32_t row = 0; row < shape.m; ++row) {
      const auto [exact, tolerance] = expected[source_of(row)];
      ASSERT_NEAR(results.back()[row], exact, tolerance) << "row " << row << " of " << count;
    }
  }
}

}  // namespace
}  // namespace gemvd::cuda
