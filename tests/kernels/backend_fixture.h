// The fixture of the tests that every back end must pass, and the inputs that they share.

#ifndef GEMVD_TESTS_KERNELS_BACKEND_FIXTURE_H_
#define GEMVD_TESTS_KERNELS_BACKEND_FIXTURE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "kernels/backend.h"
#include "kernels/nvfp4/arrays.h"
#include "kernels/nvfp4/random.h"
#include "tests/kernels/backends_under_test.h"

namespace gemvd {

inline constexpr FloatType kFloatTypes[] = {FloatType::kF16, FloatType::kBF16, FloatType::kF32};
inline constexpr uint8_t kCodeOfOne = 0x2;
inline constexpr uint8_t kScaleOfOne = 0x38;

struct LoadedWeight {
  HostWeight host;
  std::unique_ptr<ResidentWeight> resident;
  Backend* backend = nullptr;
};

struct Query {
  const LoadedWeight* weight = nullptr;
  uint32_t matrix = 0;
  HostVector vector;
  FloatType c_type = FloatType::kF32;
  uint32_t top_k = 0;
  std::optional<Bytes> row_mask;
};

struct Answer {
  std::vector<uint8_t> c;
  std::vector<uint32_t> top_rows;

  friend bool operator==(const Answer&, const Answer&) = default;
};

// Vectors are NVFP4, F16, BF16 or F32.
inline constexpr uint32_t kVectorKinds = 4;

// The kind is `seed` modulo kVectorKinds.
HostVector RandomVector(uint32_t k, uint64_t seed, ScaleRange range = ScaleRange::kTame);

HostVector FloatVector(FloatType type, const std::vector<double>& values);

// A random vector of each kind, for the first matrix.
std::vector<Query> EachKindOfVector(const LoadedWeight& weight,
                                    ScaleRange range = ScaleRange::kTame);

// Every code is zero, and every scale 1.
HostWeight ZeroWeight(const Shape& shape);

HostWeight IdentityWeight(uint32_t size);

// `index` counts the elements of all rows. That code must still be zero.
void SetCode(HostWeight& weight, uint64_t index, uint8_t code);

// Runs one batch, with its vectors misaligned, and results poisoned and between guard bytes. Those
// take turns to lie in the back end's result memory, in ordinary memory, and misaligned in each.
std::vector<Answer> RunBatch(Lane& lane, const std::vector<Query>& queries,
                             BatchReport* cost = nullptr);

// Compares every answer with the float64 reference.
void ExpectWithinBound(const std::vector<Query>& queries, const std::vector<Answer>& answers);

class BackendTest : public testing::TestWithParam<BackendUnderTest> {
 protected:
  void SetUp() override;

  Backend& backend() const { return *backend_; }
  Lane& lane() const { return *lane_; }

  LoadedWeight Load(HostWeight weight) const;

  Answer RunAlone(const Query& query) const { return RunBatch(lane(), {query})[0]; }

  // Runs the queries as one batch, whose answers must be within the bound, and the same bit for bit
  // as each query's alone.
  std::vector<Answer> ExpectRight(const std::vector<Query>& queries) const;

  // A batch of `count` that cycles through the queries must give their answers.
  void ExpectRepeatsRight(const std::vector<Query>& queries, const std::vector<Answer>& expected,
                          size_t count) const;

  // Each of `top_ks` must give, in each result type, just what sorting all M results gives, less
  // the rows that are masked or removed.
  void ExpectTopRowsEqualSort(const Query& query, const std::vector<uint32_t>& top_ks) const;

 private:
  Backend* backend_ = nullptr;
  Lane* lane_ = nullptr;
};

inline void PrintTo(const BackendUnderTest& backend, std::ostream* out) { *out << backend.name; }

inline void PrintTo(const Shape& shape, std::ostream* out) {
  *out << shape.m << "x" << shape.k << "x" << shape.l;
}

}  // namespace gemvd

#define FOR_EVERY_BACKEND(suite)                                                       \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::ValuesIn(::gemvd::BackendsUnderTest()), \
                           ::testing::PrintToStringParamName())

#endif  // GEMVD_TESTS_KERNELS_BACKEND_FIXTURE_H_
