// Takes tokens through their blocks in one trip to the GPU:
//
//   x -> convert -> [gather] -> gate and up products -> activate and convert -> down products
//     -> add each token's slots -> y
//
// An expert's vectors are the slots that reach it. The host plans a step while
// the GPU runs the one before. Not thread-safe. `lane` must outlive it.

#ifndef GEMVD_KERNELS_CUDA_FEED_FORWARD_TRIP_H_
#define GEMVD_KERNELS_CUDA_FEED_FORWARD_TRIP_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "kernels/cuda/lane_resources.h"
#include "kernels/cuda/schedule.h"
#include "kernels/cuda/work.h"
#include "kernels/feed_forward.h"

namespace gemvd::cuda {

class FeedForwardTrip {
 public:
  explicit FeedForwardTrip(LaneResources& lane)
      : lane_(lane), schedule_(lane.gpu(), lane.slice_sums()) {}

  // As Lane::RunFeedForward.
  absl::StatusOr<BatchReport> Run(std::span<const RoutedToken> batch);

  // For the benchmark, which captures the lane's stream in a graph. The tokens fit one trip, and
  // their x and y are in place.
  absl::Status LaunchOnly(std::span<const RoutedToken> tokens);

 private:
  // Where the kernels find or leave what belongs to one token.
  struct TokenPlaces {
    const uint8_t* x;
    uint8_t* y;
    // Receives NaN if x is not finite.
    double* factor;
    // On the device: x as Conversion::Type::kConverted, if it is converted by itself.
    uint8_t* converted = nullptr;
  };
  // Likewise for a slot, on the device.
  struct SlotPlaces {
    const ExpertSlot* slot;
    float* sums;
    float* results;
  };

  // At least one.
  size_t TokensThatFit(std::span<const RoutedToken> tokens) const;
  absl::Status Launch(std::span<const RoutedToken> tokens);
  void Place(std::span<const RoutedToken> tokens);
  absl::Status LaunchUp(std::span<const RoutedToken> tokens);
  absl::Status LaunchDown();
  absl::Status LaunchSums(size_t tokens) const;
  // Schedules products_, and calls visit(index of a product, the conversion of its vector).
  void ScheduleProducts(absl::FunctionRef<void(uint32_t, const Conversion&)> visit);
  // Fills works_ and order_ from products_.
  void GroupProducts();
  absl::Status LaunchListed(std::span<const ListedConversion> list) const;
  absl::Status LaunchProducts();
  void Deliver(std::span<const RoutedToken> tokens, uint32_t first_token);

  LaneResources& lane_;
  Schedule schedule_;
  BatchReport report_;
  // In pinned memory, one for each token.
  SlotSum* slot_sums_ = nullptr;
  // Kept between trips for their capacity.
  std::vector<TokenPlaces> tokens_;
  std::vector<SlotPlaces> slots_;
  std::vector<Product> products_;
  // For each gate or up product: its token.
  std::vector<uint32_t> product_tokens_;
  std::vector<uint32_t> order_;
  std::vector<Work> works_;
  std::vector<Job> jobs_;
  std::vector<Conversion> conversions_;
};

}  // namespace gemvd::cuda

#endif  // GEMVD_KERNELS_CUDA_FEED_FORWARD_TRIP_H_
