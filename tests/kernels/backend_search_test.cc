// Bias, masks, rows that change, and memory that the device uses in place.

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "kernels/paged_array.h"
#include "tests/kernels/backend_fixture.h"
#include "tests/support/status_matchers.h"

namespace gemvd {
namespace {

HostWeight WithBias(HostWeight weight, float removed_share) {
  std::mt19937 random(weight.shape.m);
  std::uniform_real_distribution<float> unit;
  weight.bias.resize(weight.shape.rows());
  for (float& bias : weight.bias) {
    bias = unit(random) < removed_share ? kRemovedRowBias : 20 * unit(random) - 10;
  }
  return weight;
}

std::vector<uint8_t> MaskOf(uint32_t rows, const std::function<bool(uint32_t)>& allows) {
  std::vector<uint8_t> mask((rows + 7) / 8);
  for (uint32_t row = 0; row < rows; ++row) mask[row / 8] |= allows(row) << (row % 8);
  return mask;
}

// A RowUpdate that owns its rows, and can apply them to a weight on the host.
class Change {
 public:
  Change(const HostWeight& weight, std::vector<uint32_t> rows, std::vector<uint32_t> remove,
         bool with_bias, uint32_t seed)
      : m_(weight.shape.m),
        rows_(std::move(rows)),
        remove_(std::move(remove)),
        values_(RandomWeight({static_cast<uint32_t>(rows_.size()), weight.shape.k}, seed)) {
    for (const uint32_t row : rows_) m_ = std::max(m_, row + 1);
    if (with_bias) values_ = WithBias(std::move(values_), 0);
  }

  RowUpdate update() const {
    return {m_, rows_, values_.codes, values_.block_scales, values_.bias, remove_};
  }

  HostWeight ApplyTo(HostWeight weight) const {
    weight.shape.m = m_;
    weight.codes.resize(weight.shape.code_bytes());
    weight.block_scales.resize(weight.shape.scale_bytes());
    if (!weight.bias.empty() || !values_.bias.empty() || !remove_.empty()) weight.bias.resize(m_);
    const size_t codes = weight.shape.row_code_bytes();
    const size_t scales = weight.shape.row_scale_bytes();
    for (size_t i = 0; i < rows_.size(); ++i) {
      std::copy_n(&values_.codes[i * codes], codes, &weight.codes[rows_[i] * codes]);
      std::copy_n(&values_.block_scales[i * scales], scales,
                  &weight.block_scales[rows_[i] * scales]);
      if (!weight.bias.empty()) weight.bias[rows_[i]] = values_.bias.empty() ? 0 : values_.bias[i];
    }
    for (const uint32_t row : remove_) weight.bias[row] = kRemovedRowBias;
    return weight;
  }

 private:
  uint32_t m_;
  std::vector<uint32_t> rows_;
  std::vector<uint32_t> remove_;
  HostWeight values_;
};

// As a channel's region is mapped.
struct SharedPages {
  static constexpr size_t kBytes = 1 << 20;

  ~SharedPages() { munmap(bytes.data(), kBytes); }

  const MutableBytes bytes{static_cast<uint8_t*>(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                                                      MAP_SHARED | MAP_ANONYMOUS, -1, 0)),
                           kBytes};
};

class SearchTest : public BackendTest {
 protected:
  LoadedWeight Apply(const LoadedWeight& weight, const Change& change) const {
    LoadedWeight next{change.ApplyTo(weight.host),
                      backend().Update(*weight.resident, change.update()).value(), &backend()};
    EXPECT_LE(next.resident->bytes(),
              weight.resident->bytes() + backend().UpdateBytes(*weight.resident, change.update()));
    return next;
  }

