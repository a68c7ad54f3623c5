#include "kernels/cuda/feed_forward_trip.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/cuda/grouped_plan.h"
#include "kernels/nvfp4/scan.h"

namespace gemvd::cuda {
namespace {

static_assert(kMaxTokenSlots <= kAddSlotsThreads);

// Beyond their values, no slot and no token takes more of an arena, in padding and descriptions.
constexpr size_t kOverheadBytes = 2048;
static_assert(kMaxTokenValues * sizeof(float) + (kMaxTokenSlots + 1) * kOverheadBytes +
                  kMaxK * sizeof(float) <=
              LaneResources::kScratchBytes);
static_assert(kMaxTokenWidth * sizeof(float) + kOverheadBytes <= LaneResources::kResultBytes);

}  // namespace

absl::StatusOr<BatchReport> FeedForwardTrip::Run(std::span<const RoutedToken> batch) {
  report_ = {};
  for (size_t first = 0; first < batch.size(); ++report_.launches) {
    const std::span<const RoutedToken> tokens =
        batch.subspan(first, TokensThatFit(batch.subspan(first)));
    absl::Status status = Launch(tokens);
    // Even after a failed launch, an earlier one may be using the callers' memory.
    status.Update(lane_.Wait());
    if (status.ok()) Deliver(tokens, first);
    lane_.Clear();
    RETURN_IF_ERROR(status);
    first += tokens.size();
  }
  return std::move(report_);
}

absl::Status FeedForwardTrip::LaunchOnly(std::span<const RoutedToken> tokens) {
  const absl::Status status = Launch(tokens);
  lane_.Clear();
  return status;
}

size_t FeedForwardTrip::TokensThatFit(std::span<const RoutedToken> tokens) const {
  size_t input = 0;
  size_t scratch = 0;
  size_t results = 0;
  const auto overflows = [&](const RoutedToken& token) {
    const size_t bytes = token.x.values.size() + (token.slots.size() + 1) * kOverheadBytes;
    input += bytes;
    scratch += bytes + token.values() * sizeof(float);
    results += token.y.size() + kOverheadBytes;
    return input > lane_.input.room() || scratch > lane_.scratch.room() ||
           results > lane_.results.room();
  };
  return std::ranges::find_if(tokens, overflows) - tokens.begin();
}

absl::Status FeedForwardTrip::Launch(std::span<const RoutedToken> tokens) {
  RETURN_IF_CUDA_ERROR(cudaSetDevice(lane_.gpu().ordinal));
  Place(tokens);
  if (!slots_.empty()) {
    RETURN_IF_ERROR(LaunchUp(tokens));
    RETURN_IF_ERROR(LaunchDown());
  }
  return LaunchSums(tokens.size());
}

void FeedForwardTrip::Place(std::span<const RoutedToken> tokens) {
  tokens_.clear();
  slots_.clear();
  slot_sums_ = lane_.input.Take<SlotSum>(tokens.size());
  auto* const factors = lane_.results.Take<double>(tokens.size());
  size_t staged_bytes = 0;
  for (size_t i = 0; i < tokens.size(); ++i) {
    const RoutedToken& token = tokens[i];
    TokenPlaces places{.x = token.x.values.data(), .y = token.y.data(), .factor = factors + i};
    if (!lane_.ReadsInPlace(token.x)) {
      places.x = lane_.input.Take<uint8_t>(token.x.values.size());
      staged_bytes += token.x.values.size();
    }
    if (!lane_.WritesInPlace(token.y_type, token.y)) {
      places.y = lane_.results.Take<uint8_t>(token.y.size());
    }
    // No kernel reads the x of a token without slots.
    if (token.slots.empty())
      factors[i] = FindNonFinite(token.x.float_type, token.x.values) ? NAN : 1;
    tokens_.push_back(places);

    auto* const weights = lane_.input.Take<float>(token.slots.size());
    auto* const results = lane_.scratch.Take<float>(token.slots.size() * token.width());
    slot_sums_[i] = {.results = results,
                     .weights = weights,
                     .y = places.y,
                     .slots = static_cast<uint32_t>(token.slots.size()),
                     .width = token.width(),
                     .type = OutputTypeOf(token.y_type)};
    for (size_t j = 0; j < token.slots.size(); ++j) {
      const ExpertSlot& slot = token.slots[j];
      weights[j] = slot.output_weight();
      slots_.push_back(
          {&slot, lane_.scratch.Take<float>(slot.block->sums()), results + j * token.width()});
    }
  }
  lane_.CopyOnHost(tokens.size(), staged_bytes, [&](size_t i) {
    const Bytes x = tokens[i].x.values;
    if (tokens_[i].x != x.data()) CopyBytes(x, const_cast<uint8_t*>(tokens_[i].x));
  });
}

// With few products, each has a block that converts x from the host for it. Where there are more
// than one launch can describe, each x is converted once, and its products gather it from there.
absl::Status FeedForwardTrip::LaunchUp(std::span<const RoutedToken> tokens) {
  size_t count = 0;
  for (const SlotPlaces& places : slots_) count += places.slot->block->gate != nullptr ? 2 : 1;
  const bool from_host = count <= ConversionTable::kMaxConversions;

  products_.clear();
  product_tokens_.clear();
  conversions_.clear();
  const SlotPlaces* places = slots_.data();
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i].slots.empty()) continue;
    TokenPlaces& token = tokens_[i];
    VectorView x = tokens[i].x;
    x.values = {token.x, x.values.size()};
    if (!from_host) {
      const uint32_t k = x.values.size() / SizeOf(x.float_type);
      token.converted = lane_.scratch.Take<uint8_t>(ConvertedBytes(k));
      conversions_.push_back(ConversionAlone(x, k, token.converted, token.factor));
    }
    for (const ExpertSlot& slot : tokens[i].slots)
      AddUpProducts(slot, x, places++->sums, products_);
    product_tokens_.resize(products_.size(), i);
  }

  if (from_host) {
    ScheduleProducts([&](uint32_t product, const Conversion& conversion) {
      conversions_.emplace_back(conversion).factor_to = tokens_[product_tokens_[product]].factor;
    });
  }
  RETURN_IF_ERROR(Convert(conversions_, lane_.gpu(), lane_.stream(), /*overlap=*/false));
  if (!from_host) {
    const std::span list(lane_.input.Take<ListedConversion>(count), count);
    ScheduleProducts([&](uint32_t product, Conversion conversion) {
      conversion.values = tokens_[product_tokens_[product]].converted;
      conversion.type = Conversion::Type::kConverted;
      list[product] = {conversion};
    });
    RETURN_IF_ERROR(LaunchListed(list));
  }
  return LaunchProducts();
}

