// Tokens on their way through feed-forward blocks, as a Lane takes them, and the products that
// they come down to. Plain data that owns nothing.
//
//   x -> gate and up products -> h -> down product -> the weighted sum over the token's slots -> y

#ifndef GEMVD_KERNELS_FEED_FORWARD_H_
#define GEMVD_KERNELS_FEED_FORWARD_H_

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/activation.h"
#include "kernels/backend.h"

namespace gemvd {

// Limits on one token, which let it fit any lane's scratch: on its slots in all blocks together,
// on the sum of their blocks' `values()`, and on the width of y.
inline constexpr uint32_t kMaxTokenSlots = 256;
inline constexpr uint64_t kMaxTokenValues = 1 << 24;
inline constexpr uint32_t kMaxTokenWidth = kMaxK;

// The weights have the same L and no removed rows, and their sizes fit together as the gating says.
struct FeedForwardBlock {
  // Null unless the gating is kSeparate.
  const ResidentWeight* gate = nullptr;
  const ResidentWeight* up = nullptr;
  const ResidentWeight* down = nullptr;
  Nonlinearity nonlinearity;
  // Whether a slot's weight multiplies x, and not the expert's result.
  bool weight_the_input = false;

  uint32_t hidden_size() const { return down->shape().k; }
  // The results of the gate and up products together.
  uint32_t sums() const { return up->shape().m + (gate != nullptr ? gate->shape().m : 0); }
  // What a slot holds on its way: x, g, u, h and its result.
  uint64_t values() const { return up->shape().k + uint64_t{3} * hidden_size() + down->shape().m; }
};

struct ExpertSlot {
  const FeedForwardBlock* block = nullptr;
  uint32_t expert = 0;
  // Finite.
  float weight = 1;

  float input_weight() const { return block->weight_the_input ? weight : 1; }
  float output_weight() const { return block->weight_the_input ? 1 : weight; }
};

struct RoutedToken {
  // Floats, with a scale of 1.
  VectorView x;
  // Those that are not empty, in the order in which they are added. With none, y is zeros.
  std::span<const ExpertSlot> slots;
  FloatType y_type = FloatType::kF16;
  // It needs no alignment.
  MutableBytes y;

  uint32_t width() const { return y.size() / SizeOf(y_type); }
  uint64_t values() const;
};

// For back ends. The pointers may be a device's, as these do not follow them.

// Appends the one or two products that write a slot's `block->sums()`.
void AddUpProducts(const ExpertSlot& slot, const VectorView& x, float* sums,
                   std::vector<Product>& products);

void AddDownProduct(const ExpertSlot& slot, const float* hidden, float* results,
                    std::vector<Product>& products);

}  // namespace gemvd

#endif  // GEMVD_KERNELS_FEED_FORWARD_H_
