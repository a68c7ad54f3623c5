// From Product::row_mask to a job's list of panels and its Output::mask. Pure functions.

#ifndef GEMVD_KERNELS_CUDA_MASKS_H_
#define GEMVD_KERNELS_CUDA_MASKS_H_

#include <cstdint>
#include <span>

#include "base/bytes.h"
#include "kernels/cuda/layout.h"

namespace gemvd::cuda {

inline constexpr uint32_t kPanelMaskBytes = kPanelRows / 8;

constexpr uint32_t Panels(uint32_t rows) { return CeilDiv(rows, kPanelRows); }

// Whether `count` panels from `first_row` on are many, and in each of a sample of them some mask
// allows a row. Then hardly any could be skipped, and finding those would take longer than reading
// them does.
bool LooksDense(std::span<const Bytes> masks, uint32_t first_row, uint32_t count);

// Of `count` panels from `first_row` on, finds those in which any mask allows a row. Writes their
// first rows to `list`, which has room for all, and returns how many they are.
uint32_t ListPanels(std::span<const Bytes> masks, uint32_t first_row, uint32_t count,
                    uint32_t* list);

// Writes kPanelMaskBytes for each of `count` panels: those of `list`, or if that is null, those
// from `first_row` on.
void StageMask(Bytes mask, uint32_t first_row, uint32_t count, const uint32_t* list, uint8_t* to);

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_MASKS_H_
