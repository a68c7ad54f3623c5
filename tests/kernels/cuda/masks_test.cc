#include "kernels/cuda/masks.h"

#include <algorithm>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "kernels/top_rows.h"

namespace gemvd::cuda {
namespace {

// Runs of panels in which each, some or none has one row allowed. It may end within a panel.
std::vector<uint8_t> RandomMask(std::mt19937& random) {
  std::vector<uint8_t> mask(random() % 4000);
  uint32_t allowed_in_four = 4;
  for (size_t first = 0; first < mask.size(); first += kPanelMaskBytes) {
    if (random() % 40 == 0) allowed_in_four = random() % 3 * 2;
    const size_t byte = first + random() % kPanelMaskBytes;
    if (random() % 4 < allowed_in_four && byte < mask.size()) mask[byte] = 1 << random() % 8;
  }
  return mask;
}

TEST(MasksTest, JustThePanelsWithAnAllowedRowAreListed) {
  std::mt19937 random(1);
  for (int round = 0; round < 1000; ++round) {
    std::vector<std::vector<uint8_t>> owned(1 + round % 3);
    std::ranges::generate(owned, [&] { return RandomMask(random); });
    const std::vector<Bytes> masks(owned.begin(), owned.end());
    const uint32_t first_row = random() % 70 * kPanelRows;
    const uint32_t count = random() % 260;

    std::vector<uint32_t> expected;
    for (uint32_t i = 0, row = first_row; i < count; ++i, row += kPanelRows) {
      if (std::ranges::any_of(masks, [&](Bytes mask) { return AllowsAny(mask, row, kPanelRows); }))
        expected.push_back(row);
    }
    std::vector<uint32_t> list(count);
    list.resize(ListPanels(masks, first_row, count, list.data()));
    ASSERT_EQ(list, expected) << round;
  }
}

TEST(MasksTest, OnlyALargeMaskWithHardlyAnyEmptyPanelsLooksDense) {
  constexpr uint32_t kPanels = 31'250;
  const auto looks_dense = [](uint32_t count, const auto& is_empty) {
    std::vector<uint8_t> mask(size_t{count + 3} * kPanelMaskBytes);
    for (size_t i = 0; i < count; ++i) mask[(i + 3) * kPanelMaskBytes + i % 16] = !is_empty(i);
    const Bytes masks[] = {{}, mask};
    return LooksDense(masks, 3 * kPanelRows, count);
  };
  EXPECT_TRUE(looks_dense(kPanels, [](size_t) { return false; }));
  EXPECT_FALSE(looks_dense(4000, [](size_t) { return false; }));
  for (size_t first = 0; first < kPanels - 625; first += 307)
    EXPECT_FALSE(looks_dense(kPanels, [&](size_t i) { return i - first < 625; })) << first;
  for (size_t period = 2; period <= 16; ++period)
    EXPECT_FALSE(looks_dense(kPanels, [&](size_t i) { return i % period == 1; })) << period;
}

}  // namespace
}  // namespace gemvd::cuda
