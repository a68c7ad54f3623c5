// Feed-forward blocks, on every back end.

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <random>

#include <gmock/gmock.h>

#include "kernels/feed_forward_reference.h"
#include "kernels/nvfp4/floats.h"
#include "kernels/nvfp4/scan.h"
#include "tests/kernels/backend_fixture.h"
#include "tests/support/status_matchers.h"

namespace gemvd {
namespace {

struct TestToken {
  HostVector x;
  std::vector<ExpertSlot> slots;
  uint32_t width = 0;
  FloatType y_type = FloatType::kF32;

  RoutedToken Writing(MutableBytes y) const { return {x.view(), slots, y_type, y}; }
};

struct BlockSizes {
  uint32_t input;
  uint32_t hidden;
  uint32_t output;
  uint32_t experts = 1;
};

using Output = std::vector<uint8_t>;

class FeedForwardTest : public BackendTest {
 protected:
  const ResidentWeight* Add(HostWeight weight) {
    return weights_.emplace_back(Load(std::move(weight))).resident.get();
  }

  // Its results are about 1 in size, where the activations bend.
  const ResidentWeight* AddRandom(const Shape& shape, bool has_bias) {
    HostWeight weight = RandomWeight(shape, /*seed=*/weights_.size());
    for (float& scale : weight.tensor_scales) scale *= 4 / std::sqrt(static_cast<float>(shape.k));
    weight.bias.resize(has_bias ? shape.rows() : 0);
    for (float& bias : weight.bias) bias = Uniform();
    return Add(std::move(weight));
  }

  FeedForwardBlock RandomBlock(const BlockSizes& sizes, const Nonlinearity& nonlinearity,
                               bool has_bias = false) {
    const bool is_separate = nonlinearity.gating == Gating::kSeparate;
    const bool is_fused = !is_separate && nonlinearity.gating != Gating::kNone;
    const Shape up{sizes.hidden * (is_fused ? 2 : 1), sizes.input, sizes.experts};
    return {.gate = is_separate ? AddRandom(up, has_bias) : nullptr,
            .up = AddRandom(up, has_bias),
            .down = AddRandom({sizes.output, sizes.hidden, sizes.experts}, has_bias),
            .nonlinearity = nonlinearity};
  }

  // The types of x and y take turns. An expert may come twice.
  std::vector<TestToken> RandomTokens(const FeedForwardBlock& block, size_t count, size_t slots) {
    std::vector<TestToken> tokens(count);
    for (size_t i = 0; i < count; ++i) {
      tokens[i] = {.x = RandomFloatVector(block.up->shape().k, random_(), kFloatTypes[i % 3]),
                   .width = block.down->shape().m,
                   .y_type = kFloatTypes[(2 + i / 3) % 3]};
      for (size_t slot = 0; slot < slots; ++slot) {
        const uint32_t expert = random_() % block.up->shape().l;
        tokens[i].slots.push_back({&block, expert, 2 * Uniform()});
      }
    }
    return tokens;
  }

  // The outputs lie between guard bytes. They take turns to be in the back end's result memory, and
  // misaligned.
  std::vector<Output> RunTokens(std::span<const TestToken> tokens, BatchReport* report = nullptr) {
    std::vector<std::shared_ptr<uint8_t[]>> buffers;
    std::vector<RoutedToken> batch;
    for (const TestToken& token : tokens) {
      const size_t bytes = token.width * SizeOf(token.y_type);
      auto buffer = batch.size() % 2 == 0 ? backend().NewResultMemory(bytes + 8) : nullptr;
      if (buffer == nullptr) buffer = std::make_shared_for_overwrite<uint8_t[]>(bytes + 8);
      std::fill_n(buffer.get(), bytes + 8, 0xFF);
      batch.push_back(token.Writing({buffer.get() + (batch.size() % 4 < 2 ? 4 : 1), bytes}));
      buffers.push_back(std::move(buffer));
    }
    const absl::StatusOr<BatchReport> ran = lane().RunFeedForward(batch);
    EXPECT_OK(ran);
    if (report != nullptr) *report = ran.value_or(BatchReport{});
    std::vector<Output> outputs;
    for (const RoutedToken& token : batch) {
      EXPECT_EQ(*(token.y.data() - 1) & *(token.y.data() + token.y.size()), 0xFF) << "the guards";
      outputs.emplace_back(token.y.begin(), token.y.end());
    }
    return outputs;
  }

