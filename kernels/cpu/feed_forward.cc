#include "kernels/cpu/feed_forward.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/status_macros.h"
#include "kernels/nvfp4/floats.h"
#include "kernels/nvfp4/scan.h"

namespace gemvd::cpu {
namespace {

// The least work, in the values that slots hold, that repays waking a thread.
constexpr size_t kValuesPerThread = 1 << 16;

}  // namespace

absl::StatusOr<BatchReport> FeedForward::Run(std::span<const RoutedToken> batch) {
  BatchReport report;
  for (size_t first = 0, end = 0; first < batch.size(); first = end) {
    size_t values = batch[end++].values();
    while (end < batch.size() && values + batch[end].values() <= kMaxTokenValues) {
      values += batch[end++].values();
    }
    RETURN_IF_ERROR(RunTokens(batch.subspan(first, end - first), values, report));
  }
  for (uint32_t i = 0; i < batch.size(); ++i) {
    if (FindNonFinite(batch[i].x.float_type, batch[i].x.values)) report.non_finite.push_back(i);
  }
  return report;
}

absl::Status FeedForward::RunTokens(std::span<const RoutedToken> tokens, size_t values,
                                    BatchReport& report) {
  scratch_.resize(std::max(scratch_.size(), values));
  float* next = scratch_.data();
  const auto take = [&](size_t count) { return std::exchange(next, next + count); };
  places_.clear();
  std::vector<size_t> first_places;
  for (const RoutedToken& token : tokens) {
    first_places.push_back(places_.size());
    for (const ExpertSlot& slot : token.slots) {
      places_.push_back(
          {&slot, take(slot.block->sums()), take(slot.block->hidden_size()), take(token.width())});
      AddUpProducts(slot, token.x, places_.back().sums, products_);
    }
  }
  RETURN_IF_ERROR(Multiply(report).status());

  const size_t threads = 1 + values / kValuesPerThread;
  pool_.ParallelFor(places_.size(), threads, [&](size_t index) {
    const auto [slot, sums, hidden, results] = places_[index];
    const uint32_t size = slot->block->hidden_size();
    for (uint32_t i = 0; i < size; ++i)
      hidden[i] = Hidden(slot->block->nonlinearity, sums, size, i);
  });

  for (const Places& slot : places_) {
    AddDownProduct(*slot.slot, slot.hidden, slot.results, products_);
  }
  ASSIGN_OR_RETURN(const std::vector<uint32_t> overflowed, Multiply(report));
  for (const uint32_t index : overflowed) {
    std::fill_n(places_[index].results, places_[index].slot->block->down->shape().m, NAN);
  }

  pool_.ParallelFor(tokens.size(), threads, [&](size_t i) {
    AddSlots(tokens[i], std::span(places_).subspan(first_places[i], tokens[i].slots.size()));
  });
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint32_t>> FeedForward::Multiply(BatchReport& report) {
  absl::StatusOr<BatchReport> ran = lane_.Run(products_);
  products_.clear();
  RETURN_IF_ERROR(ran.status());
  report.launches += ran->launches;
  report.weight_bytes_read += ran->weight_bytes_read;
  return std::move(ran->non_finite);
}

void FeedForward::AddSlots(const RoutedToken& token, std::span<const Places> places) {
  thread_local std::vector<double> y;
  y.assign(token.width(), 0);
  for (const Places& slot : places) {
    const double weight = slot.slot->output_weight();
    for (size_t i = 0; i < y.size(); ++i) y[i] += weight * slot.results[i];
  }
  StoreFloats(token.y_type, y, token.y);
}

}  // namespace gemvd::cpu
