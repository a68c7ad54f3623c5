#include "tests/kernels/backend_fixture.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <thread>

#include "kernels/cpu/thread_pool.h"
#include "kernels/nvfp4/floats.h"
#include "kernels/nvfp4/reference.h"
#include "kernels/top_rows.h"
#include "tests/support/status_matchers.h"

namespace gemvd {
namespace {

// Opening a GPU is slow, so tests share each back end and its lane. Each test therefore also runs
// among the leftovers of those before it.
class OpenBackends : public testing::Environment {
 public:
  struct Entry {
    std::unique_ptr<Backend> backend;
    std::unique_ptr<Lane> lane;
  };

  absl::StatusOr<Entry*> Get(const BackendUnderTest& variant) {
    Entry& entry = entries_[variant.name];
    if (entry.lane == nullptr) {
      ASSIGN_OR_RETURN(entry.backend, variant.open());
      ASSIGN_OR_RETURN(entry.lane, entry.backend->NewLane());
    }
    return &entry;
  }

  void TearDown() override { entries_.clear(); }

 private:
  std::map<std::string, Entry> entries_;
};

auto* const open_backends =
    static_cast<OpenBackends*>(testing::AddGlobalTestEnvironment(new OpenBackends));

// Elements between guards, in which every bit starts set: NaN as any float or scale, and no row.
template <typename T>
class Guarded {
 public:
  struct Place {
    // Whose result memory to use, if it has any.
    Backend* backend = nullptr;
    bool aligned = false;
  };

  Guarded(size_t size, Place place) : size_(size), guard_(place.aligned ? 64 : 65) {
    const size_t total = size + 2 * guard_;
    if (place.backend != nullptr) {
      storage_ =
          std::reinterpret_pointer_cast<T[]>(place.backend->NewResultMemory(total * sizeof(T)));
    }
    if (storage_ == nullptr) storage_ = std::make_shared_for_overwrite<T[]>(total);
    std::fill_n(storage_.get(), total, kPoison);
  }
  explicit Guarded(const std::vector<T>& content) : Guarded(content.size(), {}) {
    std::copy(content.begin(), content.end(), span().data());
  }

  std::span<T> span() { return {storage_.get() + guard_, size_}; }

  std::vector<T> CheckGuardsAndCopy() {
    const T* const begin = span().data();
    const T* const end = begin + size_;
    EXPECT_EQ(std::count(begin - guard_, begin, kPoison), guard_) << "written before the result";
    EXPECT_EQ(std::count(end, end + guard_, kPoison), guard_) << "written past the result";
    return {begin, end};
  }

 private:
  static constexpr T kPoison = static_cast<T>(-1);

