#include "kernels/cuda/masks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace gemvd::cuda {
namespace {

// Zeros stand for what lies past the mask's end.
void CopyOrPad(Bytes mask, size_t first, size_t size, uint8_t* to) {
  const Bytes rest = mask.subspan(std::min(first, mask.size()));
  std::fill(CopyBytes(rest.first(std::min(size, rest.size())), to), to + size, 0);
}

using PanelWords = std::array<uint64_t, 2>;

PanelWords PanelBits(Bytes mask, uint32_t first_row) {
  PanelWords bits{};
  static_assert(sizeof bits == kPanelMaskBytes);
  if (first_row / 8 + sizeof bits <= mask.size()) {
    std::memcpy(bits.data(), &mask[first_row / 8], sizeof bits);  // Of a constant size, so inline.
  } else if (first_row / 8 < mask.size()) {
    CopyOrPad(mask, first_row / 8, sizeof bits, reinterpret_cast<uint8_t*>(bits.data()));
  }
  return bits;
}

constexpr uint32_t kStepPanels = 32;

// A bit for each of kStepPanels from `first_row` on, which is set if the mask allows no row in it.
uint32_t EmptyPanels(Bytes mask, uint32_t first_row) {
  constexpr size_t kBytes = size_t{kStepPanels} * kPanelMaskBytes;
  if (first_row / 8 >= mask.size()) return ~0U;
  const uint8_t* bytes = &mask[first_row / 8];
  std::array<uint8_t, kBytes> padded;
  if (mask.size() - first_row / 8 < kBytes) {
    CopyOrPad(mask, first_row / 8, kBytes, padded.data());
    bytes = padded.data();
  }
  const auto word = [bytes](size_t i) {
    uint64_t bits = 0;
    std::memcpy(&bits, bytes + i * sizeof bits, sizeof bits);
    return bits;
  };
  const auto is_dense = [word] {
#pragma GCC unroll 32
    for (size_t i = 0; i < kStepPanels; ++i) {
      if (word(2 * i) == 0) return false;
    }
    return true;
  };
  // Most masks are dense or empty over long stretches. These two tests halve their time.
  if (is_dense()) return 0;
  static constexpr std::array<uint8_t, kBytes> kZeros{};
  if (std::memcmp(bytes, kZeros.data(), kBytes) == 0) return ~0U;

  uint32_t empty = 0;
  for (size_t i = 0; i < kStepPanels; ++i)
    empty |= uint32_t{(word(2 * i) | word(2 * i + 1)) == 0} << i;
  return empty;
}

}  // namespace

bool LooksDense(std::span<const Bytes> masks, uint32_t first_row, uint32_t count) {
  constexpr uint32_t kSamples = 128;
  if (count < 32 * kSamples) return false;
  // Multiples of the golden ratio spread evenly, and follow no period that a mask is likely to
  // have.
  constexpr uint32_t kGoldenRatio = 0x9E37'79B9;
  for (uint32_t i = 0, fraction = 0; i < kSamples; ++i, fraction += kGoldenRatio) {
    const uint32_t row = first_row + (uint64_t{fraction} * count >> 32) * kPanelRows;
    const auto allows_any = [row](Bytes mask) { return PanelBits(mask, row) != PanelWords{}; };
    if (std::ranges::none_of(masks, allows_any)) return false;
  }
  return true;
}

uint32_t ListPanels(std::span<const Bytes> masks, uint32_t first_row, uint32_t count,
                    uint32_t* list) {
  uint32_t listed = 0;
  for (uint32_t panel = 0; panel < count; panel += kStepPanels) {
    const uint32_t row = first_row + panel * kPanelRows;
    const uint32_t existing = ~0U >> (kStepPanels - std::min(kStepPanels, count - panel));
    uint32_t unread = existing;
    for (size_t i = 0; i < masks.size() && unread != 0; ++i) unread &= EmptyPanels(masks[i], row);
    if (const uint32_t read = existing & ~unread; read == ~0U) {
      // The same as below, but in vector instructions.
      for (uint32_t i = 0; i < kStepPanels; ++i) list[size_t{listed} + i] = row + i * kPanelRows;
      listed += kStepPanels;
    } else {
      for (uint32_t left = read; left != 0; left &= left - 1)
        list[listed++] = row + std::countr_zero(left) * kPanelRows;
    }
  }
  return listed;
}

void StageMask(Bytes mask, uint32_t first_row, uint32_t count, const uint32_t* list, uint8_t* to) {
  if (list == nullptr) return CopyOrPad(mask, first_row / 8, size_t{count} * kPanelMaskBytes, to);
  for (uint32_t i = 0; i < count; ++i, to += kPanelMaskBytes) {
    std::memcpy(to, PanelBits(mask, list[i]).data(), kPanelMaskBytes);
  }
}

}  // namespace gemvd::cuda