absl::Status FeedForwardTrip::LaunchDown() {
  products_.clear();
  // h is never stored as floats: its conversion computes it from the sums.
  for (const auto [slot, sums, results] : slots_) {
    AddDownProduct(*slot, /*hidden=*/sums, results, products_);
  }
  const std::span list(lane_.input.Take<ListedConversion>(slots_.size()), slots_.size());
  ScheduleProducts([&](uint32_t product, const Conversion& conversion) {
    list[product] = {conversion, slots_[product].slot->block->nonlinearity};
    list[product].conversion.type = Conversion::Type::kHidden;
  });
  RETURN_IF_ERROR(LaunchListed(list));
  return LaunchProducts();
}

absl::Status FeedForwardTrip::LaunchSums(size_t tokens) const {
  const Gpu& gpu = lane_.gpu();
  const uint32_t width = std::ranges::max(std::span(slot_sums_, tokens), {}, &SlotSum::width).width;
  // No more blocks than can start at once, since each begins by waiting for the host's memory.
  const uint32_t parts =
      std::min(CeilDiv(width, kAddSlotsThreads), CeilDiv(2 * gpu.limits.sms, tokens));
  const LaunchShape shape{.blocks = {static_cast<uint32_t>(tokens), parts},
                          .threads = kAddSlotsThreads,
                          .overlap = gpu.overlaps_launches};
  return cuda::Launch(AddSlotsKernel(), shape, static_cast<const void*>(&slot_sums_),
                      lane_.stream());
}

