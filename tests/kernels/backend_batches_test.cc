// Batch invariance, top rows, loading, and threads.

#include <algorithm>
#include <map>
#include <random>
#include <stop_token>
#include <thread>
#include <vector>

#include "tests/kernels/backend_fixture.h"
#include "tests/support/status_matchers.h"

namespace gemvd {
namespace {

using BatchTest = BackendTest;
using TopRowsTest = BackendTest;
using LoadTest = BackendTest;
FOR_EVERY_BACKEND(BatchTest);
FOR_EVERY_BACKEND(TopRowsTest);
FOR_EVERY_BACKEND(LoadTest);

TEST(GroupByMatrixTest, GivesEachMatrixOneRunInTheOrderOfTheBatch) {
  struct Weight : ResidentWeight {
    Weight() : ResidentWeight({}, {}) {}
    uint64_t bytes() const override { return 0; }
  };
  const Weight weights[3];
  std::mt19937 random(1);
  std::vector<uint32_t> order;
  for (uint32_t trial = 0; trial < 200; ++trial) {
    std::vector<Product> batch(trial % 50);
    std::map<std::pair<const ResidentWeight*, uint32_t>, std::vector<uint32_t>> expected;
    for (uint32_t i = 0; i < batch.size(); ++i) {
      batch[i].weight = &weights[random() % (1 + trial % 3)];
      batch[i].matrix = random() % 4 * (trial % 7) * 200 + trial;
      expected[{batch[i].weight, batch[i].matrix}].push_back(i);
    }
    const std::vector<std::span<const uint32_t>> groups = GroupByMatrix(batch, order);
    ASSERT_EQ(groups.size(), expected.size()) << trial;
    for (size_t i = 0; const auto& [matrix, indices] : expected) {
      ASSERT_TRUE(std::ranges::equal(groups[i++], indices)) << trial;
    }
  }
}

// Any weight, matrix, kind of vector, scale and result type; one in four wants only the top rows.
std::vector<Query> RandomQueries(const std::vector<LoadedWeight>& weights, size_t count,
                                 uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<Query> queries(count);
  for (Query& query : queries) {
    query.weight = &weights[random() % weights.size()];
    const Shape& shape = query.weight->host.shape;
    query.matrix = random() % shape.l;
    query.vector = RandomVector(shape.k, random());
    query.vector.scale = static_cast<float>(1 + random() % 100) / 37;
    query.c_type = kFloatTypes[random() % 3];
    if (random() % 4 == 0) query.top_k = 1 + random() % std::min(shape.m, 1024U);
  }
  return queries;
}

TEST_P(BatchTest, SameBitsAtEverySizeAndPosition) {
  // A prime, so that each vector comes to every position in a tile.
  constexpr uint32_t kDistinct = 11;
  for (const Shape& shape : {Shape{67, 464}, Shape{17, 4624}}) {
    const LoadedWeight weight = Load(RandomWeight(shape, 1, ScaleRange::kEvery));
    // All NVFP4, all F32, and every kind in turn.
    for (const auto& [first_seed, step] :
         {std::pair(0U, kVectorKinds), {3, kVectorKinds}, {0, 1}}) {
      std::vector<Query> distinct(kDistinct);
      for (uint32_t i = 0; i < kDistinct; ++i) {
        distinct[i] = {&weight, 0,
                       RandomVector(shape.k, first_seed + i * step, ScaleRange::kEvery)};
      }
      const std::vector<Answer> expected = ExpectRight(distinct);

      // Falling, so that each batch runs among a larger one's leftovers.
      for (const uint32_t count :
           {1030, 257, 130, 96, 65, 64, 63, 33, 32, 31, 17, 16, 15, 9, 8, 7, 6, 5, 4, 3, 2, 1}) {
        std::vector<Query> batch(count);
        for (uint32_t i = 0; i < count; ++i) batch[i] = distinct[(count + i) % kDistinct];
        const std::vector<Answer> answers = RunBatch(lane(), batch);
        for (uint32_t i = 0; i < count; ++i) {
          ASSERT_TRUE(answers[i] == expected[(count + i) % kDistinct])
              << "vector " << i << " of " << count << ", K = " << shape.k;
        }
      }
    }
  }
}

// Small enough for a race detector. A GPU's self-check has forced each of its kernels before; this
// adds launches of several jobs, and on a small GPU blocks that take several items.
TEST_P(BatchTest, EveryKernelWithSeveralMatrices) {
  std::vector<LoadedWeight> weights;
  for (const Shape& shape : {Shape{300, 1104}, Shape{20, 208}, Shape{33, 4112}}) {
    weights.push_back(Load(RandomWeight(shape, shape.m)));
  }
  for (const size_t count : {9, 36, 75, 400}) {
    const std::vector<Query> queries = RandomQueries(weights, count, count);
    ExpectWithinBound(queries, RunBatch(lane(), queries));
  }
}

TEST_P(BatchTest, MixesWeightsMatricesTypesAndTopRows) {
  std::vector<LoadedWeight> weights;
  for (const Shape& shape :
       {Shape{1, 16, 3}, {233, 464, 2}, {63, 5472}, {1300, 48}, {233, 464, 2}}) {
    weights.push_back(Load(RandomWeight(shape, weights.size())));
  }
  for (const size_t count : {150, 2, 23}) ExpectRight(RandomQueries(weights, count, count));
}

TEST_P(BatchTest, OneVectorForEachOfTheMostMatrices) {
  const LoadedWeight weight = Load(RandomWeight({3, 32, kMaxL}, 2));
  std::vector<Query> queries(kMaxL);
  for (uint32_t i = 0; i < kMaxL; ++i) queries[i] = {&weight, kMaxL - 1 - i, RandomVector(32, i)};
  ExpectWithinBound(queries, RunBatch(lane(), queries));
}

// The first batch leaves huge vectors and infinite results where the second has only padding.
TEST_P(BatchTest, SmallBatchSeesNothingOfALargerOne) {
  const LoadedWeight small = Load(RandomWeight({5, 48}, 3));
  const std::vector<Query> queries = EachKindOfVector(small);
  ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Lane> used, backend().NewLane());
  const std::vector<Answer> expected = RunBatch(*used, queries);
  ExpectWithinBound(queries, expected);

