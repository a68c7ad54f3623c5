#include "kernels/cuda/result_pool.h"

#include <algorithm>
#include <memory>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

namespace gemvd::cuda {
namespace {

using Block = std::shared_ptr<uint8_t[]>;

constexpr size_t kGranule = ResultPool::kGranuleBytes;
constexpr size_t kMaxBlock = ResultPool::kMaxBlockBytes;

class ResultPoolTest : public testing::Test {
 protected:
  static constexpr size_t kBytes = 2 * kMaxBlock;

  // A byte on either side is not the pool's.
  std::vector<uint8_t> storage_ = std::vector<uint8_t>(1 + kBytes + 1);
  uint8_t* const first_ = &storage_[1];
  bool released_ = false;
  std::shared_ptr<ResultPool> pool_ = std::make_shared<ResultPool>(
      std::shared_ptr<uint8_t>(first_, [this](uint8_t*) { released_ = true; }), kBytes);
};

TEST_F(ResultPoolTest, RefusesNothingAndMoreThanABlock) {
  EXPECT_EQ(pool_->Take(0), nullptr);
  EXPECT_EQ(pool_->Take(kMaxBlock + 1), nullptr);
  EXPECT_EQ(pool_->Take(kMaxBlock).get(), first_);
}

TEST_F(ResultPoolTest, HoldsItsFirstAndLastByteAndNeitherNeighbour) {
  EXPECT_FALSE(pool_->Holds(first_ - 1));
  EXPECT_TRUE(pool_->Holds(first_));
  EXPECT_TRUE(pool_->Holds(first_ + kBytes - 1));
  EXPECT_FALSE(pool_->Holds(first_ + kBytes));
}

TEST_F(ResultPoolTest, ABlockKeepsTheMemoryAlive) {
  Block block = pool_->Take(1);
  pool_.reset();
  EXPECT_FALSE(released_);
  block.reset();
  EXPECT_TRUE(released_);
}

TEST_F(ResultPoolTest, GivesTheLowestRunThatAPlainSearchFinds) {
  std::mt19937 random(1);
  std::vector<bool> taken(kBytes / kGranule);
  const auto search = [&](size_t granules) -> uint8_t* {
    for (size_t at = 0; at < taken.size(); ++at) {
      if (at % 64 + granules > 64) continue;
      const auto run = taken.begin() + at;
      if (std::count(run, run + granules, true) == 0) return first_ + at * kGranule;
    }
    return nullptr;
  };
  const auto mark = [&](const Block& block, size_t granules, bool value) {
    std::fill_n(taken.begin() + (block.get() - first_) / kGranule, granules, value);
  };

  std::vector<std::pair<Block, size_t>> held(12);
  int refusals = 0;
  for (int round = 0; round < 5000; ++round) {
    auto& [block, granules] = held[random() % held.size()];
    if (block) mark(block, granules, false);
    block.reset();
    granules = 1 + random() % (round % 2 == 0 ? 64 : 6);
    block = pool_->Take(granules * kGranule - (round % 3 == 0 ? kGranule - 1 : 0));
    ASSERT_EQ(block.get(), search(granules)) << "round " << round;
    if (block) mark(block, granules, true);
    refusals += block == nullptr;
  }
  EXPECT_GT(refusals, 0);
}

TEST_F(ResultPoolTest, ThreadsNeverShareAGranule) {
  std::vector<std::jthread> threads;
  for (uint8_t id = 1; id <= 4; ++id) {
    threads.emplace_back([this, id] {
      for (int round = 0; round < 2000; ++round) {
        const Block block = pool_->Take(id * kGranule);
        ASSERT_NE(block, nullptr);
        for (size_t i = 0; i < id; ++i) block[i * kGranule] = id;
        std::this_thread::yield();
        for (size_t i = 0; i < id; ++i) ASSERT_EQ(block[i * kGranule], id);
      }
    });
  }
}

}  // namespace
}  // namespace gemvd::cuda
