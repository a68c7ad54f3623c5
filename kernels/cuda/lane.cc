#include "kernels/cuda/lane.h"

#include <algorithm>
#include <utility>

namespace gemvd::cuda {

absl::StatusOr<BatchReport> CudaLane::Run(std::span<const Product> batch) {
  Prepare(batch);
  ChooseKernels(works_, gpu_.limits);
  return RunWorks(batch);
}

absl::StatusOr<BatchReport> CudaLane::RunWith(const KernelChoice& kernel,
                                              std::span<const Product> batch) {
  Prepare(batch);
  for (Work& work : works_) work.kernel = kernel;
  return RunWorks(batch);
}

absl::Status CudaLane::LaunchAgain(std::span<const Product> batch, bool convert) {
  Prepare(batch);
  ChooseKernels(works_, gpu_.limits);
  std::span<Column> columns = columns_;
  for (const Work& work : works_) {
    trip_.Add(work, columns.first(work.vector_count));
    columns = columns.subspan(work.vector_count);
  }
  return trip_.LaunchOnly(convert);
}

void CudaLane::Prepare(std::span<const Product> batch) {
  if (top_rows_.size() < batch.size()) top_rows_.resize(batch.size());
  works_.clear();
  columns_.clear();
  for (std::span<const uint32_t> group : GroupByMatrix(batch, order_)) {
    const Product& first = batch[group.front()];
    size_t most = JobTable::kMaxJobVectors;
    for (const uint32_t index : group) most = std::min(most, RoundTrip::MaxVectors(batch[index]));
    while (!group.empty()) {
      const uint32_t count = std::min(group.size(), most);
      works_.push_back(Work::ForMatrix(first, count));
      works_.back().only_maxima = std::ranges::all_of(group.first(count), [&](uint32_t index) {
        return Selection::HasManyRows(first.weight->shape().m, batch[index].top_rows.size());
      });
      for (const uint32_t index : group.first(count)) {
        TopRows* top_rows = batch[index].top_rows.empty() ? nullptr : &top_rows_[index];
        if (top_rows != nullptr) top_rows->Start(batch[index]);
        columns_.push_back({&batch[index], top_rows});
      }
      std::partition(columns_.end() - count, columns_.end(),
                     [](const Column& column) { return column.top_rows == nullptr; });
      group = group.subspan(count);
    }
  }
}

absl::StatusOr<BatchReport> CudaLane::RunWorks(std::span<const Product> batch) {
  report_ = {};
  std::span<Column> columns = columns_;
  for (const Work& work : works_) {
    RETURN_IF_ERROR(AddRows(work, columns.first(work.vector_count)));
    report_.weight_bytes_read += work.weight->shape().matrix_bytes();
    columns = columns.subspan(work.vector_count);
  }
  RETURN_IF_ERROR(Flush());
  size_t top_rows = 0;
  for (const Column& column : columns_) {
    if (column.non_finite) report_.non_finite.push_back(column.product - batch.data());
    // Short lists come sorted, and take a third of the time.
    const size_t count = column.product->top_rows.size();
    top_rows += Selection::Sorts(count) ? count / 3 : count;
  }
  // Sorting this many takes as long as waking a thread.
  constexpr size_t kThreadRows = 1024;
  gpu_.helpers->ParallelFor(columns_.size(), top_rows / kThreadRows, [&](size_t i) {
    if (columns_[i].top_rows != nullptr) columns_[i].top_rows->Finish();
  });
  std::ranges::sort(report_.non_finite);
  return std::move(report_);
}

absl::Status CudaLane::AddRows(Work work, std::span<Column> columns) {
  const uint32_t m = work.weight->shape().m;
  for (; work.first_row < m; work.first_row += work.rows) {
    work.rows = std::min(m - work.first_row, JobTable::kMaxJobRows);
    if (!trip_.HasRoom(work, columns)) RETURN_IF_ERROR(Flush());
    while (!trip_.HasRoom(work, columns)) work.rows = RoundUp(work.rows / 2, kPanelRows);
    trip_.Add(work, columns);
  }
  return absl::OkStatus();
}

absl::Status CudaLane::Flush() {
  if (trip_.empty()) return absl::OkStatus();
  ++report_.launches;
  return trip_.Run();
}

}  // namespace gemvd::cuda