  const LoadedWeight large = Load(RandomWeight({130, 1024}, 4, ScaleRange::kEvery));
  std::vector<Query> loud(40);
  for (size_t i = 0; i < loud.size(); ++i) {
    loud[i] = {&large, 0, RandomVector(1024, i, ScaleRange::kEvery)};
    loud[i].vector.scale = 0x1p127F;
    loud[i].top_k = i % 3 * 50;
  }
  for (size_t i = 0; i < queries.size(); ++i) {
    RunBatch(*used, loud);
    EXPECT_TRUE(RunBatch(*used, {queries[i]})[0] == expected[i]) << "kind " << i;
  }
}

TEST_P(BatchTest, VectorsForOneMatrixShareItsReads) {
  const LoadedWeight weight = Load(RandomWeight({256, 512, 3}, 5));
  std::vector<Query> queries(6);
  for (uint32_t i = 0; i < queries.size(); ++i) queries[i] = {&weight, i % 2, RandomVector(512, i)};
  BatchReport cost;
  RunBatch(lane(), queries, &cost);
  EXPECT_EQ(cost.launches, 1);
  EXPECT_EQ(cost.weight_bytes_read, 2 * weight.host.shape.matrix_bytes());
}

TEST_P(BatchTest, TwoLanesRunWhileAnotherThreadLoadsAndFrees) {
  std::vector<LoadedWeight> weights;
  weights.push_back(Load(RandomWeight({700, 1040, 2}, 6)));
  weights.push_back(Load(RandomWeight({63, 48}, 7)));
  constexpr int kRounds = 8;

  std::vector<std::jthread> threads;
  for (const uint32_t seed : {1, 2}) {
    const std::vector<Query> queries = RandomQueries(weights, 20, seed);
    threads.emplace_back(
        [&, queries, expected = ExpectRight(queries)](const std::stop_token& stop) {
          ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Lane> own, backend().NewLane());
          for (int round = 0; round < kRounds || !stop.stop_requested(); ++round) {
            ASSERT_TRUE(RunBatch(*own, queries) == expected) << "round " << round;
          }
        });
  }
  for (uint32_t round = 0; round < kRounds; ++round) {
    const LoadedWeight passing = Load(RandomWeight({100 + round, 1040}, round));
    const std::vector<Query> queries = EachKindOfVector(passing);
    ExpectWithinBound(queries, RunBatch(lane(), queries));
  }
}

