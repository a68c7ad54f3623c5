#include "kernels/cuda/round_trip.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>

#include "kernels/cuda/masks.h"

namespace gemvd::cuda {
namespace {

// The host copies this much, and then lets the GPU start on it.
constexpr size_t kConversionBytes = 1 << 20;

// The columns that want top rows.
std::span<const Column> Ranked(std::span<const Column> columns) {
  return {std::ranges::find_if(columns, &Column::top_rows), columns.end()};
}

bool SameBytes(Bytes a, Bytes b) { return a.data() == b.data() && a.size() == b.size(); }

std::vector<Bytes> DistinctMasks(std::span<const Column> columns) {
  std::vector<Bytes> masks;
  for (const Column& column : columns) {
    const std::optional<Bytes>& mask = column.product->row_mask;
    if (mask && std::ranges::none_of(masks, std::bind_front(SameBytes, *mask)))
      masks.push_back(*mask);
  }
  return masks;
}

size_t StagedBytes(const VectorView& vector) {
  return vector.values.size() + vector.block_scales.size();
}

// Whole pieces of 16 bytes, as the device copies them.
size_t ListBytes(uint32_t rows) { return Arena::Cost<uint32_t>(Panels(rows)); }

uint32_t MostTopRows(std::span<const Column> columns) {
  size_t most = 0;
  for (const Column& column : columns) most = std::max(most, column.product->top_rows.size());
  return most;
}

}  // namespace

size_t RoundTrip::MaxVectors(const Product& product) {
  const Shape& shape = product.weight->shape();
  constexpr size_t kForMasks = 1 << 20;
  const size_t most = std::min(
      (LaneResources::kInputBytes - kForMasks) / Arena::Cost<uint8_t>(StagedBytes(product.vector)),
      LaneResources::kScratchBytes / 4 / VectorBytes(Units(shape.k)));
  const uint32_t keep = product.top_rows.size();
  if (keep == 0) return most;
  return std::min({most, LaneResources::kResultBytes / 2 / Selection::ResultCost(keep),
                   LaneResources::kScratchBytes / 2 / Selection::WantedScratch(shape.m, keep)});
}

bool RoundTrip::HasRoom(const Work& work, std::span<const Column> columns) const {
  const Job job = work.ToJob();
  size_t input = 0;
  size_t scratch = Arena::Cost<uint8_t>(job.list_offset());
  size_t results = Arena::Cost<double>(columns.size());
  for (const Column& column : columns) {
    const Product& product = *column.product;
    if (!lane_.ReadsInPlace(product.vector))
      input += Arena::Cost<uint8_t>(StagedBytes(product.vector));
    if (column.top_rows == nullptr && !lane_.WritesInPlace(product.c_type, product.c)) {
      results += Arena::Cost<uint8_t>(work.rows * SizeOf(product.c_type));
    }
  }
  if (const std::span<const Column> ranked = Ranked(columns); !ranked.empty()) {
    const Selection::Request request{work.kernel, static_cast<uint32_t>(ranked.size()),
                                     MostTopRows(ranked)};
    const size_t masks = ListBytes(work.rows) +
                         DistinctMasks(ranked).size() *
                             Arena::Cost<uint8_t>(size_t{Panels(work.rows)} * kPanelMaskBytes);
    input += masks;
    scratch += masks + selection_.ScratchCost(job, request);
    results += ranked.size() * Selection::ResultCost(request.keep);
  }
  return input <= lane_.input.room() && scratch <= lane_.scratch.room() &&
         results <= lane_.results.room();
}

void RoundTrip::Add(Work work, std::span<Column> columns) {
  const std::span<const Column> ranked = Ranked(columns);
  const std::vector<Bytes> masks = DistinctMasks(ranked);
  const bool all_masked = std::ranges::all_of(
      columns, [](const Column& column) { return column.product->row_mask.has_value(); });
  Job job = work.ToJob();
  job.memory =
      lane_.scratch.Take<uint8_t>(job.list_offset() + (all_masked ? ListBytes(job.rows) : 0));
  const uint32_t* const list = all_masked ? SkipMaskedPanels(masks, job) : nullptr;
  std::vector<const uint8_t*> device_masks;
  device_masks.reserve(masks.size());
  for (const Bytes mask : masks) device_masks.push_back(AddMask(mask, job, list));

  // Masks, or a lack of room, may have left too few rows for groups.
  if (work.kernel.shape().is_scan() && job.rows > 0 &&
      !Selection::HasManyRows(job.rows, MostTopRows(ranked))) {
    job.only_maxima = false;
    work.kernel = ChooseKernel(job, 1, lane_.gpu().limits);
  }

  // With no rows left, the vectors are still checked.
  Selection::Places places;
  if (job.rows > 0) schedule_.Add(work.kernel, job);
  if (job.rows > 0 && !ranked.empty()) {
    places = selection_.Add(
        job, {work.kernel, static_cast<uint32_t>(ranked.size()), MostTopRows(ranked)},
        lane_.scratch, lane_.results);
  }

  double* const factors = lane_.results.Take<double>(columns.size());
  for (uint32_t i = 0; i < columns.size(); ++i) {
    Transfer transfer{
        .column = &columns[i], .factor = factors + i, .first_row = work.first_row, .list = list};
    Output output{};
    if (columns[i].top_rows == nullptr) {
      output = PlaceResults(work.rows, transfer);
    } else {
      const size_t rank = i - (columns.size() - ranked.size());
      const size_t candidates = places.candidates.size() / ranked.size();
      transfer.candidates = places.candidates.subspan(rank * candidates, candidates);
      output = {.c = places.results.data() + rank * (places.results.size() / ranked.size()),
                .type = places.type};
      if (const std::optional<Bytes>& mask = columns[i].product->row_mask) {
        output.mask = device_masks[std::ranges::find_if(masks, std::bind_front(SameBytes, *mask)) -
                                   masks.begin()];
      }
    }
    conversions_.push_back(work.ToConversion(job, i, PlaceVector(transfer), output, factors + i));
    transfers_.push_back(transfer);
  }
}

const uint32_t* RoundTrip::SkipMaskedPanels(std::span<const Bytes> masks, Job& job) {
  const uint32_t panels = Panels(job.rows);
  if (LooksDense(masks, job.base_row, panels)) return nullptr;
  auto* const list = lane_.input.Take<uint32_t>(panels);
  const uint32_t listed = ListPanels(masks, job.base_row, panels, list);
  if (listed == panels) return nullptr;
  job.listed = true;
  // Only the last panel can be short.
  const uint32_t end = job.base_row + job.rows;
  job.rows =
      listed == 0 ? 0 : (listed - 1) * kPanelRows + std::min(kPanelRows, end - list[listed - 1]);
  AddCopy({reinterpret_cast<const uint8_t*>(list), ListBytes(job.rows)},
          job.memory + job.list_offset(), copies_);
  return list;
}

const uint8_t* RoundTrip::AddMask(Bytes mask, const Job& job, const uint32_t* list) {
  const uint32_t panels = Panels(job.rows);
  auto* const on_device = lane_.scratch.Take<uint8_t>(size_t{panels} * kPanelMaskBytes);
  // The device reads consecutive, whole panels of a pinned mask where they are.
  const Bytes rest = mask.subspan(std::min<size_t>(job.base_row / 8, mask.size()));
  const uint32_t in_place = list == nullptr && lane_.ReadsInPlace(rest)
                                ? std::min<size_t>(panels, rest.size() / kPanelMaskBytes)
                                : 0;
  const size_t in_place_bytes = size_t{in_place} * kPanelMaskBytes;
  AddCopy(rest.first(in_place_bytes), on_device, copies_);

  const size_t staged_bytes = size_t{panels - in_place} * kPanelMaskBytes;
  auto* const staged = lane_.input.Take<uint8_t>(staged_bytes);
  StageMask(mask, job.base_row + in_place * kPanelRows, panels - in_place, list, staged);
  AddCopy({staged, staged_bytes}, on_device + in_place_bytes, copies_);
  return on_device;
}

VectorView RoundTrip::PlaceVector(Transfer& transfer) {
  VectorView vector = transfer.column->product->vector;
  if (lane_.ReadsInPlace(vector)) return vector;
  transfer.staged = lane_.input.Take<uint8_t>(StagedBytes(vector));
  vector.values = {transfer.staged, vector.values.size()};
  vector.block_scales = {transfer.staged + vector.values.size(), vector.block_scales.size()};
  return vector;
}

Output RoundTrip::PlaceResults(uint32_t rows, Transfer& transfer) {
  const Product& product = *transfer.column->product;
  const size_t size = SizeOf(product.c_type);
  uint8_t* c = product.c.data() + transfer.first_row * size;
  if (!lane_.WritesInPlace(product.c_type, product.c)) {
    c = lane_.results.Take<uint8_t>(rows * size);
    transfer.values = {c, rows * size};
  }
  return {.c = c, .type = OutputTypeOf(product.c_type)};
}

absl::Status RoundTrip::Run() {
  absl::Status status = LaunchConversions();
  if (status.ok()) status = LaunchProducts(/*overlap=*/true);
  // Even after a failed launch, an earlier one may be writing to the callers' memory.
  status.Update(lane_.Wait());
  if (status.ok()) Deliver();
  Clear();
  return status;
}

absl::Status RoundTrip::LaunchOnly(bool convert) {
  absl::Status status = convert ? LaunchConversions() : absl::OkStatus();
  if (status.ok()) status = LaunchProducts(/*overlap=*/convert);
  Clear();
  return status;
}

void RoundTrip::Clear() {
  lane_.Clear();
  schedule_.Clear();
  selection_.Clear();
  copies_.clear();
  conversions_.clear();
  transfers_.clear();
}

absl::Status RoundTrip::LaunchConversions() const {
  RETURN_IF_CUDA_ERROR(cudaSetDevice(lane_.gpu().ordinal));
  RETURN_IF_ERROR(Convert(copies_, lane_.gpu(), lane_.stream(), /*overlap=*/false));
  for (size_t first = 0, end = 0; first < transfers_.size(); first = end) {
    size_t bytes = 0;
    for (; end < transfers_.size() && bytes < kConversionBytes; ++end) {
      if (transfers_[end].staged != nullptr)
        bytes += StagedBytes(transfers_[end].column->product->vector);
    }
    lane_.CopyOnHost(end - first, bytes, [&](size_t i) {
      const Transfer& transfer = transfers_[first + i];
      if (transfer.staged == nullptr) return;
      const VectorView& vector = transfer.column->product->vector;
      CopyBytes(vector.block_scales, CopyBytes(vector.values, transfer.staged));
    });
    RETURN_IF_ERROR(Convert(std::span(conversions_).subspan(first, end - first), lane_.gpu(),
                            lane_.stream(),
                            /*overlap=*/first > 0 || !copies_.empty()));
  }
  return absl::OkStatus();
}

absl::Status RoundTrip::LaunchProducts(bool overlap) const {
  RETURN_IF_ERROR(schedule_.Launch(lane_.stream(), overlap));
  return selection_.Launch(lane_.stream());
}

void RoundTrip::Deliver() {
  size_t bytes = 0;
  for (const Transfer& transfer : transfers_) bytes += transfer.values.size();
  lane_.CopyOnHost(transfers_.size(), bytes, [&](size_t i) {
    const Transfer& transfer = transfers_[i];
    if (transfer.values.empty()) return;
    const Product& product = *transfer.column->product;
    CopyBytes(transfer.values, &product.c[transfer.first_row * SizeOf(product.c_type)]);
  });
  for (const Transfer& transfer : transfers_) {
    Column& column = *transfer.column;
    column.non_finite |= std::isnan(*transfer.factor);
    for (const auto& [value, row] : transfer.candidates) {
      if (std::isnan(value)) continue;
      column.top_rows->Offer(transfer.list == nullptr
                                 ? transfer.first_row + row
                                 : transfer.list[row / kPanelRows] + row % kPanelRows,
                             value);
    }
  }
}

}  // namespace gemvd::cuda