  absl::Status Check(const TestToken& token, Output y) const {
    return CheckOutput(token.Writing(y), [&](const ResidentWeight& weight) -> const HostWeight& {
      return std::ranges::find(weights_, &weight, [](auto& w) { return w.resident.get(); })->host;
    });
  }

  // Every `step`-th token must be within the bound, and have the same bits alone.
  void ExpectRightTokens(const std::vector<TestToken>& tokens, size_t step = 1) {
    BatchReport report;
    const std::vector<Output> outputs = RunTokens(tokens, &report);
    EXPECT_THAT(report.non_finite, testing::IsEmpty());
    for (size_t i = 0; i < tokens.size(); i += step) {
      ASSERT_OK(Check(tokens[i], outputs[i])) << "token " << i << " of " << tokens.size();
      ASSERT_TRUE(RunTokens({&tokens[i], 1})[0] == outputs[i]) << "token " << i << " alone";
    }
  }

  float Uniform() { return std::uniform_real_distribution<float>(-1, 1)(random_); }

 private:
  std::mt19937 random_{1};
  std::deque<LoadedWeight> weights_;
};
FOR_EVERY_BACKEND(FeedForwardTest);

constexpr Activation kActivations[] = {Activation::kSilu,        Activation::kGelu,
                                       Activation::kGeluTanh,    Activation::kRelu,
                                       Activation::kReluSquared, Activation::kClampedSwiglu};

TEST_P(FeedForwardTest, ActivationsHaveTheirTextbookValues) {
  // x holds 16 gates and then 16 up values, which are all 2 but for a last one past the limit.
  std::vector<double> x(32, 2);
  std::ranges::copy(std::array{-3.0, 0.5, 10.0, 1.0}, x.begin());
  x[16 + 3] = -9;
  const std::array<double, 4> expected[] = {{-0.284555, 0.622459, 19.99909, -6.579527},
                                            {-0.00809939, 0.691462, 20, -7.572103},
                                            {-0.00727478, 0.691428, 20, -7.570728},
                                            {0, 1, 20, -9},
                                            {0, 0.5, 200, -9},
                                            {-0.0542139, 1.051165, 20.99986, -5.074775}};
  FeedForwardBlock block{.up = Add(IdentityWeight(32)), .down = Add(IdentityWeight(16))};
  for (size_t i = 0; i < std::size(kActivations); ++i) {
    block.nonlinearity = {Gating::kHalves, kActivations[i], /*alpha=*/1.702F, /*limit=*/7};
    const TestToken token{FloatVector(FloatType::kF16, x), {{&block}}, /*width=*/16};
    const Output y = RunTokens({&token, 1})[0];
    for (size_t j = 0; j < expected[i].size(); ++j) {
      EXPECT_NEAR(LoadFloat(FloatType::kF32, y, j), expected[i][j],
                  std::abs(expected[i][j]) * 0x1.1p-11)
          << "activation " << i << ", value " << j;
    }
    EXPECT_OK(Check(token, y)) << "activation " << i;
  }
}

TEST_P(FeedForwardTest, EveryGatingAndActivationAgreesWithFloat64) {
  for (const Gating gating :
       {Gating::kNone, Gating::kSeparate, Gating::kHalves, Gating::kInterleaved}) {
    FeedForwardBlock block = RandomBlock({48, 80, 37, 3}, {gating}, /*has_bias=*/true);
    for (const Activation activation : kActivations) {
      if (gating == Gating::kNone && activation == Activation::kClampedSwiglu) continue;
      SCOPED_TRACE(testing::Message() << static_cast<int>(gating) << static_cast<int>(activation));
      block.nonlinearity = {gating, activation, /*alpha=*/1.702F, /*limit=*/1.5F};
      block.weight_the_input = !block.weight_the_input;
      ExpectRightTokens(RandomTokens(block, 3, 2));
    }
  }
}

// Or the tests above would pass whatever the kernels did.
TEST_P(FeedForwardTest, TheBoundTellsBlocksApart) {
  FeedForwardBlock block = RandomBlock({48, 80, 37, 3}, {Gating::kHalves}, /*has_bias=*/true);
  const FeedForwardBlock right = block;
  const std::vector<TestToken> tokens = RandomTokens(block, 1, 2);
  const Output y = RunTokens(tokens)[0];
  EXPECT_OK(Check(tokens[0], y));
  block.nonlinearity.gating = Gating::kInterleaved;
  EXPECT_FALSE(Check(tokens[0], y).ok());
  (block = right).nonlinearity.activation = Activation::kGelu;
  EXPECT_FALSE(Check(tokens[0], y).ok());
  (block = right).weight_the_input = true;
  EXPECT_FALSE(Check(tokens[0], y).ok());
}

TEST_P(FeedForwardTest, EveryKernelWithRoutedAndSharedExperts) {
  const FeedForwardBlock routed = RandomBlock({208, 48, 70, 9}, {Gating::kHalves});
  const FeedForwardBlock shared = RandomBlock({208, 144, 70}, {Gating::kSeparate});
  for (const size_t count : {2, 14, 45}) {
    std::vector<TestToken> tokens = RandomTokens(routed, count, 3);
    for (TestToken& token : tokens) token.slots.push_back({&shared});
    ExpectRightTokens(tokens, /*step=*/13);
  }
}

// A GPU has a kernel of its own for this, which a token alone does not use.
TEST_P(FeedForwardTest, EveryKernelWithManySmallExperts) {
  const FeedForwardBlock routed =
      RandomBlock({144, 240, 330, 90}, {Gating::kSeparate}, /*has_bias=*/true);
  const FeedForwardBlock fused = RandomBlock({144, 176, 330, 90}, {Gating::kHalves});
  const FeedForwardBlock shared = RandomBlock({144, 16, 330}, {Gating::kHalves});
  std::vector<TestToken> tokens;
  for (const FeedForwardBlock* block : {&routed, &fused}) {
    for (TestToken& token : RandomTokens(*block, 19, 14)) {
      token.slots.front().expert = 7;
      token.slots.push_back({&shared});
      tokens.push_back(std::move(token));
    }
  }
  ExpectRightTokens(tokens, /*step=*/9);
}

TEST_P(FeedForwardTest, MixesLayersAndManyExpertsInOneBatch) {
  const FeedForwardBlock many = RandomBlock({32, 16, 5, 200}, {Gating::kInterleaved});
  const FeedForwardBlock long_rows = RandomBlock({16, 17424, 3}, {Gating::kNone});
  const FeedForwardBlock wide = RandomBlock({64, 32, 1500, 2}, {Gating::kSeparate});
  std::vector<TestToken> tokens = RandomTokens(many, 40, 6);
  for (const auto& more : {RandomTokens(many, 1, kMaxTokenSlots), RandomTokens(long_rows, 2, 1),
                           RandomTokens(wide, 3, 2), RandomTokens(wide, 2, 0)}) {
    tokens.insert(tokens.end(), more.begin(), more.end());
  }
  ExpectRightTokens(tokens);
}

TEST_P(FeedForwardTest, SlotsThatReachAnExpertShareItsRead) {
  const FeedForwardBlock block = RandomBlock({32, 16, 8, 4}, {Gating::kSeparate});
  std::vector<TestToken> tokens = RandomTokens(block, 20, 1);
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i].slots[0].expert = i % 2 * 3;
  BatchReport report;
  RunTokens(tokens, &report);
  EXPECT_EQ(report.weight_bytes_read,
            2 * (2 * block.up->shape().matrix_bytes() + block.down->shape().matrix_bytes()));
}

TEST_P(FeedForwardTest, TokensWithoutSlotsGiveZeros) {
  const FeedForwardBlock block = RandomBlock({32, 16, 9}, {}, /*has_bias=*/true);
  for (const Output& y : RunTokens(RandomTokens(block, 4, 0))) EXPECT_THAT(y, testing::Each(0));
}

TEST_P(FeedForwardTest, ATokenThatOverflowsOrIsNotFiniteHarmsNoOther) {
  FeedForwardBlock block = RandomBlock({32, 32, 9}, {Gating::kHalves});
  for (const size_t count : {6, 50}) {
    for (const Activation activation : {Activation::kRelu, Activation::kSilu}) {
      block.nonlinearity.activation = activation;
      std::vector<TestToken> tokens = RandomTokens(block, count, 1);
      const std::vector<Output> clean = RunTokens(tokens);
      // The first overflows in g and u, and the second only in their product.
      tokens[0].x = FloatVector(FloatType::kF32, std::vector<double>(32, 3e38));
      tokens[1].x = FloatVector(FloatType::kF32, std::vector<double>(32, 1e25));
      StoreFloat(tokens[2].x.float_type, NAN, tokens[2].x.values, 31);
      StoreFloat(tokens[4].x.float_type, INFINITY, tokens[4].x.values, 0);
      tokens[4].slots.clear();
      BatchReport report;
      const std::vector<Output> outputs = RunTokens(tokens, &report);
      EXPECT_THAT(report.non_finite, testing::ElementsAre(2, 4));
      for (const size_t i : {0, 1}) {
        for (size_t row = 0; row < tokens[i].width; ++row) {
          EXPECT_FALSE(std::isfinite(LoadFloat(tokens[i].y_type, outputs[i], row)));
        }
      }
      EXPECT_TRUE(outputs[3] == clean[3]);
      EXPECT_TRUE(std::equal(outputs.begin() + 5, outputs.end(), clean.begin() + 5));
    }
  }
}

class FeedForwardLargeTest : public FeedForwardTest {};
FOR_EVERY_BACKEND(FeedForwardLargeTest);

TEST_P(FeedForwardLargeTest, ALayerOfRealSize) {
  const FeedForwardBlock block = RandomBlock({2048, 768, 2048, 16}, {Gating::kHalves});
  ExpectRightTokens(RandomTokens(block, 20, 4), /*step=*/9);
}

// Rows of one chain, and of short or long ones in slices. The last has more experts than one launch
// takes.
TEST_P(FeedForwardLargeTest, ManySmallExpertsGiveEachTokenItsBitsAlone) {
  for (const BlockSizes sizes : {BlockSizes{2048, 768, 2048, 24}, BlockSizes{1104, 464, 777, 40},
                                 BlockSizes{1152, 1856, 48, 32}, BlockSizes{48, 80, 161, 400}}) {
    FeedForwardBlock block =
        RandomBlock(sizes, {Gating::kInterleaved}, /*has_bias=*/sizes.experts == 40);
    block.weight_the_input = sizes.experts == 40;
    for (const size_t count : {3U, sizes.experts / 2}) {
      SCOPED_TRACE(testing::Message() << sizes.experts << " experts");
      ExpectRightTokens(RandomTokens(block, count, 8), /*step=*/count / 3);
    }
  }
}

TEST_P(FeedForwardLargeTest, ATokenThatIsNotFiniteHarmsNoOtherAmongManyExperts) {
  const FeedForwardBlock block = RandomBlock({48, 160, 320, 100}, {Gating::kHalves});
  std::vector<TestToken> tokens = RandomTokens(block, 30, 8);
  const std::vector<Output> clean = RunTokens(tokens);
  StoreFloat(tokens[0].x.float_type, NAN, tokens[0].x.values, 47);
  BatchReport report;
  const std::vector<Output> outputs = RunTokens(tokens, &report);
  EXPECT_THAT(report.non_finite, testing::ElementsAre(0));
  EXPECT_TRUE(std::equal(outputs.begin() + 1, outputs.end(), clean.begin() + 1));
}

TEST_P(FeedForwardLargeTest, MoreSlotsOnOneExpertThanAJobHolds) {
  const FeedForwardBlock block = RandomBlock({32, 16, 3}, {Gating::kSeparate});
  ExpectRightTokens(RandomTokens(block, 700, 3), /*step=*/99);
}

TEST_P(FeedForwardLargeTest, TokensAtTheLimitOutgrowTheScratch) {
  const FeedForwardBlock block = RandomBlock({16, 16, kMaxTokenWidth - 64}, {Gating::kHalves});
  const std::vector<TestToken> tokens = RandomTokens(block, 3, 16);
  ASSERT_EQ(tokens[0].Writing({}).values(), kMaxTokenValues);
  std::vector<Output> outputs = RunTokens(tokens);
  EXPECT_OK(Check(tokens[2], outputs[2]));
}

}  // namespace
}  // namespace gemvd