  size_t size_;
  ptrdiff_t guard_;
  std::shared_ptr<T[]> storage_;
};

struct Buffers {
  Guarded<uint8_t> values;
  Guarded<uint8_t> block_scales;
  Guarded<uint8_t> c;
  Guarded<uint32_t> top_rows;
};

}  // namespace

HostVector RandomVector(uint32_t k, uint64_t seed, ScaleRange range) {
  const uint32_t kind = seed % kVectorKinds;
  return kind == 0 ? RandomNvfp4Vector(k, seed, range)
                   : RandomFloatVector(k, seed, kFloatTypes[kind - 1]);
}

HostVector FloatVector(FloatType type, const std::vector<double>& values) {
  HostVector vector{.values = std::vector<uint8_t>(values.size() * SizeOf(type)),
                    .float_type = type};
  StoreFloats(type, values, vector.values);
  return vector;
}

std::vector<Query> EachKindOfVector(const LoadedWeight& weight, ScaleRange range) {
  std::vector<Query> queries(kVectorKinds);
  for (uint32_t kind = 0; kind < kVectorKinds; ++kind) {
    queries[kind] = {.weight = &weight, .vector = RandomVector(weight.host.shape.k, kind, range)};
  }
  return queries;
}

HostWeight ZeroWeight(const Shape& shape) {
  return {.shape = shape,
          .codes = std::vector<uint8_t>(shape.code_bytes()),
          .block_scales = std::vector<uint8_t>(shape.scale_bytes(), kScaleOfOne),
          .tensor_scales = std::vector<float>(shape.l, 1)};
}

HostWeight IdentityWeight(uint32_t size) {
  HostWeight weight = ZeroWeight({size, size});
  for (uint64_t row = 0; row < size; ++row) SetCode(weight, row * size + row, kCodeOfOne);
  return weight;
}

void SetCode(HostWeight& weight, uint64_t index, uint8_t code) {
  weight.codes[index / 2] |= code << (index % 2 * 4);
}

std::vector<Answer> RunBatch(Lane& lane, const std::vector<Query>& queries, BatchReport* cost) {
  std::vector<Buffers> buffers;
  std::vector<Product> batch;
  buffers.reserve(queries.size());
  for (const Query& query : queries) {
    const size_t results = query.top_k == 0 ? query.weight->host.shape.m : query.top_k;
    const size_t turn = buffers.size() % 4;
    const Guarded<uint8_t>::Place place{.backend = turn % 2 == 0 ? query.weight->backend : nullptr,
                                        .aligned = turn < 2};
    Buffers& own = buffers.emplace_back(
        Buffers{Guarded(query.vector.values), Guarded(query.vector.block_scales),
                Guarded<uint8_t>(results * SizeOf(query.c_type), place),
                Guarded<uint32_t>(query.top_k, {})});
    batch.push_back({.weight = query.weight->resident.get(),
                     .matrix = query.matrix,
                     .vector = {own.values.span(), own.block_scales.span(), query.vector.scale,
                                query.vector.float_type},
                     .c_type = query.c_type,
                     .c = own.c.span(),
                     .top_rows = own.top_rows.span(),
                     .row_mask = query.row_mask});
  }
  const absl::StatusOr<BatchReport> ran = lane.Run(batch);
  EXPECT_OK(ran);
  if (cost != nullptr) *cost = ran.value_or(BatchReport{});

  std::vector<Answer> answers(queries.size());
  for (size_t i = 0; i < queries.size(); ++i) {
    answers[i] = {buffers[i].c.CheckGuardsAndCopy(), buffers[i].top_rows.CheckGuardsAndCopy()};
  }
  return answers;
}

void ExpectWithinBound(const std::vector<Query>& queries, const std::vector<Answer>& answers) {
  std::vector<absl::Status> verdicts(queries.size());
  cpu::ThreadPool pool(std::min<size_t>(queries.size(), std::thread::hardware_concurrency()));
  pool.ParallelFor(queries.size(), pool.threads(), [&](size_t i) {
    const Query& query = queries[i];
    const Reference reference(query.weight->host.matrix(query.matrix), query.vector.view());
    verdicts[i] = query.top_k == 0
                      ? reference.Check(query.c_type, answers[i].c)
                      : reference.CheckTopRows(query.c_type, answers[i].c, answers[i].top_rows);
  });
  for (size_t i = 0; i < queries.size(); ++i) {
    ASSERT_OK(verdicts[i]) << "vector " << i << " of " << queries.size() << ", on "
                           << testing::PrintToString(queries[i].weight->host.shape);
  }
}

void BackendTest::SetUp() {
  const auto entry = open_backends->Get(GetParam());
  if (absl::IsFailedPrecondition(entry.status())) GTEST_SKIP() << entry.status().message();
  ASSERT_OK(entry);
  backend_ = (*entry)->backend.get();
  lane_ = (*entry)->lane.get();
}

LoadedWeight BackendTest::Load(HostWeight weight) const {
  auto resident = backend().Load(weight.shape, weight.tensor_scales,
                                 ReadRowsFrom(weight.codes, weight.block_scales), weight.bias);
  // On an error, value() throws, which fails the test with the error's message.
  return {.host = std::move(weight), .resident = std::move(resident).value(), .backend = backend_};
}

std::vector<Answer> BackendTest::ExpectRight(const std::vector<Query>& queries) const {
  std::vector<Answer> answers = RunBatch(lane(), queries);
  ExpectWithinBound(queries, answers);
  for (size_t i = 0; i < queries.size() && !HasFailure(); ++i) {
    EXPECT_TRUE(RunAlone(queries[i]) == answers[i])
        << "vector " << i << " of " << queries.size() << " has other bits alone, on "
        << testing::PrintToString(queries[i].weight->host.shape);
  }
  return answers;
}

void BackendTest::ExpectRepeatsRight(const std::vector<Query>& queries,
                                     const std::vector<Answer>& expected, size_t count) const {
  std::vector<Query> batch(count);
  for (size_t i = 0; i < count; ++i) batch[i] = queries[i % queries.size()];
  const std::vector<Answer> answers = RunBatch(lane(), batch);
  for (size_t i = 0; i < count; ++i) {
    EXPECT_TRUE(answers[i] == expected[i % queries.size()]) << i << " of " << count;
  }
}

void BackendTest::ExpectTopRowsEqualSort(const Query& query,
                                         const std::vector<uint32_t>& top_ks) const {
  Query variant = query;
  variant.c_type = FloatType::kF32;
  variant.row_mask.reset();
  const Answer all = RunAlone(variant);
  ExpectWithinBound({variant}, {all});
  std::vector<float> scores(query.weight->host.shape.m);
  LoadFloats(FloatType::kF32, all.c, scores);
  std::vector<uint32_t> ranking(scores.size());
  std::iota(ranking.begin(), ranking.end(), 0);
  const std::span<const float> bias = query.weight->host.matrix(query.matrix).bias;
  std::erase_if(ranking, [&](uint32_t row) {
    return (query.row_mask && !Allows(*query.row_mask, row)) ||
           (!bias.empty() && bias[row] == kRemovedRowBias);
  });
  std::sort(ranking.data(), ranking.data() + ranking.size(),
            [score = scores.data()](uint32_t a, uint32_t b) {
              return score[a] > score[b] || (score[a] == score[b] && a < b);
            });

  for (const FloatType c_type : kFloatTypes) {
    variant.c_type = c_type;
    std::vector<Query> batch(top_ks.size() + 1, variant);
    for (size_t i = 0; i < top_ks.size(); ++i) {
      batch[i].top_k = top_ks[i];
      batch[i].row_mask = query.row_mask;
    }
    const std::vector<Answer> answers = RunBatch(lane(), batch);
    for (size_t i = 0; i < top_ks.size(); ++i) {
      Answer expected{.top_rows = {ranking.begin(),
                                   ranking.begin() + std::min<size_t>(top_ks[i], ranking.size())}};
      for (const uint32_t row : expected.top_rows) {
        const uint8_t* value = &answers.back().c[row * SizeOf(c_type)];
        expected.c.insert(expected.c.end(), value, value + SizeOf(c_type));
      }
      expected.c.resize(top_ks[i] * SizeOf(c_type));
      while (expected.top_rows.size() < top_ks[i]) {
        StoreFloat(c_type, -INFINITY, expected.c, expected.top_rows.size());
        expected.top_rows.push_back(kNoRow);
      }
      ASSERT_TRUE(RunAlone(batch[i]) == answers[i]) << "top " << top_ks[i] << " alone";
      ASSERT_EQ(answers[i].top_rows, expected.top_rows) << "top " << top_ks[i];
      ASSERT_EQ(answers[i].c, expected.c) << "top " << top_ks[i];
    }
  }
}

}  // namespace gemvd