  // Every other one wants top rows.
  std::vector<Answer> Multiply(const LoadedWeight& weight, uint32_t count) const {
    std::vector<Query> queries(count);
    for (uint32_t i = 0; i < count; ++i) {
      queries[i] = {&weight, 0, RandomVector(weight.host.shape.k, i), FloatType::kF32,
                    i % 2 * std::min(weight.host.shape.m, 7U)};
    }
    return RunBatch(lane(), queries);
  }
};
FOR_EVERY_BACKEND(SearchTest);

TEST_P(SearchTest, BiasIsAddedBeforeRoundingAndRanking) {
  for (const Shape& shape : {Shape{1, 16, 3}, {233, 1040, 2}}) {
    const LoadedWeight weight = Load(WithBias(RandomWeight(shape, 1), 0));
    for (const uint32_t count : {3, 14, 30, 70}) {
      std::vector<Query> queries(count);
      for (uint32_t i = 0; i < count; ++i) {
        queries[i] = {&weight, shape.l - 1, RandomVector(shape.k, i), kFloatTypes[i % 3],
                      i % 2 * std::min(shape.m, 9U)};
      }
      ExpectRight(queries);
    }
  }
}

TEST_P(SearchTest, MaskedAndRemovedRowsAreNeverReturned) {
  for (const uint32_t m : {5, 1001, 20011}) {
    for (const bool with_bias : {false, true}) {
      const HostWeight host = RandomWeight({m, 32}, m);
      const LoadedWeight weight = Load(with_bias ? WithBias(host, 0.3) : host);
      std::mt19937 random(m);
      const std::vector<uint8_t> masks[] = {
          {},
          MaskOf(m, [&](uint32_t) { return random() % 2 == 0; }),
          MaskOf(m, [&](uint32_t) { return random() % 500 == 0; }),
          MaskOf(m, [&](uint32_t row) { return row + 3 >= m; }),
          MaskOf(m, [&](uint32_t row) { return row / 128 % 20 != 3; }),
          MaskOf(m / 2, [](uint32_t) { return true; }),
          // Its last byte allows rows that do not exist.
          std::vector<uint8_t>((m + 7) / 8, 0xFF)};
      Query query{&weight, 0, RandomVector(32, m)};
      ExpectTopRowsEqualSort(query, {1, std::min(m, 900U)});
      for (const std::vector<uint8_t>& mask : masks) {
        SCOPED_TRACE(testing::Message() << m << " rows, mask " << &mask - masks);
        query.row_mask = mask;
        ExpectTopRowsEqualSort(query, {1, std::min(m, 50U)});
      }
    }
  }
}

// Results that overflow are real, and rank before what is missing.
TEST_P(SearchTest, MinusInfinityAndZeroAreScoresLikeAnyOther) {
  HostWeight host = ZeroWeight({17001, 16});
  for (uint64_t row = 0; row < host.shape.m; ++row) SetCode(host, row * 16, row == 16999 ? 0 : 0xA);
  host.tensor_scales = {0x1p100F};
  const LoadedWeight weight = Load(host);
  const std::vector<uint8_t> mask =
      MaskOf(host.shape.m, [](uint32_t row) { return row % 100 == 99; });
  Query query{&weight,         0, FloatVector(FloatType::kF32, std::vector(16, 0x1p100)),
              FloatType::kF32, 3, mask};
  EXPECT_EQ(RunAlone(query).top_rows, std::vector<uint32_t>({16999, 99, 199}));
}

// Small enough for a race detector.
TEST_P(SearchTest, EveryKernelWithAMaskForEachVector) {
  constexpr uint32_t kM = 18001;
  const LoadedWeight loaded = Load(RandomWeight({kM, 16}, 2));
  const LoadedWeight weight = Apply(loaded, Change(loaded.host, {5, kM}, {6, 17000}, true, 3));
  std::mt19937 random(4);
  std::vector<std::vector<uint8_t>> masks;
  std::vector<Query> distinct;
  std::vector<Answer> expected;
  for (uint32_t i = 0; i < 3; ++i) {
    masks.push_back(
        MaskOf(kM, [&](uint32_t row) { return row / 128 % 50 != 1 && random() % 3 == 0; }));
    distinct.push_back({&weight, 0, RandomVector(16, i), FloatType::kF32, 2 + i, masks.back()});
    expected.push_back(RunAlone(distinct.back()));
  }
  for (const size_t count : {7, 13, 50, 125}) ExpectRepeatsRight(distinct, expected, count);
}

// A GPU has kernels of its own for this, which the vectors alone do not use.
TEST_P(SearchTest, ManyVectorsFindWhatEachFindsAloneInALargeTable) {
  // Elsewhere, larger tables and batches would add only time.
  const bool on_gpu = backend().info().name == "cuda";
  const Shape shapes[] = {{40'001, 16}, {300'001, 80}, {66'001, 768}, {66'001, 1024}};
  for (const Shape& shape : std::span(shapes).first(on_gpu ? 4 : 1)) {
    const uint32_t m = shape.m;
    const uint32_t k = shape.k;
    const LoadedWeight plain = Load(RandomWeight({m, k}, k));
    const LoadedWeight updated = Apply(plain, Change(plain.host, {5, m}, {6, 30'000}, false, 1));
    const LoadedWeight biased = Load(WithBias(plain.host, 0.3));
    std::mt19937 random(k);
    const std::vector<uint8_t> masks[] = {
        MaskOf(m, [&](uint32_t) { return random() % 2 == 0; }),
        MaskOf(m, [&](uint32_t row) { return row / 128 % 3 == 1; }),
        // Too few rows for groups, and then fewer than are asked for.
        MaskOf(m, [&](uint32_t row) { return row + 100 >= m; }),
        MaskOf(m, [](uint32_t row) { return row == 777; })};
    // Each vector's mask, or -1 for none.
    constexpr int kChoices[][3] = {{-1, -1, -1}, {0, -1, 1}, {1, 1, 1}, {2, 2, 3}};
    for (const LoadedWeight* weight : {&plain, &updated, &biased}) {
      for (const auto& choice : kChoices) {
        SCOPED_TRACE(testing::Message() << "K " << k << ", masks " << &choice - kChoices);
        std::vector<Query> few;
        std::vector<Answer> expected;
        for (uint32_t i = 0; i < 3; ++i) {
          few.push_back({weight, 0, RandomVector(k, i), FloatType::kF32, 10 + 45 * i});
          if (choice[i] >= 0) few.back().row_mask = masks[choice[i]];
          expected.push_back(RunAlone(few.back()));
        }
        for (const size_t count : on_gpu ? std::vector{12, 64, 250} : std::vector{12})
          ExpectRepeatsRight(few, expected, count);
      }
    }
  }
}

// The zeros that pad the last tile would beat every row of the first matrix. The second's all tie.
TEST_P(SearchTest, ManyVectorsRankNegativeAndEqualScoresBesideOtherWork) {
  HostWeight host = ZeroWeight({40'001, 16, 2});
  for (uint64_t row = 0; row < host.shape.m; ++row) SetCode(host, row * 16, row == 700 ? 0x9 : 0xA);
  const LoadedWeight table = Load(std::move(host));
  const LoadedWeight other = Load(RandomWeight({233, 464}, 1));
  const HostVector ones = FloatVector(FloatType::kF32, std::vector(16, 1.0));
  const std::vector<Query> few = {{&table, 0, ones, FloatType::kF32, 1},
                                  {&table, 1, ones, FloatType::kF32, 3},
                                  {&other, 0, RandomVector(464, 2)}};
  const std::vector<Answer> expected = ExpectRight(few);
  EXPECT_EQ(expected[0].top_rows, std::vector<uint32_t>({700}));
  EXPECT_EQ(expected[1].top_rows, std::vector<uint32_t>({0, 1, 2}));
  ExpectRepeatsRight(few, expected, 150);

  std::vector<Query> batch(50, few[0]);
  batch[9].vector = FloatVector(FloatType::kF32, std::vector(16, std::nan("")));
  BatchReport report;
  const std::vector<Answer> answers = RunBatch(lane(), batch, &report);
  EXPECT_EQ(report.non_finite, std::vector<uint32_t>({9}));
  EXPECT_EQ(std::ranges::count(answers, expected[0]), 49);
}

TEST_P(SearchTest, EachVersionGivesTheBitsOfAFreshLoadAndLeavesTheLastAlone) {
  constexpr uint32_t kK = 2064;
  ASSERT_EQ(Log2PageRows(kK), 8);
  for (const bool with_bias : {false, true}) {
    std::mt19937 random(5);
    const HostWeight host = RandomWeight({with_bias ? 300U : 1U, kK}, 6);
    LoadedWeight weight = Load(with_bias ? WithBias(host, 0.1) : host);
    for (uint32_t step = 0; step < 8; ++step) {
      SCOPED_TRACE(step);
      const uint32_t m = weight.host.shape.m;
      std::vector<uint32_t> old_rows(m);
      std::iota(old_rows.begin(), old_rows.end(), 0);
      std::ranges::shuffle(old_rows, random);
      const uint32_t written = step % 4 == 3 ? 0 : std::min<uint32_t>(m / 2, random() % 40);
      std::vector<uint32_t> rows(old_rows.begin(), old_rows.begin() + written);
      for (uint32_t added = step % 2 == 0 ? random() % 300 : 0; added > 0; --added)
        rows.push_back(m + added - 1);
      const std::vector<uint32_t> remove(old_rows.end() - (step < 3 ? 0 : 2), old_rows.end());

      const std::vector<Answer> before = Multiply(weight, 2);
      LoadedWeight next = Apply(weight, Change(weight.host, rows, remove, with_bias, step));
      ASSERT_TRUE(Multiply(weight, 2) == before);
      weight = std::move(next);
      const LoadedWeight fresh = Load(weight.host);
      for (const uint32_t count : {2, 40})
        ASSERT_TRUE(Multiply(weight, count) == Multiply(fresh, count)) << count;
    }
    ExpectRight(EachKindOfVector(weight));
  }
}

TEST_P(SearchTest, UpdatesOfEveryRowDoNotGrowTheWeight) {
  LoadedWeight weight = Load(RandomWeight({2048, 4096}, 7));
  const uint64_t loaded_bytes = weight.resident->bytes();
  const uint64_t page_bytes =
      backend().UpdateBytes(*weight.resident, Change(weight.host, {0}, {}, false, 0).update());
  EXPECT_LT(page_bytes, loaded_bytes / 10);
  for (uint32_t row = 0; row < 2048; row += 100) {
    weight = Apply(weight, Change(weight.host, {row}, {}, false, row));
    EXPECT_LE(weight.resident->bytes(), loaded_bytes + page_bytes);
  }
  // More rows than one piece of the GPU's staging holds.
  std::vector<uint32_t> all(2100);
  std::iota(all.rbegin(), all.rend(), 0);
  weight = Apply(weight, Change(weight.host, all, {}, false, 8));
  EXPECT_TRUE(Multiply(weight, 2) == Multiply(Load(weight.host), 2));
}

TEST_P(SearchTest, PinnedMemoryGivesTheSameResultsAlignedOrNot) {
  const SharedPages pages;
  ASSERT_NE(pages.bytes.data(), MAP_FAILED);
  const MutableBytes region = pages.bytes;
  const LoadedWeight weight = Load(RandomWeight({233, 464}, 9));
  const std::vector<Query> queries = EachKindOfVector(weight);
  const std::vector<Answer> expected = ExpectRight(queries);
  ASSERT_OK_AND_ASSIGN(const std::shared_ptr<void> pin, backend().PinHostMemory(region));
  for (const size_t skew : {0, 1, 4}) {
    size_t used = skew;
    const auto place = [&](Bytes bytes) {
      const MutableBytes piece = region.subspan(std::exchange(used, used + 4096), bytes.size());
      CopyBytes(bytes, piece.data());
      return piece;
    };
    std::vector<Product> batch;
    batch.reserve(queries.size());
    for (const Query& query : queries) {
      batch.push_back({.weight = weight.resident.get(),
                       .vector = {place(query.vector.values), place(query.vector.block_scales), 1,
                                  query.vector.float_type},
                       .c_type = query.c_type,
                       .c = place(std::vector<uint8_t>(expected[0].c.size(), 0xFF))});
    }
    ASSERT_OK(lane().Run(batch));
    for (size_t i = 0; i < batch.size(); ++i)
      EXPECT_TRUE(std::ranges::equal(batch[i].c, expected[i].c)) << i << " at " << skew;
  }
}

// What follows each mask would allow every row.
TEST_P(SearchTest, PinnedMasksGiveTheSameRowsAlignedOrNot) {
  constexpr uint32_t kM = 600'070;
  const SharedPages pages;
  ASSERT_NE(pages.bytes.data(), MAP_FAILED);
  const MutableBytes region = pages.bytes;
  ASSERT_OK_AND_ASSIGN(const std::shared_ptr<void> pin, backend().PinHostMemory(region));
  const LoadedWeight weight = Load(RandomWeight({kM, 16}, 10));
  std::mt19937 random(11);
  const std::vector<uint8_t> masks[] = {
      {},
      MaskOf(kM, [&](uint32_t) { return random() % 2 == 0; }),
      MaskOf(kM, [](uint32_t row) { return row % 128 == 5 || row + 40 > kM; }),
      MaskOf(kM, [](uint32_t row) { return row % 128 == 5 && row != 12'805; }),
      MaskOf(kM - 50, [](uint32_t row) { return row % 128 == 5; }),
      MaskOf(kM / 2, [](uint32_t row) { return row % 128 == 5; }),
      MaskOf(kM, [](uint32_t row) { return row % 256 == 5; })};
  const Query unmasked{&weight, 0, RandomVector(16, 1), FloatType::kF32, 1};
  const Answer unmasked_answer = RunAlone(unmasked);
  for (const std::vector<uint8_t>& mask : masks) {
    Query query{&weight, 0, RandomVector(16, 2), FloatType::kF32, 5000, mask};
    const Answer expected = RunAlone(query);
    for (const size_t skew : {0, 1, 8}) {
      SCOPED_TRACE(testing::Message() << "mask " << &mask - masks << " at " << skew);
      std::ranges::fill(region, 0xFF);
      CopyBytes(mask, &region[skew]);
      query.row_mask = Bytes(region).subspan(skew, mask.size());
      EXPECT_TRUE(RunAlone(query) == expected);
      // Beside this one, no panel is skipped.
      ExpectRepeatsRight({query, unmasked}, {expected, unmasked_answer}, 2);
    }
  }
}

}  // namespace
}  // namespace gemvd
