// The shapes that take too long under the slower sanitizers.

#include <algorithm>
#include <vector>

#include "kernels/nvfp4/codecs.h"
#include "kernels/nvfp4/reference.h"
#include "tests/kernels/backend_fixture.h"
#include "tests/support/status_matchers.h"

namespace gemvd {
namespace {

class LargeTest : public BackendTest {
 protected:
  // As in GPU MODE's nvfp4_gemv: an NVFP4 vector for each matrix, and F16 results.
  void ExpectReferenceProblemRight(const Shape& shape) const {
    const LoadedWeight weight = Load(RandomWeight(shape, shape.k));
    std::vector<Query> queries(shape.l);
    for (uint32_t i = 0; i < shape.l; ++i) {
      queries[i] = {&weight, i, RandomNvfp4Vector(shape.k, i), FloatType::kF16};
    }
    ExpectRight(queries);

    // F32 results show the last bits, and a full batch may take another kernel.
    std::vector<Query> batch(33);
    for (size_t i = 0; i < batch.size(); ++i) batch[i] = {&weight, 0, RandomVector(shape.k, i)};
    const std::vector<Answer> answers = RunBatch(lane(), batch);
    for (const size_t i : {0, 31, 32}) {
      EXPECT_TRUE(RunAlone(batch[i]) == answers[i]) << i << " on " << testing::PrintToString(shape);
    }
  }
};
FOR_EVERY_BACKEND(LargeTest);

// Clears the sign of every code, scale or float: `mask` holds the signs of four bytes.
void ClearSigns(std::vector<uint8_t>& bytes, uint32_t mask) {
  uint8_t* const data = bytes.data();
  for (size_t i = 0, size = bytes.size(); i < size; ++i) data[i] &= ~(mask >> (i % 4 * 8));
}

TEST_P(LargeTest, ReferenceProblemTestShapes) {
  for (const Shape& shape : {Shape{128, 256},
                             {128, 1536},
                             {128, 3072},
                             {256, 7168},
                             {2432, 4608, 2},
                             {384, 7168, 2},
                             {512, 512, 2},
                             {512, 4096, 2},
                             {512, 1536, 2}}) {
    ExpectReferenceProblemRight(shape);
  }
}

TEST_P(LargeTest, ReferenceProblemBenchmarkShapes) {
  for (const Shape& shape : {Shape{7168, 16384}, {4096, 7168, 8}, {7168, 2048, 4}}) {
    ExpectReferenceProblemRight(shape);
  }
}

TEST_P(LargeTest, MoreRowsThanSixteenBitsCount) {
  for (const uint32_t k : {16, 464}) {
    const LoadedWeight weight = Load(RandomWeight({70001, k, 2}, k, ScaleRange::kEvery));
    std::vector<Query> queries = EachKindOfVector(weight, ScaleRange::kEvery);
    queries[0].matrix = queries[1].matrix = 1;
    ExpectRight(queries);
  }
}

// Together, the vectors outgrow a lane's scratch.
TEST_P(LargeTest, LongestRows) {
  for (const auto& [m, count] : {std::pair(1U, 19U), {63, 2}}) {
    const LoadedWeight weight = Load(RandomWeight({m, kMaxK}, m, ScaleRange::kEvery));
    std::vector<Query> queries(count);
    for (uint32_t i = 0; i < count; ++i) {
      queries[i] = {&weight, 0, RandomVector(kMaxK, i, ScaleRange::kEvery)};
    }
    ExpectRight(queries);
  }
}

// No errors cancel, so one long chain of truncating additions breaks the bound.
TEST_P(LargeTest, AllPositiveData) {
  for (const uint32_t k : {4096U, 16384U, 65552U, kMaxK}) {
    for (const ScaleRange range : {ScaleRange::kTame, ScaleRange::kEvery}) {
      HostWeight host = RandomWeight({3, k}, k, range);
      ClearSigns(host.codes, 0x88888888);
      ClearSigns(host.block_scales, 0x80808080);
      const LoadedWeight weight = Load(std::move(host));
      std::vector<Query> queries = {{&weight, 0, RandomNvfp4Vector(k, 1, range)},
                                    {&weight, 0, RandomFloatVector(k, 2, FloatType::kF16)}};
      ClearSigns(queries[0].vector.values, 0x88888888);
      ClearSigns(queries[0].vector.block_scales, 0x80808080);
      ClearSigns(queries[1].vector.values, 0x80008000);
      ExpectRight(queries);
    }
  }
}

// After one large term, even additions that round to nearest drop every block of small ones.
TEST_P(LargeTest, SmallTermsAfterALargeOne) {
  HostWeight host = ZeroWeight({1, kMaxK});
  std::ranges::fill(host.codes, kCodeOfOne * 0x11);
  std::ranges::fill(host.block_scales, 0x01);
  host.block_scales[0] = EncodeE4M3(256);
  std::vector<double> x(kMaxK, 0x1p-8);
  std::fill_n(x.begin(), kBlockSize, 1);
  HostVector b{host.codes, host.block_scales};
  b.block_scales[0] = EncodeE4M3(0.5);
  const LoadedWeight weight = Load(host);
  ExpectRight({{&weight, 0, b}, {&weight, 0, FloatVector(FloatType::kF16, x)}});
}

// The worst case of tensor cores, which drop whole each term that is this far below the sum. The
// last two shapes get the longest chains, before Hopper and from then on.
TEST_P(LargeTest, TermsJustBelowWhatALargeOneKeeps) {
  for (const Shape& shape : {Shape{12800, 6144}, {12800, 16384}, {4000, 12288}, {2200, 24576}}) {
    HostWeight host = ZeroWeight(shape);
    std::ranges::fill(host.codes, kCodeOfOne * 0x11);
    const LoadedWeight weight = Load(std::move(host));
    for (const double small : {0x1.ffcp-11, 0x1.ffcp-10}) {
      std::vector<double> x(shape.k, small);
      x[0] = 0x1p15;
      const HostVector vector = FloatVector(FloatType::kF16, x);
      const std::vector<uint32_t> rows = {0, shape.m - 1};
      EXPECT_OK(Reference(weight.host.matrix(0), vector.view())
                    .CheckRows(FloatType::kF32, RunAlone({&weight, 0, vector}).c, rows));
    }
  }
}

// Every block goes through several tiles while memory is busy, as a race needs.
TEST_P(LargeTest, FullBatchesOfOneKindOnATallMatrix) {
  const LoadedWeight weight = Load(RandomWeight({17000, 1040}, 1));
  for (const uint32_t kind : {0, 1}) {
    const std::vector<Query> few = {{&weight, 0, RandomVector(1040, kind)},
                                    {&weight, 0, RandomVector(1040, kind + kVectorKinds)},
                                    {&weight, 0, RandomVector(1040, kind + 2 * kVectorKinds)}};
    const std::vector<Answer> expected = ExpectRight(few);
    for (const size_t count : {16, 32, 64, 96, 128, 300}) ExpectRepeatsRight(few, expected, count);
  }
}

// Each shape leaves a large GPU's last round nearly empty, so its last rows take another launch.
TEST_P(LargeTest, RowsJustPastAWholeRoundOfBlocks) {
  for (const auto& [m, count] : {std::pair(17001U, 128U), {8501, 256}}) {
    const LoadedWeight weight = Load(RandomWeight({m, 4112}, m));
    const std::vector<Query> few = {{&weight, 0, RandomVector(4112, 0)},
                                    {&weight, 0, RandomVector(4112, 1), FloatType::kF16},
                                    {&weight, 0, RandomVector(4112, 2), FloatType::kF32, 10}};
    ExpectRepeatsRight(few, ExpectRight(few), count);
  }
}

// Together the results outgrow a lane's buffers, so the rows take several trips.
TEST_P(LargeTest, FullBatchesOfHundredsOfThousandsOfRows) {
  const LoadedWeight weight = Load(RandomWeight({300007, 32}, 1));
  for (const uint32_t top_k : {0, 100}) {
    const std::vector<Query> one = {{&weight, 0, RandomNvfp4Vector(32, 2), FloatType::kF32, top_k}};
    ExpectRepeatsRight(one, ExpectRight(one), 64);
  }
}

TEST_P(LargeTest, TopRowsOfHundredsOfThousands) {
  const LoadedWeight weight = Load(RandomWeight({300007, 32}, 1));
  ExpectTopRowsEqualSort({&weight, 0, RandomNvfp4Vector(32, 2)}, {1, 10, 100, 1024, kMaxTopK});
}

// The groups take several rounds of selection, and the masks more than a lane's buffers.
TEST_P(LargeTest, TopRowsOfMillionsWithAMaskForEachVector) {
  constexpr uint32_t kM = 2200003;
  const LoadedWeight weight = Load(RandomWeight({kM, 16}, 1));
  Query query{&weight, 0, RandomVector(16, 3), FloatType::kF32};
  ExpectTopRowsEqualSort(query, {100, kMaxTopK});

  std::vector<uint8_t> bits(kM / 8 + 140);
  FillRandomCodes(2, bits);
  query.top_k = 20;
  std::vector<Query> batch(140, query);
  for (size_t i = 0; i < batch.size(); ++i) batch[i].row_mask = Bytes(bits).subspan(i, kM / 8);
  const std::vector<Answer> answers = RunBatch(lane(), batch);
  for (const size_t i : {0, 139}) EXPECT_TRUE(RunAlone(batch[i]) == answers[i]) << i;
}

// A block of the GPU's selection takes 16,384 rows.
TEST_P(LargeTest, TopRowsAroundOneBlockOfTheSelection) {
  for (const uint32_t m : {16383, 16384, 16385}) {
    const LoadedWeight weight = Load(RandomWeight({m, 32}, m));
    ExpectTopRowsEqualSort({&weight, 0, RandomNvfp4Vector(32, m)}, {1, kMaxTopK});
  }
}

// Every row ties with or beats all before it, so nothing can be passed over early.
TEST_P(LargeTest, TopRowsOfRisingAndOfEqualScores) {
  HostWeight host = ZeroWeight({200003, 16, 2});
  for (uint64_t row = 0; row < host.shape.m; ++row) {
    SetCode(host, row * 16, kCodeOfOne);
    host.block_scales[row] = row / 1600;
  }
  const LoadedWeight weight = Load(std::move(host));
  for (const uint32_t matrix : {0, 1}) {
    ExpectTopRowsEqualSort({&weight, matrix, FloatVector(FloatType::kF32, std::vector(16, 1.0))},
                           {1, 100, kMaxTopK});
  }
}

}  // namespace
}  // namespace gemvd