void FeedForwardTrip::GroupProducts() {
  works_.clear();
  for (std::span<const uint32_t> group : GroupByMatrix(products_, order_)) {
    const Product& first = products_[group.front()];
    while (!group.empty()) {
      works_.push_back(
          Work::ForMatrix(first, std::min<size_t>(group.size(), JobTable::kMaxJobVectors)));
      group = group.subspan(works_.back().vector_count);
    }
  }
  ChooseKernels(works_, lane_.gpu().limits);
}

void FeedForwardTrip::ScheduleProducts(absl::FunctionRef<void(uint32_t, const Conversion&)> visit) {
  GroupProducts();
  const uint32_t* index = order_.data();
  const auto place = [&](const Work& work) {
    Job job = work.ToJob();
    job.memory = lane_.scratch.Take<uint8_t>(job.list_offset());
    for (uint32_t i = 0; i < work.vector_count; ++i, ++index) {
      const Product& product = products_[*index];
      const Output output{.c = product.c.data(), .type = OutputType::kF32};
      visit(*index, work.ToConversion(job, i, product.vector, output, /*factor_to=*/nullptr));
    }
    return job;
  };

  for (auto first = works_.cbegin(); first != works_.cend();) {
    const std::span<const Work> stack(
        first, std::find_if(first, works_.cend(),
                            [&](const Work& work) { return work.weight != first->weight; }));
    first += stack.size();
    report_.weight_bytes_read += stack.size() * stack.front().weight->shape().matrix_bytes();
    uint32_t jobs = 0;
    for (const Work& work : stack) jobs += CeilDiv(work.vector_count, kGroupVectors);
    if (!SuitsGroupedKernel(stack.front().ToJob(), stack.size(), jobs, lane_.gpu().limits)) {
      for (const Work& work : stack) schedule_.Add(work.kernel, place(work));
      continue;
    }
    jobs_.clear();
    for (Work work : stack) {
      for (uint32_t left = work.vector_count; left > 0; left -= work.vector_count) {
        work.vector_count = std::min(left, kGroupVectors);
        jobs_.push_back(place(work));
      }
    }
    schedule_.AddGrouped(jobs_);
  }
}

absl::Status FeedForwardTrip::LaunchListed(std::span<const ListedConversion> list) const {
  uint32_t threads = 0;
  for (const ListedConversion& listed : list)
    threads = std::max(threads, BusyThreads(listed.conversion));
  // An SM holds two full blocks. Smaller ones start sooner, which saves 5% of a layer of small
  // experts with 64 tokens on an H200.
  if (list.size() > size_t{2} * lane_.gpu().limits.sms) threads = RoundUp(threads / 2, kWarpSize);
  const LaunchShape shape{.blocks = static_cast<uint32_t>(list.size()),
                          .threads = threads,
                          .overlap = lane_.gpu().overlaps_launches};
  const ListedConversion* const first = list.data();
  return cuda::Launch(ConvertListedKernel(), shape, static_cast<const void*>(&first),
                      lane_.stream());
}

absl::Status FeedForwardTrip::LaunchProducts() {
  const absl::Status status = schedule_.Launch(lane_.stream(), /*overlap=*/true);
  schedule_.Clear();
  return status;
}

void FeedForwardTrip::Deliver(std::span<const RoutedToken> tokens, uint32_t first_token) {
  lane_.CopyOnHost(tokens.size(), lane_.results.used(), [&](size_t i) {
    const MutableBytes y = tokens[i].y;
    if (tokens_[i].y != y.data()) CopyBytes({tokens_[i].y, y.size()}, y.data());
  });
  for (uint32_t i = 0; i < tokens.size(); ++i) {
    if (std::isnan(*tokens_[i].factor)) report_.non_finite.push_back(first_token + i);
  }
}

}  // namespace gemvd::cuda