TEST_P(TopRowsTest, FromOneRowToAllOfThem) {
  for (const uint32_t m : {1, 17, 233, 1024}) {
    const LoadedWeight weight = Load(RandomWeight({m, 48, 2}, m));
    ExpectTopRowsEqualSort({&weight, 1, RandomVector(48, m)}, {1, (m + 1) / 2, m});
  }
}

TEST_P(TopRowsTest, ManyEqualRowsKeepTheirOrder) {
  HostWeight host = ZeroWeight({9001, 16});
  for (uint64_t row = 0; row < host.shape.m; ++row) SetCode(host, row * 16, row * row % 13);
  const LoadedWeight weight = Load(host);
  ExpectTopRowsEqualSort({&weight, 0, FloatVector(FloatType::kF32, std::vector(16, 0.3))},
                         {1, 10, 1000, kMaxTopK});
}

// Padding rows score zero, which would beat them all.
TEST_P(TopRowsTest, AllRowsEqualAndNegative) {
  HostWeight host = ZeroWeight({8195, 16});
  std::ranges::fill(host.codes, 0xAA);
  const LoadedWeight weight = Load(host);
  ExpectTopRowsEqualSort({&weight, 0, FloatVector(FloatType::kF16, std::vector(16, 1.0))},
                         {1, 33, kMaxTopK});
}

// Scores underflow to zeros of both signs, or overflow to infinities, or fit FP32 but not F16.
TEST_P(TopRowsTest, RanksAsFp32) {
  for (const float scale : {0x1p-100F, 0x1p-75F, 0x1p10F, 0x1p63F, 0x1p100F}) {
    HostWeight host = RandomWeight({8501, 48}, 8);
    host.tensor_scales = {scale};
    const LoadedWeight weight = Load(host);
    Query query{&weight, 0, RandomNvfp4Vector(48, 9)};
    query.vector.scale = scale;
    ExpectTopRowsEqualSort(query, {1, 100, kMaxTopK});
  }
}

TEST_P(TopRowsTest, ManySelectionsInOneBatch) {
  const LoadedWeight weight = Load(RandomWeight({8200, 32}, 10));
  std::vector<Query> queries(70);
  for (uint32_t i = 0; i < queries.size(); ++i) {
    queries[i] = {&weight, 0, RandomVector(32, i), kFloatTypes[i % 3], i % 2 == 0 ? kMaxTopK : i};
  }
  ExpectRight(queries);
}

TEST_P(LoadTest, ReaderErrorComesBackAndHarmsNothing) {
  const HostWeight host = RandomWeight({63, 464}, 11);
  const auto failed = backend().Load(
      host.shape, host.tensor_scales,
      [](MutableBytes, MutableBytes) { return absl::DataLossError("a flipped bit"); }, {});
  EXPECT_THAT(failed, FailsWith(absl::StatusCode::kDataLoss, "a flipped bit"));
  ExpectRight(EachKindOfVector(Load(host)));
}

TEST_P(LoadTest, WeightBeyondAnyMemoryIsRefusedAndHarmsNothing) {
  const std::vector<float> tensor_scales(kMaxL, 1);
  const auto failed =
      backend().Load({kMaxM, kMaxK, kMaxL}, tensor_scales, ReadRowsFrom({}, {}), {});
  EXPECT_EQ(failed.status().code(), absl::StatusCode::kResourceExhausted) << failed.status();
  ExpectRight(EachKindOfVector(Load(RandomWeight({63, 464}, 12))));
}

TEST_P(LoadTest, PaddingIsAtMostTwoPercentOnRealShapes) {
  for (const Shape& shape : {Shape{7168, 16384},
                             {4096, 7168, 8},
                             {7168, 2048, 4},
                             {14336, 4096},
                             {4096, 14336},
                             {28672, 8192},
                             {5760, 2880, 8},
                             {248320, 5120},
                             {2048, 7168}}) {
    EXPECT_GE(backend().ResidentBytes(shape), shape.bytes());
    EXPECT_LE(backend().ResidentBytes(shape), shape.bytes() * 102 / 100)
        << testing::PrintToString(shape);
  }
}

}  // namespace
}  // namespace gemvd
